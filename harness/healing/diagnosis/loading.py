"""A batch did not load: which of its samples keep failing?"""

import time
from collections.abc import Iterable

from harness.data.samples import Draw, flatten
from harness.errors import Infeasible, describe
from harness.healing.diagnosis.case import Case
from harness.step.symptoms import Kind

OUTAGE_WAITS_S = (0.1, 0.5, 2, 10)


def reload_samples(case: Case) -> bool:
    if case.symptom.kind != Kind.LOAD:
        return False
    evidence, draws = case.evidence, flatten(case.layout)
    for draw, error in _lasting_errors(case, draws).items():
        if isinstance(error, Infeasible):
            evidence.infeasible[draw.sample] = describe(error)
        elif _errors(case, [Draw(draw.sample, None)]):
            evidence.guilty[draw.sample] = describe(error)
        else:
            evidence.fragile.append(draw.sample)
    found = len(evidence.infeasible | evidence.guilty) + len(evidence.fragile)
    case.note("Loaded each sample again", f"{found} of {len(draws)} failed")
    return found > 0


def _lasting_errors(case: Case, draws: list[Draw]) -> dict[Draw, Exception]:
    overrides = case.runner.overrides
    failed = _errors(case, draws)
    # When most of a batch fails at once, and for the first time, the storage may be down.
    met = len(overrides.quarantine) - len(overrides.screened)
    is_new = case.symptom.step > 0 and met < len(draws)
    for wait_s in OUTAGE_WAITS_S:
        unreadable = sum(isinstance(error, OSError) for error in failed.values())
        if is_new and unreadable > max(2, len(draws) / 2):
            time.sleep(wait_s)
            failed = _errors(case, failed)
    return _errors(case, failed)


def _errors(case: Case, draws: Iterable[Draw]) -> dict[Draw, Exception]:
    errors = {}
    for draw in draws:
        try:
            case.source.sample(case.symptom.step, draw)
        except Exception as error:
            errors[draw] = error
    return errors
