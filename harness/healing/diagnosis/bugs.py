"""The fault follows certain samples. Do they share a cause that lies in the program?"""

from harness.healing.diagnosis.case import Case
from harness.healing.incidents import Cause, IncidentLog
from harness.healing.scales import MANY
from harness.step.symptoms import NON_FINITE, Kind
from harness.tracing.patterns import ENLARGE_THE_LAYER, MASKED_TOO_LATE

# An index that is slightly too large for a layer counts as a bad sample. The layer is blamed
# instead once at least `MANY` samples, and this share of all samples seen, fail that way.
MANY_SHARE = 0.01
OF_THE_DATA = Cause.BAD_SAMPLE, Cause.BAD_BATCH


def samples_beyond_a_layer(log: IncidentLog) -> int:
    """How many samples were set aside because an index was too large for a layer.

    While the count is above zero, further such incidents are traced too, to keep counting them.
    """
    if sum(map(log.count, OF_THE_DATA)) > 10 * MANY:
        # So many incidents have not shown the layer to be too small, so stop tracing them.
        return 0
    found = (each["evidence"] for each in log.incidents if each["cause"] in OF_THE_DATA)
    beyond = (each for each in found if each.get("operation", {}).get("fix") == ENLARGE_THE_LAYER)
    return sum(len(each.get("samples", ())) or 1 for each in beyond)


def blame_the_program(case: Case) -> None:
    if case.symptom.kind in NON_FINITE:
        _blame_a_late_mask(case)
    elif case.symptom.kind == Kind.EXCEPTION and (case.evidence.guilty or case.evidence.bad_batch):
        _blame_a_small_layer(case)


def _blame_a_late_mask(case: Case) -> None:
    """Report a bug if the step masks missing values only after computing the loss.

    A step that looks for NaN in its batch expects NaN there, so those samples are not bad data.
    """
    evidence, log = case.evidence, case.runner.log
    is_first = not log.has(Cause.BAD_SAMPLE, case.symptom.kind)
    if is_first and not evidence.clean_redo and evidence.holds_non_finite:
        case.trace()
    if evidence.finding and evidence.finding.pattern == MASKED_TOO_LATE:
        evidence.bug = evidence.finding.summary


def _blame_a_small_layer(case: Case) -> None:
    evidence, earlier = case.evidence, samples_beyond_a_layer(case.runner.log)
    is_first = not any(case.runner.log.has(cause, Kind.EXCEPTION) for cause in OF_THE_DATA)
    if (earlier or is_first) and not evidence.clean_redo:  # A trace would erase that redo.
        case.trace()
    if not (evidence.finding and evidence.finding.fix == ENLARGE_THE_LAYER):
        return
    count = earlier + (len(evidence.guilty) or 1)
    seen = round((case.symptom.step + 1) * case.source.samples_per_step)
    if count >= max(MANY, MANY_SHARE * seen):
        evidence.bug = (
            f"{count} of the first {seen} samples fail alike, so they are sound, also those that "
            f"were set aside. {evidence.finding.summary}"
        )
