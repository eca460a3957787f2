"""A batch did not load: is the storage down, or do some of its samples keep failing?"""

from collections.abc import Iterable

from harness.data.samples import Draw, flatten
from harness.data.workers import WorkerLost
from harness.errors import Infeasible, describe
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.search import recent_layouts
from harness.healing.scales import REPEATS
from harness.step.symptoms import Kind

WITNESSES = 32  # Samples that were read before. If two of them fail now, the storage is down.
# When files seem to be missing, wait for these shares of `heal.max_storage_wait_s`: the first if
# most of a batch is missing, the second if only a few samples are.
WAIT_FOR_MOST = 0.2
WAIT_FOR_A_FEW = 0.025


def reload_samples(case: Case) -> bool:
    if case.symptom.kind != Kind.LOAD:
        return False
    evidence, failed = case.evidence, _lasting_errors(case)
    if case.patience.gave_up_on:
        case.note("Loaded each sample again", f"no end to it in {case.patience.waited_s:.3g} s")
        if len(failed) < len(case.draws):
            evidence.unreadable = [draw.sample for draw in failed]
        return True
    for draw, error in failed.items():
        if isinstance(error, Infeasible):
            evidence.infeasible[draw.sample] = describe(error)
        elif _errors(case, [Draw(draw.sample, None)]):
            evidence.guilty[draw.sample] = describe(error)
            evidence.may_load_later += [] if isinstance(error, WorkerLost) else [draw.sample]
        else:
            evidence.fragile.append(draw.sample)
    case.note("Loaded each sample again", f"{len(failed)} of {len(case.draws)} failed")
    return bool(failed)


def _lasting_errors(case: Case) -> dict[Draw, Exception]:
    """The errors of the samples that still fail to load after any outage has been waited out.

    The loader already retries errors that clearly come from the storage. But an unmounted disk
    looks like missing files, and a busy store may raise anything. To detect those outages, this
    reloads samples that loaded in earlier steps (the witnesses).
    """
    patience, overrides, size = case.patience, case.runner.overrides, len(case.draws)
    failed = _errors(case, case.draws)
    unreadable = [error for error in failed.values() if isinstance(error, OSError)]
    earlier = [d for layout in recent_layouts(case.runner).values() for d in flatten(layout)]
    errors = [error for error in failed.values() if not isinstance(error, Infeasible | WorkerLost)]
    # One sample alone shows little of an outage, and is not worth reading many others for.
    count = WITNESSES if len(errors) > 1 else 2 * len(errors)
    witnesses = [draw for draw in earlier if draw not in failed][:count]

    def is_down() -> bool:
        return len(_errors(case, witnesses)) >= max(1, min(2, len(witnesses)))

    if is_down() and all(is_down() for _ in patience.pauses()):
        patience.gave_up_on = patience.gave_up_on or errors[0]
    # The witnesses may come from a cache, so the first errors of a run get a wait in any case.
    met, share = len(overrides.quarantine) - len(overrides.screened), 0.0
    if case.symptom.step > 0 and met < size and len(unreadable) > max(2, size / 2):
        share = WAIT_FOR_MOST
    elif met < REPEATS and any(error.errno for error in unreadable):
        share = WAIT_FOR_A_FEW
    if share and _errors(case, failed):
        all(_errors(case, failed) for _ in patience.pauses(share))
    return _errors(case, failed)


def _errors(case: Case, draws: Iterable[Draw]) -> dict[Draw, Exception]:
    errors = {}
    for draw in draws:
        try:
            case.source.sample(case.symptom.step, draw)
        except Exception as error:
            errors[draw] = error
    return errors
