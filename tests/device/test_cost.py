"""What a healthy step costs on a device, and that what saves the waits does no harm."""

import copy
import itertools
import os
import sys
import types

import pytest
import torch
from torch import nn

import harness
from benchmarks import calls
from harness.config import OptimConfig
from harness.loops.function_io import CUDA_GRAPHS
from harness.numerics import muon
from harness.numerics.optimizers import make_optimizer
from harness.state.generators import RandomState
from harness.tensors import nest
from harness.tensors.checksums import JointChecksums
from tests.device.simulated import sim
from tests.helpers import Blobs, loss_fn, make_model, nan_weight, on_calls

pytestmark = pytest.mark.only_on("sim")


def convolutions(depth):
    layers = [nn.Conv2d(3, 4, 11, 11)]
    for _ in range(depth):
        layers += [nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 4))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("way", calls.WAYS)
def test_a_healthy_step_adds_few_waits_and_calls_however_deep_the_model(way):
    waits = 2 if "Guard" in way or "protect" in way else 1  # Those check the new weights too.
    plain, ours = (calls.count(way, convolutions(14), is_healed) for is_healed in (False, True))
    assert {b - a for a, b in zip(plain.waits, ours.waits, strict=True)} == {waits}
    assert ours.mean_calls - plain.mean_calls <= 25


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("recipe", "most"), [("vision", 72), ("ctc_speech", 72)])
def test_muon_makes_few_calls(recipe, most):
    assert calls.muon_calls(recipe) <= most


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("products", [0, 2**32])
def test_muon_makes_the_cpus_updates_from_stacks(precision, error, products, monkeypatch):
    monkeypatch.setattr(muon, "choose_precision", lambda *_: precision)
    monkeypatch.setattr(muon, "FREE_PRODUCTS", products)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(2, 40, 2), nn.Linear(9, 30), nn.Linear(30, 9)
    start = nn.Sequential(*layers, nn.Linear(5, 4)).to(memory_format=torch.channels_last)

    def moved(device):
        model, generator = copy.deepcopy(start).to(device), torch.Generator().manual_seed(0)
        optimizer = make_optimizer(OptimConfig("muon", 0.1, 0.1), model, 4)
        for step in range(3):
            for param in model.parameters():
                param.grad = torch.randn(param.shape, generator=generator).to(device)
            model[2].weight.grad = None if step == 1 else model[2].weight.grad
            optimizer.step()
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return [(new.cpu() - old).detach() for new, old in pairs]

    for ours, theirs in zip(moved("sim"), moved("cpu"), strict=True):
        assert (ours - theirs).norm() < error * theirs.norm()


def run(is_healed, between=None, loss=loss_fn, spoilt=(), steps=70, set_to_none=False):
    """Returns the weights, what `between` has kept, the returned losses, and the summary."""
    blobs, model, kept = Blobs(), make_model().to("sim"), {}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    batches = itertools.cycle(zip(blobs.x.split(16), blobs.y.split(16), strict=True))

    def train_step(x, y):
        optimizer.zero_grad(set_to_none)
        value = loss(model, (x, y))
        value.backward()
        optimizer.step()
        return value

    def loop(step):
        for number, (x, y) in zip(range(steps), batches, strict=False):
            x = x.index_fill(0, torch.tensor(3), torch.nan) if number in spoilt else x
            yield step(x.to("sim"), y.to("sim")).item()
            if between:
                with torch.no_grad():
                    between(number, model, optimizer, kept)

    train_step(blobs.x.to("sim"), blobs.y.to("sim"))  # As before a graph is captured.
    if not is_healed:
        losses = list(loop(train_step))
        return nest.host_copy([model.state_dict(), kept]), losses, None
    with harness.protect(train_step, run_dir="run", quiet=True) as step:
        losses = list(loop(step))
    assert spoilt or step.losses == losses
    return nest.host_copy([model.state_dict(), kept]), losses, step.summary


def pruning_through_data(step, model, optimizer, kept):
    if step == 30:
        model[0].weight.data[1, 2] = 0


def pruning(step, model, optimizer, kept):
    if step == 30:
        model[0].weight[1, 2] = 0


def replacing_the_values(step, model, optimizer, kept):
    if step == 30:
        model[0].weight.data = model[0].weight.data * 0.9


