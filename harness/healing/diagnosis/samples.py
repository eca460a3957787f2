"""Good samples are clean in the batch's place. Which of its own does the fault follow, and why?

A sample is guilty only if it fails in every company and with any weights, and the others pass.
"""

import itertools
import math

from harness.healing.diagnosis.batches import blame_the_operation, has_single_samples
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.inputs import NOT_FINITE, holding_non_finite
from harness.healing.diagnosis.outliers import judge_outliers
from harness.healing.diagnosis.search import SampleSearch, good_samples
from harness.healing.scales import REPEATS
from harness.step.result import StepResult
from harness.step.symptoms import NON_FINITE, Kind, Symptom


def swap_samples(case: Case) -> bool:
    symptom, evidence, good = case.symptom, case.evidence, None
    for good in good_samples(case.runner, case.draws, singles=symptom.is_fault):
        search = SampleSearch(case.layout, good, case.probe)
        if (baseline := search.with_only([])).symptom is None:
            break
    else:
        if good:
            case.note("Ran other samples in its place", "they fail too")
        return False
    if not symptom.is_fault:
        _find_outliers(case, search, baseline)
    elif symptom.kind != Kind.LOAD and case.depends_on_the_weights():
        _find_fragile(case, search)
    else:
        _find_guilty(case, search)
    if case.monitor.non_finite():
        # The state broke during these probes, so their failures say nothing about the samples.
        evidence.guilty, evidence.fragile, evidence.bad_batch = {}, [], ""
        evidence.fragile_step = False
    evidence.state_at_fault = not (evidence.culprits or evidence.bad_batch or evidence.fragile_step)
    return True


def _few(case: Case) -> int:
    """If more samples than this fail at once, something else is to blame."""
    return max(2, len(case.draws) // 4)


def _how_many(case: Case, places: list[int]) -> str:
    return f"more than {_few(case)} fail" if len(places) > _few(case) else f"{len(places)} fail"


def _find_fragile(case: Case, search: SampleSearch) -> None:
    if case.monitor.is_unsound() or blame_the_operation(case):
        return
    places = list(itertools.islice(search.culprits(_hints(case)), _few(case) + 1))
    case.note("Searched among known-good samples", _how_many(case, places))
    if len(places) <= _few(case):
        case.evidence.fragile = [case.draws[place].sample for place in places]


def _find_guilty(case: Case, search: SampleSearch) -> None:
    evidence, draws = case.evidence, case.draws
    broken = holding_non_finite(case) if case.symptom.kind in NON_FINITE else []
    suspects, acquitted, may_lack_targets = [], [], case.symptom.kind == Kind.LOSS and not broken
    for place in search.culprits([*map(draws.index, broken)] or _hints(case)):
        # A batch that cannot be taken apart may fail by its make-up, unless it holds NaN.
        unproven = not (has_single_samples(case) or broken)
        if unproven or search.is_clean_elsewhere(place, may_lack_targets):
            acquitted.append(draws[place].sample)
        else:
            suspects.append(place)
        if len(acquitted) == REPEATS:  # The loss couples the samples, so a search finds nothing.
            # The search ends early, so nothing shows that the batch is clean without the suspects.
            suspects = []
            break
    found = f"{len(suspects)} fail in every company, and {len(acquitted)} only in some"
    case.note("Searched among known-good samples", found)
    if suspects:
        failures = _failing_with_any_weights(case, search, suspects)
        for place, symptom in failures.items():
            hint = f" ({NOT_FINITE})" if draws[place] in broken else ""
            evidence.guilty[draws[place].sample] = symptom.text + hint
        if len(fragile := [draws[p].sample for p in suspects if p not in failures]) <= _few(case):
            evidence.fragile = fragile
    elif acquitted and not has_single_samples(case):
        evidence.bad_batch = " with these inputs, and not with earlier ones"
    elif acquitted:
        evidence.bad_batch = " from the batch's make-up: its samples are clean in other company"
        if len(acquitted) == REPEATS:
            evidence.bad_batch = " from the batch's make-up: those tried are clean in other company"
        elif len(acquitted) <= len(draws) / 2 and not case.probe(case.without(acquitted)).symptom:
            evidence.surplus = acquitted


def _failing_with_any_weights(
    case: Case, search: SampleSearch, places: list[int]
) -> dict[int, Symptom]:
    failures = dict.fromkeys(places, case.symptom)
    for shuffled in (False, True):
        with case.first_weights(shuffled):
            control = search.with_only([]).symptom
            if control and control.is_fault:  # Good samples fail too, so these weights say nothing.
                if shuffled:
                    break
                return {}
            seen = {place: search.with_only([place], augment=False).symptom for place in failures}
        failures = {p: s for p, s in seen.items() if s and s.is_fault and s.kind != Kind.MEMORY}
        weights = "random" if shuffled else "the first"
        case.note(f"Ran each with {weights} weights, unaugmented", f"{len(failures)} failed again")
        if not failures:
            break
    return failures


def _find_outliers(case: Case, search: SampleSearch, baseline: StepResult) -> None:
    """A running variance has jumped. That alarm may be false, so nothing is left out as fragile."""
    places = list(itertools.islice(search.culprits([]), _few(case) + 1))
    case.note("Searched among known-good samples", _how_many(case, places))
    if len(places) <= _few(case):  # Otherwise the data has changed its scale.
        judge_outliers(case, search, baseline, places)


def _hints(case: Case) -> list[int]:
    """The positions of the samples whose own loss is not finite.

    Empty if that holds for all of them, since one NaN can spread through the whole batch.
    """
    places = [place for place, loss in enumerate(case.sample_losses) if not math.isfinite(loss)]
    return places if len(places) < len(case.sample_losses) == len(case.draws) else []
