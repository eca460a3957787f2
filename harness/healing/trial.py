"""Find out, by replay, whether a symptom came from the state, from the LR, or from nothing."""

from dataclasses import dataclass, field
from enum import Enum, auto

from harness.config import HealConfig
from harness.engine.plan import Plan
from harness.engine.state import Snapshot
from harness.engine.symptoms import Kind, Symptom
from harness.healing import verdict
from harness.healing.arms import Arm, ArmRunner
from harness.healing.drift import drifting_layers
from harness.healing.verdict import BETTER, EARLY_STEPS, FAR_BETTER, LASTING_LEAD, Baseline

REPLAY_MARGIN_STEPS = 5  # How far a replay must pass the symptom to count as clean.
RECOVERY_STEPS = 25  # How long a control gets to recover from the symptom by itself.
MIN_ARM_STEPS = 60
MAX_DOUBLINGS = 3  # Of a trial's length, while it cannot tell its arms apart.
FAR_GROWTH = 5.0  # Weights seldom have to grow this much to reach their optimum.
UNSTABLE = (Kind.RUNAWAY, Kind.COLLAPSE)  # Signs of the LR that no hard batch can imitate.


class Conclusion(Enum):
    CLEAN_REPLAY = auto()
    LOWER_LR_HELPS = auto()
    RECOVERS = auto()  # By itself, or as well as at any lower LR.
    NOTHING_HELPS = auto()


@dataclass
class Result:
    conclusion: Conclusion
    start: int
    arm: Arm  # The one to go on with; otherwise the control.
    tried: list[str] = field(default_factory=list)
    judged_to: int = 0  # The step up to which the lower rates were compared with each other.
    drifting: dict[str, float] = field(default_factory=dict)  # Layer: its growth at LR zero.


