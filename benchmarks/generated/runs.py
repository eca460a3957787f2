"""Runs a program in a plain loop or by its way into the harness, and records how it ended."""

import logging
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import harness
from benchmarks.generated.data import BATCH_SIZE, Pair, TrainingData, held_out
from benchmarks.generated.parts import Parts, similarities
from benchmarks.generated.programs import Program


@dataclass(frozen=True)
class Outcome:
    status: str  # It is the summary's, "completed" for a plain loop, and "failed" after an error.
    detail: str  # It holds the error, or else the incidents.
    weights: Tensor
    average: Tensor  # A program without an average repeats its weights here.
    state: dict[str, float]
    score: float  # The held-out accuracy of the weights or their average, whichever is lower.

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "healed")

    @property
    def has_model(self) -> bool:
        return self.finished and not math.isnan(self.score)


@torch.no_grad()
def accuracy(program: Program, model: nn.Module) -> float:
    """Returns a percentage. A contrastive model has to find each sample's partner in a batch."""
    inputs, labels = held_out(program)
    if program.reduction == "contrastive":
        guesses = torch.stack([similarities(model, each) for each in inputs.split(BATCH_SIZE)])
        right = guesses.argmax(2) == torch.arange(BATCH_SIZE)
        return 100 * right.float().mean().item()
    right = (model(inputs).argmax(2) == labels).sum(1) / (labels >= 0).sum(1)
    return 100 * right.mean().item()


def _loader(data: TrainingData) -> DataLoader[Pair]:
    return DataLoader(data, BATCH_SIZE, collate_fn=data.collate)


def _train_step(parts: Parts, batches: list[Pair], updates: bool) -> Tensor:
    losses = []
    for batch in batches:
        loss = parts.loss(parts.model, batch)
        (loss / parts.program.batches_per_step).backward()
        losses.append(loss.detach())
    if updates:
        if parts.max_norm:
            nn.utils.clip_grad_norm_(parts.model.parameters(), parts.max_norm)
        for optimizer in parts.optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses).mean()


def _loop(parts: Parts, data: TrainingData, step: Callable[..., Any], schedulers: list) -> None:
    for _ in range(data.epochs):
        batches = iter(_loader(data))
        for group in zip(*[batches] * parts.program.batches_per_step, strict=True):
            if parts.program.accumulation == "across_calls":
                step([group[0]], False)
                step([group[1]], True)
            else:
                step(list(group), True)
            _end_step(parts, schedulers)


def _end_step(parts: Parts, schedulers: list) -> None:
    for scheduler in schedulers:
        scheduler.step()
    parts.update_average("in_loop")


def _plain(parts: Parts, data: TrainingData, folder: str) -> None:
    _loop(parts, data, partial(_train_step, parts), parts.schedulers())


def _protect(parts: Parts, data: TrainingData, folder: str) -> Any:
    def train_step(batches: list[Pair], updates: bool) -> Tensor:
        return _train_step(parts, batches, updates)

    schedulers = parts.schedulers()
    objects = [parts.model, *parts.optimizers]  # Release 74daf89 does not find these by itself.
    with harness.protect(train_step, *objects, run_dir=folder, quiet=True) as step:
        _loop(parts, data, step, schedulers)
    return step.summary


def _guard(parts: Parts, data: TrainingData, folder: str) -> Any:
    schedulers = parts.schedulers()
    arguments = (parts.model, parts.optimizers[0], parts.loss, _loader(data))
    with harness.Guard(*arguments, clip=parts.max_norm, run_dir=folder, quiet=True) as guard:
        for _ in range(data.epochs):
            for _ in guard:
                _end_step(parts, schedulers)
    return guard.summary


def _fit(parts: Parts, data: TrainingData, folder: str, heal: bool = True) -> Any:
    program = parts.program
    options: dict[str, Any] = {"schedule": parts.lr_factor} if program.scheduler else {}
    options |= {"batch_size": BATCH_SIZE, "shuffle": False, "collate_fn": data.collate}
    options |= {"max_steps": program.steps, "accumulate": program.batches_per_step}
    options |= {"clip": parts.max_norm, "device": "cpu", "run_dir": folder, "quiet": True}
    return harness.fit(parts.model, parts.optimizers[0], parts.loss, data, heal=heal, **options)


def _lightning(parts: Parts, data: TrainingData, folder: str) -> Any:
    # These imports take seconds, and few programs need them.
    from lightning.pytorch import LightningModule

    from harness.integrations.lightning import Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = parts.model

        def training_step(self, batch: Pair, index: int) -> Tensor:
            return parts.loss(self.model, batch)

        def configure_optimizers(self) -> Any:
            schedulers = [{"scheduler": each, "interval": "step"} for each in parts.schedulers()]
            return parts.optimizers, schedulers

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=data.epochs,
        accumulate_grad_batches=parts.program.batches_per_step,
        gradient_clip_val=parts.max_norm,
        barebones=True,
        run_dir=folder,
    )
    trainer.fit(Module(), _loader(data))
    return trainer.summary


WAYS_IN: dict[str, Callable[..., Any]] = {
    "protect": _protect,
    "guard": _guard,
    "fit": _fit,
    "lightning": _lightning,
}


def run(program: Program, protected: bool, variant: int = 0, heal: bool = True) -> Outcome:
    """Only `fit` is run without `heal`."""
    parts = Parts(program)
    data = TrainingData(program, variant)
    train = WAYS_IN[program.way_in] if heal else partial(_fit, heal=False)
    train = train if protected else _plain
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            summary = train(parts, data, folder)
            status = summary.status if summary else "completed"
            detail = f"{status}, incidents {summary.incidents}" if summary else ""
        except Exception as error:
            status = "failed"
            detail = f"{type(error).__name__}: {error}".splitlines()[0]
    models = (parts.model, parts.average or parts.model)
    weights, average = (nn.utils.parameters_to_vector(m.parameters()).detach() for m in models)
    is_finite = weights.isfinite().all() and average.isfinite().all()
    score = min(accuracy(program, model) for model in models) if is_finite else math.nan
    state = {**parts.counters, "baseline": parts.baseline}
    return Outcome(status, detail, weights, average, state, score)
