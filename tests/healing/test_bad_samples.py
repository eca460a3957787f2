import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import harness
from harness.data.sampler import BatchSampler
from harness.data.samples import DatasetSamples
from tests import helpers
from tests.helpers import Blobs, fit, log_of, loss_fn, make_model, on_calls

KINDS = [helpers.nan_input, helpers.bad_label, helpers.unreadable, helpers.wrong_shape]


def batch_at(step, size=320, batch=16):
    order = BatchSampler(DatasetSamples(range(size), None), batch, 1, seed=0)
    return [draw.sample for draw in order.layout(step)[0]]


def check(run, bad, clean_run):
    assert sorted(row["id"] for row in log_of(run, "quarantine")) == sorted(bad)
    assert (run.status, run.lr_scale) == ("healed", 1)
    told = clean_run(exclude=f"{run.run_dir}/quarantine.jsonl", heal=False)
    assert run.weights_sha256 == told.weights_sha256


@pytest.mark.further
@pytest.mark.parametrize("fault", [*KINDS, helpers.outlier])
def test_exactly_the_bad_samples_are_set_aside(fault):
    bad = [*batch_at(0)[:2], batch_at(7)[15], *batch_at(19)[3:6]]
    run = fit(data=Blobs(spoil=dict.fromkeys(bad, fault)))
    assert run.incidents == {"bad_sample": 3}
    check(run, bad, fit)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"accumulate": 2}, {"precision": "fp16"}])
def test_different_faults_in_one_batch(options):
    spoilt = dict(zip(batch_at(4)[::4], KINDS, strict=True))
    run = fit(data=Blobs(spoil=spoilt), max_steps=50, **options)
    check(run, spoilt, lambda **more: fit(max_steps=50, **options, **more))


def test_ragged_dict_batches():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def forward(self, frames, lengths):
            return self.net(frames.sum(1) / lengths[:, None])

    def collate(items):
        frames = [item["frames"] for item in items]
        inputs = pad_sequence(frames, True), torch.tensor([len(x) for x in frames])
        return {
            "in": inputs,
            "y": torch.stack([i["y"] for i in items]),
            "names": ["a"] * len(items),
        }

    def run(empty=(), **options):
        blobs = Blobs(100)
        data = [
            {"frames": blobs.x[i].expand(0 if i in empty else 1 + i % 5, 8), "y": blobs.y[i]}
            for i in range(100)
        ]

        def loss(model, batch):
            return F.cross_entropy(model(*batch["in"]), batch["y"], reduction="none")

        return fit(loss, data, Pooled(), collate_fn=collate, max_steps=30, **options)

    healed = run(empty=(3, 50, 99))
    check(healed, (3, 50, 99), run)
    finding = log_of(healed, "incidents")[0]["evidence"]["operation"]
    assert "/ lengths" in finding["source"]


def test_an_outlier_in_the_last_steps_leaves_evaluation_intact():
    bad = batch_at(118, size=2000)[0]
    options = {"valid": Blobs(200, seed=1), "metrics_fn": helpers.accuracy}
    healed, unhealed = (
        fit(data=Blobs(2000, {bad: helpers.outlier}), heal=heal, **options)
        for heal in (True, False)
    )
    assert healed.metrics["accuracy"] > 0.75 > 0.4 > unhealed.metrics["accuracy"]
    assert "running variance" in unhealed.warnings[0]


@pytest.mark.further
def test_the_cost_of_bad_samples_does_not_use_up_the_trials():
    def blow_up(model, batch):
        model[0].weight.data *= 1000
        return loss_fn(model, batch)

    data = Blobs(640, dict.fromkeys(range(0, 640, 12), helpers.outlier))
    model = make_model()
    clock = model[1].num_batches_tracked
    struck = helpers.unseen(iter([True]))

    def loss(model, batch):
        return (blow_up if clock == 200 and next(struck(), False) else loss_fn)(model, batch)

    run = fit(loss, data, model, max_steps=300)
    assert run.extra_steps > 300
    assert run.incidents["corrupt_state"] == 1


@pytest.mark.further
@pytest.mark.parametrize("call", range(11, 19))
def test_corruption_at_any_point_of_a_search_misleads_no_verdict(call):
    bad = batch_at(10)[5]
    run = fit(on_calls({call}, helpers.nan_weight), Blobs(spoil={bad: helpers.nan_input}))
    assert set(run.incidents) <= {"bad_sample", "corrupt_state"}
    check(run, [bad], fit)


