"""Act on a symptom whose cause lies in earlier steps: roll back, back off, go on, or stop."""

from typing import Any, NamedTuple

from harness.config import HealConfig
from harness.engine.outcome import Outcome
from harness.engine.state import Snapshot
from harness.engine.symptoms import NON_FINITE, Kind, Symptom
from harness.errors import Interrupted
from harness.healing.arms import Arm, ArmRunner
from harness.healing.detectors import RUNAWAY_STEPS
from harness.healing.drift import describe_drift
from harness.healing.ledger import Cause, Unhealable, incident
from harness.healing.trial import Conclusion, Result, Trial
from harness.healing.verdict import Baseline

BUDGET_STEPS = 1000  # `heal.max_rollbacks` counts within this many.
RECURRENCE_STEPS = 50  # A symptom this soon after a rollback means that it was too short.
MAX_DEPTH = 3
MIN_SPARE_STEPS = 300  # Trials may cost as many steps as the run has, and at least this many.
CLIMB_BACK_STEPS = 200  # Calm steps before the LR returns, and steps that must then remain.


class Rollback(NamedTuple):
    start: int
    outcomes: list[Outcome]  # The steps that the winning trial has already taken from there.


class RunHealer:
    def __init__(self, runner: ArmRunner, config: HealConfig) -> None:
        self.runner = runner
        self.engine = runner.engine
        self.snapshots = runner.steps.snapshots
        self.ledger = runner.steps.ledger
        self.config = config

    def heal(self, symptom: Symptom) -> Rollback | None:
        """None if the run goes on untouched."""
        tried = list(symptom.tried)
        if not symptom.is_fault and not (self.config.diagnoses and self._spare_steps() > 0):
            self._go_on(symptom, "It was not looked into.")
            return None
        if not self.config.enabled:
            raise Unhealable(symptom, "Healing is off.", tried)
        if self.ledger.rollbacks(since=symptom.step - BUDGET_STEPS) >= self.config.max_rollbacks:
            limit = f"heal.max_rollbacks={self.config.max_rollbacks}"
            reason = f"Trouble keeps coming back: {limit} within {BUDGET_STEPS} steps is spent."
            raise Unhealable(symptom, reason, tried)
        if not self.config.diagnoses:
            return self._back_off_blindly(symptom, tried)

        result = self._investigate(symptom, tried)
        if result.conclusion == Conclusion.CLEAN_REPLAY:
            return self._roll_back(symptom, result)
        if result.conclusion == Conclusion.LOWER_LR_HELPS:
            return self._back_off(symptom, result)
        if symptom.kind == Kind.MEMORY:
            reason = "The optimizer's update does not fit. Use a smaller model, or more memory."
            raise Unhealable(symptom, reason, result.tried)
        if symptom.is_fault:
            raise Unhealable(symptom, self._why_nothing_helps(result), result.tried)
        self._dismiss(symptom, result)
        return None

    def _investigate(self, symptom: Symptom, tried: list[str]) -> Result:
        """Run trials from ever further back, and leave the state as it was found."""
        state, losses = self.engine.state, self.runner.monitor.loss
        found = state.snapshot()
        memory = symptom.kind == Kind.MEMORY  # In the update, which no LR makes smaller.
        baseline, spent = Baseline(losses.start, losses.best), self.ledger.trial_steps
        try:
            for depth in range(self._first_depth(symptom), MAX_DEPTH + 1):
                base = self._state_before(symptom, depth, tried)
                trial = Trial(self.runner, symptom, baseline, self.config, self._spare_steps())
                result = trial.run(base, may_cut=not (memory or self._obstacle_to_cut()))
                result.tried = tried = tried + result.tried
                hopeless = result.conclusion == Conclusion.NOTHING_HELPS and symptom.is_fault
                at_the_start = result.start <= self.snapshots.earliest
                if not hopeless or at_the_start or result.drifting or memory:
                    break
            return result
        except Interrupted:  # The resumed run repeats these trials, and needs the same budget.
            self.ledger.trial_steps = spent
            raise
        finally:
            state.restore(found)

    def _first_depth(self, symptom: Symptom) -> int:
        recent = self.ledger.rollbacks(since=symptom.step - RECURRENCE_STEPS)
        return min(recent // 2, MAX_DEPTH)

    def _state_before(self, symptom: Symptom, depth: int, tried: list[str]) -> Snapshot:
        onset = symptom.step if symptom.onset is None else symptom.onset
        target = self.snapshots.target(onset, depth)
        held = self.snapshots.for_all(target)
        if held is None:
            raise Unhealable(symptom, "No intact state is left to roll back to.", tried)
        if held["step"] == target:
            return held
        arm = self.runner.run(Arm(self.engine.plan.fork(target), held), target)
        return held if arm.fault else arm.state

    def _spare_steps(self) -> int:
        return max(self.engine.total_steps, MIN_SPARE_STEPS) - self.ledger.trial_steps

    def _obstacle_to_cut(self) -> str | None:
        config = self.config
        lowest = min(self.engine.plan.lr_scales.values(), default=1.0)
        if config.policy == "keep_lr":
            return "heal.policy=keep_lr rules out a lower LR"
        if self.ledger.count(Cause.DIVERGENCE) >= config.max_lr_cuts:
            return f"heal.max_lr_cuts={config.max_lr_cuts} is spent"
        if lowest * config.lr_factor < config.min_lr_scale:
            return f"the LR has reached heal.min_lr_scale={config.min_lr_scale}"
        return None

    def _why_nothing_helps(self, result: Result) -> str:
        if result.drifting:
            return describe_drift(result.drifting)
        return f"It returns on replay, and {self._obstacle_to_cut() or 'at every lower LR'}."

    def _roll_back(self, symptom: Symptom, result: Result) -> Rollback:
        action = f"Rolled back to step {result.start}; LR unchanged."
        evidence = {"tried": result.tried, "rolled_back_to": result.start}
        cause, blame = Cause.CORRUPT_STATE, ", gone on replay, so the state was corrupt"
        if symptom.kind == Kind.MEMORY:
            cause, blame = Cause.OUT_OF_MEMORY, " in the update, gone on replay"
        evidence |= self._trace(cause, symptom)
        self.ledger.record(incident(symptom, cause, blame, action, evidence))
        return self._adopt(result.arm, result.start)

    def _back_off(self, symptom: Symptom, result: Result) -> Rollback:
        engine, arm, start = self.engine, result.arm, result.start
        failed, scale = engine.plan.lr_scale(symptom.step), arm.lr_scale
        # A trial early in a warm-up has only shown the rate that it reached to be safe.
        ahead = range(start, engine.total_steps, engine.total_steps // 200 + 1)
        peak = max(map(engine.schedule, ahead))
        reached = max(map(engine.schedule, range(start, result.judged_to)))
        if 0 < reached < 0.9 * peak:
            scale = max(scale * reached / peak, self.config.min_lr_scale)
            base = self.snapshots.for_all(start)
            assert base is not None  # The trial came from it.
            arm = Arm(engine.plan.with_lr_scale(start, scale), base)
        action = f"Rolled back to step {start}; LR x{scale:.3g}"
        failed_before = any(s <= failed * 1.001 for s in self.ledger.failed_lr_scales)
        back_at = arm.step + CLIMB_BACK_STEPS
        if start and not failed_before and back_at + CLIMB_BACK_STEPS <= engine.total_steps:
            arm.plan.lr_scales[back_at] = failed
            action += f" until step {back_at}"
        self.ledger.failed_lr_scales.append(failed)
        evidence = {"tried": result.tried, "rolled_back_to": start, "lr_scale": scale}
        evidence |= self._trace(Cause.DIVERGENCE, symptom)
        blame = ", which returns on replay and goes away at a lower LR"
        self.ledger.record(incident(symptom, Cause.DIVERGENCE, blame, action + ".", evidence))
        return self._adopt(arm, start)

    def _back_off_blindly(self, symptom: Symptom, tried: list[str]) -> Rollback:
        """The classic policy."""
        if symptom.kind not in NON_FINITE:
            raise Unhealable(symptom, "The classic policy heals only NaN.", tried)
        if obstacle := self._obstacle_to_cut():
            raise Unhealable(symptom, f"It keeps coming back, and {obstacle}.", tried)
        base = self._state_before(symptom, self._first_depth(symptom), tried)
        start, plan = base["step"], self.engine.plan
        scale = min(plan.lr_scales.values(), default=1.0) * self.config.lr_factor
        action = f"Rolled back to step {start}; LR x{scale:.3g}."
        evidence = {"tried": tried, "rolled_back_to": start, "lr_scale": scale}
        self.ledger.record(incident(symptom, Cause.DIVERGENCE, ", not diagnosed", action, evidence))
        return self._adopt(Arm(plan.with_lr_scale(start, scale), base), start)

    def _trace(self, cause: Cause, symptom: Symptom) -> dict[str, Any]:
        team = self.engine.team
        mine = team.rank == (symptom.rank or 0)
        return team.first(self.runner.steps.trace(cause, symptom) if mine else None) or {}

    def _adopt(self, arm: Arm, start: int) -> Rollback:
        self.runner.adopt(arm)
        self.snapshots.forget_after(start)
        return Rollback(start, arm.outcomes)

    def _dismiss(self, symptom: Symptom, result: Result) -> None:
        """The trial changed nothing. Its control has been further, so rest that long."""
        control = result.arm
        for kind in {symptom.kind, *control.symptoms} - {Kind.STATISTICS}:
            self.ledger.mute(kind.value, control.step + RUNAWAY_STEPS)
        if result.conclusion == Conclusion.NOTHING_HELPS:
            self._go_on(symptom, self._why_nothing_helps(result))
        else:
            self.engine.plan.tolerated_steps.add(symptom.step)
        self.ledger.false_alarms.append(
            {"step": symptom.step, "symptom": symptom.text, "tried": result.tried}
        )

    def _go_on(self, symptom: Symptom, note: str) -> None:
        self.ledger.warn(symptom, note)
        self.engine.plan.tolerated_steps.add(symptom.step)
        self.ledger.rest(symptom.kind.value, symptom.step + 1)
