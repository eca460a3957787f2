"""Clipping, schedules, accumulation, averaging and precision, seen through whole steps."""

import copy
import itertools

import pytest
import torch
from torch import nn

from harness.checks.inspector import WINDOW_STEPS
from harness.config import ClipConfig, OptimConfig, ScheduleConfig
from harness.numerics.clipping import Clipper
from harness.numerics.muon import orthogonalise
from harness.numerics.optimizers import make_optimizer
from harness.numerics.precision import GROWTH_INTERVAL_STEPS, LossScale
from harness.numerics.schedule import make_schedule
from harness.step.stats import LAYERS_EVERY_STEPS, ModelStats
from tests.helpers import Blobs, fit, log_of, loss_fn, make_model, nan_weight, on_calls, outlier
from tests.numerics.reads import DeviceReads


def descend(steps=1, **options):
    """SGD at LR 1 from zero, on a loss whose gradient is always (3, 4)."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = [torch.tensor([3.0, 4.0])] * 16
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    fit(lambda m, x: m(x), data, model, optimizer, max_steps=steps, **options)
    return (-model.weight[0]).tolist()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("clip", "update"),
    [(None, [3, 4]), (1.0, [0.6, 0.8]), (10, [3, 4]), ({"mode": "value", "limit": 3.5}, [3, 3.5])],
)
def test_gradients_are_unscaled_and_then_clipped(precision, clip, update):
    assert descend(clip=clip, precision=precision) == pytest.approx(update, rel=1e-5)


def test_adaptive_clipping_follows_recent_norms():
    clipper = Clipper(ClipConfig("adaptive", quantile=0.5))
    assert not any(clipper.clip([torch.tensor([n])], n, n) for n in map(float, range(1, 11)))
    grad = torch.tensor([100.0])
    assert clipper.clip([grad], 100.0, 100.0)
    assert grad.item() == pytest.approx(6)


@pytest.mark.parametrize(
    ("name", "factors"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.75, 0]), ("cosine", [1, 0.85355, 0])],
)
def test_schedules(name, factors):
    schedule = make_schedule(ScheduleConfig(name, warmup_steps=4), 24)
    assert list(map(schedule, (0, 3, 4, 9, 24))) == pytest.approx([0.25, 1, *factors], abs=1e-5)
    floored = make_schedule(ScheduleConfig(name, final_factor=0.1), 24)
    assert (floored(0), floored(24)) == (1, 1 if name == "constant" else 0.1)


def test_the_average_is_what_a_run_returns():
    # The weights are 1 and 2 gradients away. The decay starts at 1/10 and 2/11.
    expected = 2 / 11 * 0.9 + 9 / 11 * 2
    assert descend(2, clip=None, average_decay=0.99) == pytest.approx([3 * expected, 4 * expected])


def test_accumulation_equals_a_larger_batch_also_when_the_last_is_short():
    weights = []
    for batch_size, accumulate in ((96, 1), (24, 4)):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        fit(model=model, batch_size=batch_size, accumulate=accumulate, max_steps=8)
        weights.append(model.weight)
    torch.testing.assert_close(*weights)


def test_the_loss_scale_grows_and_has_a_floor():
    scale = LossScale(floor=4, value=8)
    scale.lower_to(1)
    for _ in range(GROWTH_INTERVAL_STEPS):
        assert scale.value == 4
        scale.count_clean_step()
    assert scale.value == 8


def test_fp16_overflow_is_routine_and_the_same_without_healing():
    on, off = (
        fit(lambda m, b: 100 * loss_fn(m, b), precision="fp16", max_steps=30, heal=heal)
        for heal in (True, False)
    )
    assert (on.status, on.incidents, on.extra_steps) == ("completed", {}, 0)
    assert on.overflows > 0
    assert on.weights_sha256 == off.weights_sha256
    assert 1 <= log_of(on, "metrics")[-1]["loss_scale"] < 2**16


@pytest.mark.parametrize("rank", [1, 5, 64])
def test_muons_shortcut_for_wide_matrices_gives_the_plain_iterations_result(rank):
    torch.manual_seed(0)
    matrix = torch.randn(64, rank) @ torch.randn(rank, 256)
    plain = orthogonalise(matrix.double())
    assert (orthogonalise(matrix) - plain).norm() < 2e-3 * plain.norm()


def test_muon_makes_updates_orthogonal_and_leaves_the_head_to_adamw():
    model = make_model()
    twin, optimizer = copy.deepcopy(model), make_optimizer(OptimConfig("muon", 0.1, 0), model, 4)
    adamw = torch.optim.AdamW(twin.parameters(), 0.1, (0.9, 0.98), weight_decay=0)
    before = model[0].weight.detach().clone()
    for param, same in zip(model.parameters(), twin.parameters(), strict=True):
        param.grad = same.grad = torch.randn_like(param)
    assert optimizer.step(torch.is_grad_enabled)  # The closure, as other trainers pass one.
    adamw.step()
    torch.testing.assert_close(model[-1].weight, twin[-1].weight)
    singular = torch.linalg.svdvals(before - model[0].weight) / (0.1 * 0.2 * 16**0.5)
    assert 0.6 < singular.min() < singular.max() < 1.25


def test_a_healthy_step_reads_the_device_once():
    reads, at_each_step = DeviceReads(), []

    def loss(model, batch):
        at_each_step.append(reads.count)
        return {"loss": loss_fn(model, batch), "other": model[0].weight.sum()}

    model = make_model()
    with reads.watching(model):
        fit(loss, model=model, max_steps=95, average_decay=0.9, clip="adaptive")
    later = at_each_step[WINDOW_STEPS + 1 :]  # The checks for mistakes read in the first steps too.
    assert {after - before for before, after in itertools.pairwise(later)} == {1}


@pytest.mark.further
def test_a_compiled_model_heals_and_is_traced():
    def rooted(model, batch):
        return loss_fn(model, batch) * batch[0].abs().clamp(max=9).neg().add(8).sqrt().mean()

    data, model = Blobs(spoil={7: outlier}), torch.nn.Sequential(torch.nn.Linear(8, 4))
    start = copy.deepcopy(model)
    healed = fit(on_calls({60}, nan_weight, rooted), data, model, compile=True)
    assert healed.incidents == {"bad_sample": 1, "corrupt_state": 1}
    assert "sqrt" in log_of(healed, "incidents")[0]["evidence"]["operation"]["operation"]
    assert healed.weights_sha256 == fit(rooted, data, start, compile=True).weights_sha256
    assert "forward" not in vars(model)


@pytest.mark.parametrize("width", [4, 1024])
def test_a_layers_update_is_measured_against_its_weights(width):
    layer = nn.Linear(width, width)
    layer.weight.grad, stats = torch.ones(width, width), ModelStats(layer)
    with stats.watching_update(LAYERS_EVERY_STEPS - 1):
        layer.weight.data *= 1.1
    gradient, weights, update = map(float, stats.layer_sizes(LAYERS_EVERY_STEPS))
    assert (gradient, update / weights) == pytest.approx((width, 0.1), rel=1e-3)
