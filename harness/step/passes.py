"""The forward and backward passes of one step. Training, probes and replay all run this."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.numerics.precision import autocast
from harness.recipe import Task, total_loss
from harness.seeding import seed_all
from harness.step.module import Conditions


class Pass(NamedTuple):
    """One micro-batch's losses, still on the device."""

    loss: Tensor  # Weighted by the micro-batch's share of the step.
    terms: dict[str, Tensor]  # The same for each named term.
    per_sample: Tensor | None  # If the loss function gives one for each.


def run_passes(
    task: Task,
    batch: Batch,
    device: torch.device,
    conditions: Conditions,
    on_part: Callable[[int], None] = lambda part: None,
    trains: bool = True,
    backward: Callable[[Tensor, bool], None] = lambda loss, is_last: loss.backward(),
) -> list[Pass]:
    """Accumulate scaled gradients. `on_part` is told the index of each micro-batch first."""
    if conditions.seed is not None:
        stream = f"step of rank {conditions.rank}" if conditions.rank else "step"
        seed_all(device, conditions.seed, stream, conditions.step)
    passes = []
    total = sum(map(len, batch.layout))
    for index, (draws, part) in enumerate(zip(batch.layout, batch.parts, strict=True)):
        on_part(index)
        weight = len(draws) / total
        with torch.set_grad_enabled(trains):
            with autocast(device, conditions.precision):
                result = task.loss(task.to_device(part, device))
            losses = total_loss(result).float()
            loss = _times(losses.mean() if losses.ndim else losses, weight)
            if trains:
                backward(_times(loss, conditions.loss_scale), index == len(batch.parts) - 1)
        named = result.items() if isinstance(result, Mapping) else ()
        terms = {
            str(name): term.detach().float().mean() * weight
            for name, term in named
            if name != "loss" and isinstance(term, Tensor) and term.device == loss.device
        }
        per_sample = losses.detach() if losses.shape == (len(draws),) else None
        passes.append(Pass(loss.detach(), terms, per_sample))
    return passes


def _times(loss: Tensor, factor: float) -> Tensor:
    """In a short step, even a multiplication by one and its backward pass show."""
    return loss if factor == 1 else loss * factor