def swapping_and_putting_back(step, model, optimizer, kept):
    if step == 30:
        own = copy.deepcopy(model.state_dict())
        model[0].weight.zero_()
        model.load_state_dict(own)


def a_late_average(step, model, optimizer, kept):
    if step == 0:
        kept |= {name: weight.clone() for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters() if step >= 30 else ():
        kept[name].data.lerp_(weight, 0.1)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "between",
    [
        pruning_through_data,
        pruning,
        replacing_the_values,
        swapping_and_putting_back,
        a_late_average,
    ],
)
def test_a_rollback_keeps_what_a_loop_does_for_the_first_time_late_in_a_run(between):
    state, _, summary = run(True, between, on_calls({42}, nan_weight))
    assert summary.incidents == {"corrupt_state": 1}
    torch.testing.assert_close(state, run(False, between)[0])


@pytest.mark.parametrize(("set_to_none", "cause"), [(True, "bad_sample"), (False, "unknown")])
def test_no_replay_undoes_an_edit_that_is_noticed_only_in_a_failing_step(set_to_none, cause):
    """Gradients that were added to could be put back only by a replay, so no search is made."""
    seen = []

    def loss(model, batch):
        seen.append(model[0].weight[1, 2].item())
        return loss_fn(model, batch)

    _, _, summary = run(True, pruning_through_data, loss, [31], 32, set_to_none)
    assert (summary.incidents, seen[-1]) == ({cause: 1}, 0)


def test_a_weight_that_the_loop_breaks_unseen_is_healed():
    def between(step, model, optimizer, kept):
        if step == 30:
            model[0].weight.data[1, 2] = torch.nan

    state, _, summary = run(True, between)
    assert summary.incidents == {"corrupt_state": 1}
    torch.testing.assert_close(state, run(False)[0], rtol=0, atol=0)


def test_the_loop_never_gets_weights_that_an_update_has_broken():
    def break_once(optimizer, *_):
        if os.environ.pop("BREAKS", None):
            optimizer.param_groups[0]["params"][0].data[0, 0] = torch.nan

    def between(step, model, optimizer, kept):
        assert not nest.non_finite(model.state_dict())
        if step == 0:
            optimizer.register_step_post_hook(break_once)
        if step == 30:
            os.environ["BREAKS"] = "yes"

    assert run(True, between, steps=35)[2].incidents == {"corrupt_state": 1}


def test_healing_keeps_the_addresses_that_a_captured_graph_would_hold():
    addresses = set()

    def between(step, model, optimizer, kept):
        grads = [param.grad for param in model.parameters()]
        held = [model.state_dict(), grads, list(optimizer.state.values())]
        addresses.add(tuple(tensor.data_ptr() for _, tensor in nest.tensors(held) if tensor.ndim))

    _, _, summary = run(True, between, on_calls({90}, nan_weight), spoilt=[20], steps=90)
    assert (set(summary.incidents), len(addresses)) == ({"bad_sample", "corrupt_state"}, 1)


def test_an_output_that_the_next_call_overwrites_still_stands_in(monkeypatch):
    monkeypatch.setitem(sys.modules, CUDA_GRAPHS, types.ModuleType(CUDA_GRAPHS))
    model, static = nn.Linear(2, 1).to("sim"), torch.zeros((), device="sim")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hidden = itertools.repeat(static).__next__  # As a graph's memory, no search can reach it.

    def train_step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        output = hidden().copy_(loss.detach())
        loss.backward()
        optimizer.step()
        return output

    with harness.protect(train_step, run_dir="run", quiet=True) as step:
        good = [step(torch.ones(2, device="sim")).item() for _ in range(3)]
        assert step(torch.full((2,), torch.nan, device="sim")).item() == good[-1]


def test_a_generator_that_has_not_moved_is_not_set(monkeypatch):
    states = []
    monkeypatch.setattr(sim, "set_rng_state", states.append)
    with RandomState(torch.device("sim:0")).preserved():
        torch.rand(1)
    assert not states


def test_a_checksum_needs_no_room_for_a_copy(memory):
    checksums = JointChecksums([torch.randn(1000).to("sim") for _ in range(3)])
    (whole,) = checksums.take()
    memory.limit(memory.held() + 1000)
    assert checksums.take()[0].item() == whole.item()
