"""The forward and backward passes of one step. Training, probes and replay all run this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.numerics.precision import autocast
from harness.recipe import Task, total_loss
from harness.seeding import seed_all


@dataclass(frozen=True)
class Conditions:
    """All that a step depends on, besides the weights and the batch."""

    seed: int
    step: int
    precision: str
    loss_scale: float
    rank: int = 0


class Pass(NamedTuple):
    """One micro-batch's losses, still on the device."""

    share: Tensor  # Of the step's mean loss.
    terms: dict[str, Tensor]  # The same for each named term.
    each: Tensor | None  # For each sample, if the loss gives that.


def run_passes(
    task: Task, batch: Batch, device: torch.device, conditions: Conditions
) -> Iterator[Pass]:
    """Accumulate scaled gradients, one micro-batch for each item taken."""
    stream = f"step of rank {conditions.rank}" if conditions.rank else "step"
    seed_all(device, conditions.seed, stream, conditions.step)
    total = sum(map(len, batch.layout))
    for draws, part in zip(batch.layout, batch.parts, strict=True):
        weight = len(draws) / total
        with torch.enable_grad():
            with autocast(device, conditions.precision):
                result = task.loss(task.to_device(part, device))
            losses = total_loss(result).float()
            loss = losses.mean() * weight
            (loss * conditions.loss_scale).backward()
        named = result.items() if isinstance(result, Mapping) else ()
        terms = {
            str(name): term.detach().float().mean() * weight
            for name, term in named
            if name != "loss" and isinstance(term, Tensor) and term.device == loss.device
        }
        yield Pass(loss.detach(), terms, losses.detach() if losses.shape == (len(draws),) else None)