class Trial:
    def __init__(
        self,
        runner: ArmRunner,
        symptom: Symptom,
        baseline: Baseline,
        config: HealConfig,
        spare_steps: int,
    ) -> None:
        self.runner = runner
        self.engine = runner.engine
        self.plan: Plan = runner.engine.plan
        self.symptom = symptom
        self.baseline = baseline
        self.config = config
        self.ledger = runner.steps.ledger
        self.step_limit = self.ledger.trial_steps + spare_steps  # For optional arms.
        self.tried: list[str] = []
        self.drifting: dict[str, float] = {}

    def run(self, base: Snapshot, may_cut: bool) -> Result:
        result = self._compare(base, may_cut)
        returned = result.arm.fault or self.symptom.kind in result.arm.symptoms
        if result.conclusion in (Conclusion.RECOVERS, Conclusion.NOTHING_HELPS) and not returned:
            result.conclusion = Conclusion.CLEAN_REPLAY  # The control only met some other alarm.
        return result

    def _compare(self, base: Snapshot, may_cut: bool) -> Result:
        """The control comes first: the same steps from `base`, at the unchanged LR."""
        origin, start, step = base, base["step"], self.symptom.step
        control = self._replay(origin, step)
        if not control.symptoms:
            self._note(control, start, "the same LR")
            return Result(Conclusion.CLEAN_REPLAY, start, control, self.tried)
        end = self._capped(max(step + RECOVERY_STEPS, start + MIN_ARM_STEPS))
        self.runner.run(control, end)
        self._note(control, start, "the same LR")
        if not (control.shows(UNSTABLE) or verdict.is_hurt(control.losses, self.baseline)):
            return Result(Conclusion.RECOVERS, start, control, self.tried)
        if may_cut and self._was_wrong_from_the_start(start, end):
            base = self.runner.steps.snapshots.for_all(0) or base
        lower = self._descend(base, end, control) if may_cut else None
        if lower is None:
            return Result(
                Conclusion.NOTHING_HELPS, start, control, self.tried, drifting=self.drifting
            )
        if control.fault:  # A burst of glitches may simply have ended, so the control runs again.
            again = self._replay(origin, max(step, control.step))
            if not again.symptoms:
                self._note(again, start, "the same LR")
                return Result(Conclusion.CLEAN_REPLAY, start, again, self.tried)
        if self._duel(control, lower, base["step"]):
            return Result(Conclusion.LOWER_LR_HELPS, base["step"], lower, self.tried, judged_to=end)
        return Result(Conclusion.RECOVERS, start, control, self.tried)

    def _replay(self, base: Snapshot, past: int) -> Arm:
        arm = Arm(self.plan.fork(base["step"]), base)
        return self.runner.run(arm, self._capped(past + REPLAY_MARGIN_STEPS))

    def _was_wrong_from_the_start(self, start: int, end: int) -> bool:
        """Early trouble, or trouble in a warm-up that is short enough to try from its start."""
        warming_up = all(
            self.engine.schedule(earlier) < self.engine.schedule(start)
            for earlier in range(0, start, start // 20 + 1)
        )
        return start < EARLY_STEPS or (warming_up and self._affords(6 * end))

    def _descend(self, base: Snapshot, end: int, control: Arm) -> Arm | None:
        """The best arm on a ladder of lower rates, or None if all show the symptom."""
        start, scale = base["step"], self.plan.lr_scale(self.symptom.step)
        stop_on = (*UNSTABLE, Kind.SPIKE) if start == 0 else UNSTABLE
        best: Arm | None = None
        failures = 0
        while (scale := scale * self.config.lr_factor) >= self.config.min_lr_scale:
            if (best or not control.fault) and not self._affords(end - start):
                break
            arm = self.runner.run(Arm(self.plan.with_lr_scale(start, scale), base), end, stop_on)
            self._note(arm, start, f"LR x{scale:.3g}")
            if arm.shows(stop_on):
                failures += 1
                if best or (failures == 3 and self._fails_at_zero(base, arm.step, stop_on)):
                    break
            elif best is None:
                if not self._is_promising(arm, control):
                    return arm
                best = arm
            elif start > 0:
                # Late in a run any lower rate looks better for a while, as a schedule's end does.
                if self._lead(arm, best) < FAR_BETTER:
                    break
                best = arm
            else:
                # The first calm rate is still at the edge of stability, so a tie goes to the
                # lower one. So does a tie between two arms that have both learned nothing.
                gain = self._lead(arm, best)
                if gain < -BETTER:
                    break
                best = arm
                if gain <= BETTER and verdict.has_learned(arm.losses, self.baseline):
                    break
        return best

    def _is_promising(self, arm: Arm, control: Arm) -> bool:
        if control.fault or not verdict.has_learned(control.losses, self.baseline):
            return True
        return self._lead(arm, control) > (-BETTER if control.shows(UNSTABLE) else BETTER)

    def _fails_at_zero(self, base: Snapshot, until: int, stop_on: tuple[Kind, ...]) -> bool:
        """If the symptom comes without any update, the rest of the ladder is no use."""
        start = base["step"]
        arm = Arm(self.plan.with_lr_scale(start, 0.0), base)
        self.runner.run(arm, self._capped(until + REPLAY_MARGIN_STEPS), stop_on)
        self._note(arm, start, "LR zero")
        self.drifting = drifting_layers(self.engine.gauges.weights, base, arm.state)
        return arm.shows(stop_on)

    def _duel(self, control: Arm, lower: Arm, start: int) -> bool:
        """Whether `lower` beats the control. On a plateau that can take a longer look."""
        for doubling in range(MAX_DOUBLINGS + 1):
            if lower.fault:
                return False
            if control.fault or verdict.justifies_cut(control.losses, lower.losses, self.baseline):
                return True
            if not self._deserves_a_longer_look(control, lower):
                return False
            if doubling and self._lead(lower, control) > LASTING_LEAD:
                return True
            end = self._capped(2 * lower.step - start)
            cost = 2 * (end - lower.step)
            if doubling == MAX_DOUBLINGS or not cost or not self._affords(cost):
                break
            self._note(self.runner.run(control, end), start, "the same LR")
            self._note(self.runner.run(lower, end), start, f"LR x{lower.lr_scale:.3g}")
        # The control is unstable and has stopped learning, and the lower rate is ahead of it.
        return (
            verdict.is_stalled(control.losses)
            and verdict.has_learned(lower.losses, self.baseline)
            and self._lead(lower, control) > BETTER
        )

    def _deserves_a_longer_look(self, control: Arm, lower: Arm) -> bool:
        """Not if the control keeps up, still learns, and has only grown towards its optimum."""
        if not (control.shows(UNSTABLE) and self._is_promising(lower, control)):
            return False
        return (
            self._lead(lower, control) > BETTER
            or verdict.is_stalled(control.losses)
            or control.growth > FAR_GROWTH
        )

    def _lead(self, arm: Arm, other: Arm) -> float:
        return verdict.lead(arm.losses, other.losses, self.baseline)

    def _capped(self, step: int) -> int:
        return min(step, self.engine.total_steps)

    def _affords(self, steps: int) -> bool:
        return self.ledger.trial_steps + steps <= self.step_limit

    def _note(self, arm: Arm, start: int, rate: str) -> None:
        seen = arm.fault or next(iter(arm.symptoms.values()), None)
        result = f"{seen.text} at step {seen.step}" if seen else "no symptom"
        loss = "" if arm.fault or not arm.losses else f", loss {verdict.level(arm.losses):.3g}"
        self.tried.append(f"Replayed steps {start} to {arm.step} at {rate}: {result}{loss}.")
