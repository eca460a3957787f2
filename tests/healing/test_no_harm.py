"""Odd data, a step's own handling of NaN and a false alarm all leave a run as it would be."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import harness
from harness.healing.incidents import IncidentLog
from harness.state.parts import weights_sha256
from harness.step.symptoms import Kind
from tests.helpers import Blobs, bad_label, fit, log_of, loss_fn, nan_input, outlier, plain_mlp
from tests.integrations.loops import once, unprotected
from tests.integrations.patterns import batches, descend


def normalised_first(inputs=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, 5))


def assert_unchanged(data, model=normalised_first, **options):
    on, off = (fit(data=data, model=model(), heal=heal, **options) for heal in (True, False))
    assert (on.incidents, on.left_out, on.weights_sha256) == ({}, [], off.weights_sha256)
    return on


def test_a_rare_class_that_a_large_value_marks_stays():
    def marked(x, y):
        return x.index_fill(0, torch.tensor(0), 400), torch.tensor(4)

    run = assert_unchanged(Blobs(spoil=dict.fromkeys((60, 250), marked)), shuffle=False)
    assert run.extra_steps


def test_an_outlier_stays_unless_its_statistics_spoil_the_other_samples():
    def in_an_unused_column(x, y):
        return x.index_fill(0, torch.tensor(7), 1e4), y

    options = {"shuffle": False, "max_steps": 60}
    assert assert_unchanged(Blobs(960, {900: in_an_unused_column}), **options).extra_steps
    assert fit(data=Blobs(960, {900: outlier}), **options).quarantined == 1


def test_a_class_that_comes_in_one_block_is_no_bad_stretch():
    """It looks like another class, so it cannot be learned without some cost to that."""
    data = Blobs(3200)
    data.x[1600:1728] = data.x[0:512:4] + 0.3
    data.y[1600:1728] = 4

    def model():
        return normalised_first()[1:]

    run = assert_unchanged(data, model, shuffle=False, max_steps=200)
    assert "The data changes at step 100" in run.warnings[0]


def skipping(protect, spoil, lr=1e-2):
    torch.manual_seed(0)
    model = plain_mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr)

    def train_step(x, y):
        loss = F.cross_entropy(model(x), y)
        return descend(optimizer, loss) if loss.isfinite() else loss

    with protect(train_step, quiet=True) as step:
        for number, (x, y) in enumerate(batches()):
            step(x * spoil(number, model), y)
    return weights_sha256(model), step.summary


@pytest.mark.parametrize("steps", [range(0, 70, 3), range(20, 45)])
def test_a_step_that_passes_over_its_own_nan_is_left_to_it(steps):
    def spoil(number, model):
        return math.nan if number in steps else 1

    weights, summary = skipping(harness.protect, spoil)
    assert (weights, summary.incidents) == (skipping(unprotected, spoil)[0], {})
    assert f"In {len(steps)} of 70 steps" in summary.warnings[0]


def test_a_step_that_passes_over_every_batch_gets_its_weights_back():
    model, strikes = plain_mlp(), once(30)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def train_step(x, y, number):
        loss = F.cross_entropy(model(x), y)
        if loss.isfinite():
            descend(optimizer, loss)
        if strikes(number):
            for layer in model[0], model[2]:
                layer.weight.data.mul_(1e25)
        return loss

    with harness.protect(train_step, quiet=True) as step:
        for number, batch in enumerate(batches()):
            loss = step(*batch, number)
    assert step.summary.incidents == {"corrupt_state": 1} and loss < 1


@pytest.mark.parametrize("share", [0.02, 0.3, 1])
@pytest.mark.parametrize("way", ["fit", "protect"])
def test_targets_that_are_masked_after_the_loss_are_a_bug(way, share):
    model, x = plain_mlp(), torch.randn(160, 8)
    y = x[:, :4].clone()
    y[20:, 0] = y[20:, 0].where(torch.arange(140) % round(1 / share) > 0, math.nan)
    optimizer = torch.optim.Adam(model.parameters())

    def late(model, batch):
        errors = F.mse_loss(model(batch[0]), batch[1], reduction="none")
        return errors[batch[1].isfinite()].mean()

    with pytest.raises(harness.TrainingFailed, match=r"mse_loss .*Mask them before it"):
        if way == "fit":
            fit(late, TensorDataset(x, y), model, optimizer, run_dir="run", shuffle=False)
        with harness.protect(lambda *b: descend(optimizer, late(model, b)), run_dir="run") as step:
            for batch in zip(x.split(16), y.split(16), strict=True):
                step(*batch)
    assert log_of("run", "quarantine") == []


def test_a_loss_that_drops_its_own_nan_rows_still_has_bad_samples():
    def finite_rows(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return losses[losses.isfinite()].mean()

    assert fit(finite_rows, Blobs(spoil={9: nan_input}), plain_mlp()).quarantined == 1


def test_a_run_ends_by_saying_what_the_data_that_it_left_out_has_in_common(capsys):
    run = fit(data=Blobs(spoil=dict.fromkeys((2, 6, 90), nan_input)), quiet=False)
    (line,) = run.left_out
    assert line.startswith("3 samples") and line.endswith("All have the label 2.")
    assert "holds NaN" in line and "Left out" in capsys.readouterr().out
    (line,) = fit(data=Blobs(spoil={2: nan_input, 7: bad_label})).left_out
    assert "1 of them" in line and "All have" not in line


def test_targets_that_get_noisier_cost_few_extra_steps():
    torch.manual_seed(1)
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def train_step(x, y):
        return descend(optimizer, F.mse_loss(model(x), y))

    with harness.protect(train_step, quiet=True) as step:
        for number, x in enumerate(torch.randn(260, 64, 8)):
            step(x, x[:, :1] + (1 + number / 80) * torch.randn(64, 1))
    assert step.summary.incidents == {} and 0 < step.summary.extra_steps < 130


def test_a_false_alarm_raises_its_threshold_only_for_a_while():
    log = IncidentLog()
    log.mute(Kind.SPIKE, 100, factor=2)
    log.mute(Kind.SPIKE, 150, factor=2)
    assert [log.tolerance_at(step) for step in (299, 300)] == [{"loss_spike": 4}, {}]


def test_a_model_that_began_well_has_not_learned_too_little():
    model = plain_mlp()
    fit(model=model, max_steps=300)
    for seed in range(3):
        assert fit(model=model, lr=1e-6, max_steps=40, seed=seed).warnings == []


def test_a_broken_weight_is_not_blamed_on_the_lr_because_of_a_harmless_alarm():
    torch.manual_seed(0)
    model, strikes = plain_mlp(), once(95)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def train_step(x, y, number):
        loss = descend(optimizer, loss_fn(model, (x, y)) + max(0, number - 55) / 10)
        if strikes(number):
            model[0].weight.data.fill_(math.nan)
        return loss

    with harness.protect(train_step, quiet=True, run_dir="run") as step:
        for number, batch in enumerate(batches(100)):
            step(*batch, number)
    (incident,) = log_of("run", "incidents")
    assert (incident["cause"], len(incident["evidence"]["tried"])) == ("corrupt_state", 1)


def test_a_loop_that_blows_its_weights_up_between_steps_is_never_called_healed():
    model = plain_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train_step(batch):
        return descend(optimizer, loss_fn(model, batch))

    with pytest.raises(harness.TrainingFailed, match=r"between the steps .* \(0.weight x"):  # noqa: SIM117
        with harness.protect(train_step, quiet=True) as step:
            for batch in torch.utils.data.DataLoader(Blobs(3200), 16):
                model[0].weight.data.mul_(4)
                step(batch)


def test_a_rehearsal_gets_the_data_that_the_loop_had_put_into_variables():
    """Frozen weights show the rise only if they see the later, harder data."""
    model, rollout = plain_mlp(), {}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def train_step(rows):
        errors = model(rollout["x"][rows]) - rollout["y"][rows]
        return descend(optimizer, errors.square().mean())

    with harness.protect(train_step, quiet=True) as step:
        for number in range(20):
            x = torch.randn(160, 8)
            rollout |= {"x": x, "y": x[:, :4] + torch.randn(160, 4) * (0.1 if number < 10 else 0.6)}
            for rows in torch.arange(160).split(16):
                step(rows)
    (alarm,) = step.summary.false_alarms
    assert "do no better on the batches since" in alarm["tried"][0]
    assert step.summary.extra_steps < 40
