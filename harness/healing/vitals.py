"""A run that never learns must not pass in silence. This gathers the evidence at its end."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.state import Snapshot
from harness.engine.step import Engine
from harness.healing import verdict
from harness.healing.detectors import LEVEL_STEPS, LossDetector
from harness.numerics.precision import autocast


def never_learned(engine: Engine, losses: LossDetector, earlier: Snapshot | None) -> str | None:
    """A warning with its evidence, or None if the run has learned. The model is in eval mode."""
    if len(losses.losses) < LEVEL_STEPS:
        return None
    curve = dict(enumerate(losses.losses))
    learned = verdict.has_learned(curve, verdict.Baseline(losses.start, losses.best))
    facts = [f"the loss went from {losses.start:.3g} to {verdict.level(curve):.3g}"]
    try:
        parts = engine.feed.load(engine.layout(engine.state.step - 1)).parts
        batch = engine.task.to_device(parts[0], engine.device)
        with torch.no_grad(), autocast(engine.device, engine.precision):
            signs = engine.task.signs_of_collapse(batch)
            dead = None if learned and not signs else _dead_share(engine, batch)
    except Exception:  # A finished run must not fail over its evidence.
        signs, dead = [], None
    if learned and not signs:
        return None
    facts += signs
    if dead is not None:
        facts.append(f"{dead:.0%} of ReLU units are dead")
    if earlier and earlier["step"] < engine.state.step:
        facts.append(
            f"an update moves the weights by {_update_size(engine, earlier):.1e} of their size"
        )
    return (
        f"The model has learned little or nothing: {'; '.join(facts)}. "
        "Check the LR, the labels and the length of the run."
    )


def _dead_share(engine: Engine, batch: Any) -> float | None:
    """The share of ReLU units that no sample of the batch wakes."""
    asleep: list[Tensor] = []

    def count(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.ndim > 1 and output.numel():
            units = output.movedim(-1 if output.ndim == 3 else 1, 0)
            asleep.append(units.flatten(1).amax(1).cpu() <= 0)

    relus = [module for module in engine.model.modules() if isinstance(module, nn.ReLU)]
    hooks = [relu.register_forward_hook(count) for relu in relus]
    before = engine.state.snapshot()  # A loss function may have side effects.
    try:
        engine.task.loss(batch)
    finally:
        engine.state.restore(before)
        for hook in hooks:
            hook.remove()
    return float(torch.cat(asleep).float().mean()) if asleep else None


def _update_size(engine: Engine, earlier: Snapshot) -> float:
    old = earlier["model"]["weights"]
    now = {
        name: w.detach().cpu().float() for name, w in engine.gauges.weights.items() if name in old
    }
    moved = torch.stack([(w - old[name]).norm() for name, w in now.items()]).norm()
    size = torch.stack([w.norm() for w in now.values()]).norm()
    return float(moved / size) / (engine.state.step - earlier["step"])
