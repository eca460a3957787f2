"""Did a symptom come from the state, from the LR, or from nothing? A pure function decides.

`decide` takes what a trial has measured so far, and gives either the verdict or the next replay
that it needs. It sees no model and no data. trial.py runs the replays.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from harness.config import HealConfig
from harness.healing import curves
from harness.healing.curves import BETTER, EARLY_STEPS, FAR_BETTER, LASTING_LEAD, Baseline, Curve
from harness.step.symptoms import Kind, Symptom

REPLAY_MARGIN_STEPS = 5  # How far a replay must pass the symptom to count as clean.
RECOVERY_STEPS = 25  # How long the control gets to recover from the symptom by itself.
MIN_BRANCH_STEPS = 60  # Fewer do not show whether a rate learns.
MAX_DOUBLINGS = 3  # Of a trial's length, while it cannot tell its branches apart.
FAILURES_BEFORE_ZERO = 3  # After this many lower rates have failed, test whether any can help.
BRANCHES_FROM_THE_START = 6  # A search from step 0 usually takes this many, so budget for them.
FAR_GROWTH = 5.0  # Weights seldom have to grow this much to reach their optimum.
UNSTABLE = (Kind.RUNAWAY, Kind.COLLAPSE)  # Signs of a high LR, which no hard batch can cause.
CLIMB_BACK_STEPS = 200  # Stable steps before the LR returns, and steps that must then remain.

CONTROL = "control"  # The branch at the unchanged LR.


@dataclass(frozen=True)
class TrialContext:
    """What is known before the trial."""

    symptom: Symptom
    start: int  # A step before the symptom's onset.
    first_step: int  # The earliest that can be restored.
    last_step: int  # The run's length, as far as it is known.
    baseline: Baseline
    lr_scale: float
    config: HealConfig
    may_cut: bool
    warming_up: bool  # Whether the LR has only risen before `start`.
    budget: int  # The count of trial steps that optional replays must not exceed.


@dataclass(frozen=True)
class ReplayRequest:
    """A request: begin this branch at `start`, or go on with it, up to step `until`."""

    branch: str
    start: int
    until: int
    lr_scale: float | None = None  # None: unchanged.
    stop_on: tuple[Kind, ...] = ()
    rival: str = CONTROL  # The best so far. All but it, this one and the control can be freed.


@dataclass(frozen=True)
class Measurement:
    """All of one branch so far."""

    start: int
    step: int  # How far it has come.
    lr_scale: float
    losses: Curve  # Empty if the loss says nothing about the model's quality.
    symptoms: tuple[Symptom, ...] = ()  # The first of each kind.
    growth: float = 1.0  # Of the weight that has grown most since step 0.
    trial_steps: int = 0  # That the run has spent, this replay included.

    @property
    def fault(self) -> Symptom | None:
        return next((symptom for symptom in self.symptoms if symptom.is_fault), None)

    def shows(self, kinds: Collection[Kind]) -> bool:
        return any(symptom.is_fault or symptom.kind in kinds for symptom in self.symptoms)


class Conclusion(Enum):
    CLEAN_REPLAY = auto()
    LOWER_LR_HELPS = auto()
    RECOVERS = auto()  # By itself, or as well as at any lower LR.
    NOTHING_HELPS = auto()


@dataclass(frozen=True)
class Verdict:
    conclusion: Conclusion
    branch: str  # The one to go on with; otherwise the control.
    tried: list[str] = field(default_factory=list)  # Each replay and its result, in words.
    compared_to: int = 0  # The step up to which the lower rates were compared with each other.


def decide(context: TrialContext, measurements: Sequence[Measurement]) -> ReplayRequest | Verdict:
    """`measurements` are the results of the replays that earlier calls asked for, in order."""
    search = _Search(context).conclude()
    try:
        request = next(search)
        for measurement in measurements:
            request = search.send(measurement)
    except StopIteration as end:
        return end.value
    return request


def scale_for_the_peak(
    scale: float, lr: Callable[[int], float], start: int, compared_to: int, last_step: int
) -> float:
    """A trial early in a warm-up has only shown the rate that it reached to be safe."""
    peak = max(map(lr, range(start, last_step, last_step // 200 + 1)))
    reached = max(map(lr, range(start, compared_to)))
    return scale * reached / peak if 0 < reached < 0.9 * peak else scale


def step_to_climb_back(start: int, now: int, last_step: int, failed_before: bool) -> int | None:
    """After a late cut the old rate returns, unless it has failed before or the run ends soon."""
    back_at = now + CLIMB_BACK_STEPS
    in_time = back_at + CLIMB_BACK_STEPS <= last_step
    return back_at if start and in_time and not failed_before else None


T = TypeVar("T")
Requests = Generator[ReplayRequest, Measurement, T]  # Asks for replays on its way to a T.


class _Search:
    def __init__(self, context: TrialContext) -> None:
        self.context = context
        self.baseline = context.baseline
        self.factor, self.floor = context.config.lr_factor, context.config.min_lr_scale
        self.branches: dict[str, Measurement] = {}
        self.tried: list[str] = []
        self.trial_steps = 0

    @property
    def control(self) -> Measurement:
        return self.branches[CONTROL]

    def conclude(self) -> Requests[Verdict]:
        """The control comes first: the same steps again, at the unchanged LR."""
        context = self.context
        start, step = context.start, context.symptom.step
        yield from self._ask(ReplayRequest(CONTROL, start, self._past(step)), note_symptoms=False)
        if not self.control.symptoms:
            return Verdict(Conclusion.CLEAN_REPLAY, CONTROL, self.tried)
        end = min(max(step + RECOVERY_STEPS, start + MIN_BRANCH_STEPS), context.last_step)
        control = yield from self._ask(ReplayRequest(CONTROL, start, end))
        if not (control.shows(UNSTABLE) or curves.is_hurt(control.losses, self.baseline)):
            return self._no_cut(Conclusion.RECOVERS)
        lower = (yield from self._descend(end)) if context.may_cut else None
        if lower is None:
            return self._no_cut(Conclusion.NOTHING_HELPS)
        if control.fault:  # A run of transient faults may have ended, so try the same LR again.
            request = ReplayRequest(
                "second control", start, self._past(step, control.step), rival=lower
            )
            if not (yield from self._ask(request, note_symptoms=False)).symptoms:
                return Verdict(Conclusion.CLEAN_REPLAY, request.branch, self.tried)
        if not (yield from self._beats_control(lower)):
            return self._no_cut(Conclusion.RECOVERS)
        chosen = self.branches[lower]
        longer = min(max(2 * end, chosen.step), context.last_step)
        if chosen.start == 0 and chosen.losses and end < longer and self._affords(3 * longer):
            lower, end = (yield from self._refine(lower, longer)), longer
            if (yield from self._clears_control(lower, end)):
                return self._no_cut(Conclusion.RECOVERS)
        return Verdict(Conclusion.LOWER_LR_HELPS, lower, self.tried, compared_to=end)

    def _no_cut(self, conclusion: Conclusion) -> Verdict:
        """If the control met only some other alarm, the symptom itself did not return."""
        returned = self.control.shows([self.context.symptom.kind])
        return Verdict(conclusion if returned else Conclusion.CLEAN_REPLAY, CONTROL, self.tried)

    def _descend(self, end: int) -> Requests[str | None]:
        """Try ever lower rates. Returns the best branch, or None if all show the symptom."""
        context, best, failures = self.context, None, 0
        start, scale = context.start, context.lr_scale
        affordable = self._affords(BRANCHES_FROM_THE_START * end)
        if start < EARLY_STEPS or (context.warming_up and affordable):
            start = context.first_step  # The rate was wrong from the start.
        stop_on = (*UNSTABLE, Kind.SPIKE) if start == 0 else UNSTABLE
        while (scale := scale * self.factor) >= self.floor:
            if (best or not self.control.fault) and not self._affords(end - start):
                break
            name, rival = f"x{scale}", best or CONTROL
            branch = yield from self._ask(ReplayRequest(name, start, end, scale, stop_on, rival))
            if branch.shows(stop_on):
                if best:
                    break
                if (failures := failures + 1) == FAILURES_BEFORE_ZERO:
                    request = ReplayRequest("zero", start, self._past(branch.step), 0.0, stop_on)
                    if (yield from self._ask(request)).shows(stop_on):
                        break  # It comes without any update, so no rate can help.
            elif best is None:
                best = name
                if not self._is_promising(branch):
                    break
            elif start > 0:
                # Late in a run any lower rate looks better for a while, as a schedule's end does.
                if self._lead(branch, self.branches[best]) < FAR_BETTER:
                    break
                best = name
            else:
                # The first stable rate is still at the edge of stability, so a tie goes to the
                # lower one. If neither has learned anything, the search goes on.
                if (gain := self._lead(branch, self.branches[best])) < -BETTER:
                    break
                best = name
                if not branch.losses or (gain <= BETTER and self._has_learned(branch)):
                    break
        return best

    def _beats_control(self, name: str) -> Requests[bool]:
        """On a plateau the two look alike, so both may run on, twice as far each time."""
        for doubling in range(MAX_DOUBLINGS + 1):
            control, lower = self.control, self.branches[name]
            if lower.fault:
                return False
            if control.fault or curves.justifies_cut(control.losses, lower.losses, self.baseline):
                return True
            if not self._is_worth_running_on(lower):
                return False
            if doubling and self._lead(lower, control) > LASTING_LEAD:
                return True
            end = min(2 * lower.step - lower.start, self.context.last_step)
            cost = 2 * (end - lower.step)
            if doubling == MAX_DOUBLINGS or not cost or not self._affords(cost):
                break
            yield from self._ask(ReplayRequest(CONTROL, control.start, end, rival=name))
            yield from self._ask(ReplayRequest(name, lower.start, end, lower.lr_scale))
        # The control is unstable. If it has also stopped learning, a small lead is enough.
        ahead = self._has_learned(lower) and self._lead(lower, control) > BETTER
        return ahead and curves.is_stalled(control.losses)

    def _refine(self, best: str, end: int) -> Requests[str]:
        """A rate for the whole run deserves a longer comparison with its neighbours.

        Only the loss counts here. The first stable rate may be too high for later, and a well-tuned
        one may set off an alarm while its weights grow to their size.
        """
        context, first = self.context, best
        scale = (
            yield from self._ask(ReplayRequest(best, 0, end, self.branches[best].lr_scale))
        ).lr_scale
        # A higher rate is the riskier one, so it has to be clearly better.
        for factor, margin in ((self.factor, 0.0), (1 / self.factor, BETTER)):
            rate = scale * factor
            while self.floor <= rate < 0.99 * context.lr_scale and self._affords(end):
                rival = yield from self._ask(ReplayRequest(f"x{rate}", 0, end, rate, rival=best))
                holder = self.branches[best]
                if rival.fault or not (holder.fault or self._lead(rival, holder) > margin):
                    break
                best, rate = f"x{rate}", rate * factor
            if best != first:
                break
        return best

    def _clears_control(self, best: str, end: int) -> Requests[bool]:
        """If the best rate is the very next one and has the same alarm, the alarm proves nothing.

        A control that goes on learning is then left alone, even if it starts more slowly.
        """
        branch, context = self.branches[best], self.context
        is_next = branch.lr_scale > 0.99 * context.lr_scale * self.factor
        if self.control.fault or not (is_next and branch.shows([context.symptom.kind])):
            return False
        control = yield from self._ask(ReplayRequest(CONTROL, self.control.start, end, rival=best))
        learns = self._has_learned(control) and not curves.is_stalled(control.losses)
        return learns and not control.fault

    def _is_promising(self, lower: Measurement) -> bool:
        control = self.control
        if control.fault or not self._has_learned(control):
            return True
        return self._lead(lower, control) > (-BETTER if control.shows(UNSTABLE) else BETTER)

    def _is_worth_running_on(self, lower: Measurement) -> bool:
        """Not if the control keeps up, still learns, and has only grown towards its optimum."""
        control = self.control
        if not (control.shows(UNSTABLE) and self._is_promising(lower)):
            return False
        behind = self._lead(lower, control) > BETTER
        return behind or curves.is_stalled(control.losses) or control.growth > FAR_GROWTH

    def _ask(self, request: ReplayRequest, note_symptoms: bool = True) -> Requests[Measurement]:
        branch = self.branches[request.branch] = yield request
        self.trial_steps = branch.trial_steps
        if note_symptoms or not branch.symptoms:
            self.tried.append(_describe(branch, request.lr_scale))
        return branch

    def _lead(self, branch: Measurement, other: Measurement) -> float:
        return curves.lead(branch.losses, other.losses, self.baseline)

    def _has_learned(self, branch: Measurement) -> bool:
        return curves.has_learned(branch.losses, self.baseline)

    def _past(self, *steps: int) -> int:
        return min(max(steps) + REPLAY_MARGIN_STEPS, self.context.last_step)

    def _affords(self, steps: int) -> bool:
        return self.trial_steps + steps <= self.context.budget


def _describe(branch: Measurement, lr_scale: float | None) -> str:
    rate = "the same LR" if lr_scale is None else f"LR x{lr_scale:.3g}" if lr_scale else "LR zero"
    seen = branch.fault or next(iter(branch.symptoms), None)
    result = f"{seen.text} at step {seen.step}" if seen else "no symptom"
    loss = "" if branch.fault or not branch.losses else f", loss {curves.level(branch.losses):.3g}"
    return f"Replayed steps {branch.start} to {branch.step} at {rate}: {result}{loss}."
