"""Does the fault follow certain samples, and do they fail whatever the weights?"""

from harness import nest
from harness.data.samples import Draw, flatten
from harness.engine.outcome import Outcome
from harness.engine.symptoms import NON_FINITE, Kind
from harness.errors import is_likely_bug
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.search import SampleSearch, good_samples

OUTLIER_MARGIN = 10.0  # How much more than good samples an outlier must move the statistics.


def swap_samples(case: Case) -> bool:
    """The last experiment, which always ends the diagnosis."""
    symptom, evidence, draws = case.symptom, case.evidence, flatten(case.layout)
    for good in good_samples(case.engine, draws, singles=symptom.is_fault):
        search = SampleSearch(case.layout, good, case.probe)
        if (baseline := search.with_only([])).symptom is None:
            _convict(case, search, baseline)
            evidence.state_at_fault = not evidence.culprits
            return True
    case.note("Ran other samples in its place", "they fail too")
    if _is_only_lonely(case, draws):
        evidence.fragile, evidence.lone = [draws[0].sample], True
    elif symptom.kind == Kind.EXCEPTION and case.use_last_good_weights():
        # An assertion on values is a symptom of the state. A bug fails with any weights.
        cured = case.probe(case.layout).symptom is None
        case.note("Ran it with last-good weights", "clean" if cured else "it fails too")
        evidence.state_at_fault = cured and not is_likely_bug(symptom.error)
    else:
        evidence.state_at_fault = symptom.error is None
    return True


def _is_only_lonely(case: Case, draws: list[Draw]) -> bool:
    """Quarantine can leave a batch of one, which some layers refuse whatever it holds."""
    if not len(draws) == 1 < len(flatten(case.engine.dealt(case.symptom.step))):
        return False
    company = next(good_samples(case.engine, draws * 2))
    symptom = case.probe([draws + company]).symptom
    case.note("Ran its one remaining sample in company", symptom)
    return symptom is None


def _convict(case: Case, search: SampleSearch, baseline: Outcome) -> None:
    """If the state breaks during these probes, they mean nothing, and no sample is blamed."""
    draws, state, is_fault = search.draws, case.engine.state, case.symptom.is_fault
    holed = [place for place, draw in enumerate(draws) if _holds_non_finite(case, draw)]
    places = search.culprits(hints=holed)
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
            hint = " (the sample holds NaN or infinity)" if place in holed else ""
            guilty[draws[place].sample] = alone.symptom.text + hint
    if guilty and is_fault and search.fails([]):
        # These weights fail on good samples too, so the last test showed nothing.
        guilty, fragile = {}, [*fragile, *guilty]
    if state.non_finite():
        return
    case.note("Ran each among good ones without augmentation", f"{len(guilty)} failed again")
    case.evidence.guilty = guilty
    # An alarm may be false, so it takes out none but plain outliers. And when much of a
    # batch fails with these weights alone, it is the weights that are unwell.
    if is_fault and len(fragile) <= max(2, len(draws) // 4):
        case.evidence.fragile = fragile


def _holds_non_finite(case: Case, draw: Draw) -> bool:
    """That is a hint, and not yet a conviction."""
    if case.symptom.kind not in NON_FINITE:
        return False
    try:
        return bool(nest.non_finite(nest.as_tensors(case.engine.feed.sample(draw))))
    except Exception:  # The search will meet this error too.
        return False
