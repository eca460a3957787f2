"""From the evidence about one step to its remedy. Pure: no model, no data, no side effects."""

from dataclasses import dataclass
from enum import Enum, auto

from harness.config import HealConfig
from harness.errors import is_likely_bug
from harness.healing.diagnosis.case import Evidence
from harness.healing.incidents import Cause, IncidentLog
from harness.healing.scales import FAR, MANY, RECENT_STEPS, REPEATS
from harness.step.module import TrainModule
from harness.step.symptoms import NON_FINITE, Kind, Symptom, is_out_of_memory

MAX_LOST_SHARE = 0.5  # Of the data of `RECENT_STEPS`. A remedy that costs this much stops the run.
EARLY_VERDICT_SAMPLES = 50  # With this many bad ones, a run need not wait for the epoch's end.
HEALING_IS_OFF = "Healing is off."
ONLY_NAN = "The classic policy heals only NaN."
CHECK_THE_MACHINE = (
    "Test that device with `harness doctor`, and check that machine's copy of the data and any "
    "state that only its process holds."
)


class Action(Enum):
    FILTER = auto()
    LOWER_LOSS_SCALE = auto()
    KEEP_REDO = auto()
    KEEP_REDO_AND_FALL_BACK = auto()  # To the reference kernels.
    QUARANTINE = auto()
    LEAVE_OUT = auto()
    TRAIN_ON_A_PART = auto()
    PASS_OVER = auto()
    REFILL = auto()
    REDO_IN_FP32 = auto()
    STAY_IN_FP32 = auto()
    SPLIT = auto()
    TOLERATE = auto()
    HAND_OVER = auto()  # To another rank.
    REPLAY = auto()  # The cause lies in earlier steps, so a trial has to find it.
    REWIND = auto()  # The same, for a step that has had its only attempt.
    STOP = auto()


@dataclass(frozen=True)
class Remedy:
    action: Action
    cause: Cause | None = None
    reason: str = ""  # Why the run stops.


def stop(reason: str, cause: Cause | None = None) -> Remedy:
    return Remedy(Action.STOP, cause, reason)


