"""Get one step committed: compute it, and while it fails, diagnose, decide and act."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

from harness.config import HealConfig
from harness.engine.agreement import Agreement
from harness.engine.outcome import Outcome
from harness.engine.symptoms import Kind, Symptom, error_symptom
from harness.errors import is_dead_device, is_likely_bug
from harness.healing import quarantine
from harness.healing.diagnosis import diagnose, diagnose_numerics
from harness.healing.diagnosis.case import Case, Evidence
from harness.healing.ledger import Cause, Ledger, Unhealable, incident
from harness.healing.policy import Action, Remedy, choose_remedy, is_systematic
from harness.healing.snapshots import Snapshots
from harness.tracing.explain import trace_step

KEEPS_THE_STEP = (Action.KEEP_REDO, Action.KEEP_REDO_AND_GO_NATIVE)


class Motion(NamedTuple):
    """What one process found wrong with its part of a step, and would have all do about it."""

    remedy: Remedy
    evidence: Evidence
    facts: dict[str, Any]


class StepHealer:
    def __init__(
        self, agreement: Agreement, snapshots: Snapshots, ledger: Ledger, config: HealConfig
    ) -> None:
        self.agreement = agreement
        self.engine = agreement.engine
        self.snapshots = snapshots
        self.ledger = ledger
        self.config = config

    def step(self, heed_alarms: bool = True) -> Outcome | Symptom:
        """The committed step, or a symptom whose cause lies before this step."""
        engine = self.engine
        # This ends: each remedy removes samples, lowers a bounded number, or is used once.
        while True:
            # Each process computes and diagnoses by itself. Then all carry out every motion.
            votes = engine.team.gather((*self._compute(heed_alarms), engine.steps_computed))
            outcomes, motions, counts = zip(*votes, strict=True)
            engine.steps_computed = max(counts)
            moved = [motion for motion in motions if motion]
            stands = all(motion.remedy.action in KEEPS_THE_STEP for motion in moved)
            if not stands:
                engine.reject()
            if symptom := self._carry_out(moved):
                return symptom
            if stands:
                return self._commit(list(outcomes))

    def _compute(self, heed_alarms: bool) -> tuple[Outcome, Motion | None]:
        engine = self.engine
        outcome = engine.compute()
        symptom = outcome.symptom
        if symptom is None or not (symptom.is_fault or (heed_alarms and self.config.diagnoses)):
            return outcome, None
        engine.reject()
        computed = engine.steps_computed
        case = Case(engine, self.snapshots, symptom)
        evidence = diagnose(case) if self.config.diagnoses else diagnose_numerics(case)
        evidence.symptom = evidence.symptom.seen_in(engine.team)
        remedy = choose_remedy(evidence, self.ledger, self.config)
        if remedy.action in (Action.FILTER, Action.LOWER_LOSS_SCALE):
            engine.steps_computed = computed - 1  # Routine, and no cost of healing.
        motion = Motion(remedy, evidence, self._facts(remedy, evidence))
        return evidence.clean_redo or outcome, motion

    def _carry_out(self, motions: list[Motion]) -> Symptom | None:
        """A stop outranks the other remedies, and those come before a replay, which costs most."""
        replays = [motion for motion in motions if motion.remedy.action == Action.REPLAY]
        others = [motion for motion in motions if motion.remedy.action != Action.REPLAY]
        done: set[Any] = set()
        # Of several loss scales, the lowest comes last and stays.
        others.sort(
            key=lambda m: (m.remedy.action != Action.STOP, -(m.evidence.fitting_loss_scale or 0))
        )
        for remedy, evidence, facts in others:
            key = remedy.action, evidence.fitting_size, evidence.fitting_loss_scale
            if evidence.culprits or evidence.infeasible or evidence.clean_redo or key not in done:
                self._apply(remedy, evidence, facts)
            done.add(key)
        if replays and all(motion.remedy.action in KEEPS_THE_STEP for motion in others):
            evidence = replays[0].evidence
            return replace(evidence.symptom, tried=tuple(evidence.tried))
        return None

    def _set_aside(self, reasons: dict[int, str], evidence: Evidence) -> None:
        """Quarantine samples, unless they are so many that the fault is systematic."""
        engine, known, symptom = self.engine, self.engine.plan.quarantine, evidence.symptom
        # What was left out at the start has passed a check of its own, or is the user's wish.
        met = {s: reason for s, (_, reason) in known.items() if s not in engine.plan.screened}
        bad = met | reasons
        total = len(engine.samples) - len(engine.plan.screened)
        seen = min(total, round((symptom.step + 1) * engine.order.samples_per_step))
        if is_systematic(len(bad), seen, total, self.config):
            reason = (
                f"The fault is systematic: {len(bad)} of the first {seen} samples are bad "
                f"(heal.max_bad_share={self.config.max_bad_share}). "
                + quarantine.in_common(engine.samples, bad)
            )
            raise Unhealable(symptom, reason, evidence.tried, list(reasons))
        known.update({sample: (symptom.step, reason) for sample, reason in reasons.items()})

    def _commit(self, outcomes: list[Outcome]) -> Outcome | Symptom:
        engine = self.engine
        for alarm in (outcome.symptom for outcome in outcomes):
            if alarm and alarm.step and not self.config.diagnoses:
                self.ledger.warn(alarm, "It was not looked into.")
        result = self.agreement.merge(outcomes)
        if isinstance(result, Symptom):
            engine.reject()
            return result
        failure, step = None, engine.state.step
        try:
            result = engine.commit(result)
        except Exception as error:  # The update may be half done, so only a replay can help.
            if is_dead_device(error) or is_likely_bug(error):
                raise
            failure = error_symptom(error, step).seen_in(engine.team)
        if failure := engine.team.first(failure):
            engine.state.step = step
        return failure or result

    def _apply(self, remedy: Remedy, evidence: Evidence, facts: dict[str, Any]) -> None:
        engine, plan, symptom = self.engine, self.engine.plan, evidence.symptom
        step, culprits = symptom.step, evidence.culprits
        blame = f" from {quarantine.name_samples(engine.samples, culprits)}" if culprits else ""
        blame = f",{blame}" if blame and symptom.error else blame  # After a message's own words.
        match remedy.action:
            case Action.STOP:
                raise Unhealable(symptom, remedy.reason, evidence.tried, culprits)
            case Action.FILTER:
                self._set_aside(evidence.infeasible, evidence)
                return
            case Action.TOLERATE:
                plan.tolerated_steps.add(step)
                return
            case Action.LOWER_LOSS_SCALE:
                self.ledger.overflows += 1
                engine.state.loss_scale.lower_to(evidence.fitting_loss_scale or 0)
                return
            case Action.KEEP_REDO:
                blame, action = ", gone when the step was redone", "Kept the redo"
            case Action.KEEP_REDO_AND_GO_NATIVE:
                plan.native_ctc_from = step + 1
                blame, action = ", gone when the step was redone", "CTC is native from now on"
            case Action.QUARANTINE:
                self._set_aside(evidence.guilty, evidence)
                action = "Set aside"
            case Action.LEAVE_OUT:
                plan.left_out.setdefault(step, []).extend(culprits)
                only = " with these weights or this augmentation only"
                blame += ", which is alone in its batch" if evidence.lone else only
                action = "Left out of this step"
            case Action.REDO_IN_FP32:
                plan.fp32_steps.add(step)
                blame, action = f" in {engine.precision} only", "Redone in fp32"
            case Action.STAY_IN_FP32:
                plan.fp32_from = step
                blame, action = f" in {engine.precision} only, again", "Staying in fp32"
            case Action.SPLIT:
                limit = evidence.fitting_size or 1
                plan.size_limits[step] = min(limit, plan.size_limits.get(step, limit))
                action = f"Split into {evidence.fitting_parts} micro-batches, as later ones will be"
                if engine.gauges.norm_layer_names:
                    action += " (BatchNorm statistics now come from each part)"
        assert remedy.cause is not None
        self.ledger.record(
            incident(symptom, remedy.cause, blame, f"{action}; LR unchanged.", facts)
        )

    def _facts(self, remedy: Remedy, evidence: Evidence) -> dict[str, Any]:
        facts: dict[str, Any] = {"tried": evidence.tried}
        if evidence.culprits:
            facts["samples"] = [self.engine.samples.id(sample) for sample in evidence.culprits]
        if remedy.cause in (Cause.BAD_SAMPLE, Cause.FRAGILE_OP, Cause.PRECISION):
            always = remedy.cause == Cause.FRAGILE_OP and not evidence.lone
            facts |= self.trace(remedy.cause, evidence.symptom, always)
        return facts

    def trace(self, cause: Cause, symptom: Symptom, always: bool = False) -> dict[str, Any]:
        """Trace the first incident of each kind, so that a model's bug cannot pass as bad data."""
        kind = symptom.kind
        first = not any(i["cause"] == cause and i["kind"] == kind for i in self.ledger.incidents)
        traceable = kind in (Kind.LOSS, Kind.GRADIENT, Kind.EXCEPTION)
        finding = trace_step(self.engine) if traceable and (first or always) else None
        return {"operation": asdict(finding)} if finding else {}
