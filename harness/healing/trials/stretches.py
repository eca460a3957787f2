"""Does the symptom come from a run of batches?

Freeze the weights shortly before it. A high LR cannot raise the loss of frozen weights, so batches
that do are unlike the rest. They are passed over only if they end, cannot be learned, and do harm.
Data that is merely new or hard stays in.
"""

import itertools
import math
from bisect import bisect_left
from dataclasses import replace
from statistics import fmean, median, stdev

from harness.healing import curves
from harness.healing.curves import Baseline, Curve
from harness.healing.detectors import CLIMB_SHARE, has_exploded
from harness.healing.scales import BRIEF_STEPS, REPEATS, TREND_STEPS
from harness.healing.trials.replays import (
    RECOVERY_STEPS,
    UNSTABLE,
    Conclusion,
    ReplayRequest,
    Replays,
    Requests,
    Verdict,
)
from harness.healing.waiting import ALARM_WAIT_STEPS
from harness.step.symptoms import Kind

# This many ordinary batches come before a stretch, with the weights frozen, and end it.
CALM_STEPS = 2 * BRIEF_STEPS
LONGEST_STEPS = 500
LONGEST_SHARE = 0.25  # Of the run.
UNLEARNED_SHARE = 0.6  # A loss that gives back this much of its fall is near the untrained one.


def find_stretch(replays: Replays) -> Requests[Verdict | None]:
    """None if the batches are ordinary ones."""
    context, baseline = replays.context, replays.context.baseline
    if (freeze := _step_to_freeze(replays)) is None:
        return None
    longest = LONGEST_STEPS if context.may_wait else LONGEST_SHARE * context.last_step
    limit = min(freeze + CALM_STEPS + min(int(longest), LONGEST_STEPS), context.last_step)
    request = ReplayRequest("frozen", context.start, context.past(context.symptom.step), 0.0)
    while True:
        frozen = yield from replays.ask(replace(request, lr_from=freeze), note=False)
        steps = _odd_steps(frozen.losses, freeze, baseline)
        if frozen.fault or not steps or steps.start > context.symptom.step:
            return None
        ended = steps.stop + CALM_STEPS <= frozen.step
        if ended or frozen.step >= min(limit + CALM_STEPS, context.last_step):
            break
        request = replace(request, until=min(frozen.step + CALM_STEPS, context.last_step))
    usual = median(_within(frozen.losses, range(freeze, steps.start)))
    odd = median(_within(frozen.losses, steps))
    note = (
        f"The data changes at step {steps.start}: with the weights frozen, the loss still goes "
        f"from {usual:.3g} to {odd:.3g}" + f", until step {steps.stop}" * ended + "."
    )
    replays.tried.append(note)
    conclusion = Conclusion.DATA_CHANGES
    is_flat = bool(_flat_steps({s: loss for s, loss in frozen.losses.items() if s <= steps.stop}))
    is_bad = ended and (is_flat or not (yield from _can_be_learned(replays, steps, frozen.losses)))
    if is_bad and (yield from _is_better_without(replays, steps)):
        conclusion = Conclusion.BAD_STRETCH
    verdict = replays.verdict(conclusion, "skip" if conclusion == Conclusion.BAD_STRETCH else None)
    return replace(verdict, steps=steps if ended else range(0), note=note)


