"""`fit`, `Guard` and `protect` on the device."""

import itertools
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import harness
from harness.tensors import nest
from tests import helpers
from tests.device.simulated import sim
from tests.helpers import Blobs, log_of, loss_fn, make_model, on_calls

FAULTS = {
    "nan_weight": "corrupt_state",
    "nan_gradient": "transient",
    "nan_loss": "transient",
}


@pytest.fixture
def fit(device):
    def on_the_device(*arguments, **options):
        defaults = {"device": device, "precision": "fp32", "max_steps": 40, "workers": 0}
        return helpers.fit(*arguments, **defaults | options)

    return on_the_device


def own_loop(entry, device, loss=loss_fn, spoilt=(), steps=40, **options):
    """With `entry` None, the same loop without the harness. Returns the weights and the summary."""
    blobs, model = Blobs(), make_model().to(device)
    blobs.x[list(spoilt), 3] = float("nan")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    loader = DataLoader(TensorDataset(blobs.x, blobs.y), 16, generator=torch.Generator())
    options = {"run_dir": tempfile.mkdtemp(dir="."), "quiet": True} | options

    def step(x, y):
        optimizer.zero_grad()
        (value := loss(model, (x, y))).backward()
        optimizer.step()
        return value

    def batches(start=0):
        every = itertools.islice(itertools.cycle(loader), start, steps)
        return ((x.to(device), y.to(device)) for x, y in every)

    if entry == "Guard":
        with harness.Guard(model, optimizer, loss, loader, clip=None, **options) as run:
            for _ in range(run.epoch, steps // len(loader)):
                list(run)
    elif entry == "protect":
        with harness.protect(step, model, optimizer, **options) as run:
            for batch in batches(run.steps):
                run(*batch)
    else:
        for batch in batches():
            step(*batch)
    return nest.host_copy(model.state_dict()), entry and run.summary


@pytest.mark.one_in(3)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fault", ["nan_weight", "nan_loss"])
def test_a_replay_draws_the_same_dropout_in_every_precision(precision, fault, fit):
    clean = fit(precision=precision)
    healed = fit(on_calls({31}, getattr(helpers, fault)), precision=precision)
    assert log_of(clean, "metrics")[-1]["loss"] < 1
    assert (healed.incidents, healed.weights_sha256) == ({FAULTS[fault]: 1}, clean.weights_sha256)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("entry", ["Guard", "protect"])
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_an_own_loop_ends_with_the_weights_of_the_plain_one(entry, fault, device):
    loss = on_calls({31}, getattr(helpers, fault)) if fault else loss_fn
    weights, summary = own_loop(entry, device, loss)
    assert (list(summary.incidents), summary.notes) == ([FAULTS[fault]] if fault else [], [])
    torch.testing.assert_close(weights, own_loop(None, device)[0], rtol=0, atol=0)


@pytest.mark.further
@pytest.mark.parametrize("entry", ["Guard", "protect"])
def test_an_own_loop_finds_a_bad_sample_and_resumes(entry, device):
    whole, summary = own_loop(entry, device, spoilt=[200])
    assert set(summary.incidents) == {"bad_sample"}
    own_loop(entry, device, spoilt=[200], steps=20, run_dir="run")
    resumed, _ = own_loop(entry, device, spoilt=[200], run_dir="run", resume=True)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.further
def test_a_rate_that_is_far_too_high_is_cut(fit):
    assert fit(lr=30, max_steps=60).lr_scale < 0.1


def test_validation_and_the_checks_for_mistakes_run_there(fit):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).softmax(1), batch[1])

    run = fit(loss, valid=Blobs(64), metrics_fn=helpers.accuracy, max_steps=70)
    assert run.metrics["accuracy"] > 0.6
    assert ([text.split()[-1] for text in run.warnings], run.notes) == (["[loss_input]"], [])


def test_all_that_the_optimizer_holds_is_moved(fit, device):
    model, bias = make_model(), nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.Adagrad([*model.parameters(), bias], 0.1)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]) + bias, batch[1])

    assert fit(loss, model=model, optimizer=optimizer).status == "completed"
    assert {state["sum"].device.type for state in optimizer.state.values()} == {device}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Linear(1, 8), nn.GRU(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        self.states = self.gru(self.embed(x.T[:, :, None]))[0]
        return self.out(self.states[-1])


@pytest.mark.only_on("sim", "cuda")
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.float32), ("fp16", torch.half)])
def test_a_recurrent_layer_runs_in_fp16_only_with_a_loss_scale(precision, dtype, fit, device):
    fit(model=(model := Recurrent()), precision=precision, max_steps=3)
    assert model.states.dtype == dtype

    _, task = helpers.built(*helpers.TINY_SPEECH)
    layer = task.model.layers[0].to(device)
    with torch.autocast(device, {"bf16": torch.bfloat16, "fp16": torch.half}[precision]):
        assert layer(torch.ones(2, 5, 16, device=device), torch.tensor([5, 3])).dtype == dtype


def test_ctc_loss_gives_the_cpus_values_and_gradients(device):
    def computed(on):
        logits = torch.randn(9, 3, 5, generator=torch.Generator().manual_seed(0)).to(on)
        others = [[1, 2, 2], [3, 3, 3], [4, 0, 0]], [9, 4, 6], [3, 3, 1]
        others = [torch.tensor(each).to(on) for each in others]
        loss = harness.ctc_loss(logits.requires_grad_(), *others, infeasible="drop")
        return nest.host_copy([loss, *torch.autograd.grad(loss, logits)])

    torch.testing.assert_close(computed(device), computed("cpu"), rtol=1e-3, atol=1e-3)


@pytest.mark.only_on("sim")
def test_ctc_loss_waits_once_for_lengths_on_the_device_and_never_for_others():
    logits, lengths = torch.ones(9, 2, 5, device="sim"), torch.tensor([[9, 6], [2, 1]])
    for on, waits in (("cpu", 0), ("sim", 1)):
        others = [t.to(on) for t in (torch.tensor([1, 2, 3]), *lengths)]
        reads = sim.reads
        harness.ctc_loss(logits, *others)
        assert sim.reads - reads == waits


def test_deterministic_kernels_are_required_until_one_is_missing(fit):
    modes = []

    def loss(model, batch):
        modes.append(torch.get_deterministic_debug_mode())
        if len(modes) > 3:
            torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))  # It has none, on any device.
        return loss_fn(model, batch)

    with pytest.warns(UserWarning, match="deterministic"):
        run = fit(loss, deterministic=True, max_steps=6)
    assert (modes, torch.get_deterministic_debug_mode()) == ([2] * 4 + [1] * 3, 0)
    assert (run.status, run.weights_sha256) == ("completed", fit(max_steps=6).weights_sha256)
    assert run.warnings[0].startswith("put_ has no deterministic kernel")
