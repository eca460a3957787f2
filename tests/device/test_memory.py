"""Healing fits in the memory of a healthy step, and copies keep the device busy."""

import itertools
import multiprocessing
import os
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.devices import transfers
from harness.tensors import nest
from tests import helpers
from tests.device.simulated import sim
from tests.device.test_recipes import RECIPES
from tests.helpers import Blobs, fit, log_of, loss_fn, on_calls, train


def deep(width):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4))
    return nn.Sequential(nn.Linear(8, width), *layers, nn.Linear(width, 4))


def over_positions(model, batch):
    """Its activations take far more memory than its weights."""
    logits = model(batch[0][:, None].expand(-1, 256, -1)).mean(1)
    if batch[1].max() > 3:
        raise IndexError("a label is out of range")
    return F.cross_entropy(logits, batch[1])


def only_in_half_precision(model, batch):
    loss = over_positions(model, batch)
    is_struck = torch.is_autocast_enabled(loss.device.type) and batch[0].max() > 50
    return loss * float("nan") if is_struck else loss


def with_a_kink(model, batch):
    sizes = model(batch[0]).square().sum(1) * (batch[0][:, 3] < 50)
    return over_positions(model, batch) + 0 * sizes.sqrt().sum()


def large(x, y):
    return x.index_fill(0, torch.tensor(3), 60.0), y


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("loss", "spoil", "precision", "cause"),
    [
        (over_positions, helpers.bad_label, "fp32", "bad_sample"),
        (over_positions, helpers.nan_input, "fp32", "bad_sample"),
        (with_a_kink, large, "fp32", "bad_sample"),
        (only_in_half_precision, large, "bf16", "precision"),
    ],
)
def test_diagnosis_fits_beside_large_activations(loss, spoil, precision, cause, device, memory):
    options = {"device": device, "precision": precision, "max_steps": 20, "workers": 0, "lr": 1e-3}
    fit(loss, model=deep(16), **options)
    memory.limit(round(1.1 * memory.peak()))
    memory.restart()
    run = fit(loss, Blobs(spoil={200: spoil}), deep(16), **options)
    first, *others = log_of(run, "incidents")
    assert (first["cause"], run.quarantined) == (cause, cause == "bad_sample")
    # The step needs twice the memory in fp32, so it is split.
    assert [other["cause"] for other in others] == ["out_of_memory"] * (cause == "precision")
    if loss is with_a_kink:
        assert first["evidence"]["operation"]["pattern"] == "domain_edge"


@pytest.mark.parametrize("fault", [helpers.nan_weight, helpers.nan_gradient])
def test_a_rollback_fits_beside_large_weights(fault, device, memory):
    def run(loss):
        model = deep(512)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        options = {"precision": "fp32", "max_steps": 12, "workers": 0, "average_decay": 0.9}
        return fit(loss, None, model, optimizer, device=device, valid=Blobs(16), **options)

    clean = run(loss_fn)
    memory.limit(round(1.1 * memory.peak()))
    memory.restart()
    healed = run(on_calls({8}, fault))
    assert (healed.status, healed.weights_sha256) == ("healed", clean.weights_sha256)


def test_a_real_lack_of_memory_splits_the_batch(device, memory):
    def greedy(model, batch):
        ballast = torch.zeros(2**22 * len(batch[0]), dtype=torch.uint8, device=device)
        return loss_fn(model, batch) + ballast[0]

    fit(device=device, max_steps=2, workers=0)
    memory.limit(memory.peak() + 12 * 2**22)
    run = fit(greedy, device=device, max_steps=6, workers=0)
    assert (run.steps, run.incidents, run.quarantined) == (6, {"out_of_memory": 1}, 0)


