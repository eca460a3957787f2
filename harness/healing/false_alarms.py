"""An alarm leads to no remedy: say so where that helps, and keep it quiet for a while."""

import math

from harness.healing.drift import harmful_writes
from harness.healing.incidents import NOT_LOOKED_INTO, IncidentLog
from harness.healing.monitor import Monitor
from harness.healing.runner import StepRunner
from harness.healing.scales import TREND_STEPS
from harness.healing.trials.branches import Branch
from harness.healing.trials.replays import Conclusion, Verdict
from harness.step.symptoms import Kind, Symptom

OWN_TARGETS = "the model makes its own targets, so no loss can show that a lower LR is better"


def dismiss(
    runner: StepRunner,
    symptom: Symptom,
    verdict: Verdict,
    warning: str | None,
    control: Branch | None = None,
) -> None:
    """The trial changed nothing. Mute the alarms for as far as its control has been."""
    log, reached = runner.log, max(control.state["step"] if control else 0, runner.state.step)
    for kind in {symptom.kind, *(control.symptoms if control else ())} - {Kind.STATISTICS}:
        log.mute(kind, reached + TREND_STEPS, factor=2)
    if symptom.kind == Kind.UNTRAINED:  # It would only ask the same question again.
        log.mute(symptom.kind, 0, factor=math.inf)
    # If weights grow at every rate in a replay that starts at the loop's edit, they grew by that.
    edit = None
    if control and symptom.kind == Kind.RUNAWAY and verdict.conclusion == Conclusion.NOTHING_HELPS:
        edit = runner.module.program.obstacles.edit_before(control.start)
    if warning:
        go_on(runner, symptom, f"{warning} {edit}, and no edit is undone." if edit else warning)
    runner.overrides.tolerated_steps.add(symptom.step)
    log.false_alarms.append(
        {"step": symptom.step, "symptom": symptom.text, "tried": [*symptom.tried, *verdict.tried]}
        | {"note": "" if warning else verdict.note, "rate_is_cleared": verdict.rate_is_cleared}
        | ({"edit": edit} if edit else {})
    )


def dismiss_untried(runner: StepRunner, monitor: Monitor, symptom: Symptom, obstacle: str) -> bool:
    """Dismiss a gradual alarm without a trial when the LR may not be cut. Returns whether it did.

    A gradual change does not come from a corrupt state, so a lower LR is the only remedy that a
    trial could find. `obstacle` says why the LR may not be cut.
    """
    of_the_loss = symptom.kind in (Kind.CLIMB, Kind.UNTRAINED) and obstacle == OWN_TARGETS
    if not (of_the_loss or symptom.kind == Kind.RUNAWAY) or monitor.runaway():
        return False
    if not of_the_loss and any(runner.dist.all_gather(bool(harmful_writes(runner)))):
        return False
    if not monitor.is_learning():
        runner.log.warn(symptom, f"{NOT_LOOKED_INTO}: {obstacle}.")
    runner.log.mute(symptom.kind, runner.state.step + TREND_STEPS, factor=2)
    return True


def go_on(runner: StepRunner, symptom: Symptom, note: str) -> None:
    runner.log.warn(symptom, note)
    runner.overrides.tolerated_steps.add(symptom.step)
    runner.log.mute(symptom.kind, symptom.step + 1)


def withdraw_untried(log: IncidentLog) -> None:
    """Drop the warnings about loss alarms that got no trial, once the run has ended well."""
    for kind in Kind.SPIKE, Kind.CLIMB, Kind.UNTRAINED:
        if NOT_LOOKED_INTO in log.warnings.get(kind, ""):
            del log.warnings[kind]
