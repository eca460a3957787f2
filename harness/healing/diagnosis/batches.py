"""No sample can be singled out. Is it the batch as a whole, an operation, or the state?"""

from harness.data.samples import flatten
from harness.errors import is_likely_bug
from harness.healing.diagnosis.case import Case
from harness.healing.diagnosis.inputs import holding_non_finite
from harness.healing.diagnosis.search import good_samples, recent_layouts
from harness.healing.incidents import Cause
from harness.healing.scales import REPEATS
from harness.step.symptoms import NON_FINITE, Kind
from harness.tracing.patterns import AT_AN_EDGE, OF_A_GROUP, UNKNOWN


def examine_batch(case: Case) -> bool:
    """The last experiment, which always ends the diagnosis."""
    symptom, evidence = case.symptom, case.evidence
    if not symptom.is_fault:
        evidence.state_at_fault = True
        return True
    if _is_too_small(case):
        return True
    cured = case.depends_on_the_weights()
    if not case.monitor.is_unsound():
        if cured and blame_the_operation(case):
            return True
        if not (cured and case.source.samples):
            _blame_the_batch(case)
    # An assertion on values is a symptom of the state. A bug fails with any weights.
    of_the_state = symptom.kind == Kind.EXCEPTION and cured and not is_likely_bug(symptom.error)
    evidence.state_at_fault = of_the_state or symptom.error is None
    return True


def blame_the_operation(case: Case) -> bool:
    """Blame an operation if the fault is absent with untrained weights and lies at a domain's edge.

    For example, `log(1 - p)` fails once the model is confident. A lower LR would only delay such a
    fault, so it must not be diagnosed as a divergence.
    """
    evidence, finding = case.evidence, case.trace()
    pattern, named = (finding.pattern, finding.samples) if finding else (UNKNOWN.pattern, [])
    # An exception of no known pattern counts too: a check that rejects finite values, such as a
    # distribution's argument validation, also marks the edge of a domain.
    if not (pattern in AT_AN_EDGE or (case.symptom.error and pattern == UNKNOWN.pattern)):
        return False
    rows = [draw.sample for draw in case.draws if case.source.id(draw.sample) in named]
    if pattern in OF_A_GROUP and not rows:
        evidence.bad_batch = " from the batch's make-up, which leaves nothing to average over"
        return True
    # A high LR drives values to an edge too, but then the loss shows it.
    if rows and (layout := case.without(rows)):
        rest = case.probe(layout)
        case.note(f"Ran it without the {len(rows)} samples that the trace names", rest.symptom)
        if not rest.symptom and case.monitor.is_ordinary(rest.loss):
            evidence.fragile = rows
            return True
    evidence.fragile_step = case.monitor.is_learning()
    return evidence.fragile_step


def has_single_samples(case: Case) -> bool:
    """False for a recorded batch that cannot be taken apart."""
    return bool(case.source.samples) or case.source.knows_its_samples or len(case.draws) > 1


def try_earlier_inputs(case: Case) -> None:
    """Test whether an earlier step's whole batch is clean in this step's place.

    This is for batches recorded from a user's loop, where swapping single samples may not work: the
    batch may hold other inputs too, or samples that cannot be collated with another batch's.
    """
    if not case.source.samples:
        _try_earlier_batch(case)


def _try_earlier_batch(case: Case) -> None:
    if recent := recent_layouts(case.runner):
        symptom = case.probe(recent[max(recent)], batch_of=max(recent)).symptom
        case.note(f"Ran the inputs of step {max(recent)} in its place", symptom)
        case.evidence.bad_batch = "" if symptom else " with these inputs, and not with earlier ones"


def _is_too_small(case: Case) -> bool:
    """Whether the batch fails only because it has too few samples.

    BatchNorm rejects a batch of one, and some code works only with one fixed batch size.
    """
    evidence, draws = case.evidence, case.draws
    size = len(flatten(case.source.layout(case.symptom.step)))
    if len(case.layout) > 1:
        return False
    usual = max((len(each[0]) for each in recent_layouts(case.runner).values()), default=0)
    lone = len(draws) == 1 and max(size, usual) > 1
    if lone and (company := next(good_samples(case.runner, draws * 2), None)):
        symptom = case.probe([draws + company]).symptom
        case.note("Ran its one sample with others", symptom)
        if symptom is None:
            evidence.bad_batch = " from a batch of one, whose sample is clean in company"
            return True
    if case.symptom.error and len(draws) < size:
        symptom = case.probe([(draws * size)[:size]]).symptom
        case.note("Filled the batch to its first size", symptom)
        evidence.clean_when_refilled = symptom is None
    return evidence.clean_when_refilled


def _blame_the_batch(case: Case) -> None:
    """Blame the whole batch if an earlier batch is clean in its place.

    If no batch has trained yet, there is none to compare with, and up to `REPEATS` batches may be
    blamed without proof.
    """
    _try_earlier_batch(case)
    passed_over = case.runner.log.count(Cause.BAD_BATCH, since=case.symptom.step - REPEATS)
    if case.source.samples or recent_layouts(case.runner) or passed_over >= REPEATS:
        return
    if case.symptom.kind in NON_FINITE and holding_non_finite(case):
        case.evidence.bad_batch = " with a batch that holds NaN or infinity"
    elif case.module.can.return_nothing:
        case.evidence.bad_batch = ", with no earlier batch to compare"
