"""The run has to stop. Say what the evidence shows about why, and no more than that."""

from dataclasses import replace

from harness.errors import is_dead_device, is_likely_bug
from harness.healing.diagnosis.variables import runaway_variables
from harness.healing.drift import describe_drift
from harness.healing.incidents import Cause, Unhealable
from harness.healing.mechanisms import mechanisms, trace_update
from harness.healing.monitor import Monitor
from harness.healing.runner import StepRunner
from harness.healing.trials.replays import Conclusion
from harness.healing.trials.run import Trial, TrialResult
from harness.step.symptoms import FAULTS, NON_FINITE, Kind
from harness.tracing.patterns import AT_AN_EDGE, WEIGHT_WRITE

UNRELATED_TO_THE_LR = FAULTS - NON_FINITE - {Kind.EXCEPTION}
KEEP_IT_IN_A_BUFFER = (
    "Look for state that healing cannot find, as in a file or in a library, and keep it in a "
    "buffer of the model."
)


def why_nothing_helps(result: TrialResult, obstacle: str | None) -> str:
    if result.verdict.conclusion == Conclusion.NOT_REPEATABLE:
        return (
            f"Step {result.branch.start} was clean, and now fails from the same weights and batch. "
            "So state outside the model has changed, which no rollback restores."
        )
    if result.drifting:
        return describe_drift(result.drifting)
    if result.verdict.conclusion == Conclusion.NOTHING_HELPS:
        obstacle = obstacle or result.verdict.note
    return f"It returns on replay, and {obstacle or 'at every lower LR'}."


def failure_after(trial: Trial, result: TrialResult, obstacle: str | None) -> Unhealable:
    """For a symptom that its trial has found no remedy for."""
    symptom, runner = trial.symptom, trial.runner
    failure = Unhealable(symptom, why_nothing_helps(result, obstacle), result.tried)
    failure.lr_ruled_out = not obstacle
    if result.verdict.conclusion == Conclusion.NOT_REPEATABLE:
        return replace(failure, cause=Cause.OUTSIDE_STATE, advice=KEEP_IT_IN_A_BUFFER)
    if symptom.kind == Kind.MEMORY:
        reason = "The optimizer's update does not fit. Use a smaller model, or more memory."
        return replace(failure, reason=reason, cause=Cause.OUT_OF_MEMORY)
    if names := runner.dist.first(runaway_variables(runner) or None):
        reason = f"{failure.reason} The step is clean with the first values of {names}."
        advice = "They have grown without bound, so limit them, or check how they are updated."
        return replace(failure, reason=reason, cause=Cause.OUTSIDE_STATE, advice=advice)
    before, in_update = trial.last_finite_state()
    if in_update and (finding := runner.dist.first(trace_update(runner, before))):
        reason = (
            f"The optimizer's update in step {before['step']} is not finite, although the loss and "
            f"the gradients are. It returns on replay, and {obstacle or 'at every lower LR'}."
        )
        reason += f" {finding.cause} {finding.fix}"
        return replace(failure, reason=reason, cause=Cause.BAD_UPDATE, finding=finding)
    if symptom.step == 0:
        failure.reason = "It comes before any update, so the LR plays no part."
    return replace(failure, cause=Cause.WEIGHT_WRITES if result.drifting else None)


def complete(failure: Unhealable, runner: StepRunner, monitor: Monitor) -> None:
    """Add the trace and the advice, on the rank that has the failing batch."""
    symptom, module = failure.symptom, runner.module
    if not failure.in_step or is_dead_device(symptom.error):
        return
    if not failure.finding and symptom.kind in (*NON_FINITE, Kind.EXCEPTION):
        failure.finding = runner.trace()
    pattern = failure.finding.pattern if failure.finding else None
    if failure.finding and failure.cause == Cause.OUTSIDE_STATE:  # So no sample is to blame.
        cause = "A value from outside the model is not finite here, or too large."
        failure.finding = replace(failure.finding, samples=[], cause=cause, fix=failure.advice)
    if failure.finding and failure.cause == Cause.BUG:
        failure.finding = replace(failure.finding, samples=[])
    if failure.cause or symptom.kind in UNRELATED_TO_THE_LR or is_likely_bug(symptom.error):
        return
    if pattern == WEIGHT_WRITE.pattern:
        failure.cause = Cause.WEIGHT_WRITES
    elif symptom.error and pattern in (None, "index_out_of_range"):
        return  # No value has overflowed, so the exception has nothing to do with their size.
    elif pattern != "non_finite_input" and (runaway := monitor.runaway()):
        lr = module.settings.peak_lr * runner.conditions().lr_scale
        advice = f"That points to an LR that is too high. Try lr={lr / 10:.3g} instead of {lr:.3g}."
        if failure.lr_ruled_out:
            advice = "A lower LR did not cure it, so look at the data's scale and at the loss."
        details = mechanisms(runner, runner.state.snapshot(), None)
        failure.advice = " ".join([f"Just before, {runaway}.", advice, *details])
        if failure.finding:  # The operation and its samples only happened to overflow first.
            cause = "Its inputs are so large because the run had diverged."
            failure.finding = replace(failure.finding, samples=[], cause=cause, fix=advice)
        failure.samples = []
    elif pattern in AT_AN_EDGE and failure.lr_ruled_out:
        failure.cause = Cause.FRAGILE_OP
