"""A run that never learns must not pass in silence. This gathers the evidence at its end."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from harness.healing import curves
from harness.healing.detectors import LEVEL_STEPS, LossDetector
from harness.healing.runner import StepRunner
from harness.numerics.precision import autocast
from harness.recipe import Task
from harness.state.registry import Snapshot
from harness.step.module import TrainModule
from harness.step.scoring import evaluating


def never_learned(runner: StepRunner, losses: LossDetector, earlier: Snapshot | None) -> str | None:
    """A warning with its evidence, or None if the run has learned."""
    module, step = runner.module, runner.state.step
    if len(losses.losses) < LEVEL_STEPS or not module.has_objective:
        return None
    level = curves.level(dict(enumerate(losses.losses)))
    learned = curves.has_fallen(losses.start, level)
    facts = [f"the loss went from {losses.start:.3g} to {level:.3g}"]
    signs, dead = [], None
    if task := module.task:
        # A finished run must not fail over its evidence.
        with suppress(Exception), evaluating(task.model), autocast(module.device, module.precision):
            parts = runner.source.load(step - 1, runner.layout(step - 1)).parts
            batch = task.to_device(parts[0], module.device)
            signs = task.signs_of_collapse(batch)
            dead = None if learned and not signs else _dead_share(module, task, batch)
    if learned and not signs:
        return None
    facts += signs
    if dead is not None:
        facts.append(f"{dead:.0%} of ReLU units are dead")
    if earlier and earlier["step"] < step:
        size = _update_size(module, earlier)
        facts.append(f"an update moves the weights by {size:.1e} of their size")
    return (
        f"The model has learned little or nothing: {'; '.join(facts)}. "
        "Check the LR, the labels and the length of the run."
    )


def _dead_share(module: TrainModule, task: Task, batch: Any) -> float | None:
    """The share of ReLU units that are zero for every sample of the batch."""
    dead: list[Tensor] = []

    def count(relu: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.ndim > 1 and output.numel():
            units = output.movedim(-1 if output.ndim == 3 else 1, 0)
            dead.append(units.flatten(1).amax(1).cpu() <= 0)

    relus = [layer for layer in task.model.modules() if isinstance(layer, nn.ReLU)]
    with module.state.preserved(), ExitStack() as hooks:  # A loss may have side effects.
        for relu in relus:
            hooks.enter_context(relu.register_forward_hook(count))
        task.loss(batch)
    return float(torch.cat(dead).float().mean()) if dead else None


def _update_size(module: TrainModule, earlier: Snapshot) -> float:
    old = earlier["model"]["weights"]
    now = {
        name: w.detach().cpu().float() for name, w in module.stats.weights.items() if name in old
    }
    moved = torch.stack([(w - old[name]).norm() for name, w in now.items()]).norm()
    size = torch.stack([w.norm() for w in now.values()]).norm()
    return float(moved / size) / (module.state.step - earlier["step"])
