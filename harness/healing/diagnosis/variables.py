"""Does the fault follow a variable of the program, such as a counter or a multiplier?"""

from harness.healing.diagnosis.batches import has_single_samples
from harness.healing.diagnosis.case import Case
from harness.healing.runner import StepRunner
from harness.state.found.mending import runaways


def runaway_variables(runner: StepRunner) -> str:
    """Names the variables that have grown hugely, if the step is clean with their first values."""
    heap = runner.module.program.heap
    if not (changes := runaways(heap)) or runner.state.step >= runner.source.num_steps:
        return ""
    with runner.experiment():
        heap.repeat(changes)
        symptom = runner.probe().symptom
    names = [name for change in changes for name in change.names()]
    return "" if symptom and symptom.is_fault else _listed(names)


def reset_runaway_variables(case: Case) -> bool:
    """Whether the step is clean once the variables that grew hugely have their first values.

    If so, no single sample is to blame. Unless the variables only carry this step's data, a trial
    then has to show whether a high LR made them grow.
    """
    if not (names := runaway_variables(case.runner) if case.symptom.is_fault else ""):
        return False
    case.note(f"Ran it with the first values of {names}", None)
    # A step may also get its batch through variables, which the loop or the step before has set.
    program = case.module.program
    suspects = {name for change in runaways(program.heap) for name in change.names()}
    if suspects <= program.tensors_set_before(case.symptom.step):
        case.evidence.bad_batch = f" with this step's values of {names}, and not with earlier ones"
    elif not move_variables_on(case):
        case.evidence.state_at_fault = True
    return True


def move_variables_on(case: Case) -> bool:
    """Whether the same batch is clean with the next step's values of the program's variables.

    The probe gets those values by repeating the changes that the failed attempt made.
    """
    names = case.module.program.progress_in(case.symptom.step)
    # An exception at a certain value of a counter is a bug or is deliberate, and must not be
    # skipped. In a step without samples, though, the variables may choose bad data.
    is_the_programs_own = case.symptom.error and has_single_samples(case)
    if is_the_programs_own or not (names and case.symptom.is_fault):
        return False
    listed = _listed(names)
    symptom = case.probe(case.layout, moves_on=True).symptom
    case.note(f"Ran it with the next values of {listed}", symptom)
    if symptom is None:
        case.evidence.bad_batch = f" with this step's values of {listed}, and not with the next"
        # A step without samples draws its own batch, and those variables choose it.
        case.evidence.of_the_variables = has_single_samples(case)
    return symptom is None


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3])
