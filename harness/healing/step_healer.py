"""Get one step committed: compute it, and while it fails, diagnose, decide and act."""

from dataclasses import asdict
from typing import Any

from harness.config import HealConfig
from harness.engine.step import Engine, Outcome
from harness.engine.symptoms import Kind, Symptom, error_symptom
from harness.errors import is_dead_device, is_likely_bug
from harness.healing import quarantine
from harness.healing.diagnosis import Diagnosis, Evidence
from harness.healing.ledger import Cause, Ledger, Unhealable, incident
from harness.healing.policy import Action, Remedy, choose_remedy, is_systematic
from harness.healing.snapshots import Snapshots
from harness.tracing.explain import trace_step


class StepHealer:
    def __init__(
        self, engine: Engine, snapshots: Snapshots, ledger: Ledger, config: HealConfig
    ) -> None:
        self.engine = engine
        self.snapshots = snapshots
        self.ledger = ledger
        self.config = config
        self.tried: list[str] = []  # The experiments of the last diagnosis.

    def step(self, heed_alarms: bool = True) -> Outcome | Symptom:
        """The committed step, or a symptom whose cause lies before this step."""
        self.tried = []
        # This ends: each remedy removes samples, lowers a bounded number, or is used once.
        while True:
            outcome = self.engine.compute()
            symptom = outcome.symptom
            if symptom is None or not (symptom.is_fault or heed_alarms):
                return self._commit(outcome)
            if not (symptom.is_fault or self.config.diagnoses):
                if symptom.step:
                    self.ledger.warn(symptom, "It was not looked into.")
                return self._commit(outcome)
            self.engine.reject()
            computed = self.engine.steps_computed
            diagnosis = Diagnosis(self.engine, self.snapshots, symptom)
            evidence = diagnosis.complete() if self.config.diagnoses else diagnosis.numerics_only()
            self.tried = evidence.tried
            remedy = choose_remedy(evidence, self.ledger, self.config)
            if remedy.action == Action.REPLAY:
                return evidence.symptom
            if remedy.action in (Action.FILTER, Action.LOWER_LOSS_SCALE):
                self.engine.steps_computed = computed - 1  # Routine, and no cost of healing.
            self._apply(remedy, evidence)
            if evidence.clean_redo:
                return self._commit(evidence.clean_redo)

    def set_aside(self, reasons: dict[int, str], symptom: Symptom) -> None:
        """Quarantine samples, unless they are so many that the fault is systematic."""
        engine, known = self.engine, self.engine.plan.quarantine
        # What was left out at the start has passed a check of its own, or is the user's wish.
        met = {s: reason for s, (_, reason) in known.items() if s not in engine.plan.screened}
        bad = met | reasons
        total = len(engine.samples) - len(engine.plan.screened)
        seen = min(total, (symptom.step + 1) * engine.order.batch_size * engine.order.accumulate)
        if is_systematic(len(bad), seen, total, self.config):
            reason = (
                f"The fault is systematic: {len(bad)} of the first {seen} samples are bad "
                f"(heal.max_bad_share={self.config.max_bad_share}). "
                + quarantine.in_common(engine.samples, bad)
            )
            raise Unhealable(symptom, reason, self.tried, list(reasons))
        known.update({sample: (symptom.step, reason) for sample, reason in reasons.items()})

    def _commit(self, outcome: Outcome) -> Outcome | Symptom:
        try:
            return self.engine.commit(outcome)
        except Exception as error:  # The update may be half done, so only a replay can help.
            if is_dead_device(error) or is_likely_bug(error):
                raise
            return error_symptom(error, outcome.step)

    def _apply(self, remedy: Remedy, evidence: Evidence) -> None:
        engine, plan, symptom = self.engine, self.engine.plan, evidence.symptom
        step, culprits = symptom.step, list(evidence.guilty) or evidence.fragile
        blame = f" from {quarantine.name_samples(engine.samples, culprits)}" if culprits else ""
        blame = f",{blame}" if blame and symptom.error else blame  # After a message's own words.
        facts = self._facts(remedy, evidence, culprits)
        match remedy.action:
            case Action.STOP:
                raise Unhealable(symptom, remedy.reason, evidence.tried, culprits)
            case Action.FILTER:
                return self.set_aside(evidence.infeasible, symptom)
            case Action.TOLERATE:
                return plan.tolerated_steps.add(step)
            case Action.LOWER_LOSS_SCALE:
                self.ledger.overflows += 1
                return engine.state.loss_scale.lower_to(evidence.fitting_loss_scale or 0)
            case Action.KEEP_REDO:
                blame, action = ", gone when the step was redone", "Kept the redo"
            case Action.KEEP_REDO_AND_GO_NATIVE:
                plan.native_ctc_from = step + 1
                blame, action = ", gone when the step was redone", "CTC is native from now on"
            case Action.QUARANTINE:
                self.set_aside(evidence.guilty, symptom)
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
                plan.size_limits[step] = evidence.fitting_size or 1
                action = (
                    f"Split into {len(engine.layout(step))} micro-batches, as later ones will be"
                )
                if engine.gauges.norm_layer_names:
                    action += " (BatchNorm statistics now come from each part)"
        assert remedy.cause is not None
        self.ledger.record(
            incident(symptom, remedy.cause, blame, f"{action}; LR unchanged.", facts)
        )

    def _facts(self, remedy: Remedy, evidence: Evidence, culprits: list[int]) -> dict[str, Any]:
        facts: dict[str, Any] = {"tried": evidence.tried}
        if culprits:
            facts["samples"] = [self.engine.samples.id(sample) for sample in culprits]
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
