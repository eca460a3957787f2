"""What is trained. The trainer knows a recipe through these classes alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.config import DataConfig
from harness.data.samples import Samples
from harness.errors import require
from harness.nest import map_tensors

Row = dict[str, Any]  # What validation found for one sample.
Labels = dict[str, Any]  # The vocabulary or class list, in plain types. Checkpoints carry it.


class Task(ABC):
    """A model with its loss and metrics. It holds no data, so a replay can rebuild it."""

    model: nn.Module

    @abstractmethod
    def loss(self, batch: Any) -> Tensor:
        """The batch's mean loss, or one loss per sample."""

    @abstractmethod
    def score(self, batch: Any, size: int) -> list[Row]:
        """One row for each of the `size` samples of a validation batch."""

    @abstractmethod
    def metrics(self, rows: list[Row]) -> dict[str, float]:
        """The metrics of a whole validation set."""

    def score_unusable(self, samples: Any, index: int) -> Row:
        """The row of a validation sample that cannot be scored: a miss, where that is defined."""
        return {}

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return map_tensors(lambda t: t.to(device, non_blocking=device.type == "cuda"), batch)

    def screen(self, samples: Any) -> dict[int, str]:
        """Training samples that this model cannot learn from, found without loading them."""
        return {}

    def signs_of_collapse(self, batch: Any) -> list[str]:
        """What only this task can say about a model that has learned nothing."""
        return []


@dataclass
class FunctionTask(Task):
    """The task of `harness.fit`: a model and plain functions."""

    model: nn.Module
    loss_fn: Callable[[nn.Module, Any], Tensor]
    metrics_fn: Callable[[nn.Module, Any], Mapping[str, Any]] | None = None

    def loss(self, batch: Any) -> Tensor:
        return self.loss_fn(self.model, batch)

    def score(self, batch: Any, size: int) -> list[Row]:
        values = {"loss": self.loss(batch)}
        if self.metrics_fn:
            found = self.metrics_fn(self.model, batch)
            require(isinstance(found, Mapping), "metrics_fn(...)", found, "a dict by metric name")
            values |= found
        means = {
            name: torch.as_tensor(v).cpu().double().mean().item() for name, v in values.items()
        }
        return [means] * size

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        return {name: mean_of(rows, name) for name in dict.fromkeys(k for r in rows for k in r)}


@dataclass
class Corpus:
    train: Samples
    valid: Samples | None
    labels: Labels
    description: str  # One line for the console.


class Recipe(ABC):
    """A dataclass of options that reads a corpus and builds a task."""

    @abstractmethod
    def read(self, data: DataConfig) -> Corpus: ...

    @abstractmethod
    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task: ...


def mean_of(rows: list[Row], key: str) -> float:
    """The mean of `key` over the rows that have it."""
    values = [row[key] for row in rows if key in row]
    return sum(values) / len(values) if values else float("nan")
