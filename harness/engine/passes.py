"""The forward and backward passes of one step. Training, probes and replay all run this."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.errors import InputError
from harness.numerics.precision import autocast
from harness.recipe import Task
from harness.seeding import seed_all


@dataclass(frozen=True)
class Conditions:
    """All that a step depends on, besides the weights and the batch."""

    seed: int
    step: int
    precision: str
    loss_scale: float


def run_passes(
    task: Task, batch: Batch, device: torch.device, conditions: Conditions
) -> Iterator[Tensor]:
    """Accumulate scaled gradients, and yield each micro-batch's share of the mean loss."""
    seed_all(device, conditions.seed, "step", conditions.step)
    total = sum(map(len, batch.layout))
    for draws, part in zip(batch.layout, batch.parts, strict=True):
        with torch.enable_grad():
            with autocast(device, conditions.precision):
                losses = task.loss(task.to_device(part, device))
            if not isinstance(losses, Tensor):
                raise InputError(
                    f"The loss function returned {type(losses).__name__}. "
                    "Return a tensor: the batch's mean loss, or one loss per sample."
                )
            loss = losses.float().mean() * (len(draws) / total)
            (loss * conditions.loss_scale).backward()
        yield loss.detach()
