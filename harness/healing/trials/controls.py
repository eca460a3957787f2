"""Does the symptom return when the same steps run again, at the same LR?

One replay settles that only where replay is exact. On a GPU two replays differ, and a divergence
may miss one of them. So the run's distance from a replay is judged against the replays' distance
from each other.
"""

import itertools
import math
from collections.abc import Iterable

from harness.healing.curves import MARGIN, Curve
from harness.healing.detectors import has_exploded
from harness.healing.scales import BRIEF_STEPS, FAR, LEVEL_STEPS, REPEATS
from harness.healing.trials.replays import (
    UNSTABLE,
    Conclusion,
    Measurement,
    Replays,
    Requests,
    Verdict,
)
from harness.step.symptoms import Kind

# Replay counts as exact if this many gradient norms in a row are equal bit for bit, which
# nondeterministic kernels do not achieve.
EXACT_STEPS = LEVEL_STEPS - BRIEF_STEPS
MORE_CONTROLS = REPEATS - 1


def run_first_control(replays: Replays) -> Requests[None]:
    """Replay past the symptom at the unchanged LR, and again if the result may be an accident.

    The random fault that hit the run, such as a bit flip, may hit the control too. A control whose
    symptoms differ from the run's is therefore repeated if they are abrupt or replay seems exact.
    """
    context = replays.context
    control = yield from replays.run_control(context.past(context.symptom.step), note=False)
    earlier = context.original
    for _ in range(MORE_CONTROLS):
        if not control.symptoms or _repeats(control, earlier):
            return
        is_abrupt = (
            control.shows([Kind.ABRUPT_CHANGE]) or context.symptom.kind == Kind.ABRUPT_CHANGE
        )
        if not (_equal_steps(control, earlier) or (is_abrupt and earlier is context.original)):
            return
        earlier = control
        control = yield from run_new_control(replays, context.past(context.symptom.step), False)


def run_unstruck_control(replays: Replays) -> Requests[Measurement]:
    """Run the control to the trial's end, and start a new one if it meets a random fault.

    Where replay is exact, a fault in a step that the run itself passed must have been random.
    """
    context = replays.context
    control = yield from replays.run_control(context.end)
    is_exact = _equal_steps(control, context.original) > 1
    if not (control.fault and is_exact and control.fault.step < context.original.step - 1):
        return control
    return (yield from run_new_control(replays, context.end))


def was_struck_by_chance(control: Measurement, again: Measurement) -> bool:
    """Whether a second control has got past the first one's fault, by the very same steps."""
    return not again.fault and _equal_steps(control, again) >= len(control.grad_norms) - 1 > 0


def run_new_control(replays: Replays, until: int, note: bool = True) -> Requests[Measurement]:
    replays.control_name = f"control {len(replays.branches)}"
    return (yield from replays.run_control(until, note))


def explain_absence(replays: Replays) -> Requests[Verdict | None]:
    """The verdict for a control that does not show the symptom.

    Returns None if the trial should go on: another control shows the symptom, or the symptom is an
    alarm and the run differs from its replays by no more than their noise.
    """
    context, first = replays.context, replays.control
    original, kinds = context.original, [context.symptom.kind, *UNSTABLE]
    yield from replays.run_control(first.step)
    if _equal_steps(first, original) >= EXACT_STEPS:
        return replays.verdict(Conclusion.CLEAN_REPLAY)
    at_the_same_step = []  # The one that the run has reached.
    for _ in range(MORE_CONTROLS):
        at_the_same_step.append((yield from run_new_control(replays, original.step, note=False)))
        if _repeats((yield from replays.run_control(first.step, note=False)), first):
            return replays.verdict(Conclusion.CLEAN_REPLAY)  # So replay is exact.
        if (yield from replays.run_control(context.end)).shows(kinds):
            return None
    one, other = at_the_same_step
    floor = MARGIN * abs(context.baseline.first_loss)  # So that losses near zero do not count.
    gap = _gap(zip(original.norms, one.norms, strict=True))
    stray = _gap(zip(one.norms, other.norms, strict=True))
    loss_gap, loss_stray = (_loss_gap(one.losses, m.losses, floor) for m in (original, other))
    replays.tried.append(
        f"Replay is not exact here. Two replays differ by {stray:.2%} in the weights' norms and "
        f"{loss_stray:.2%} in the loss, and the run differs from them by {gap:.2%} and "
        f"{loss_gap:.2%}."
    )
    if gap > max(FAR * stray, MARGIN) or loss_gap > max(FAR * loss_stray, MARGIN):
        return replays.verdict(Conclusion.CLEAN_REPLAY)
    return replays.verdict(Conclusion.CHANCE) if context.symptom.is_fault else None


def is_repeatable(branch: Measurement, original: Measurement) -> bool:
    """Whether the branch's first step went about as it did in the run.

    That step starts from the run's own weights, so neither noise nor the LR can make it fail. If it
    fails or explodes anyway, state that no snapshot holds has changed.
    """
    start = branch.start
    if start not in original.grad_norms:  # The run itself did not get through it.
        return True
    if start not in branch.grad_norms:
        return bool(branch.grad_norms or not branch.fault)  # It may have been passed over.
    return not has_exploded(original.losses.get(start, 0), branch.losses.get(start, 0))


def _equal_steps(one: Measurement, other: Measurement) -> int:
    """For how many steps the two are the same, bit for bit."""
    shared = (step for step in one.grad_norms if step in other.grad_norms)
    return len([*itertools.takewhile(lambda s: one.grad_norms[s] == other.grad_norms[s], shared)])


def _repeats(one: Measurement, other: Measurement) -> bool:
    same_steps = _equal_steps(one, other) == len(one.grad_norms.keys() & other.grad_norms.keys())
    seen = {(symptom.kind, symptom.step) for symptom in one.symptoms}
    return same_steps and all(
        (s.kind, s.step) in seen for s in other.symptoms if s.step <= one.step
    )


def _gap(pairs: Iterable[tuple[float, float]], floor: float = 0.0) -> float:
    """The largest relative difference: at most 1, and 1 for a value that is not finite."""
    gaps = (abs(a - b) / max(abs(a), abs(b), floor, 1e-30) for a, b in pairs)
    return max((1.0 if math.isnan(gap) else min(gap, 1.0) for gap in gaps), default=0.0)


def _loss_gap(one: Curve, other: Curve, floor: float) -> float:
    return _gap(((one[step], other[step]) for step in one.keys() & other.keys()), floor)
