import math

import numpy as np
import pytest
import torch.nn.functional as F

from benchmarks.intervals import CASES, Grouped, simulate
from harness.tasks.intervals import Spread
from harness.tasks.recipe import mean_of
from tests.helpers import Blobs, fit


def spread(values, groups=None, name="gap"):
    rows = [{name: float(value)} for value in values]
    for row, group in zip(rows, groups or (), strict=False):
        row["group"] = str(group)
    return Spread.of(rows, lambda own: {name: mean_of(own, name)}, Grouped(rows))


def test_intervals_by_speaker_cover_the_truth_and_equal_models_are_seldom_told_apart():
    covered, told_apart = simulate(*CASES["WER 6%, 10 speakers"], trials=300)
    assert 0.92 <= covered <= 0.98
    assert told_apart <= 0.08


@pytest.mark.parametrize("count", [60, 1000])
def test_the_interval_of_a_mean_is_the_textbooks(count):
    values = np.random.default_rng(0).normal(size=count)
    low, high = spread(values).intervals()["gap"]
    assert (low + high) / 2 == pytest.approx(values.mean())
    assert (high - low) / 2 == pytest.approx(2 * values.std() / math.sqrt(count), rel=0.12)


def test_copies_within_a_group_make_no_interval_narrower():
    values = np.random.default_rng(0).normal(size=12)
    copied = spread(np.repeat(values, 20), np.repeat(range(12), 20).tolist())
    assert copied.units == "12 groups"
    assert np.diff(copied.intervals()["gap"]) == pytest.approx(
        np.diff(spread(values).intervals()["gap"]), rel=0.1
    )
    assert spread(values, ["only"] * 12).units == "12 samples"


def test_a_share_stays_within_its_range_and_a_perfect_score_gets_no_interval():
    low, high = spread([1] * 29 + [0], name="hit").intervals()["hit"]
    assert 0 < low < 29 / 30 < high < 1
    assert spread([1] * 30).intervals() == spread([0.3]).intervals() == {}


def test_the_paired_test_sees_a_small_steady_gain_and_needs_the_same_samples():
    random = np.random.default_rng(0)
    values = random.normal(size=40)
    first, second = spread(values), spread(values + 0.05 + random.normal(0, 0.02, 40))
    gain = second.minus(first, "gap")
    assert 0.03 < gain.low < gain.value < gain.high < 0.07
    assert gain.p < 0.001
    assert first.minus(first, "gap").p == 1
    assert first.minus(spread(values[1:]), "gap") is None


def test_a_batchs_mean_gets_no_interval_and_a_value_for_each_sample_does():
    def hits(model, batch):
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float()}

    def mean_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    summary = fit(mean_loss, valid=Blobs(), metrics_fn=hits, max_steps=2, validate_first=True)
    assert list(summary.intervals) == ["accuracy"]
    assert summary.gain["loss"] == summary.start["loss"] - summary.metrics["loss"]
