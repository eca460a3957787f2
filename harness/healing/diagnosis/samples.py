"""Does the fault follow certain samples, and do they fail whatever the weights?"""

from harness import nest
from harness.data.samples import Draw, flatten
from harness.errors import is_likely_bug
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.search import (
    SampleSearch,
    good_samples,
    recent_layouts,
    try_earlier_batch,
)
from harness.healing.incidents import Cause
from harness.step.result import StepResult
from harness.step.symptoms import NON_FINITE, Kind

OUTLIER_MARGIN = 10.0  # How much more than good samples an outlier must move the statistics.
UNTESTED_STEPS = 3  # Before any batch has trained, this many may be passed over.


def swap_samples(case: Case) -> bool:
    """The last experiment, which always ends the diagnosis."""
    symptom, evidence, draws = case.symptom, case.evidence, flatten(case.layout)
    good = None
    for good in good_samples(case.runner, draws, singles=symptom.is_fault):
        search = SampleSearch(case.layout, good, case.probe)
        if (baseline := search.with_only([])).symptom is None:
            _judge_samples(case, search, baseline)
            evidence.state_at_fault = not evidence.culprits
            return True
    if good:
        case.note("Ran other samples in its place", "they fail too")
    if _is_too_small(case, draws):
        return True
    if symptom.is_fault:
        _blame_the_batch(case, draws)
    if symptom.kind == Kind.EXCEPTION and case.use_last_good_weights():
        # An assertion on values is a symptom of the state. A bug fails with any weights.
        cured = case.probe(case.layout).symptom is None
        case.note("Ran it with last-good weights", "clean" if cured else "it fails too")
        evidence.state_at_fault = cured and not is_likely_bug(symptom.error)
    else:
        evidence.state_at_fault = symptom.error is None
    return True


def _is_too_small(case: Case, draws: list[Draw]) -> bool:
    """Quarantine shrinks a batch. BatchNorm refuses one sample, and some code any other size."""
    evidence, size = case.evidence, len(flatten(case.source.layout(case.symptom.step)))
    if len(draws) >= size or len(case.layout) > 1:
        return False
    if len(draws) == 1 and (company := next(good_samples(case.runner, draws * 2), None)):
        symptom = case.probe([draws + company]).symptom
        case.note("Ran its one remaining sample with others", symptom)
        if symptom is None:
            evidence.fragile, evidence.lone = [draws[0].sample], True
    if case.symptom.error and not evidence.lone:
        symptom = case.probe([(draws * size)[:size]]).symptom
        case.note("Filled the batch to its first size", symptom)
        evidence.clean_when_refilled = symptom is None
    return evidence.lone or evidence.clean_when_refilled


def _blame_the_batch(case: Case, draws: list[Draw]) -> None:
    """Blame the whole batch if an earlier one is clean. With none yet, allow a few on suspicion."""
    try_earlier_batch(case)
    passed_over = case.runner.log.count(Cause.BAD_BATCH, since=case.symptom.step - UNTESTED_STEPS)
    if case.source.samples or recent_layouts(case.runner) or passed_over >= UNTESTED_STEPS:
        return
    if any(_holds_non_finite(case, draw) for draw in draws):
        case.evidence.bad_batch = " with a batch that holds NaN or infinity"
    elif not case.module.needs_result:
        case.evidence.bad_batch = ", for no known reason: no other batch has trained yet"


def _judge_samples(case: Case, search: SampleSearch, baseline: StepResult) -> None:
    """If the state breaks during these probes, they prove nothing, and no sample is blamed."""
    draws, state, is_fault = search.draws, case.state, case.symptom.is_fault
    non_finite = [place for place, draw in enumerate(draws) if _holds_non_finite(case, draw)]
    places = search.culprits(hints=non_finite)
    case.note("Searched among known-good samples", f"clean without {len(places)} of them")
    if state.non_finite():
        return
    if is_fault:
        case.use_last_good_weights()
    guilty, fragile = {}, []
    for place in places:
        alone = search.with_only([place], augment=False)
        stands_out = alone.variance_growth > OUTLIER_MARGIN * baseline.variance_growth
        if alone.symptom is None or alone.symptom.kind == Kind.MEMORY:
            fragile.append(draws[place].sample)
        elif alone.symptom.is_fault or stands_out:
            hint = " (the sample holds NaN or infinity)" if place in non_finite else ""
            guilty[draws[place].sample] = alone.symptom.text + hint
    if guilty and is_fault and search.fails([]):
        # These weights fail on good samples too, so the last test showed nothing.
        guilty, fragile = {}, [*fragile, *guilty]
    if state.non_finite():
        return
    case.note("Ran each among good ones without augmentation", f"{len(guilty)} failed again")
    case.evidence.guilty = guilty
    # An alarm may be false, so it leaves no sample out as fragile. And if much of a batch fails
    # with these weights alone, the weights are at fault.
    if is_fault and len(fragile) <= max(2, len(draws) // 4):
        case.evidence.fragile = fragile


def _holds_non_finite(case: Case, draw: Draw) -> bool:
    """Only a hint: the model may mask such values."""
    if case.symptom.kind not in NON_FINITE:
        return False
    try:
        return bool(nest.non_finite(nest.as_tensors(case.source.sample(case.symptom.step, draw))))
    except Exception:  # The search will meet this error too.
        return False
