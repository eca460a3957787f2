"""Healthy samples are never quarantined, whatever the loss does with them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from tests import helpers
from tests.healing.test_bad_samples import batch_at
from tests.helpers import Blobs, failure_of, fit, log_of, loss_fn, plain_mlp


def relabelled(label):
    return lambda x, y: (x, torch.tensor(label))


def contrastive(model, batch):
    points, labels = F.normalize(model(batch[0])), batch[1]
    others = ~torch.eye(len(labels), dtype=torch.bool)
    log_p = (points @ points.T).masked_fill(~others, -1e4).log_softmax(1)
    positives = (labels[:, None] == labels) & others
    return -((log_p * positives).sum(1) / positives.sum(1)).mean()


def dice(model, batch):
    guess, mask = model(batch[0])[:, 0].sigmoid(), batch[1] == 0
    return guess.mean() - (guess * mask).sum() / mask.sum()


def ranking(model, batch):
    scores, relevant = model(batch[0])[:, 0], batch[1] == 0
    return F.softplus(scores[~relevant] - scores[relevant][:, None]).mean()


def focal(model, batch):
    log_p = -F.cross_entropy(10 * model(batch[0]), batch[1], reduction="none")
    return -((1 - log_p.exp()) ** 0.5) * log_p


def triplets(model, batch):
    points, same = model(batch[0]), batch[1][:, None] == batch[1]
    distances = (points[:, None] - points).square().sum(2)
    excess = (distances[:, :, None] - distances[:, None] + 1)[same[:, :, None] & ~same[:, None]]
    return excess[excess > 0].mean()


def separable():
    data = Blobs()
    data.x = 0.2 * data.x + 3 * F.one_hot(data.y, 8)
    return data


IGNORED = Blobs(spoil={i: relabelled(-100) for i in range(320) if i % 3})
RARE = Blobs(spoil={i: relabelled(2 if i in (5, 77) else i % 2) for i in range(320)})


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("loss", "data", "size", "operation"),
    [
        (loss_fn, IGNORED, 4, "nll_loss_forward"),
        (
            loss_fn,
            Blobs(spoil={i: relabelled(-100) for i in range(0, 320, 9)}),
            1,
            "nll_loss_forward",
        ),
        (contrastive, RARE, 32, "div"),
        (dice, Blobs(), 6, "div"),
        (ranking, Blobs(), 6, "mean"),
    ],
)
def test_a_fault_of_the_batchs_make_up_costs_no_sample(loss, data, size, operation):
    run = fit(loss, data, plain_mlp(), lr=3e-3, batch_size=size, max_steps=50)
    assert (set(run.incidents), run.quarantined, run.lr_scale) == ({"bad_batch"}, 0, 1)
    assert log_of(run, "incidents")[0]["evidence"]["operation"]["operation"] == operation


def test_a_broken_sample_is_still_found_under_a_coupled_loss():
    data = Blobs(spoil=RARE.spoil | {9: lambda x, y: (x * math.nan, y % 2)})
    run = fit(contrastive, data, plain_mlp(), batch_size=32, max_steps=20)
    assert [row["id"] for row in log_of(run, "quarantine")] == [9]


def test_a_frequent_bad_batch_earns_a_warning_with_the_cure():
    run = fit(data=IGNORED, model=plain_mlp(), lr=3e-3, batch_size=3, max_steps=60)
    assert run.incidents["bad_batch"] > 10
    assert "count.clamp(min=1)" in run.warnings[0]


def test_a_last_batch_of_one_is_passed_over():
    model, loader = helpers.make_model(), torch.utils.data.DataLoader(Blobs(33), 16)
    optimizer = torch.optim.Adam(model.parameters())
    with harness.Guard(model, optimizer, loss_fn, loader, run_dir="run", quiet=True) as guard:
        assert len([*guard, *guard]) == 6
    assert (guard.summary.incidents, guard.summary.quarantined) == ({"bad_batch": 2}, 0)


@pytest.mark.further
@pytest.mark.parametrize("pretrained", [False, True])
def test_a_sample_that_is_learned_perfectly_is_healthy(pretrained):
    model = plain_mlp()
    if pretrained:  # Then it fails with the first weights too.
        fit(data=separable(), model=model, max_steps=14)
    try:
        fit(focal, separable(), model, max_steps=40, run_dir="run")
    except harness.TrainingFailed as failure:
        assert "Operation: pow" in (failure.postmortem / "report.md").read_text()
    incidents = log_of("run", "incidents")
    assert log_of("run", "quarantine") == []
    assert {i["cause"] for i in incidents} - {"unhealable"} == {"fragile_op"}
    assert "log_p.exp()" in incidents[0]["evidence"]["operation"]["source"]


@pytest.mark.further
def test_a_model_too_good_for_its_loss_gets_no_lower_rate_and_stops_once_most_data_is_lost():
    report, manifest = failure_of(triplets, separable(), plain_mlp(), max_steps=200)
    assert (manifest["cause"], manifest["suspects"]) == ("bad_batch", [])
    assert "steps' data is lost" in report
    assert "mean over no elements" in report
    assert {i["cause"] for i in manifest["incidents"]} == {"bad_batch"}


@pytest.mark.parametrize("step", [0, 7])
@pytest.mark.parametrize(
    "fault", [helpers.nan_input, helpers.bad_label, relabelled(4), lambda x, y: (x, -y - 1)]
)
def test_a_nan_input_or_an_impossible_label_costs_at_most_three_passes(fault, step):
    calls, bad = helpers.unseen([]), batch_at(step)[5]

    def counted(model, batch):
        calls().append(1)
        return loss_fn(model, batch)

    run = fit(counted, Blobs(spoil={bad: fault}), max_steps=15)
    assert [row["id"] for row in log_of(run, "quarantine")] == [bad]
    assert len(calls()) - run.steps == run.extra_steps <= 3
    assert "operation" in log_of(run, "incidents")[0]["evidence"]


def test_a_nan_that_the_model_masks_convicts_no_one():
    def masking(model, batch):
        return loss_fn(model, (batch[0].nan_to_num(), batch[1]))

    data = Blobs(spoil=dict.fromkeys(batch_at(7)[:2], helpers.nan_input))
    run = fit(helpers.on_calls({7}, lambda *step: masking(*step) * math.nan, masking), data)
    assert (run.incidents, run.quarantined) == ({"transient": 1}, 0)


def test_a_change_of_scale_in_all_the_data_makes_no_outliers():
    louder = dict.fromkeys(range(800, 1600), lambda x, y: (100 * x, y))
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))
    run = fit(data=Blobs(1600, louder), model=model, shuffle=False, max_steps=100)
    assert (run.quarantined, run.lr_scale) == (0, 1)


def test_nan_that_marks_a_missing_label_convicts_no_one():
    def masked(model, batch):
        known = ~batch[1].isnan()
        return F.mse_loss(model(batch[0])[:, 0][known], batch[1][known])

    data = [(x, x[0] if i % 10 < 3 else x[0] * math.nan) for i, x in enumerate(Blobs().x)]
    run = fit(masked, data, plain_mlp(), batch_size=4, max_steps=60)
    assert (set(run.incidents), run.quarantined) == ({"bad_batch"}, 0)


@pytest.mark.parametrize("start", [3, 5, 9])
def test_a_burst_of_errors_convicts_no_sample_with_a_rare_label(start):
    data = list(zip(Blobs().x, torch.arange(320) % 100, strict=True))
    glitch = helpers.on_calls(range(start, start + 3), helpers.raising(RuntimeError("cuDNN error")))
    run = fit(glitch, data, nn.Linear(8, 100), batch_size=8, max_steps=15)
    assert (set(run.incidents), run.quarantined) == ({"transient"}, 0)


@pytest.mark.further
def test_a_check_that_a_well_trained_model_fails_is_no_divergence():
    def loss(model, batch):
        value = loss_fn(model, batch)
        torch.distributions.Normal(0, F.relu(value - 0.02))  # It refuses a scale of zero.
        return value

    report, manifest = failure_of(loss, separable(), plain_mlp(), max_steps=200)
    assert {i["cause"] for i in manifest["incidents"]} == {manifest["cause"]} == {"fragile_op"}
    assert "Normal(0" in report


def test_a_term_that_is_nan_and_has_no_gradient_costs_no_step():
    def loss(model, batch):
        return loss_fn(model, batch) + torch.zeros(0).mean()

    run = fit(loss, quiet=False, max_steps=30)
    assert (run.incidents, run.weights_sha256) == ({}, fit(max_steps=30).weights_sha256)
    assert "In 30 of 30 steps" in run.warnings[0]


@pytest.mark.parametrize("layer", ["outputs of the model", "rows of the embedding"])
def test_a_layer_that_is_too_small_for_a_class_is_a_bug_and_no_bad_data(layer):
    table = torch.nn.Embedding(4, 1)

    def loss(model, batch):
        looked_up = table(batch[1]).sum() if "embedding" in layer else 0
        return loss_fn(model, batch) + 0 * looked_up

    fifth_class = dict.fromkeys(range(0, 320, 20), lambda x, y: (x, 0 * y + 4))
    report, manifest = helpers.failure_of(loss, Blobs(spoil=fifth_class))
    assert (manifest["cause"], manifest["suspects"]) == ("bug", [])
    assert f"The index 4 lies just beyond the 4 {layer}" in report


def test_a_few_labels_just_beyond_the_classes_still_heal():
    run = fit(data=Blobs(spoil=dict.fromkeys([5, 99, 200], lambda x, y: (x, 0 * y + 4))))
    assert (run.status, run.quarantined) == ("healed", 3)
