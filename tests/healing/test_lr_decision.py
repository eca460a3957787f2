"""The LR decision, with made-up loss curves in the place of a model."""

from dataclasses import replace

import pytest

from harness.config import HealConfig
from harness.healing.curves import Baseline
from harness.healing.trials.decision import decide
from harness.healing.trials.replays import Conclusion, Measurement, ReplayRequest, TrialContext
from harness.step.symptoms import Kind, Symptom

NAN = Symptom(Kind.LOSS, 20, "NaN loss")
RUNAWAY = Symptom(Kind.RUNAWAY, 20, "runaway weights")
SPIKE = Symptom(Kind.SPIKE, 20, "loss spike")
CONTEXT = TrialContext(
    RUNAWAY,
    Measurement(0, 21, 1.0, {}, grad_norms=dict.fromkeys(range(21), 1.0)),
    start=0,
    first_step=0,
    last_step=400,
    baseline=Baseline(2.3, float("inf")),
    config=HealConfig(lr_factor=0.1),
    may_cut=True,
    warming_up=False,
    budget=400,
)


def trial(world, fall=0.0, **changes):
    """`world(scale, until)` gives a replay's loss level and symptoms. It falls by `fall` a step."""
    context, measurements, reached, spent = replace(CONTEXT, **changes), [], {}, 0
    while isinstance(answer := decide(context, measurements), ReplayRequest):
        assert decide(context, measurements) == answer
        scale = 1.0 if answer.lr_scale is None else answer.lr_scale
        level, symptoms = world(round(scale, 6), answer.until)
        spent += answer.until - reached.get(answer.branch, (answer.start,))[0]
        reached[answer.branch] = answer.until, scale
        losses = {
            step: level * (1 + 0.01 * (step % 3) - fall * step)
            for step in range(answer.until)
            if level
        }
        exact = dict.fromkeys(range(answer.until), scale)
        measurements.append(Measurement(0, answer.until, scale, losses, symptoms, 1, spent, exact))
    return answer.conclusion, round(reached[answer.branch][1], 6)


def ladder(*rungs):
    """One (level, symptoms) for each tenth of the rate. The last holds for all below it."""
    scales = [round(0.1**n, 6) for n in range(len(rungs))]
    return lambda scale, until: dict(zip(scales, rungs, strict=True)).get(scale, rungs[-1])


@pytest.mark.parametrize(
    ("symptom", "world", "expected"),
    [
        (NAN, ladder((1.0, ())), (Conclusion.CLEAN_REPLAY, 1)),
        (NAN, ladder((1.0, (SPIKE,))), (Conclusion.CLEAN_REPLAY, 1)),  # Only another alarm.
        (SPIKE, ladder((1.0, (SPIKE,))), (Conclusion.RECOVERS, 1)),
        (NAN, ladder((9.0, (NAN,))), (Conclusion.NOTHING_HELPS, 1)),
        (RUNAWAY, ladder((1.0, (RUNAWAY,)), (1.3, ())), (Conclusion.RECOVERS, 1)),
        (NAN, ladder((9.0, (NAN,)), (1.0, ()), (1.5, ())), (Conclusion.LOWER_LR_HELPS, 0.1)),
        (NAN, ladder((9.0, (NAN,)), (1.0, ()), (1.0, ())), (Conclusion.LOWER_LR_HELPS, 0.01)),
        (NAN, ladder((0, (NAN,)), (0, ())), (Conclusion.LOWER_LR_HELPS, 0.01)),  # Without a loss.
    ],
)
def test_verdicts(symptom, world, expected):
    assert trial(world, symptom=symptom) == expected


def test_a_spent_budget_is_not_passed_off_as_a_failure_of_every_rate():
    measurements = []
    while isinstance(answer := decide(replace(CONTEXT, budget=70), measurements), ReplayRequest):
        steps = dict.fromkeys(range(answer.until), 1.0)
        losses = dict.fromkeys(steps, 9.0)
        measurements.append(Measurement(0, answer.until, 1, losses, (RUNAWAY,), 1, 60, steps))
    assert (answer.conclusion, answer.note[:19]) == (
        Conclusion.NOTHING_HELPS,
        "too few trial steps",
    )


def test_no_lower_rate_is_tried_without_the_right_to_cut():
    assert trial(ladder((9.0, (RUNAWAY,)), (1.0, ())), may_cut=False)[0] == Conclusion.NOTHING_HELPS


@pytest.mark.parametrize(("budget", "scale"), [(400, 0.01), (1000, 0.1)])
def test_given_the_budget_a_rate_with_an_alarm_and_the_best_loss_wins(budget, scale):
    world = ladder((9.0, (RUNAWAY,)), (0.8, (RUNAWAY,)), (1.4, ()), (2.0, ()))
    assert trial(world, budget=budget) == (Conclusion.LOWER_LR_HELPS, scale)


@pytest.mark.parametrize(("budget", "scale"), [(400, 0.01), (1000, 0.001)])
def test_given_the_budget_a_rate_that_only_starts_well_loses(budget, scale):
    def world(scale, until):
        if scale == 0:
            return 2.3, ()
        late = {0.01: 1.9, 0.001: 1.5}.get(scale, 2.2)
        return (9.0, (RUNAWAY,)) if scale == 1 else (2.0 if until <= 60 else late, ())

    assert trial(world, budget=budget) == (Conclusion.LOWER_LR_HELPS, scale)


def test_a_slow_starter_is_left_alone_if_the_next_rate_is_best_and_has_the_same_alarm():
    def world(scale, until):
        return {1: (2.1, (RUNAWAY,)), 0.1: (0.8, (RUNAWAY,)), 0.01: (1.4, ())}.get(scale, (2.0, ()))

    assert trial(world, fall=0.002, budget=1000) == (Conclusion.RECOVERS, 1)
    assert trial(world, budget=1000) == (Conclusion.LOWER_LR_HELPS, 0.1)  # It has stalled.


def test_a_lead_that_is_too_small_for_a_cut_is_kept_for_a_warning():
    def noted(lower):
        measurements = []
        while isinstance(answer := decide(CONTEXT, measurements), ReplayRequest):
            level, symptoms = (1.0, (RUNAWAY,)) if answer.lr_scale is None else (lower, ())
            losses = {step: level * 0.997**step for step in range(answer.until)}
            exact, scale = dict.fromkeys(losses, 1.0), answer.lr_scale or 1
            measurements.append(Measurement(0, answer.until, scale, losses, symptoms, 1, 0, exact))
        return answer.conclusion, "had a loss of" in answer.note, answer.rate_is_cleared

    assert noted(1.5) == (Conclusion.RECOVERS, False, True)
    assert noted(0.9) == (Conclusion.RECOVERS, True, False)


def test_an_alarm_gets_no_cut_to_a_rate_that_is_no_better_than_standing_still():
    assert trial(ladder((9.0, (RUNAWAY,)), (2.1, ())))[0] == Conclusion.NOTHING_HELPS
