"""Apply the remedy for one step to the overrides, and record it as an incident."""

from dataclasses import asdict
from typing import Any, NamedTuple

from harness.config import HealConfig
from harness.data.samples import Draw, flatten
from harness.data.weighing import BY_SAMPLES, describe
from harness.healing import quarantine
from harness.healing.classes import classes_of
from harness.healing.diagnosis.case import Evidence
from harness.healing.incidents import PASSED_OVER, Cause, IncidentLog, Unhealable, incident
from harness.healing.policy import CHECK_THE_MACHINE, Action, Remedy, is_systematic
from harness.healing.runner import StepRunner
from harness.healing.scales import MANY, RECENT_STEPS, REPEATS
from harness.step.symptoms import Kind, Symptom
from harness.tracing.finding import Finding

KEEPS_THE_REDO = (Action.KEEP_REDO, Action.KEEP_REDO_AND_FALL_BACK)
CURES = {
    Cause.TRANSIENT: "Look for a faulty device or kernel, or randomness that no seed controls.",
    Cause.BAD_MACHINE: CHECK_THE_MACHINE,
    Cause.STORAGE: "Check the disk or the network, or copy the data to a local disk.",
    Cause.BAD_BATCH: "Make the loss safe for such batches, or use larger ones.",
    Cause.FRAGILE_OP: "incidents.jsonl lists the samples that it fails on.",
}
TRACED_CAUSES = (Cause.BAD_SAMPLE, Cause.BAD_BATCH, Cause.FRAGILE_OP, Cause.PRECISION)


class Proposal(NamedTuple):
    """What one rank found wrong with its part of a step, and what all ranks should do about it."""

    remedy: Remedy
    evidence: Evidence
    facts: dict[str, Any]  # For the incident.
    is_doubtful: bool = False  # Until another rank has tried the same samples.

    @property
    def keeps_the_step(self) -> bool:
        """Whether the last experiment is the very step that the remedy leads to."""
        keeping = *KEEPS_THE_REDO, Action.QUARANTINE
        return self.remedy.action in keeping and self.evidence.clean_redo is not None


def propose(remedy: Remedy, evidence: Evidence, runner: StepRunner) -> Proposal:
    facts: dict[str, Any] = {"tried": evidence.tried, "passes": evidence.passes}
    if evidence.culprits:
        facts["samples"] = list(map(runner.source.id, evidence.culprits))
    if evidence.guilty and evidence.symptom.kind != Kind.LOAD:
        draws = (Draw(sample, None) for sample in evidence.guilty)
        found = classes_of(runner.source, evidence.symptom.step, draws)
        facts["classes"] = [list(each.values()) for each in found]
    if evidence.finding:
        facts["operation"] = asdict(evidence.finding)
    elif remedy.cause in TRACED_CAUSES and not evidence.clean_redo:
        # Tracing runs the step again, which would overwrite the gradients of a clean redo.
        facts |= traced(runner, remedy.cause, evidence.symptom, remedy.cause == Cause.FRAGILE_OP)
    return Proposal(remedy, evidence, facts)


def traced(runner: StepRunner, cause: Cause, symptom: Symptom, always: bool) -> dict[str, Any]:
    """Trace the first incident of each kind, so that a model's bug cannot pass as bad data."""
    traceable = symptom.kind in (Kind.LOSS, Kind.GRADIENT, Kind.EXCEPTION)
    wanted = always or not runner.log.has(cause, symptom.kind)
    finding = runner.trace() if traceable and wanted else None
    return {"operation": asdict(finding)} if finding else {}


