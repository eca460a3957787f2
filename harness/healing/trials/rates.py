"""The symptom returns on replay. Does a lower LR cure it, and which one is best?"""

from collections.abc import Callable
from dataclasses import replace

from harness.healing import curves
from harness.healing.curves import BETTER, FAR_BETTER, LASTING_LEAD
from harness.healing.detectors import FAR_GROWTH
from harness.healing.scales import LEVEL_STEPS, RECENT_STEPS, REPEATS
from harness.healing.trials.replays import (
    MIN_BRANCH_STEPS,
    UNSTABLE,
    Conclusion,
    Measurement,
    ReplayRequest,
    Replays,
    Requests,
    Verdict,
)
from harness.step.symptoms import Kind

BRANCHES_FROM_THE_START = 6  # A search from step 0 usually takes this many, so budget for them.
CLIMB_BACK_STEPS = 200  # Stable steps before the LR returns, and steps that must then remain.


def scale_for_the_peak(
    scale: float, lr: Callable[[int], float], start: int, compared_to: int, last_step: int
) -> float:
    """Lower `scale` so that the warm-up peaks at the highest LR that the trial has tested.

    A trial early in a warm-up says nothing about the higher rates that come later.
    """
    peak = max(map(lr, range(start, last_step, last_step // 200 + 1)))
    reached = max(map(lr, range(start, compared_to)))
    return scale * reached / peak if 0 < reached < 0.9 * peak else scale


def step_to_climb_back(start: int, now: int, last_step: int, failed_before: bool) -> int | None:
    """After a late cut the old rate returns, unless it has failed before or the run ends soon."""
    back_at = now + CLIMB_BACK_STEPS
    in_time = back_at + CLIMB_BACK_STEPS <= last_step
    return back_at if start and in_time and not failed_before else None


class RateSearch:
    def __init__(self, replays: Replays) -> None:
        self.replays = replays
        self.context = context = replays.context
        self.factor = context.config.lr_factor
        self.floor = context.config.min_lr_scale
        self.ran_out = False  # Whether the budget ended the descent.

    @property
    def best(self) -> Measurement:
        assert self.replays.best is not None
        return self.replays.branches[self.replays.best]

    def descend(self) -> Requests[bool]:
        """Try ever lower rates, and keep the best. False if all show the symptom."""
        replays, context, end = self.replays, self.context, self.context.end
        start, scale, failures = context.start, context.original.lr_scale, 0
        affordable = replays.affords(BRANCHES_FROM_THE_START * end)
        if start < RECENT_STEPS or (context.warming_up and affordable):
            start = context.first_step  # The rate was wrong from the start.
        stop_on: tuple[Kind, ...] = (*UNSTABLE, Kind.SPIKE) if start == 0 else UNSTABLE
        stable: list[Measurement] = []
        spiked_at = None  # With the rate before.
        while (scale := scale * self.factor) >= self.floor:
            if (stable or not replays.control.fault) and not replays.affords(end - start):
                self.ran_out = True
                break
            branch = yield from replays.ask(ReplayRequest(f"x{scale}", start, end, scale, stop_on))
            # An explosion in the first steps is noticed at the same step, whatever the rate.
            has_spiked = branch.shows(stop_on) and not branch.shows(UNSTABLE)
            spike = branch.step if has_spiked and branch.step > LEVEL_STEPS else None
            if spike and (stable or spike == spiked_at):
                # The data causes this spike: it came at the same step with the previous rate, or a
                # higher rate did not have it. Ignore spikes, and retry the rates that it ruled out.
                stop_on = UNSTABLE
                scale /= self.factor if stable else self.factor**2
                continue
            spiked_at = spike
            if not branch.shows(stop_on):
                stable.append(branch)
                if not self._goes_lower(f"x{scale}"):
                    break
            elif stable:
                break
            elif (failures := failures + 1) == REPEATS:  # Test whether any rate can help.
                request = ReplayRequest("zero", start, context.past(branch.step), 0.0, UNSTABLE)
                if (zero := (yield from replays.ask(request))).shows(UNSTABLE):
                    break  # It comes without any update, so no rate can help.
                if zero.shows([Kind.SPIKE]):  # The first batch was an unusually easy one.
                    stop_on = UNSTABLE
        if len(stable) > 2 and self.best.losses and not replays.has_learned(self.best):
            # No rate has learned much yet, and ties have favoured the lowest, which barely moves
            # the weights. Choose by the loss instead.
            winner = min(stable, key=lambda branch: curves.level(branch.losses))
            if winner is not self.best:
                replays.best = f"x{winner.lr_scale} again"
                yield from replays.ask(ReplayRequest(replays.best, start, end, winner.lr_scale))
        return bool(stable)

    def choose(self) -> Requests[Verdict]:
        """Between the control and the best of the lower rates."""
        replays, context, end = self.replays, self.context, self.context.end
        if not (yield from self._beats_control()):
            worse = replays.lead(self.best, replays.control) < -BETTER
            no_cut = replays.verdict(Conclusion.RECOVERS)
            return replace(no_cut, note=self._near_miss(), rate_is_cleared=worse)
        chosen = self.best
        longer = min(max(2 * end, chosen.step), context.last_step)
        if chosen.start == 0 and chosen.losses and end < longer and replays.affords(3 * longer):
            end = longer
            yield from self._refine(end, ceiling=context.original.lr_scale)
            if (yield from self._clears_control(end)):
                return replace(replays.verdict(Conclusion.RECOVERS), rate_is_cleared=True)
        if not (replays.control.fault or (yield from self._beats_standing_still())):
            note = "no lower rate has a lower loss than a model that is not trained at all"
            return replace(replays.verdict(Conclusion.NOTHING_HELPS), note=note)
        return replace(replays.verdict(Conclusion.LOWER_LR_HELPS, replays.best), compared_to=end)

    def review(self, failed_scale: float) -> Requests[Verdict]:
        """A user's loop had given too few steps when its rate was cut. Now there are enough."""
        replays, end = self.replays, self.context.last_step
        yield from replays.run_control(end)
        replays.best = replays.control_name
        yield from self._refine(end, ceiling=failed_scale)
        changed = replays.best != replays.control_name
        conclusion = Conclusion.LOWER_LR_HELPS if changed else Conclusion.RECOVERS
        return replace(replays.verdict(conclusion, replays.best), compared_to=end)

    def _goes_lower(self, name: str) -> bool:
        """Weigh a branch without symptoms against the best so far. Is a lower rate worth a try?"""
        replays, context, branch = self.replays, self.context, self.replays.branches[name]
        if replays.best is None:
            replays.best = name
            return self._is_promising(branch)
        gain = replays.lead(branch, self.best)
        if branch.start > 0:
            # Late in a run any lower rate looks better for a while, as a schedule's end does.
            replays.best = name if gain >= FAR_BETTER else replays.best
            return gain >= FAR_BETTER
        if gain < -BETTER:
            return False
        # The first stable rate is still at the edge of stability, so a tie goes to the lower one.
        replays.best = name
        if not branch.losses or context.end < MIN_BRANCH_STEPS:  # Nothing can tell rates apart.
            return gain > BETTER
        return gain > BETTER or not replays.has_learned(branch)

    def _beats_control(self) -> Requests[bool]:
        """Whether the best lower rate beats the control by enough to justify a cut.

        On a plateau the two look alike, so both may be extended up to `REPEATS` times, doubling
        their length each time.
        """
        replays, baseline = self.replays, self.context.baseline
        for doubling in range(REPEATS + 1):
            control, lower = replays.control, self.best
            if lower.fault:
                return False
            if control.fault or curves.justifies_cut(control.losses, lower.losses, baseline):
                return True
            if not self._is_worth_running_on(lower):
                return False
            if doubling and replays.lead(lower, control) > LASTING_LEAD:
                return True
            end = min(2 * lower.step - lower.start, self.context.last_step)
            cost = 2 * (end - lower.step)
            if doubling == REPEATS or not cost or not replays.affords(cost):
                break
            yield from replays.run_control(end)
            yield from self._run_best(end)
        # The control is unstable. If it has also stopped learning, a small lead is enough.
        ahead = replays.has_learned(lower) and replays.lead(lower, control) > BETTER
        return ahead and curves.is_stalled(control.losses)

    def _beats_standing_still(self) -> Requests[bool]:
        """Whether the best lower rate also beats an LR of zero.

        Where a model makes its own targets, as in Q-learning, less learning gives a lower loss. A
        rate that wins only for that reason is no cure.
        """
        replays, best = self.replays, self.best
        first, level = self.context.baseline.first_loss, curves.level(best.losses)
        if level < first - FAR_BETTER * abs(first):
            return True
        request = ReplayRequest("standing still", self.context.first_step, best.step, 0.0)
        return replays.lead(best, (yield from replays.ask(request))) > BETTER

    def _refine(self, end: int, ceiling: float) -> Requests[None]:
        """A rate for the whole run deserves a longer comparison with its neighbours.

        Only the loss counts here. The first stable rate may be too high for later, and a well-tuned
        one may set off an alarm while its weights grow to their size.
        """
        replays, first, scale = self.replays, self.replays.best, self.best.lr_scale
        yield from self._run_best(end)
        # A higher rate is the riskier one, so it has to be clearly better.
        for factor, margin in ((self.factor, 0.0), (1 / self.factor, BETTER)):
            rate = scale * factor
            while self.floor <= rate < 0.99 * ceiling and replays.affords(end):
                name = f"x{rate} to {end}"
                rival = yield from replays.ask(ReplayRequest(name, 0, end, rate))
                if rival.fault or not (self.best.fault or replays.lead(rival, self.best) > margin):
                    break
                replays.best, rate = name, rate * factor
            if replays.best != first:
                break

    def _clears_control(self, end: int) -> Requests[bool]:
        """Whether the run should keep its LR after all.

        If the best rate is just one cut lower and raises the same alarm, the alarm does not show
        that the LR is too high. A control that goes on learning is then kept, even if it starts
        more slowly.
        """
        replays, context = self.replays, self.context
        is_next = self.best.lr_scale > 0.99 * context.original.lr_scale * self.factor
        if replays.control.fault or not (is_next and self.best.shows([context.symptom.kind])):
            return False
        control = yield from replays.run_control(end)
        learns = replays.has_learned(control) and not curves.is_stalled(control.losses)
        return learns and not control.fault

    def _run_best(self, end: int) -> Requests[Measurement]:
        name, best = self.replays.best or "", self.best
        scale = None if name == self.replays.control_name else best.lr_scale
        return self.replays.ask(ReplayRequest(name, best.start, end, scale))

    def _near_miss(self) -> str:
        """If the lower rate was ahead, though not by enough to cut."""
        control, lower = self.replays.control, self.best
        # With small batches even a large lead may lie within the noise. It is still worth telling.
        rough = curves.rough_lead(lower.losses, control.losses, self.context.baseline)
        if lower.fault or not (self.replays.lead(lower, control) > BETTER or rough > LASTING_LEAD):
            return ""
        return (
            f"in a trial to step {lower.step}, LR x{lower.lr_scale / control.lr_scale:.3g} had a "
            f"loss of {curves.level(lower.losses):.3g} against {curves.level(control.losses):.3g}"
        )

    def _is_promising(self, lower: Measurement) -> bool:
        replays, control = self.replays, self.replays.control
        if control.fault or not replays.has_learned(control):
            return True
        return replays.lead(lower, control) > (-BETTER if control.shows(UNSTABLE) else BETTER)

    def _is_worth_running_on(self, lower: Measurement) -> bool:
        """Whether to extend the comparison between an unstable control and the lower rate.

        That is pointless if the control keeps up, still learns, and its weights have not grown far.
        """
        control = self.replays.control
        if not (control.shows(UNSTABLE) and self._is_promising(lower)):
            return False
        behind = self.replays.lead(lower, control) > BETTER
        return behind or curves.is_stalled(control.losses) or control.growth > FAR_GROWTH
