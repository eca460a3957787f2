"""A batch ran out of memory: how much of it fits?"""

from collections.abc import Sequence

from harness.data.sampler import padded_size, split_to_fit
from harness.data.samples import Draw
from harness.healing.diagnosis.batches import try_earlier_inputs
from harness.healing.diagnosis.case import Case, Evidence
from harness.healing.diagnosis.parts import ADVICE, try_a_split
from harness.healing.diagnosis.search import good_samples
from harness.step.symptoms import Kind, Symptom


def split_batch(case: Case) -> bool:
    if case.symptom.kind != Kind.MEMORY:
        return False
    _halve(case)
    is_undecided = not (case.source.axis or case.runner.overrides.size_limits)
    if case.evidence.fitting_size is None and case.module.can.split and is_undecided:
        _try_the_second_axis(case)
    if case.evidence.cannot_split:
        try_earlier_inputs(case)
    return True


def _try_the_second_axis(case: Case) -> None:
    """Sequences may have time first. That counts only if the parts give the whole's gradient."""
    first = case.evidence
    if case.use_axis(1) and len(case.draws) > 1:
        case.evidence = Evidence(first.symptom, [*first.tried, "Took the second axis for samples."])
        _halve(case)
        if case.evidence.fitting_size is not None and case.evidence.weighing:
            case.runner.log.rows_are_samples = True
            return
    case.use_axis(0)
    case.evidence = first


def _halve(case: Case) -> None:
    """Halve the micro-batch that fails until all fit, or one sample does not fit alone."""
    evidence, sizes, layout = case.evidence, case.source.sizes, case.layout
    symptom: Symptom | None = case.symptom
    while symptom and symptom.kind == Kind.MEMORY and case.module.can.split:
        part = layout[symptom.part or 0]
        # Look at the samples before a split into singles, which BatchNorm cannot take.
        if len(part) <= 3 and (_any_too_large(case, part) or len(part) == 1):
            evidence.fitting_size = None
            break
        limit = padded_size(sizes, part) * ((len(part) + 1) // 2) // len(part)
        layout = [p for whole in case.layout for p in split_to_fit(sizes, whole, limit)]
        symptom = case.probe(layout).symptom
        case.note(f"Ran it in {len(layout)} parts", symptom)
        evidence.fitting_size, evidence.fitting_parts = limit, len(layout)
    if not case.module.can.split:  # A step function may show that only once it has run to its end.
        evidence.cannot_split = "This step cannot be run in parts. Lower the batch size."
    elif evidence.fitting_size is not None and symptom and symptom.error:
        evidence.cannot_split = (
            f"On a part of its batch, it raises {symptom.text.rstrip('.')}. {ADVICE}"
        )
    elif evidence.fitting_size is not None:
        evidence.cannot_split, evidence.weighing, note = try_a_split(case.runner, layout)
        evidence.tried += [note] * bool(note)
    if evidence.cannot_split:
        evidence.fitting_size = None


def _any_too_large(case: Case, part: Sequence[Draw]) -> bool:
    def fits_alone(draw: Draw) -> bool:
        symptom = case.probe([[draw]]).symptom
        return symptom is None or symptom.kind != Kind.MEMORY

    if too_large := [draw.sample for draw in part if not fits_alone(draw)]:
        if any(map(fits_alone, next(good_samples(case.runner, [*part]), [])[:3])):
            case.evidence.guilty = dict.fromkeys(too_large, "does not fit in memory")
        case.note("Ran samples one by one", f"{len(too_large)} did not fit")
    return bool(too_large)
