"""What healing adds to a trainer's checkpoint, so that a resumed run keeps its decisions."""

import logging
from pathlib import Path
from typing import Any

from harness.state import schemas
from harness.state.migrations import upgrade
from harness.state.tensor_files import decode, encode
from harness.tensors import nest
from harness.trainer.run import Run

log = logging.getLogger(__name__)

NAME = "healing state"
DETECTORS = "loss_detector", "size_detector", "sample_losses"


def capture(run: Run, lrs: list[float], batches: int) -> dict[str, Any]:
    """Plain data and tensors alone."""
    state = run.module.state
    detectors = {name: state.parts[name].state_dict() for name in DETECTORS}
    content: schemas.HealingState = {
        "format": schemas.FORMATS[NAME],
        "state": nest.host_copy({"step": state.step} | detectors),
        "healing": run.healer.state_dict(),
        "mistakes": run.loop.inspector.log.state_dict(),
        "tick": run.loop.reporter.tick,
        "lrs": lrs[: state.step],
        "batches": batches,
        "identity": _identity(run),
    }
    return encode(content)


def restore(run: Run, stored: dict[str, Any]) -> tuple[list[float], int] | None:
    """Returns the `lrs` and `batches` that were captured, or None if it is of another run."""
    saved, state = upgrade(NAME, Path(f"The checkpoint's {NAME}"), decode(stored)), run.module.state
    now = _identity(run)
    if now["the weights"] != saved["identity"]["the weights"]:
        log.warning("The model has changed since the checkpoint, so healing starts afresh.")
        return None
    if now != saved["identity"]:  # The same indices may be other samples now.
        log.warning("The data has changed since the checkpoint, so no sample stays set aside.")
        saved["healing"]["overrides"] |= {"quarantine": {}, "screened": set(), "absences": {}}
    state.step = saved["state"]["step"]
    for name in DETECTORS:
        state.parts[name].load_state_dict(saved["state"][name])
    run.healer.load_state_dict(saved["healing"])
    run.loop.inspector.log.load_state_dict(saved["mistakes"])
    run.loop.reporter.tick = saved["tick"]
    return list(saved["lrs"]), saved["batches"]


def _identity(run: Run) -> dict[str, Any]:
    samples = run.source.samples
    return {"the weights": list(run.module.stats.weights), "the samples": samples and len(samples)}
