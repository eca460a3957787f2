"""The device is lost. Save what the host holds, so that a new process can go on."""

from harness.data.samples import flatten
from harness.healing import endings
from harness.healing.healer import Healer
from harness.healing.incidents import Unhealable
from harness.state.registry import Snapshot
from harness.trainer.checkpointer import Checkpointer


def prepare_restart(failure: Unhealable, healer: Healer, checkpointer: Checkpointer) -> bool:
    """Record the loss in the checkpoint to resume from. Returns whether that is worth trying."""
    dist, store, symptom = healer.runner.dist, checkpointer.store, failure.symptom
    step = min(symptom.step, healer.source.num_steps - 1)
    layout = healer.runner.layout(step) if failure.in_step else []
    own = dist.rank == (symptom.rank or 0)
    failure.samples = dist.first([draw.sample for draw in flatten(layout)] if own else None) or []
    if not healer.config.enabled:
        return False

    def newest() -> Snapshot | None:
        trusted = healer.last_good() if healer.waiting else None
        latest = trusted["step"] if trusted else healer.state.step
        return healer.snapshots.at_or_before(max([latest, *store.steps()]))

    state = store.to_save(newest)
    if (start := dist.first(state["step"] if state else None)) is None:
        return False
    in_a_row = endings.record_device_loss(healer.runner, symptom, failure.samples, start)
    if state:
        checkpointer.save(state, has_device=False)
        store.wait()
    if in_a_row >= healer.config.max_crashes:
        failure.reason = (
            f"The device was lost in {in_a_row} attempts in a row (heal.max_crashes). A replay on "
            "the CPU shows whether the batch is the cause, and `harness doctor` tests the device."
        )
    return in_a_row < healer.config.max_crashes and not dist.first(store.unsaved)