def test_a_high_finite_loss_convicts_no_one():
    def loud(model, batch):
        return loss_fn(model, batch) * 1000

    assert fit(on_calls({40, 90}, loud)).status == "completed"


def test_a_load_that_fails_once_is_no_bad_sample():
    attempts = iter([True])

    def flaky(x, y):
        return helpers.unreadable(x, y) if next(attempts, False) else (x, y)

    run = fit(data=Blobs(spoil={9: flaky}))
    assert (run.incidents, run.weights_sha256) == ({"transient": 1}, fit().weights_sha256)


@pytest.mark.further
def test_a_storage_outage_is_waited_out():
    loads = iter(range(10**6))

    def away(x, y):
        return helpers.unreadable(x, y) if 500 <= next(loads) < 532 else (x, y)

    run = fit(data=Blobs(spoil=dict.fromkeys(range(320), away)))
    assert (run.quarantined, run.weights_sha256) == (0, fit().weights_sha256)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("size", "bad"), [(320, range(0, 190, 19)), (32, [3])])
def test_outliers_in_every_batch_are_found_from_the_first_step(size, bad):
    run = fit(data=Blobs(size, dict.fromkeys(bad, helpers.outlier)), batch_size=64, max_steps=20)
    assert sorted(row["id"] for row in log_of(run, "quarantine")) == list(bad)


@pytest.mark.further
def test_a_sample_too_large_for_memory_is_set_aside_without_splitting_later_batches():
    def hungry(model, batch):
        if batch[0].max() > 1e5:
            raise torch.OutOfMemoryError
        return loss_fn(model, batch)

    run = fit(hungry, Blobs(spoil={9: helpers.outlier}))
    assert run.incidents == {"out_of_memory": 1}
    check(run, [9], fit)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("size", [2, 3])
def test_tiny_batches_survive_losing_samples(size):
    bad = batch_at(5, 60, size)[:2] + batch_at(9, 60, size)[:1] + batch_at(12, 60, size)[:1]
    run = fit(data=Blobs(60, dict.fromkeys(bad, helpers.nan_input)), batch_size=size, max_steps=120)
    assert sorted(row["id"] for row in log_of(run, "quarantine")) == sorted(bad)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fault", [helpers.nan_input, helpers.unreadable])
def test_a_systematic_fault_stops_the_run_and_says_what_the_samples_share(fault):
    with pytest.raises(harness.TrainingFailed, match=r"systematic.*All fail like.*(NaN|truncated)"):
        fit(data=Blobs(spoil=dict.fromkeys(range(0, 320, 3), fault)))


def kinked_at(calls):
    """sqrt(0) for the batch's first sample, at the weights of the given calls."""
    count, kink = helpers.unseen(itertools.count()), helpers.unseen([math.inf])

    def loss(model, batch):
        values = batch[0].sum(1) + model[0].weight.sum()
        if next(count()) in calls:
            kink()[0] = values[0].item()
        distances = (values - kink()[0]).clamp(-1, 1)
        return loss_fn(model, batch) + 0 * distances.square().sqrt().sum()

    return loss


def test_a_fragile_operation_costs_one_sample_one_step_and_is_named():
    run = fit(kinked_at({45}))
    (incident,) = log_of(run, "incidents")
    assert (incident["cause"], run.quarantined, run.lr_scale) == ("fragile_op", 0, 1)
    assert incident["evidence"]["samples"] == batch_at(45)[:1]
    assert incident["evidence"]["operation"]["operation"] == "sqrt"


def test_a_frequently_fragile_operation_stops_the_run():
    with pytest.raises(harness.TrainingFailed, match="max_fragile_steps=1"):
        fit(kinked_at({20, 60}), heal={"max_fragile_steps": 1})


def test_the_console_says_it_in_one_line_and_sums_up_repeats(capsys):
    bad = [batch_at(step)[0] for step in range(2, 11)]
    fit(data=Blobs(spoil=dict.fromkeys(bad, helpers.nan_input)), quiet=False, max_steps=20)
    out = capsys.readouterr().out
    assert f"step 2: NaN loss from 1 sample (index {bad[0]}). Set aside; LR unchanged.\n" in out
    assert out.count("Set aside;") == 5
    assert "8 bad_sample incidents so far" in out
