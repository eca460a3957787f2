"""Apply the remedy for one step to the overrides, and record it as an incident."""

from dataclasses import asdict
from typing import Any, NamedTuple

from harness.config import HealConfig
from harness.data.samples import flatten
from harness.healing import quarantine
from harness.healing.diagnosis.case import Evidence
from harness.healing.incidents import Cause, Unhealable, incident
from harness.healing.policy import ALWAYS_ALLOWED, Action, Remedy, is_systematic
from harness.healing.runner import StepRunner
from harness.step.symptoms import Kind, Symptom


class Proposal(NamedTuple):
    """What one rank found wrong with its part of a step, and what all ranks should do about it."""

    remedy: Remedy
    evidence: Evidence
    facts: dict[str, Any]  # For the incident.


def propose(remedy: Remedy, evidence: Evidence, runner: StepRunner) -> Proposal:
    facts: dict[str, Any] = {"tried": evidence.tried}
    if evidence.culprits:
        facts["samples"] = list(map(runner.source.id, evidence.culprits))
    if remedy.cause in (Cause.BAD_SAMPLE, Cause.BAD_BATCH, Cause.FRAGILE_OP, Cause.PRECISION):
        always = remedy.cause == Cause.FRAGILE_OP and not evidence.lone
        facts |= traced(runner, remedy.cause, evidence.symptom, always)
    return Proposal(remedy, evidence, facts)


def traced(runner: StepRunner, cause: Cause, symptom: Symptom, always: bool) -> dict[str, Any]:
    """Trace the first incident of each kind, so that a model's bug cannot pass as bad data."""
    kind = symptom.kind
    first = not any(i["cause"] == cause and i["kind"] == kind for i in runner.log.incidents)
    traceable = kind in (Kind.LOSS, Kind.GRADIENT, Kind.EXCEPTION)
    finding = runner.trace() if traceable and (first or always) else None
    return {"operation": asdict(finding)} if finding else {}


def apply_remedy(proposal: Proposal, runner: StepRunner, config: HealConfig) -> None:
    remedy, evidence, facts = proposal
    module, overrides, symptom = runner.module, runner.overrides, evidence.symptom
    step, culprits, action = symptom.step, evidence.culprits, ""
    blame = f" from {quarantine.name_samples(runner.source, culprits)}" if culprits else ""
    blame = f",{blame}" if blame and symptom.error else blame  # It follows an error's own text.
    if remedy.action == Action.REFILL or (culprits and module.needs_full_batches):
        overrides.refill_from = (
            step if overrides.refill_from is None else min(step, overrides.refill_from)
        )
        runner.log.warnings["refill"] = (
            "The step needs batches of one size, so repeats of a batch's other samples replace "
            "those that are left out."
        )
    match remedy.action:
        case Action.STOP:
            raise Unhealable(symptom, remedy.reason, evidence.tried, culprits)
        case Action.FILTER:
            _quarantine(evidence.infeasible, evidence, runner, config)
        case Action.TOLERATE:
            overrides.tolerated_steps.add(step)
        case Action.LOWER_LOSS_SCALE:
            runner.log.overflows += 1
            module.loss_scale.lower_to(evidence.fitting_loss_scale or 0)
        case Action.KEEP_REDO:
            blame, action = ", gone when the step was redone", "Kept the redo"
        case Action.KEEP_REDO_AND_FALL_BACK:
            overrides.reference_kernels_from = step + 1
            blame = ", gone when the step was redone"
            action = f"{evidence.kernel_fallback} from now on"
        case Action.QUARANTINE:
            _quarantine(evidence.guilty, evidence, runner, config)
            action = "Set aside"
        case Action.LEAVE_OUT:
            overrides.left_out.setdefault(step, []).extend(culprits)
            only = " with these weights or this augmentation only"
            blame += ", which is alone in its batch" if evidence.lone else only
            action = "Left out of this step"
        case Action.PASS_OVER:
            overrides.left_out[step] = [d.sample for d in flatten(runner.source.layout(step))]
            blame, action = evidence.bad_batch, "Passed over"
        case Action.REDO_IN_FP32:
            overrides.fp32_steps.add(step)
            blame, action = f" in {module.precision} only", "Redone in fp32"
        case Action.STAY_IN_FP32:
            overrides.fp32_from = step
            blame, action = f" in {module.precision} only, again", "Staying in fp32"
        case Action.SPLIT:
            limit = evidence.fitting_size or 1
            overrides.size_limits[step] = min(limit, overrides.size_limits.get(step, limit))
            action = f"Split into {evidence.fitting_parts} micro-batches, as later ones will be"
            action += f" ({module.split_note})" if module.split_note else ""
    if remedy.cause:  # The others are routine, and no incident.
        runner.log.record(incident(symptom, remedy.cause, blame, f"{action}; LR unchanged.", facts))


def _quarantine(
    reasons: dict[int, str], evidence: Evidence, runner: StepRunner, config: HealConfig
) -> None:
    """Set samples aside for good, unless they are so many that the fault is systematic."""
    source, overrides, symptom = runner.source, runner.overrides, evidence.symptom
    # Screened samples do not count: they passed this test at the start, or the user listed them.
    met = {s: why for s, (_, why) in overrides.quarantine.items() if s not in overrides.screened}
    bad, seen = met | reasons, round((symptom.step + 1) * source.samples_per_step)
    if source.samples:
        total = len(source.samples) - len(overrides.screened)
        systematic = is_systematic(len(bad), seen := min(seen, total), total, config)
    else:  # The data's size is unknown, so allow a few whole batches besides the share.
        allowed = ALWAYS_ALLOWED * source.samples_per_step + config.max_bad_share * seen
        systematic = len(bad) > allowed
    if systematic:
        reason = (
            f"The fault is systematic: {len(bad)} of the first {seen} samples are bad "
            f"(heal.max_bad_share={config.max_bad_share}). {quarantine.in_common(source, bad)}"
        )
        raise Unhealable(symptom, reason, evidence.tried, list(reasons))
    overrides.quarantine.update({sample: (symptom.step, why) for sample, why in reasons.items()})