def find_harmless_rise(replays: Replays) -> Requests[Verdict | None]:
    """The run has gone on past its alarm. Do the earlier weights show the same rise?

    Then it lies in the data and has not hurt the model, which a few passes are enough to show.
    """
    context, own = replays.context, replays.context.original.losses
    symptom, baseline = context.symptom, context.baseline
    steps = [step for step in own if step >= context.start]
    onset = max(bisect_left(steps, symptom.start), BRIEF_STEPS)
    before, since = steps[onset - BRIEF_STEPS : onset], steps[onset:]
    has_ended = not curves.is_hurt(own, baseline)
    # A spike that has ended may have been a bad stretch, whose harm lies in a few steps.
    is_lasting = symptom.kind == Kind.CLIMB or (symptom.kind == Kind.SPIKE and not has_ended)
    if not is_lasting or max(since, default=0) <= symptom.step:
        return None
    earlier, latest = since[:-ALARM_WAIT_STEPS], since[-ALARM_WAIT_STEPS:]
    spread = *earlier[:: len(earlier) // REPEATS + 1], *latest[::-BRIEF_STEPS]
    steps = sorted({*spread, max(since, key=own.__getitem__)})
    request = ReplayRequest(
        "earlier", context.start, context.start, 0.0, rehearse=(*before, *steps)
    )
    frozen = (yield from replays.ask(request, note=False)).losses
    if not frozen.keys() >= {*before, *steps}:
        return None
    # How much better the run did than the earlier weights on the batches before the rise.
    leads = [frozen[step] - own[step] for step in before]
    least = fmean(leads) - curves.STANDARD_ERRORS * stdev(leads) - _rise(baseline)
    if before[-1] >= symptom.start:
        # The rise had already begun in those batches, so their lead is no reliable baseline.
        least = max(least, -_rise(baseline))
    usual = fmean(frozen[step] for step in before)
    if any(frozen[s] - own[s] < least - max(frozen[s] - usual, 0) / 2 for s in frozen):
        return None
    note = (
        f"The data changes before step {symptom.step}: the weights of step {context.start} do no "
        "better on the batches since."
    )
    replays.tried.append(note)
    verdict = replays.verdict(Conclusion.DATA_CHANGES, request.branch)
    return replace(verdict, steps=range(since[0], since[-1] * has_ended), note=note)


def find_change(replays: Replays) -> Requests[Verdict | None]:
    """For a rise without a clear first batch: how much of it do frozen weights show as well?"""
    context, control = replays.context, replays.control
    symptom = context.symptom
    before = range(max(context.start, symptom.start - 2 * CALM_STEPS), symptom.start)
    after = range(symptom.step - REPEATS + 1, context.past(symptom.step))
    if symptom.kind not in (Kind.SPIKE, Kind.CLIMB) or len(before) < REPEATS:
        return None
    request = ReplayRequest("frozen before", context.start, after.stop, 0.0, lr_from=before.start)
    frozen = (yield from replays.ask(request, note=False)).losses
    levels = [
        _within(each, steps) for each in (frozen, control.losses) for steps in (before, after)
    ]
    if min(map(len, levels)) < REPEATS:
        return None
    usual, odd, usual_in_training, odd_in_training = map(fmean, levels)
    noise = math.hypot(*(stdev(losses) / math.sqrt(len(losses)) for losses in levels[:2]))
    if odd - usual < max(curves.STANDARD_ERRORS * noise, (odd_in_training - usual_in_training) / 2):
        return None
    note = (
        f"The data changes before step {symptom.step}: with the weights frozen, the loss still "
        f"goes from {usual:.3g} to {odd:.3g}."
    )
    replays.tried.append(note)
    return replace(replays.verdict(Conclusion.DATA_CHANGES), note=note)


def _step_to_freeze(replays: Replays) -> int | None:
    context, control = replays.context, replays.control
    baseline, symptom = context.baseline, context.symptom
    if not (control.losses and curves.has_fallen(baseline.first_loss, baseline.best_level)):
        return None
    level = baseline.best_level + _rise(baseline)
    onsets = [step for step in _flat_steps(control.losses)[:1] if step <= symptom.step]
    # While the loss was still falling it was high too, and that is no rise.
    since = range(_lowest_step(control.losses, symptom.step), symptom.step + 1)
    high = [step for step, loss in control.losses.items() if loss > level and step in since]
    onsets += [step for step in high if _is_sustained(step, high)][:1]
    if control.fault or symptom.kind == Kind.STATISTICS:  # Either may come with the first batch.
        onsets += [*high[-REPEATS:], symptom.step]
    return max(control.start, min(onsets) - CALM_STEPS) if onsets else None


def _lowest_step(losses: Curve, last: int) -> int:
    """Where the `CALM_STEPS` with the lowest mean begin, up to step `last`."""
    steps = [step for step in losses if step <= last]
    windows = (steps[at : at + CALM_STEPS] for at in range(len(steps) - CALM_STEPS + 1))
    return min(windows, key=lambda window: fmean(map(losses.__getitem__, window)), default=[0])[0]


def _odd_steps(frozen: Curve, freeze: int, baseline: Baseline) -> range:
    """The first run of batches on which the frozen weights do far worse, or always the same."""
    losses = {step: loss for step, loss in frozen.items() if step >= freeze}
    lead_in = _within(losses, range(freeze, freeze + BRIEF_STEPS))
    if len(lead_in) < REPEATS or (usual := median(lead_in)) > baseline.best_level + _rise(baseline):
        return range(0)  # These weights were spoilt already.
    level = usual + max(_rise(baseline), 2 * (max(lead_in) - min(lead_in)))
    odd = sorted({*(s for s, loss in losses.items() if loss > level), *_flat_steps(losses)})
    starts = (
        s for s in odd if _is_sustained(s, odd) or has_exploded(baseline.first_loss, losses[s])
    )
    if (first := next(starts, None)) is None or first < freeze + REPEATS:
        return range(0)
    last = first
    for step in odd:
        last = step if last < step <= last + BRIEF_STEPS else last
    return range(first, last + 1)


def _can_be_learned(replays: Replays, steps: range, frozen: Curve) -> Requests[bool]:
    """Whether the model can learn the stretch's batches beside ordinary ones.

    It trains on the two kinds in turn, and then measures unseen batches of each. The loss of a new
    class falls without raising that of the ordinary batches. The loss of noise stays high, and
    wrong labels raise the ordinary batches' loss.
    """
    context, baseline = replays.context, replays.context.baseline
    if len(steps) < REPEATS:
        return False
    unseen = steps[-min(BRIEF_STEPS, len(steps) // 2) :]
    after = range(steps.stop, steps.stop + len(unseen))
    seen, before = range(steps.start, unseen.start), range(context.start, steps.start)
    pairs = itertools.islice(zip(itertools.cycle(seen), itertools.cycle(before)), TREND_STEPS)
    order = tuple(itertools.chain(*pairs, *zip(unseen, after, strict=True)))
    request = ReplayRequest("rehearsal", context.start, steps.start, rehearse=order)
    losses = (yield from replays.ask(request, note=False)).losses
    if not (_within(losses, unseen) and _within(losses, after) and _within(frozen, after)):
        return False  # It has ended in a fault.
    own, rest = median(_within(losses, unseen)), median(_within(losses, after))
    replays.tried.append(
        f"Trained on these and ordinary batches in turn: unseen ones have a loss of {own:.3g} and "
        f"{rest:.3g}."
    )
    left = max(UNLEARNED_SHARE * median(_within(frozen, steps)), 1.5 * baseline.first_loss)
    if median(_within(losses, seen)) > left:
        # At this LR the model has hardly fitted even the batches that it trained on. The test is
        # inconclusive, so the data stays in.
        return True
    unlearned = baseline.best_level + UNLEARNED_SHARE * (baseline.first_loss - baseline.best_level)
    return own < unlearned and rest < median(_within(frozen, after)) + _rise(baseline)


def _is_better_without(replays: Replays, steps: range) -> Requests[bool]:
    context, baseline = replays.context, replays.context.baseline
    end = min(
        max(steps.stop + RECOVERY_STEPS, context.past(context.symptom.step)), context.last_step
    )
    control = yield from replays.run_control(end)
    skip = yield from replays.ask(ReplayRequest("skip", context.start, end, skip=steps))
    if skip.shows([context.symptom.kind, Kind.SPIKE, *UNSTABLE]):
        return False
    after = range(steps.stop, steps.stop + BRIEF_STEPS)
    hurt, spared = _within(control.losses, after), _within(skip.losses, after)
    if control.fault or not (hurt and spared):
        return bool(control.fault)
    fallen = baseline.first_loss - baseline.best_level
    return curves.gap_between(fmean(spared), fmean(hurt), fallen) > curves.MARGIN


def _rise(baseline: Baseline) -> float:
    """As much as sets off the alarm for a climb."""
    return CLIMB_SHARE * (baseline.first_loss - baseline.best_level)


def _is_sustained(step: int, odd: list[int]) -> bool:
    return all(later in odd for later in range(step, step + REPEATS))


def _flat_steps(losses: Curve) -> list[int]:
    """Steps whose losses are far closer to each other than usual, as for one repeated batch."""
    jumps = {b: abs(losses[b] - losses[a]) for a, b in itertools.pairwise(losses)}
    usual = median(list(jumps.values())[: BRIEF_STEPS - 1] or [0])
    flat = [step for step, jump in jumps.items() if jump < 0.02 * usual]
    runs = [step for step in flat if all(step + n in flat for n in range(BRIEF_STEPS))]
    return sorted({step + n for step in runs for n in range(-1, BRIEF_STEPS)} & losses.keys())


def _within(losses: Curve, steps: range) -> list[float]:
    return [losses[step] for step in steps if step in losses]
