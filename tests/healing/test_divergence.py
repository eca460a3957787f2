"""Runs that die without a NaN."""

import copy
import itertools
import math
import os
import signal

import pytest
import torch
from torch import nn

import harness
from tests import helpers
from tests.helpers import (
    Blobs,
    accuracy,
    fit,
    log_of,
    loss_fn,
    make_model,
    nan_weight,
    on_calls,
    plain_mlp,
    summary_of,
)
from tests.integrations.patterns import descend

SCORED = {"valid": Blobs(400, seed=1), "metrics_fn": accuracy, "max_steps": 300}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("schedule", [None, "cosine"])
def test_a_rate_that_is_far_too_high_is_backed_off_from_step_0(schedule, capsys):
    tuned = fit(schedule=schedule, **SCORED)
    healed = fit(lr=30.0, schedule=schedule, quiet=False, **SCORED)
    (incident,) = log_of(healed, "incidents")
    assert (incident["cause"], incident["evidence"]["rolled_back_to"]) == ("divergence", 0)
    assert any("the same LR" in line for line in incident["evidence"]["tried"])
    assert healed.metrics["accuracy"] > tuned.metrics["accuracy"] - 0.03
    assert healed.extra_steps <= healed.steps
    assert f"next time use lr={healed.lr:.3g}" in capsys.readouterr().out


@pytest.mark.one_in(3)
@pytest.mark.parametrize("heal", [False, "keep_lr", "classic"])
def test_without_the_right_to_cut_it_only_warns(heal):
    run = fit(lr=30.0, heal=heal)
    assert (run.status, run.lr_scale) == ("completed", 1)
    assert run.warnings[0].startswith("step ")
    assert ("keep_lr rules out" if heal == "keep_lr" else "not looked into") in run.warnings[0]


def hard_patch(model, batch):
    loss = loss_fn(model, batch)
    return loss + 10 * (70 < model[1].num_batches_tracked < 76)


@pytest.mark.further
def test_a_false_alarm_during_a_replay_does_not_hide_the_corruption():
    run = fit(on_calls({69}, nan_weight, hard_patch))
    assert run.incidents == {"corrupt_state": 1}
    assert run.weights_sha256 == fit(hard_patch).weights_sha256


def test_a_false_alarm_costs_only_time():
    on, off = (fit(hard_patch, valid=Blobs(32), heal=heal) for heal in (True, False))
    assert (on.status, len(on.false_alarms)) == ("completed", 1)
    assert (on.weights_sha256, on.best) == (off.weights_sha256, off.best)


@pytest.mark.further
@pytest.mark.parametrize(("unstable", "final_scale"), [({150}, 1), ({150, 450}, 1 / 3)])
def test_after_a_late_instability_the_lr_returns_unless_it_has_failed_twice(unstable, final_scale):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def loss(model, batch):
        clean = loss_fn(model, batch)
        fails = model[1].num_batches_tracked.item() in unstable
        return clean * math.nan if fails and optimizer.param_groups[0]["lr"] > 0.009 else clean

    run = fit(loss, None, model, optimizer, max_steps=900)
    assert run.incidents == {"divergence": len(unstable)}
    assert run.lr_scale == pytest.approx(final_scale)


@pytest.mark.further
def test_a_rate_that_a_long_warm_up_hides_is_judged_by_its_peak():
    run = fit(lr=3.0, clip=1.0, schedule={"warmup_steps": 400}, max_steps=1000)
    (incident,) = log_of(run, "incidents")
    assert incident["evidence"]["rolled_back_to"] == 0
    assert run.lr < 0.1


@pytest.mark.further
def test_weights_that_grow_to_their_optimum_cost_no_cut():
    def run(heal):
        torch.manual_seed(0)
        return fit(model=nn.Linear(8, 4), lr=0.1, max_steps=600, heal=heal)

    assert run(True).weights_sha256 == run(False).weights_sha256


@pytest.mark.further
def test_an_interrupt_in_a_trial_resumes_to_the_same_weights():
    def ctrl_c(model, batch):
        os.kill(os.getpid(), signal.SIGINT)
        return loss_fn(model, batch)

    with pytest.raises(KeyboardInterrupt):
        fit(on_calls({40}, ctrl_c), lr=30.0, run_dir="run")
    assert summary_of("run")["status"] == "interrupted"
    assert fit(lr=30.0, resume="run").weights_sha256 == fit(lr=30.0).weights_sha256


def test_a_run_that_never_learns_says_so_with_evidence():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    nn.init.constant_(model[0].bias, -100)
    run = fit(model=model)
    (warning,) = run.warnings
    assert run.status == "completed"
    for evidence in ("the loss went from 1.", "100% of ReLU units are dead", "an update moves"):
        assert evidence in warning
    assert f"to {log_of(run, 'metrics')[-1]['loss']:.3g} at the end" in warning


def test_a_loss_that_stays_above_the_untrained_models_starts_a_trial():
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)

    def steep(model, batch):  # Small updates already overshoot, so no weight runs away.
        return nn.functional.cross_entropy(30 * model(batch[0]), batch[1])

    run = fit(steep, None, model, torch.optim.SGD(model.parameters(), 0.4), clip=1.0)
    assert log_of(run, "incidents")[0]["kind"] == "loss_above_untrained"
    assert log_of(run, "metrics")[-1]["loss"] < 1