@pytest.mark.only_on("sim", "cuda")
def test_a_snapshot_is_pinned_and_each_tensor_saves_alone(device):
    state = {
        "image": torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last),
        "column": torch.arange(12).view(3, 4).to(device)[:, 1],
        "flag": torch.tensor(True).to(device),
    }
    copied = nest.host_copy(state)
    torch.save(copied, "state.pt")
    for name, tensor in torch.load("state.pt").items():
        assert copied[name].is_pinned() and torch.equal(tensor, state[name].cpu())
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert copied["image"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.one_in(3)
@pytest.mark.only_on("sim")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_step_of_a_recipe_waits_for_the_device_once(recipe, monkeypatch):
    counts, manual_seed = [], sim.manual_seed
    monkeypatch.setattr(sim, "manual_seed", lambda s: (counts.append(sim.reads), manual_seed(s)))
    monkeypatch.setattr("harness.checks.first_steps.MAX_VALUES", 1)  # Or it reads 64 steps' data.
    options = "trainer.deterministic=false", "trainer.max_steps=14"
    train(*RECIPES[recipe], *options, device="sim")
    assert {after - before for before, after in itertools.pairwise(counts[3:14])} == {1}


@pytest.mark.further
@pytest.mark.only_on("sim")
def test_a_device_whose_copies_are_unsafe_gets_only_blocking_ones(monkeypatch):
    monkeypatch.setattr(transfers, "BLOCKING", ("cpu", "sim"))
    for recipe, options in RECIPES.items():
        train(*options, "trainer.max_steps=3", folder=recipe, device="sim")
    assert sim.uploads and not any(non_blocking for _, non_blocking, _ in sim.uploads)


class Noting(Blobs):
    """Its samples carry the id of the process that loaded them, as text."""

    def __getitem__(self, index):
        return *super().__getitem__(index), str(os.getpid())


@pytest.fixture
def four_cores(monkeypatch):
    if multiprocessing.get_all_start_methods()[0] != "fork":
        pytest.skip("`fit` starts workers by itself only where it can fork")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4))


def test_validation_keeps_its_workers_until_the_run_ends(device, four_cores):
    loaders = set()

    def metrics(model, batch):
        loaders.update(batch[2])
        return {}

    options = {"device": device, "max_steps": 8, "validate_every_steps": 2, "workers": 2}
    fit(valid=Noting(64), metrics_fn=metrics, **options)
    assert (len(loaders), multiprocessing.active_children()) == (2, [])


def test_workers_are_chosen_by_the_cores_and_change_nothing(device, four_cores):
    loaders = set()

    def loss(model, batch):
        loaders.update(batch[2])
        return loss_fn(model, batch)

    options = {"device": device, "precision": "fp32", "max_steps": 30}
    faulty = on_calls({20}, helpers.nan_weight, loss)
    run = fit(faulty, Noting(spoil={9: helpers.unreadable}), **options)
    assert len(loaders - {str(os.getpid())}) == 3
    alone = fit(data=Blobs(spoil={9: helpers.unreadable}), workers=0, **options)
    assert (run.weights_sha256, run.quarantined) == (alone.weights_sha256, 1)


@pytest.mark.parametrize("in_a_worker", [helpers.unreadable, lambda x, y: (x + 1, y)])
def test_data_that_workers_cannot_load_is_loaded_without(in_a_worker, device, four_cores, caplog):
    def spoil(x, y, trainer=os.getpid()):  # noqa: B008
        return (x, y) if os.getpid() == trainer else in_a_worker(x, y)

    options = {"device": device, "precision": "fp32", "max_steps": 5}
    run = fit(data=Blobs(spoil=dict.fromkeys(range(320), spoil)), **options)
    assert (run.status, run.weights_sha256) == ("completed", fit(**options).weights_sha256)
    assert "Loading without workers" in caplog.text


@pytest.mark.only_on("sim")
def test_the_next_batch_is_copied_from_pinned_memory_while_this_one_computes(monkeypatch):
    # However busy this machine is, the worker has the batch ready.
    monkeypatch.setattr("harness.data.workers.Workers.has_done", lambda self, job: True)
    ahead = []

    def loss(model, batch):
        ahead.append([pinned for stream, _, pinned in sim.uploads if stream])
        return loss_fn(model, batch)

    fit(loss, device="sim", workers=1, max_steps=5)
    assert ahead == [[True] * 2 * step for step in range(5)]
    assert len(sim.current_stream().waits_for) >= 4


@pytest.mark.only_on("sim")
def test_a_leak_on_the_device_is_named_with_its_line(device):
    kept = []

    def loss(model, batch):
        kept.append(torch.ones(2**18, device=batch[0].device))
        return loss_fn(model, batch)

    sim.cap = sim.allocated + 100 * 2**20
    with pytest.raises(harness.TrainingFailed, match="the device's memory has grown"):
        fit(loss, device=str(device), lr=1e-3, run_dir="run")
    (text,) = (
        each for each in helpers.summary_of("run")["warnings"] if each.endswith("[memory_growth]")
    )
    assert re.match(r"the device's memory grows by (1\.0 MB|10\d\d kB) a step", text)
    assert "`kept` holds" in text and f"{__file__}:{loss.__code__.co_firstlineno + 1}" in text
