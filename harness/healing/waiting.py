"""A trial looks beyond its alarm. In a user's loop those steps have yet to come, so it waits."""

from dataclasses import dataclass

from harness.healing.scales import LEVEL_STEPS
from harness.healing.trials.replays import MIN_BRANCH_STEPS, Verdict
from harness.step.symptoms import FAULTS, Kind, Symptom

ALARM_WAIT_STEPS = 2 * LEVEL_STEPS  # The loss gets time to recover, and then to show its level.
# A jump in the statistics keeps its step from being committed, so its trial cannot wait.
WAITS = set(Kind) - FAULTS - {Kind.STATISTICS}


@dataclass(frozen=True)
class PendingTrial:
    symptom: Symptom
    due: int  # The step at which it runs.
    is_review: bool = False  # Of a cut that was chosen from too few steps.
    # If a trial has found that the data changes: that verdict, and the loss's highest level since.
    verdict: Verdict | None = None
    level: float = 0.0


def due_step(now: int) -> int:
    # A rate for the whole run is chosen over twice the length of a branch.
    return max(now + ALARM_WAIT_STEPS, 2 * MIN_BRANCH_STEPS)