def test_an_unusually_easy_first_batch_is_no_reason_to_cut():
    def loss(model, batch):
        return loss_fn(model, batch) + 2 * (model[1].num_batches_tracked > 1)

    on, off = fit(loss), fit(loss, heal=False)
    assert (on.incidents, on.weights_sha256) == ({}, off.weights_sha256)
    assert (len(on.false_alarms), on.extra_steps) == (1, 6)


@pytest.mark.further
def test_a_fault_in_the_first_steps_of_a_users_loop_ends_at_a_rate_that_learns():
    def final_loss(lr):
        model, loader = plain_mlp(), torch.utils.data.DataLoader(Blobs(3200), 16)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        with harness.Guard(model, optimizer, squared, loader, clip=None, run_dir=str(lr)) as guard:
            list(guard)
        return sum(guard.losses[-40:]) / 40, guard.summary

    def squared(model, batch):
        return (model(batch[0]) - nn.functional.one_hot(batch[1], 4)).square().mean()

    (tuned, _), (healed, summary) = final_loss(0.2), final_loss(200.0)
    assert healed < 1.1 * tuned
    chosen = log_of(summary, "incidents")[-1]["evidence"]["tried"][-1]
    assert chosen == f"Chose LR x{summary.lr_scale:.3g} (lr={summary.lr:.3g})."


@pytest.mark.further
@pytest.mark.parametrize(("lr", "warns"), [(0.01, False), (0.05, True)])
def test_a_rate_that_is_several_times_too_high_is_cut_or_ends_with_a_rate_to_try(lr, warns):
    run = fit(model=plain_mlp(), lr=lr, max_steps=300)
    assert (run.lr_scale < 1 or f"Compare a run at lr={lr / 3:.3g}" in str(run.warnings)) == warns


def test_dead_units_are_evidence_of_a_high_rate():
    model = plain_mlp()
    nn.init.constant_(model[0].bias[:28], -100)
    (warning,) = fit(model=model).warnings
    assert "88% of the units of layer 0 are dead" in warning


@pytest.mark.further
def test_weights_that_grow_towards_large_targets_get_no_warning():
    torch.manual_seed(0)
    x, model = torch.randn(1024, 8), nn.Linear(8, 1)
    data = list(zip(x, 30 * x[:, :1] + 150 + 20 * torch.randn(1024, 1), strict=True))

    def error(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    run = fit(error, data, model, torch.optim.SGD(model.parameters(), 0.01), max_steps=1000)
    assert (run.status, run.warnings) == ("completed", [])


def test_a_fault_that_strikes_the_control_of_a_false_alarm_is_no_divergence():
    def run(struck):
        model, calls = helpers.plain_mlp(), helpers.unseen(itertools.count())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def train_step(x):
            loss = descend(optimizer, helpers.loss_fn(model, (x, x[:, :4].argmax(1))))
            model[0].weight.data[0, 0] *= torch.nan if next(calls()) == struck else 1
            return loss

        with harness.protect(train_step, quiet=True) as step:
            for _ in range(150):
                step(torch.randn(16, 8))
        return step.summary

    clean, struck = run(None), run(132)  # The alarm's trial begins after step 120.
    assert clean.false_alarms and clean.extra_steps < struck.extra_steps
    assert (struck.weights_sha256, struck.lr_scale) == (clean.weights_sha256, 1)


def test_a_learner_that_makes_its_own_targets_keeps_its_rate():
    """At a lower rate its targets grow more slowly, so its loss is lower and its values wrong."""
    torch.manual_seed(3)
    values = torch.nn.Sequential(torch.nn.Linear(4, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
    target, optimizer = copy.deepcopy(values), torch.optim.Adam(values.parameters(), 1e-2)

    def train_step(state, following, goes_on):
        wanted = 1 + 0.98 * goes_on * target(following).detach()
        return descend(optimizer, (values(state) - wanted).square().mean())

    with harness.protect(train_step, quiet=True) as step:
        for number in range(400):
            step(torch.randn(16, 4) / 4, torch.randn(16, 4) / 4, (torch.rand(16, 1) > 0.05).float())
            if number % 10 == 0:
                target.load_state_dict(values.state_dict())
    (warning,) = step.summary.warnings
    assert "makes its own targets" in warning
    assert step.summary.incidents == {} and step.summary.extra_steps < 40


@pytest.mark.parametrize(("lr", "warns"), [(0.001, False), (0.009, True)])
def test_weights_that_wander_while_the_loss_stands_still_are_evidence_of_a_high_rate(lr, warns):
    torch.manual_seed(0)
    x = torch.randn(6400, 256)
    data = torch.utils.data.TensorDataset(x, (x[:, :4] + torch.randn(6400, 4) / 2).argmax(1))
    model = nn.Sequential(nn.Linear(256, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 4))
    run = fit(data=data, model=model, lr=lr, batch_size=32, max_steps=300)
    assert ("the loss has stopped falling" in str(run.warnings)) == warns, run.warnings