def choose_remedy(
    evidence: Evidence, log: IncidentLog, config: HealConfig, lost_steps: float = 0
) -> Remedy:
    """`lost_steps` is the data that the last `RECENT_STEPS` have left out, counted in batches."""
    symptom = evidence.symptom
    memory, since = symptom.kind == Kind.MEMORY, symptom.step - RECENT_STEPS

    def affordable(remedy: Remedy, budget: str) -> Remedy:
        assert remedy.cause is not None
        limit, count = getattr(config, budget), log.count(remedy.cause, since=since)
        if limit is not None and count >= limit:
            cost = f"more than heal.{budget}={limit} times in {RECENT_STEPS} steps"
        elif lost_steps >= MAX_LOST_SHARE * RECENT_STEPS and remedy.cause != Cause.TRANSIENT:
            cost = f"{lost_steps / RECENT_STEPS:.0%} of the last {RECENT_STEPS} steps' data is lost"
        elif (passes := log.passes(remedy.cause, since=since)) > FAR * RECENT_STEPS:
            cost = f"it has cost {passes} extra passes in {RECENT_STEPS} steps"
        else:
            return remedy
        return stop(f"It keeps happening: {cost}.", remedy.cause)

    if evidence.infeasible:
        return Remedy(Action.FILTER)
    lacks_memory = symptom.error is not None and is_out_of_memory(symptom.error)
    if log.is_outgrown and lacks_memory and (evidence.guilty or not evidence.clean_redo):
        return stop("No batch is to blame: the memory has kept growing.", Cause.HOST_MEMORY)
    if evidence.fitting_loss_scale is not None:
        return Remedy(Action.LOWER_LOSS_SCALE)
    if not config.diagnoses:
        if not config.enabled:
            return stop(HEALING_IS_OFF)
        classic = symptom.kind in NON_FINITE
        return Remedy(Action.REPLAY) if classic else stop(ONLY_NAN)

    if evidence.storage_is_down:
        limit = f"{config.max_storage_wait_s:g} s (heal.max_storage_wait_s)"
        advice = "Check the disk or the network, and resume the run."
        if evidence.unreadable:
            advice += (
                " Other samples load, so if these are lost for good, list them in data.exclude."
            )
        return stop(f"Reading has failed for {limit}. {advice}", Cause.STORAGE)
    if evidence.is_tolerable:
        return Remedy(Action.TOLERATE)
    if evidence.bug:
        return stop(evidence.bug, Cause.BUG)
    if evidence.guilty:
        return Remedy(Action.QUARANTINE, Cause.OUT_OF_MEMORY if memory else Cause.BAD_SAMPLE)
    if evidence.has_run_once:
        if evidence.state_at_fault and not (memory or is_likely_bug(symptom.error)):
            return Remedy(Action.REWIND)
        if symptom.error:
            return stop("This step cannot be run again, so no experiment could find the cause.")
        return affordable(Remedy(Action.PASS_OVER, Cause.UNKNOWN), "max_fragile_steps")
    if evidence.clean_redo:
        if memory or lacks_memory:
            return Remedy(Action.KEEP_REDO, Cause.OUT_OF_MEMORY)
        if evidence.storage_wait_s is not None:
            return Remedy(Action.KEEP_REDO, Cause.STORAGE)
        if evidence.left_a_trace:  # The redo may have drawn other data.
            return affordable(Remedy(Action.KEEP_REDO, Cause.UNKNOWN), "max_fragile_steps")
        recurs = log.count(Cause.TRANSIENT) and symptom.kind in NON_FINITE
        falls_back = evidence.kernel_fallback and recurs
        action = Action.KEEP_REDO_AND_FALL_BACK if falls_back else Action.KEEP_REDO
        return affordable(Remedy(action, Cause.TRANSIENT), "max_redos")
    if evidence.fitting_size is not None:
        return Remedy(Action.SPLIT, Cause.OUT_OF_MEMORY)
    if memory:
        # Passing over the largest batches biases the data, so only a few may go.
        few = log.count(Cause.OUT_OF_MEMORY, since=since) < MANY
        if evidence.bad_batch and few:
            return Remedy(Action.PASS_OVER, Cause.OUT_OF_MEMORY)
        reason = "Not even a single sample fits. Use a smaller model, or more memory."
        return stop(evidence.cannot_split or reason, Cause.OUT_OF_MEMORY)
    if evidence.clean_in_fp32:
        stay = log.count(Cause.PRECISION, since=since) + 1 >= REPEATS
        return Remedy(Action.STAY_IN_FP32 if stay else Action.REDO_IN_FP32, Cause.PRECISION)
    if evidence.clean_when_refilled:
        return Remedy(Action.REFILL)
    if not is_likely_bug(symptom.error):
        if evidence.bad_batch:
            action = Action.TRAIN_ON_A_PART if evidence.surplus else Action.PASS_OVER
            cause = Cause.OUTSIDE_STATE if evidence.of_the_variables else Cause.BAD_BATCH
            return affordable(Remedy(action, cause), "max_fragile_steps")
        if evidence.fragile or evidence.fragile_step:
            action = Action.LEAVE_OUT if evidence.fragile else Action.PASS_OVER
            return affordable(Remedy(action, Cause.FRAGILE_OP), "max_fragile_steps")
    if symptom.kind == Kind.STATISTICS and symptom.step == 0:
        return Remedy(Action.TOLERATE)  # Running statistics start at arbitrary values.
    if evidence.state_at_fault:
        return Remedy(Action.REPLAY)
    if symptom.kind == Kind.LOAD:
        return stop(
            "The samples load, but do not collate. Pass a collate_fn that pads or converts them."
        )
    if "more than 1 value per channel" in symptom.text:
        return stop("BatchNorm needs two samples in a batch. Raise the batch size, or the memory.")
    return stop("No experiment ties it to certain samples, or to the weights.")


def remedy_for_a_machine(symptom: Symptom, name: str, log: IncidentLog) -> Remedy:
    """For a fault that stays with the rank of this name."""
    recent = log.since(symptom.step - 2 * MANY + 1)
    count = 1 + sum(i["cause"] == Cause.BAD_MACHINE and i["rank"] == symptom.rank for i in recent)
    if count < MANY:
        return Remedy(Action.HAND_OVER, Cause.BAD_MACHINE)
    reason = (
        f"It stays with {name}, in {count} of the last {2 * MANY} steps, while the same "
        f"samples are clean on another rank. {CHECK_THE_MACHINE} Then resume the run."
    )
    return stop(reason, Cause.BAD_MACHINE)


def obstacle_to_cut(
    symptom: Symptom, module: TrainModule, lowest: float, log: IncidentLog, config: HealConfig
) -> str | None:
    """Why the LR may not be cut, if it may not. `lowest` is the lowest backoff so far."""
    if not module.can.lower_lr:
        return "the step has no optimizer whose LR could be lowered"
    if config.policy == "keep_lr":
        return "heal.policy=keep_lr rules out a lower LR"
    if log.count(Cause.DIVERGENCE) >= config.max_lr_cuts:
        return f"heal.max_lr_cuts={config.max_lr_cuts} is spent"
    if lowest * config.lr_factor < config.min_lr_scale:
        return f"the LR has reached heal.min_lr_scale={config.min_lr_scale}"
    if not (symptom.is_fault or module.can.compare_losses):
        return "this step has no single loss that could show whether a lower LR is better"
    return None


def is_systematic(bad: int, seen: int, total: int, config: HealConfig) -> bool:
    """Whether `bad` samples, out of the `seen` first of `total`, are too many to set aside."""
    if bad >= EARLY_VERDICT_SAMPLES and seen >= 10 * EARLY_VERDICT_SAMPLES:
        return bad > config.max_bad_share * min(2 * seen, total)
    # A few never stop a run, however small its data set.
    return bad >= total or bad > max(REPEATS, config.max_bad_share * total)
