"""The decisions, without a model."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.config import HealConfig
from harness.healing import curves
from harness.healing.detectors import LossDetector
from harness.healing.diagnosis.case import Evidence
from harness.healing.incidents import Cause, IncidentLog
from harness.healing.policy import Action, choose_remedy, is_systematic
from harness.step.result import StepResult
from harness.step.symptoms import Kind, Symptom

NAN = Symptom(Kind.GRADIENT, 500, "NaN gradient")


@pytest.mark.parametrize(
    ("facts", "earlier", "action"),
    [
        ({"clean_redo": StepResult(500)}, [], Action.KEEP_REDO),
        ({"clean_redo": StepResult(500), "kernel_fallback": "CTC is native"}, [], Action.KEEP_REDO),
        (
            {"clean_redo": StepResult(500), "kernel_fallback": "CTC is native"},
            [(Cause.TRANSIENT, 3)],
            Action.KEEP_REDO_AND_FALL_BACK,
        ),
        ({"fitting_loss_scale": 8.0}, [], Action.LOWER_LOSS_SCALE),
        ({"guilty": {1: "NaN"}, "fragile": [2]}, [], Action.QUARANTINE),
        ({"fragile": [2]}, [(Cause.FRAGILE_OP, 300)] * 10, Action.LEAVE_OUT),
        ({"fragile": [2]}, [(Cause.FRAGILE_OP, 450)] * 90, Action.LEAVE_OUT),
        ({"bad_batch": " of one"}, [], Action.PASS_OVER),
        ({"bad_batch": " of one", "surplus": [2]}, [], Action.TRAIN_ON_A_PART),
        ({"storage_is_down": True, "guilty": {1: "OSError"}}, [], Action.STOP),
        ({"clean_in_fp32": True}, [(Cause.PRECISION, 450)] * 2, Action.STAY_IN_FP32),
        ({"state_at_fault": True}, [], Action.REPLAY),
        ({}, [], Action.STOP),
    ],
)
def test_remedies(facts, earlier, action):
    log = IncidentLog([{"cause": cause, "kind": "loss", "step": step} for cause, step in earlier])
    assert choose_remedy(Evidence(NAN, **facts), log, HealConfig()).action == action


@pytest.mark.parametrize(
    ("passes", "lost_steps", "action"),
    [(10, 20, Action.LEAVE_OUT), (30, 20, Action.STOP), (10, 50, Action.STOP)],
)
def test_only_its_cost_in_time_or_in_data_ends_a_remedy(passes, lost_steps, action):
    earlier = {
        "cause": Cause.FRAGILE_OP,
        "kind": "loss",
        "step": 450,
        "evidence": {"passes": passes},
    }
    log, evidence = IncidentLog([earlier] * 50), Evidence(NAN, fragile=[2])
    assert choose_remedy(evidence, log, HealConfig(), lost_steps).action == action


@pytest.mark.parametrize(
    ("bad", "seen", "total", "systematic"),
    [
        (3, 10, 10, False),
        (2, 2, 2, True),
        (100, 1000, 1000, False),
        (101, 1000, 1000, True),
        (32, 32, 300_000, False),  # One bucket of long clips.
        (300, 640, 300_000, True),
    ],
)
def test_when_bad_samples_are_systematic(bad, seen, total, systematic):
    assert is_systematic(bad, seen, total, HealConfig()) == systematic


def curve(level):
    return {step: level * (1 + 0.1 * (step % 3)) for step in range(30)}


@pytest.mark.parametrize(
    ("control", "lower", "best", "cut"),
    [
        (0.5, 0.46, 0.55, False),  # What any short trial shows.
        (0.9, 0.5, 1.0, True),
        (1.2, 1.1, 0.5, True),  # It stays worse than before.
        (1.2, 1.2, 0.5, False),  # Harder batches, whatever the LR.
        (0.002, 0.001, 0.002, False),
    ],
)
def test_when_a_cut_is_justified(control, lower, best, cut):
    baseline = curves.Baseline(2.3, best)
    assert curves.justifies_cut(curve(control), curve(lower), baseline) == cut


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("after", "kinds"),
    [
        ([0.5] * 50, set()),
        ([50.0] + [0.5] * 50, set()),
        ([5.0] * 3, {Kind.SPIKE}),
        ([0.5 + 0.005 * n for n in range(150)], {Kind.CLIMB}),
    ],
)
def test_loss_alarms_do_not_depend_on_its_scale(scale, after, kinds):
    losses = [0.5 + 2 * 0.9**n for n in range(100)] + after
    detector = LossDetector()
    seen = [a for n, loss in enumerate(losses) for a in detector.observe(n, scale * loss, {})]
    assert {alarm.kind for alarm in seen} == kinds


@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("ab"), st.integers(0, 3))))
def test_the_logs_index_follows_rollbacks_and_withdrawals(changes):
    log = IncidentLog()
    for step, cause, withdrawn in changes:
        log.incidents += [{"cause": cause, "kind": "loss", "step": step + n} for n in range(2)]
        log.withdraw_after(max(0, len(log.incidents) - withdrawn))
        assert log.since(step) == [i for i in log.incidents if i["step"] >= step]
        assert log.by_cause() == Counter(i["cause"] for i in log.incidents)
