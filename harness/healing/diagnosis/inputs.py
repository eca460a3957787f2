"""Look at the samples before any search: one that holds NaN or an impossible label is quick to try.

Looking only gives suspects, since a model may mask such values. Each still has to fail in two
other batches, one of them with the first weights, and its own batch has to be clean without it.
"""

import itertools
import re
from collections.abc import Collection

from torch import Tensor

from harness.data.samples import Draw, Layout, flatten
from harness.healing.diagnosis.bugs import samples_beyond_a_layer
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.search import among, good_samples, recent_layouts
from harness.healing.incidents import Cause
from harness.step.symptoms import NON_FINITE, Kind, Symptom
from harness.tensors import nest
from harness.tracing.finding import conclude

NOT_FINITE = "the sample holds NaN or infinity"
_ABOUT_A_LABEL = re.compile(r"out of (bounds|range)|label|target|class|index", re.IGNORECASE)


def inspect_inputs(case: Case) -> bool:
    symptom, evidence = case.symptom, case.evidence
    if symptom.kind not in (*NON_FINITE, Kind.EXCEPTION):
        return False
    suspects = dict.fromkeys(holding_non_finite(case), NOT_FINITE)
    evidence.holds_non_finite = bool(suspects)
    about_a_label = symptom.kind == Kind.EXCEPTION and _ABOUT_A_LABEL.search(symptom.text)
    # If every sample holds NaN, it more likely marks missing values.
    if not (suspects or about_a_label) or len(suspects) == len(case.draws) > 1:
        return False
    if not (pools := _pools(case, suspects)):
        return False
    guilty: dict[int, str] = {}
    for draw, reason in (suspects or _with_odd_labels(case, pools[0])).items():
        if not _fails_now(case, among([draw], pools[0], case.layout), bool(suspects)):
            break
        if not (case.state.intact and _fails_at_first(case, Draw(draw.sample, None), pools[1])):
            break
        guilty[draw.sample] = f"{symptom.text.rstrip('.')} ({reason})"
    if guilty and case.state.intact and _is_clean_without(case, guilty):
        tried = "Ran suspects in other company, and with the first weights"
        case.note(tried, f"{len(guilty)} failed each time, and the batch is clean without them")
        evidence.guilty = guilty
        return True
    # Any trace so far came from a batch that was put together here, so it does not describe the
    # real one.
    evidence.finding = None
    return False


def holding_non_finite(case: Case) -> list[Draw]:
    parts = [case.source.may_be_non_finite(case.symptom.step, part) for part in case.layout]
    return [draw for draw in flatten(parts) if nest.non_finite(_tensors(case, draw))]


def _pools(case: Case, suspects: Collection[Draw]) -> list[list[Draw]]:
    """Two pools of other samples. Before any have trained, the batch's own have to do."""
    others = [draw for draw in case.draws if draw not in suspects]
    if suspects and others and not recent_layouts(case.runner):
        return [others[::2], others[1::2] or others]
    pools = list(itertools.islice(good_samples(case.runner, case.draws), 2))
    return [pools[0], pools[1] if len(pools) > 1 else pools[0][::-1]] if pools else []


def _with_odd_labels(case: Case, good: list[Draw]) -> dict[Draw, str]:
    """Samples with a whole number beyond those of good samples, the likeliest first."""
    seen: dict[str, list[int]] = {}
    for draw in good:
        for name, ends in _integer_ranges(case, draw).items():
            seen.setdefault(name, []).extend(ends)
    named = set(map(int, re.findall(r"-?\d+", case.symptom.text)))
    odd = [
        (value in named, max(value - max(seen[name]), min(seen[name]) - value), draw, value)
        for draw in case.draws
        for name, ends in _integer_ranges(case, draw).items()
        for value in (ends if name in seen else ())
    ]
    odd = sorted((each for each in odd if each[1] > 0), key=lambda each: each[:2], reverse=True)
    ranked: dict[Draw, str] = {}
    for _, beyond, draw, value in odd:
        # A few good samples do not span all classes, so only the furthest ones are suspects.
        if not ranked or beyond > max(1, odd[0][1] / 2):
            ranked.setdefault(draw, f"the sample holds the number {value}")
    return ranked


def _integer_ranges(case: Case, draw: Draw) -> dict[str, tuple[int, int]]:
    whole = {n: t for n, t in _tensors(case, draw).items() if not t.is_floating_point()}
    usable = {name: t for name, t in whole.items() if t.numel() and not t.is_complex()}
    return {name: (int(t.long().min()), int(t.long().max())) for name, t in usable.items()}


def _tensors(case: Case, draw: Draw) -> dict[str, Tensor]:
    try:
        return dict(nest.tensors(nest.as_tensors(case.source.sample(case.symptom.step, draw))))
    except Exception:  # The search will meet this error too.
        return {}


def _fails_now(case: Case, layout: Layout, from_nan: bool) -> bool:
    """Whether `layout` fails with the current weights in the way that the step did.

    If the incident will need a trace, this pass runs under the tracer, which saves a second pass.
    """
    log = case.runner.log
    is_known = log.has(Cause.BAD_SAMPLE, case.symptom.kind) and not samples_beyond_a_layer(log)
    if case.evidence.finding or is_known:
        return _is_alike(case.probe(layout).symptom, case.symptom)
    log.steps_computed += 1
    if not (tracer := case.runner.run_traced(layout)):
        return False
    finding = case.evidence.finding = conclude(tracer)
    return bool(finding and finding.pattern == "non_finite_input") if from_nan else tracer.raised


def _fails_at_first(case: Case, draw: Draw, good: list[Draw]) -> bool:
    """Whether the sample also fails with the weights of step 0.

    It is added to a full batch of good samples, since the loss may need any sample it replaced.
    """
    with case.first_weights():
        symptom = case.probe([[draw, *good[: len(case.layout[0])]]]).symptom
        # The extra sample may have broken a fixed batch size, so try the usual one.
        if symptom and symptom.error and not _is_alike(symptom, case.symptom):
            symptom = case.probe(among([draw], good, case.layout)).symptom
    return _is_alike(symptom, case.symptom)


def _is_alike(one: Symptom | None, other: Symptom) -> bool:
    if one is None or other.kind in NON_FINITE:
        return one is not None and one.kind in NON_FINITE
    return re.sub(r"-?\d+", "", one.text) == re.sub(r"-?\d+", "", other.text)


def _is_clean_without(case: Case, samples: dict[int, str]) -> bool:
    """Whether the batch is clean without `samples`. If so, that attempt is kept for the commit."""
    layout = case.without(samples)
    if not layout:  # An empty step would prove nothing, so good samples have to be clean.
        good = next(good_samples(case.runner, case.draws), None)
        if not good or case.probe(among([], good, case.layout)).symptom:
            return False
    result = case.runner.compute(layout)
    if result.symptom:
        case.module.reject()
    else:
        case.evidence.clean_redo = result
    return result.symptom is None
