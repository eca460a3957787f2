"""From a trial's measurements to its verdict, or to the next replay that it needs. Pure."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harness.healing import curves
from harness.healing.trials import controls
from harness.healing.trials.rates import RateSearch
from harness.healing.trials.replays import (
    UNSTABLE,
    Conclusion,
    Measurement,
    ReplayRequest,
    Replays,
    Requests,
    TrialContext,
    Verdict,
)
from harness.healing.trials.stretches import find_change, find_harmless_rise, find_stretch
from harness.step.symptoms import Kind


def decide(context: TrialContext, measurements: Sequence[Measurement]) -> ReplayRequest | Verdict:
    """`measurements` are the results of the replays that earlier calls asked for, in order."""
    trial = _conclude(Replays(context))
    try:
        request = next(trial)
        for measurement in measurements:
            request = trial.send(measurement)
    except StopIteration as end:
        return end.value
    return request


def _conclude(replays: Replays) -> Requests[Verdict]:
    context = replays.context
    if context.failed_scale:
        return (yield from RateSearch(replays).review(context.failed_scale))
    if context.symptom.kind == Kind.UNTRAINED and (yield from _was_an_easy_start(replays)):
        return replays.verdict(Conclusion.RECOVERS, "untrained")
    if not context.has_own_targets and (harmless := (yield from find_harmless_rise(replays))):
        return harmless
    verdict = yield from _find_cause(replays)
    repeatable = controls.is_repeatable(replays.branches[verdict.branch], context.original)
    if repeatable or verdict.conclusion == Conclusion.CLEAN_REPLAY:
        return verdict
    return replays.verdict(Conclusion.NOT_REPEATABLE)


def _was_an_easy_start(replays: Replays) -> Requests[bool]:
    """Whether the untrained model's loss only looked low because the first batch was easy.

    The alarm compares with that one batch. This measures a few more batches at an LR of zero.
    """
    context = replays.context
    request = ReplayRequest("untrained", context.start, context.past(context.start), 0.0)
    highest = max((yield from replays.ask(request)).losses.values(), default=math.inf)
    return not curves.has_fallen(curves.level(context.original.losses), highest)


def _find_cause(replays: Replays) -> Requests[Verdict]:
    context, rates = replays.context, RateSearch(replays)
    yield from controls.run_first_control(replays)
    absent = not (replays.control.fault if context.symptom.is_fault else replays.control.symptoms)
    if absent and (verdict := (yield from controls.explain_absence(replays))):
        return verdict
    is_only_a_spike = {each.kind for each in replays.control.symptoms} == {Kind.SPIKE}
    if context.has_own_targets and is_only_a_spike and context.symptom.kind == Kind.SPIKE:
        return replays.verdict(Conclusion.RECOVERS)  # New targets come with such a spike.
    control = yield from controls.run_unstruck_control(replays)

    def no_cut(verdict: Verdict) -> Requests[Verdict]:
        """If the control met only some other alarm, the symptom itself did not return."""
        if absent or replays.control.shows([context.symptom.kind]):
            return verdict
        found = yield from controls.explain_absence(replays)
        return found or replace(verdict, branch=replays.control_name)

    # After a change in the data, any lower rate looks better. Lower rates are therefore tried in
    # that case only if the control is also unstable.
    data = (yield from find_stretch(replays)) if control.shows([context.symptom.kind]) else None
    if data and (data.conclusion == Conclusion.BAD_STRETCH or not control.shows(UNSTABLE)):
        return data
    if not (control.shows(UNSTABLE) or curves.is_hurt(control.losses, context.baseline)):
        return (yield from no_cut(replays.verdict(Conclusion.RECOVERS)))
    if not control.shows(UNSTABLE) and (change := (yield from find_change(replays))):
        return (yield from no_cut(change))
    if not (context.may_cut and (yield from rates.descend())):
        note = "too few trial steps are left to try lower rates" if rates.ran_out else ""
        verdict = replace(replays.verdict(Conclusion.NOTHING_HELPS), note=note)
        return (yield from no_cut(data or verdict))
    if control.fault:  # A run of transient faults may have ended, so try the same LR again.
        until = context.past(context.symptom.step, control.step)
        again = yield from controls.run_new_control(replays, until, note=False)
        if not again.symptoms and (verdict := (yield from controls.explain_absence(replays))):
            return verdict
        if context.symptom.is_fault or not controls.was_struck_by_chance(control, again):
            replays.branches[replays.control_name] = control  # That it failed once is enough.
        elif not (yield from replays.run_control(context.end)).shows(UNSTABLE) and data:
            return replace(data, branch=replays.control_name, tried=replays.tried)
    verdict = yield from rates.choose()
    is_cut = verdict.conclusion == Conclusion.LOWER_LR_HELPS
    return verdict if is_cut else (yield from no_cut(data or verdict))
