"""The forward and backward passes of one step, and the update that follows them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.devices.seeding import seed_all
from harness.numerics.averaging import WeightAverage
from harness.numerics.precision import LossScale, autocast
from harness.state.registry import Stateful
from harness.step.module import Conditions, OnPart
from harness.step.parallel.replicas import ReplicaSync
from harness.step.result import StepResult
from harness.tasks.recipe import Task, total_loss


class Pass(NamedTuple):
    """One micro-batch's losses, still on the device."""

    loss: Tensor  # Weighted by the micro-batch's share of the step.
    terms: dict[str, Tensor]  # The same for each named term.
    per_sample: Tensor | None  # If the loss function gives one for each.


class Passes(ABC):
    """How a `LossModule` computes and updates: for a task of ours, or as another trainer does."""

    sync: ReplicaSync
    device: torch.device
    precision: str
    loss_scale: LossScale
    state: dict[str, Stateful]  # Its own parts of the registry.
    task: Task | None = None
    seed: int | None = None
    average: WeightAverage | None = None
    has_a_loss_per_sample = False  # Or per token, so that it takes no mean of its own.

    @abstractmethod
    def run(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> list[Pass]:
        """Leave the batch's gradients in the parameters."""

    @abstractmethod
    def update(self, result: StepResult, conditions: Conditions) -> None:
        """Clip, step the optimizer, and fill in `result.lr`. An empty step only does the last."""

    def scale(self, conditions: Conditions) -> float:
        """What the loss was multiplied by."""
        return conditions.loss_scale

    def read_parameters(self) -> None:
        return

    def running(self) -> AbstractContextManager:
        return nullcontext()

    def while_busy(self) -> None:
        """Called as the device computes."""
        return

    def warning(self) -> str | None:
        return None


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
    for index, (draws, part) in enumerate(zip(batch.layout, batch.parts, strict=True)):
        on_part(index)
        weight = batch.weight(index)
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
    """Skip a factor of one: its multiplication and backward pass measurably slow a short step."""
    return loss if factor == 1 else loss * factor
