"""Experiments on one failing step, the cheapest first. They gather evidence and decide nothing.

Each takes the case, adds to its evidence, and returns whether that explains the symptom.
"""

import gc

from harness.data.storage import is_storage_error
from harness.devices.transfers import release_cached_memory
from harness.errors import is_certain_bug, is_likely_bug
from harness.healing.diagnosis.batches import examine_batch
from harness.healing.diagnosis.bugs import blame_the_program
from harness.healing.diagnosis.case import Case, Evidence
from harness.healing.diagnosis.inputs import inspect_inputs
from harness.healing.diagnosis.loading import reload_samples
from harness.healing.diagnosis.memory import split_batch
from harness.healing.diagnosis.numbers import check_state, lower_loss_scale, run_in_fp32
from harness.healing.diagnosis.rows import spare_the_rows
from harness.healing.diagnosis.samples import swap_samples
from harness.healing.diagnosis.variables import move_variables_on, reset_runaway_variables
from harness.healing.incidents import Cause
from harness.step.symptoms import STUCK_STEPS, Kind

EXPERIMENTS = (
    split_batch,
    lower_loss_scale,
    check_state,
    run_in_fp32,
    reset_runaway_variables,
    swap_samples,
    move_variables_on,
    examine_batch,
)


def diagnose(case: Case) -> Evidence | None:
    """None if the failed attempt could not be undone: the state must first be restored."""
    log, patience, first = case.runner.log, case.patience, case.symptom
    if first.is_handled:
        # The user's step skipped its own update, and would train on without the harness. Intervene
        # only if the state is broken or has exploded.
        case.evidence.state_at_fault = check_state(case) or case.monitor.is_unsound()
        case.evidence.is_tolerable = not case.evidence.state_at_fault
        return case.evidence
    computed, evidence = log.steps_computed, _experiment(case)
    if evidence is None:
        return None
    case.evidence = evidence
    spare_the_rows(case)
    blame_the_program(case)
    if patience.gave_up_on:
        # The storage never came back, which alone could have made any experiment fail. Discard what
        # the experiments found.
        case.module.reject()
        evidence = Evidence(evidence.symptom, evidence.tried, unreadable=evidence.unreadable)
        evidence.storage_is_down = True
    if first.kind == Kind.LOAD and (patience.waited_s or is_storage_error(first.error)):
        evidence.storage_wait_s = patience.waited_s
    evidence.passes = log.steps_computed - computed
    return evidence


def diagnose_without_a_redo(case: Case) -> Evidence:
    """For a step that may not be run again: all that can be seen without running it."""
    evidence, step = case.evidence, case.symptom.step
    case.state.intact = True  # What it has changed stays, as it would without the harness.
    if not reload_samples(case):
        evidence.has_run_once = True
        is_stuck = case.runner.log.count(Cause.UNKNOWN, since=step - STUCK_STEPS) >= STUCK_STEPS
        evidence.state_at_fault = check_state(case) or is_stuck or case.monitor.is_unsound()
    return evidence


def diagnose_numerics(case: Case) -> Evidence:
    """The experiments that also run with healing off."""
    reload_samples(case)  # It finds infeasible samples, and names others for the post-mortem.
    lower_loss_scale(case)
    return case.evidence


def _experiment(case: Case) -> Evidence | None:
    state = case.state
    explained = is_certain_bug(case.symptom.error) or any(
        not state.intact or quick(case) for quick in (reload_samples, inspect_inputs, _redo)
    )
    if explained or not state.intact:
        return case.evidence if state.intact else None
    with state.preserved() as before:  # A forward pass may write to the weights.
        any(experiment(case) for experiment in EXPERIMENTS)
    # Redo the step once more. If a series of transient faults ended during the experiments, the
    # next experiment would have passed and been mistaken for the cure.
    found = case.evidence
    if found.fitting_loss_scale is None and case.symptom.is_fault:
        case.evidence = Evidence(case.symptom, found.tried, kernel_fallback=found.kernel_fallback)
        if _redo(case):
            return case.evidence
        state.restore(before)
    return found


def _redo(case: Case) -> bool:
    if case.symptom.kind == Kind.MEMORY:
        gc.collect()
        release_cached_memory(case.module.device)
    redo = case.runner.compute(case.layout)
    case.note("Redid the step", redo.symptom)
    if redo.symptom is None and not is_likely_bug(case.symptom.error):
        case.evidence.clean_redo = redo  # Its gradients are still in place.
        return True
    case.module.reject()
    if redo.symptom is None:
        return True  # A bug that comes and goes is still a bug.
    # The first symptom may have been a transient one. Explain the one that lasts.
    case.evidence.symptom = redo.symptom
    return reload_samples(case)