def apply_remedy(proposal: Proposal, runner: StepRunner, config: HealConfig) -> None:
    remedy, evidence, facts, _ = proposal
    module, overrides, symptom = runner.module, runner.overrides, evidence.symptom
    step, culprits, action = symptom.step, evidence.culprits, ""
    blame = f" from {quarantine.name_samples(runner.source, culprits)}" if culprits else ""
    if blame and symptom.kind in (Kind.EXCEPTION, Kind.LOAD, Kind.MEMORY):
        blame = f",{blame}"  # It follows an error's own text.
    thins_the_batch = culprits or evidence.surplus
    if remedy.action == Action.REFILL or (thins_the_batch and not module.can.shrink_batches):
        overrides.refill_from = (
            step if overrides.refill_from is None else min(step, overrides.refill_from)
        )
        runner.log.warnings["refill"] = (
            "Your code may need batches of one size, so repeats of a batch's other samples "
            "replace those that are left out."
        )
    match remedy.action:
        case Action.STOP:
            are_healthy = remedy.cause in (Cause.FRAGILE_OP, Cause.BUG)  # So the report lists none.
            blamed = [] if are_healthy else culprits or evidence.unreadable
            raise Unhealable(symptom, remedy.reason, evidence.tried, blamed, cause=remedy.cause)
        case Action.FILTER:
            _quarantine(evidence.infeasible, evidence, runner, config)
        case Action.TOLERATE:
            overrides.tolerated_steps.add(step)
        case Action.LOWER_LOSS_SCALE:
            runner.log.overflows += 1
            module.loss_scale.lower_to(evidence.fitting_loss_scale or 0)
        case Action.KEEP_REDO if evidence.storage_wait_s is not None:
            blame = ", a fault of the storage and not of any sample"
            action = f"Read it again after {evidence.storage_wait_s:.2g} s"
        case Action.KEEP_REDO:
            blame, action = ", gone when the step was redone", "Kept the redo"
        case Action.KEEP_REDO_AND_FALL_BACK:
            overrides.reference_kernels_from = step + 1
            blame = ", gone when the step was redone"
            action = f"{evidence.kernel_fallback} from now on"
        case Action.QUARANTINE:
            _quarantine(evidence.guilty, evidence, runner, config)
            overrides.retry_later(evidence.may_load_later, step)
            action = "Set aside"
        case Action.LEAVE_OUT:
            overrides.left_out.setdefault(step, []).extend(culprits)
            blame += " with these weights or this augmentation only"
            action = "Left out of this step"
        case Action.TRAIN_ON_A_PART:
            overrides.left_out.setdefault(step, []).extend(evidence.surplus)
            blame, action = evidence.bad_batch, f"Trained on all but {len(evidence.surplus)}"
        case Action.PASS_OVER | Action.REWIND:
            everything = flatten(runner.source.global_layout(step))
            overrides.left_out[step] = [draw.sample for draw in everything]
            blame, action = evidence.bad_batch or " with these weights only", PASSED_OVER
            if evidence.has_run_once:
                blame = ", in a step that cannot be run again"
        case Action.REDO_IN_FP32:
            overrides.fp32_steps.add(step)
            blame, action = f" in {module.precision} only", "Redone in fp32"
        case Action.STAY_IN_FP32:
            overrides.fp32_from = step
            blame, action = f" in {module.precision} only, again", "Staying in fp32"
        case Action.HAND_OVER:
            rank, stand_in = symptom.rank or 0, evidence.stand_in or 0
            parts = overrides.parts_for(rank, step)
            overrides.stand_ins.setdefault(step, {}).update(dict.fromkeys(parts, stand_in))
            blame = f", only on {runner.dist.name(rank)}: its samples are clean on rank {stand_in}"
            action = f"Rank {stand_in} computed them"
        case Action.SPLIT:
            limit = evidence.fitting_size or 1
            overrides.size_limits[step] = min(limit, overrides.size_limits.get(step, limit))
            action = f"Split into {evidence.fitting_parts} micro-batches, as later ones will be"
            overrides.weighing = overrides.weighing or evidence.weighing
            action += f". They are {describe(overrides.weighing or BY_SAMPLES)}"
            if module.stats.norm_layer_names:
                action += ", and BatchNorm statistics now come from each"
    if evidence.left_a_trace:
        action += f" (further calls, which could not be wholly undone: {evidence.passes})"
    if remedy.cause:  # The others are routine, and no incident.
        recorded = incident(symptom, remedy.cause, blame, f"{action}; LR unchanged.", facts)
        if remedy.cause in (Cause.BAD_BATCH, Cause.FRAGILE_OP) and "operation" in facts:
            recorded["message"] += f" It arises in {Finding(**facts['operation']).headline}."
        runner.log.record(recorded)
        _warn_if_frequent(runner.log, remedy.cause, step)


def _warn_if_frequent(log: IncidentLog, cause: Cause, step: int) -> None:
    """A cheap remedy goes on for as long as it is needed. The user should know the lasting cure."""
    if cause not in CURES or cause in log.warnings:
        return
    if (count := log.count(cause, since=step - RECENT_STEPS)) >= MANY:
        traces = (i["evidence"].get("operation") for i in log.incidents if i["cause"] == cause)
        cure = CURES[cause]
        if traced_operation := next(filter(None, traces), None):
            cure = Finding(**traced_operation).summary
        often = f"{count} {cause} incidents within {RECENT_STEPS} steps"
        log.warnings[cause.value] = f"step {step}: {often}. {cure}"


def _quarantine(
    reasons: dict[int, str], evidence: Evidence, runner: StepRunner, config: HealConfig
) -> None:
    """Set samples aside for good, unless they are so many that the fault is systematic."""
    source, overrides, symptom = runner.source, runner.overrides, evidence.symptom
    # Screened samples do not count: they passed this test at the start, or the user listed them.
    count = len(overrides.quarantine) - len(overrides.screened)
    count += sum(s in overrides.screened or s not in overrides.quarantine for s in reasons)
    seen = round((symptom.step + 1) * source.samples_per_step)
    if source.samples:
        total = len(source.samples) - len(overrides.screened)
        systematic = is_systematic(count, seen := min(seen, total), total, config)
    else:  # The data's size is unknown, so allow a few whole batches besides the share.
        allowed = REPEATS * source.samples_per_step + config.max_bad_share * seen
        systematic = count > allowed
    if systematic:
        met = overrides.quarantine.items()
        bad = {s: why for s, (_, why) in met if s not in overrides.screened} | reasons
        reason = (
            f"The fault is systematic: {len(bad)} of the first {seen} samples are bad "
            f"(heal.max_bad_share={config.max_bad_share}). "
        ) + quarantine.in_common(source, bad, runner.log)
        raise Unhealable(symptom, reason, evidence.tried, list(reasons), cause=Cause.BAD_SAMPLE)
    overrides.quarantine.update({sample: (symptom.step, why) for sample, why in reasons.items()})
