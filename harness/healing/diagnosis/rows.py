"""Are the rows of a recorded batch samples? Only then may one be left out, and the rest trained."""

import random

from harness.data.samples import Layout, flatten
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.gradients import Reference
from harness.healing.diagnosis.search import recent_layouts


def spare_the_rows(case: Case) -> None:
    """If the evidence blames rows that are no samples, as time steps are, blame the whole batch."""
    evidence, source, log = case.evidence, case.source, case.runner.log
    is_indexed = source.samples or source.knows_its_samples
    if is_indexed or len(case.draws) < 2 or not (evidence.culprits or evidence.surplus):
        return
    if log.rows_are_samples is None:
        _shuffle_the_rows(case)
    if log.rows_are_samples is False:
        _discard_the_redo(case)
        evidence.guilty, evidence.fragile, evidence.surplus = {}, [], []
        evidence.bad_batch = " with these inputs, whose rows are no samples: their order matters"


def _shuffle_the_rows(case: Case) -> None:
    """Test whether shuffling a batch's rows changes its gradient, and record the answer.

    The test uses the latest batch that trained, or else this batch without the blamed rows.
    """
    _discard_the_redo(case)
    recent = recent_layouts(case.runner)
    step = max(recent, default=None)
    blamed = [*case.evidence.culprits, *case.evidence.surplus]
    layout = case.without(blamed) if step is None else recent[step]
    with case.state.preserved():
        reference = Reference(case.runner, layout, batch_of=step)
        if not reference.outcome and step is None and layout:  # It may take no other size.
            layout = [(flatten(layout) * len(case.draws))[: len(case.draws)]]
            reference = Reference(case.runner, layout)
        if not reference.outcome:
            return
        shuffled: Layout = [random.Random(0).sample(part, len(part)) for part in layout]
        distance = reference.distance_to(shuffled)
        case.runner.log.rows_are_samples = reference.matches(distance)
    case.note("Shuffled the rows of a sound batch", f"the gradient differs by {distance:.1%}")


def _discard_the_redo(case: Case) -> None:
    case.module.reject()
    case.evidence.clean_redo = None
