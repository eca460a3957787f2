"""Fault drills: inject a fault into any recipe, to watch it being healed.

A drill wraps the data, the loss and the optimizer from the outside, as a real fault would meet
them. Nothing that trains or heals imports this module.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.config import DrillConfig
from harness.data.map_source import MapSource
from harness.data.samples import Samples, flatten
from harness.devices.seeding import derive_seed
from harness.errors import require, require_choice
from harness.step.loss_module import LossModule
from harness.step.parallel.gradients import GradientSync
from harness.tasks.recipe import Loss, total_loss
from harness.tensors import nest
from harness.tensors.sharding import local

SAMPLE_FAULTS = ("nan_sample", "bad_label", "unreadable", "outlier")
BATCH_FAULTS = ("fragile_op", "half_precision", "unstable")  # Of the samples with these weights.
LOSS_FAULTS = ("nan_gradient", *BATCH_FAULTS, "oom_once", "memory_limit")
UPDATE_FAULTS = ("nan_weight", "blown_layer", "overflow")
FAULTS = SAMPLE_FAULTS + LOSS_FAULTS + UPDATE_FAULTS


class FaultySamples(Samples):
    """Samples of which some are spoilt. Each is a nest: the input first, and the label last."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.sizes, self.size_limit = samples.sizes, samples.size_limit
        self.weights, self.blocks, self.window = samples.weights, samples.blocks, samples.window
        self.faults: dict[int, str] = {}

    def spoil(self, fault: str, share: float, candidates: Collection[int]) -> None:
        count = 1 if fault == "outlier" else math.ceil(share * len(candidates))
        ranked = sorted(candidates, key=lambda index: derive_seed(fault, index))
        self.faults |= dict.fromkeys(ranked[:count], fault)

    def __len__(self) -> int:
        return len(self.samples)

    def collate(self, items: list[Any]) -> Any:
        return self.samples.collate(items)

    def id(self, index: int) -> str | int:
        return self.samples.id(index)

    def file(self, index: int) -> Path | None:
        return self.samples.file(index)

    def where(self, index: int) -> str:
        return self.samples.where(index)

    def label(self, index: int) -> str:
        return self.samples.label(index)

    def digests(self) -> list[str]:
        return self.samples.digests()

    def entry(self, index: int) -> Any:
        return self.samples.entry(index)

    def strata(self) -> np.ndarray | None:
        return self.samples.strata()

    def load(self, index: int, augment: bool) -> Any:
        return self.load_in_epoch(index, 0 if augment else None)

    def load_in_epoch(self, index: int, epoch: int | None) -> Any:
        fault = self.faults.get(index)
        if fault == "unreadable":
            raise OSError("the file is truncated (drill)")
        item = self.samples.load_in_epoch(index, epoch)
        if fault is None:
            return item
        item = nest.host_copy(item)  # The original may be cached.
        tensors = [tensor for _, tensor in nest.tensors(item)]
        spoilt = tensors[-1] if fault == "bad_label" else tensors[0]
        if spoilt.numel():
            finite = fault == "outlier" or not spoilt.is_floating_point()
            spoilt[tuple(n // 2 for n in spoilt.shape)] = 10**6 if finite else math.nan
        return item


def inject(
    module: LossModule, batch_size: int, fault: str, step: int, rank: int | None = None
) -> None:
    """Arrange for a fault of the loss or of the update to strike at `step`.

    With a `rank`, it strikes that rank's part of the step, whichever process computes it.
    """
    if fault in LOSS_FAULTS:
        assert module.task is not None
        spoil = getattr(_LossFault(module, batch_size, step, rank), fault)
        clean: Callable[[Any], Loss] = module.task.loss
        # Only in training: validation has gradients off.
        module.task.loss = lambda batch: (  # type: ignore[method-assign]
            spoil(total_loss(clean(batch)), batch) if torch.is_grad_enabled() else clean(batch)
        )
    elif fault in UPDATE_FAULTS:
        module.optimizer.register_step_post_hook(_UpdateFault(module, fault, step).strike)


def inject_all(module: LossModule, source: MapSource, config: DrillConfig) -> None:
    """For faults of the data, the source's samples must be FaultySamples."""
    dist, samples = source.dist, source.samples
    require(
        0 <= (config.rank or 0) < dist.world_size,
        "drill.rank",
        config.rank,
        f"0 to {dist.world_size - 1}",
    )
    for number, fault in enumerate(config.faults):
        require_choice("drill.faults", fault, FAULTS)
        follows_the_samples = fault in (*SAMPLE_FAULTS, *BATCH_FAULTS)
        if config.rank not in (None, dist.rank) and not follows_the_samples:
            continue
        if fault in SAMPLE_FAULTS and isinstance(samples, FaultySamples):
            # Among those that the run will meet, however short it is.
            steps = range(min(source.num_steps, source.steps_per_epoch))
            own = partial(source.layout_of, config.rank or 0)
            layouts = map(source.global_layout if config.rank is None else own, steps)
            samples.spoil(
                fault, config.share, {d.sample for part in layouts for d in flatten(part)}
            )
        step = max(1, round(config.at * source.num_steps)) + 3 * number
        inject(
            module,
            source.sampler.batch_size,
            fault,
            step,
            config.rank if follows_the_samples else None,
        )


def _middle_layer(module: LossModule) -> Tensor:
    matrices = [weight for weight in module.stats.weights.values() if weight.ndim > 1]
    return matrices[len(matrices) // 2]


class _UpdateFault:
    def __init__(self, module: LossModule, fault: str, step: int) -> None:
        self.module = module
        self.fault = fault
        self.step = step

    def strike(self, *hook_arguments: Any) -> None:
        if self.module.state.step + 1 != self.step:
            return
        self.step = -1  # Once: a replay does not meet it again.
        weight = local(_middle_layer(self.module)).detach()
        if self.fault == "nan_weight":
            weight[(0,) * weight.ndim] = math.nan
        elif self.fault == "blown_layer":
            weight *= 1000
        else:
            self.module.loss_scale.value = 2.0**30


class _LossFault:
    """Each method takes the clean loss and its batch, and returns the loss or raises."""

    def __init__(self, module: LossModule, batch_size: int, step: int, rank: int | None) -> None:
        self.module = module
        self.rank = rank
        self.batch_size = batch_size
        self.step = step
        self.struck = False
        self.kink: Tensor | None = None

    def _now(self) -> bool:
        return self.module.state.step == self.step and self.rank in (None, self.module.part_of)

    def _once(self) -> bool:
        first = self._now() and not self.struck
        self.struck |= first
        return first

    def nan_gradient(self, loss: Tensor, batch: Any) -> Tensor:
        if self._once():
            loss.register_hook(lambda grad: grad * math.nan)
        return loss

    def fragile_op(self, loss: Tensor, batch: Any) -> Tensor:
        if not self._now():
            return loss
        inputs = next(nest.tensors(batch))[1].flatten(1)[:, :200].cpu().double()
        assert isinstance(self.module.sync, GradientSync)
        weight = self.module.sync.rows(_middle_layer(self.module)).detach().cpu().double()
        values = inputs.sum(1) + weight.square().sum() + 0 * loss.sum().cpu()
        if self.kink is None:
            self.kink = values[0].detach()
        return loss + 0 * (values - self.kink).square().sqrt().sum().float().to(loss.device)

    def half_precision(self, loss: Tensor, batch: Any) -> Tensor:
        device = loss.device.type
        if self._now() and torch.is_autocast_enabled(device):
            return loss * (1 + 0 * loss.new_tensor(1e5).to(torch.get_autocast_dtype(device)))
        return loss

    def unstable(self, loss: Tensor, batch: Any) -> Tensor:
        settings = self.module.settings
        scheduled = settings.peak_lr * settings.relative_lr(self.step - 1)
        too_high = self.module.optimizer.param_groups[0]["lr"] > scheduled / 2
        return loss * math.nan if self._now() and too_high else loss

    def oom_once(self, loss: Tensor, batch: Any) -> Tensor:
        if self._once():
            raise torch.OutOfMemoryError("out of memory (drill)")
        return loss

    def memory_limit(self, loss: Tensor, batch: Any) -> Tensor:
        self.struck |= self._now()
        size = len(next(nest.tensors(batch))[1])
        if self.struck and size > max(1, self.batch_size // 2):
            raise torch.OutOfMemoryError("out of memory (drill)")
        return loss
