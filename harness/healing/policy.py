"""From the evidence about one step to its remedy. Pure: no model, no data, no side effects."""

from dataclasses import dataclass
from enum import Enum, auto

from harness.config import HealConfig
from harness.errors import is_likely_bug
from harness.healing.diagnosis.case import Evidence
from harness.healing.incidents import Cause, IncidentLog
from harness.step.symptoms import NON_FINITE, Kind, Symptom

RECENT_STEPS = 100
RECURRING = 3  # After this many recent faults of precision, the run stays in fp32.
ALWAYS_ALLOWED = 3  # This many bad samples never stop a run, however small its data set.
EARLY_VERDICT_SAMPLES = 50  # With this many bad ones, a run need not wait for the epoch's end.


class Action(Enum):
    FILTER = auto()
    LOWER_LOSS_SCALE = auto()
    KEEP_REDO = auto()
    KEEP_REDO_AND_FALL_BACK = auto()  # To the reference kernels.
    QUARANTINE = auto()
    LEAVE_OUT = auto()
    PASS_OVER = auto()
    REFILL = auto()
    REDO_IN_FP32 = auto()
    STAY_IN_FP32 = auto()
    SPLIT = auto()
    TOLERATE = auto()
    REPLAY = auto()  # The cause lies in earlier steps, so a trial has to find it.
    STOP = auto()


@dataclass(frozen=True)
class Remedy:
    action: Action
    cause: Cause | None = None
    reason: str = ""  # Why the run stops.


def stop(reason: str) -> Remedy:
    return Remedy(Action.STOP, Cause.UNHEALABLE, reason)


def choose_remedy(evidence: Evidence, log: IncidentLog, config: HealConfig) -> Remedy:
    symptom = evidence.symptom
    memory = symptom.kind == Kind.MEMORY

    def recent(*causes: Cause) -> int:
        return log.count(*causes, since=symptom.step - RECENT_STEPS)

    def spent(budget: str) -> Remedy:
        limit = f"heal.{budget}={getattr(config, budget)}"
        return stop(f"It keeps happening: more than {limit} times in {RECENT_STEPS} steps.")

    if evidence.infeasible:
        return Remedy(Action.FILTER)
    if evidence.fitting_loss_scale is not None:
        return Remedy(Action.LOWER_LOSS_SCALE)
    if not config.diagnoses:
        if not config.enabled:
            return stop("Healing is off.")
        classic = symptom.kind in NON_FINITE
        return Remedy(Action.REPLAY) if classic else stop("The classic policy heals only NaN.")

    if evidence.clean_redo:
        if memory:
            return Remedy(Action.KEEP_REDO, Cause.OUT_OF_MEMORY)
        if recent(Cause.TRANSIENT) >= config.max_redos:
            return spent("max_redos")
        if evidence.kernel_fallback and log.count(Cause.TRANSIENT) and symptom.kind in NON_FINITE:
            return Remedy(Action.KEEP_REDO_AND_FALL_BACK, Cause.TRANSIENT)
        return Remedy(Action.KEEP_REDO, Cause.TRANSIENT)
    if evidence.guilty:
        return Remedy(Action.QUARANTINE, Cause.OUT_OF_MEMORY if memory else Cause.BAD_SAMPLE)
    if evidence.fitting_size is not None:
        return Remedy(Action.SPLIT, Cause.OUT_OF_MEMORY)
    if evidence.bad_batch and not is_likely_bug(symptom.error):
        cause = Cause.OUT_OF_MEMORY if memory else Cause.BAD_BATCH
        if recent(cause) < config.max_fragile_steps:
            return Remedy(Action.PASS_OVER, cause)
    if evidence.cannot_split:
        return stop("This step cannot be run in parts. Lower the batch size.")
    if memory:
        return stop("Not even a single sample fits. Use a smaller model, or more memory.")
    if evidence.clean_in_fp32:
        stay = recent(Cause.PRECISION) + 1 >= RECURRING
        return Remedy(Action.STAY_IN_FP32 if stay else Action.REDO_IN_FP32, Cause.PRECISION)
    if evidence.clean_when_refilled:
        return Remedy(Action.REFILL)
    if evidence.fragile and not is_likely_bug(symptom.error):
        if recent(Cause.FRAGILE_OP) >= config.max_fragile_steps and not evidence.lone:
            return spent("max_fragile_steps")
        return Remedy(Action.LEAVE_OUT, Cause.FRAGILE_OP)
    if symptom.kind == Kind.STATISTICS and symptom.step == 0:
        return Remedy(Action.TOLERATE)  # Running statistics start at arbitrary values.
    if evidence.state_at_fault:
        return Remedy(Action.REPLAY)
    if symptom.kind == Kind.LOAD:
        return stop("The samples load, but do not collate. Pass a collate_fn that pads them.")
    if "more than 1 value per channel" in symptom.text:
        return stop("BatchNorm needs two samples in a batch. Raise the batch size, or the memory.")
    return stop("Neither certain samples nor the weights cause it, so the program does.")


def obstacle_to_cut(
    symptom: Symptom, has_objective: bool, lowest: float, log: IncidentLog, config: HealConfig
) -> str | None:
    """Why the LR may not be cut, if it may not. `lowest` is the lowest backoff so far."""
    if config.policy == "keep_lr":
        return "heal.policy=keep_lr rules out a lower LR"
    if log.count(Cause.DIVERGENCE) >= config.max_lr_cuts:
        return f"heal.max_lr_cuts={config.max_lr_cuts} is spent"
    if lowest * config.lr_factor < config.min_lr_scale:
        return f"the LR has reached heal.min_lr_scale={config.min_lr_scale}"
    if not (symptom.is_fault or has_objective):
        return "this step has no single loss that could show whether a lower LR is better"
    return None


def is_systematic(bad: int, seen: int, total: int, config: HealConfig) -> bool:
    """Whether `bad` samples, out of the `seen` first of `total`, are too many to set aside."""
    if bad >= EARLY_VERDICT_SAMPLES and seen >= 10 * EARLY_VERDICT_SAMPLES:
        return bad > config.max_bad_share * min(2 * seen, total)
    return bad >= total or bad > max(ALWAYS_ALLOWED, config.max_bad_share * total)
