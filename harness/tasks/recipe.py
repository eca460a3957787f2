"""What is trained. The trainer knows a recipe through these classes alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from harness.config import DataConfig
from harness.data.samples import Samples
from harness.devices.transfers import send_pinned
from harness.errors import InputError, require
from harness.tasks.intervals import OF_A_BATCH
from harness.tasks.metric_names import minimises
from harness.tensors.nest import map_tensors

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Row = dict[str, Any]  # What scoring found for one sample.
Labels = dict[str, Any]  # The vocabulary or class list, in plain types. Checkpoints carry it.
Loss = Tensor | Mapping[str, Tensor]  # A batch's mean or one for each sample, or named terms.


def total_loss(loss: Loss) -> Tensor:
    """Of named terms, the one named "loss". Without that one, their sum."""
    values = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    if isinstance(loss, Mapping) and "loss" in loss:
        values = [loss["loss"]]
    if not values or not all(isinstance(value, Tensor) for value in values):
        raise InputError(
            f"The loss function returned {type(loss).__name__}. Return a tensor (the batch's "
            "mean loss, or one loss per sample), or a dict of such tensors."
        )
    if len({value.shape for value in values if value.ndim}) > 1:
        values = [value.mean() for value in values]
    return sum(values[1:], values[0])


class Task(ABC):
    """A model with its loss and metrics. It holds no data, so a replay can rebuild it.

    Only `model` and `loss` are needed.
    """

    model: nn.Module

    @abstractmethod
    def loss(self, batch: Any) -> Loss: ...

    def score(self, batch: Any, size: int) -> list[Row]:
        """A row for each of the `size` samples of a batch. Its `prediction` is shown to people.

        A `margin`, the log of the odds of the best other answer against the label, helps to tell
        wrong labels from hard ones.
        """
        return rows_of({"loss": total_loss(self.loss(batch))}, size)

    def score_unusable(self, samples: Any, index: int) -> Row:
        """The row of a validation sample that cannot be scored: a miss, where that is defined."""
        return {}

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        """The metrics of a whole validation set. Names with a slash stay off the console."""
        names = dict.fromkeys(k for r in rows for k, v in r.items() if isinstance(v, int | float))
        return {name: mean_of(rows, name) for name in names}

    def rules(self) -> dict[str, Any]:
        """The settings that say what counts as an error. They are recorded with the scores."""
        return {}

    def outputs(self) -> Sequence[str]:
        """What each output of the model's last layer stands for."""
        return ()

    def to_device(self, batch: Any, device: torch.device) -> Any:
        """It may be called a step ahead, and then again on its own result."""
        return map_tensors(lambda tensor: send_pinned(tensor, device), batch)

    def prepare(self, samples: Any) -> None:
        """Tell samples what input this model wants, before any is loaded."""
        return

    def screen(self, samples: Any) -> dict[int, str]:
        """Training samples that this model cannot learn from, found without loading them all."""
        return {}

    def lowest_loss(self) -> float:
        """The training loss of a perfect model. A run that comes near it has solved the task."""
        return 0.0

    def signs_of_collapse(self, batch: Any) -> list[str]:
        """What only this task can say about a model that has learned nothing."""
        return []

    def show(self, board: "SummaryWriter", tick: int, samples: Any, rows: list[Row]) -> None:
        """Add examples from a validation to TensorBoard."""
        return

    def predict(self, batch: Any, size: int) -> list[Row]:
        """A row for each sample, with `prediction` and a tensor of `log_probs`."""
        raise InputError(f"{type(self).__name__} cannot predict. Give it a `predict` method.")

    def write_analysis(self, folder: Path, rows: list[Row]) -> list[str]:
        """Add tables and figures to an evaluation's folder. Returns lines for the console."""
        return []

    def export_onnx(self, folder: Path) -> None:
        raise InputError(f"{type(self).__name__} has no ONNX export. Leave out --onnx.")

    def export(self, folder: Path) -> None:
        """Write the model in a form that loads without this package."""
        torch.save(self.model.state_dict(), folder / "weights.pt")


@dataclass
class FunctionTask(Task):
    """The task of `harness.fit`: a model and plain functions."""

    model: nn.Module
    loss_fn: Callable[[nn.Module, Any], Loss]
    metrics_fn: Callable[[nn.Module, Any], Mapping[str, Any]] | None = None

    def loss(self, batch: Any) -> Loss:
        return self.loss_fn(self.model, batch)

    def score(self, batch: Any, size: int) -> list[Row]:
        values = {"loss": total_loss(self.loss(batch))}
        if self.metrics_fn:
            found = self.metrics_fn(self.model, batch)
            require(isinstance(found, Mapping), "metrics_fn(...)", found, "a dict by metric name")
            values |= found
        return rows_of(values, size)


@dataclass
class Corpus:
    train: Samples
    valid: Samples | None = None
    labels: Labels = field(default_factory=dict)
    description: str = ""  # For the console.
    # If `data.valid` lists several sets: all of them by name. The trainer fills this in.
    named_valid: dict[str, Samples] = field(default_factory=dict)
    best_metric: str = "loss"  # What `trainer.best_metric=auto` stands for.
    # By the name of a `model.*` setting: what `auto` stands for, and a line that says why.
    model_settings: dict[str, Callable[[], tuple[Any, str]]] = field(default_factory=dict)

    def validation_sets(self) -> dict[str, Samples]:
        return self.named_valid or ({"valid": self.valid} if self.valid else {})


@dataclass
class Published:
    """A model that comes without a run: an export, or one from a hub."""

    name: str  # Its folder, or its name on the hub.
    about: dict[str, Any]  # Its model.json, or a library's config.json.
    labels: Labels  # Those of its run, if the export has them.
    program: Callable[[Tensor], Tensor] | None = None  # From inputs to log-probabilities.


class Recipe(ABC):
    """A dataclass of options that reads a corpus and builds a task."""

    mixes: ClassVar[bool] = False  # Whether `read` takes a list in `data.train`.
    # Whether `read_files` takes folders and manifests too, and names each sample by its `id`.
    lists_inputs: ClassVar[bool] = False
    # On a resume whose data has changed: the `Samples.entry` of each quarantined sample, in order.
    set_aside: Sequence[Any] = ()
    # On a resume: the run's labels. They stay if they still cover the data, which may be corrected.
    resumed_labels: Labels | None = None

    @abstractmethod
    def read(self, data: DataConfig) -> Corpus: ...

    @abstractmethod
    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task: ...

    def read_test(self, data: DataConfig, labels: Labels) -> Samples:
        """The samples of `data.valid`, for a model that was trained with `labels`."""
        valid = self.read(data).valid
        if valid is None:
            raise InputError("This recipe read no validation data. Give some to evaluate on.")
        return valid

    def read_files(self, files: list[Path], data: DataConfig, labels: Labels) -> Samples:
        """Samples without labels, to predict on."""
        raise InputError(f"{type(self).__name__} cannot predict. Give it a `read_files` method.")

    def open(self, model: Published) -> tuple[Task, Labels] | None:
        """The task of a model as it is, with its own outputs. None if it is of another kind."""
        return None


def rows_of(columns: Mapping[str, Any], size: int) -> list[Row]:
    """Rows from values that are each a batch's mean, or one for each sample."""
    rows: list[Row] = [{} for _ in range(size)]
    for name, value in columns.items():
        values = torch.as_tensor(value).cpu().double()
        each = values if values.shape == (size,) else values.mean().expand(size)
        for row, number in zip(rows, each.tolist(), strict=True):
            row[name] = number
            if values.shape != (size,) and size > 1:
                row[OF_A_BATCH] = (*row.get(OF_A_BATCH, ()), name)
    return rows


def mean_of(rows: list[Row], key: str) -> float:
    """The mean of `key`. A row without it counts as the worst, so that it flatters nothing."""
    values = [row[key] for row in rows if key in row]
    if not values:
        return math.nan
    worst = max(values) if minimises(key) else min(0, *values)
    return sum(values + [worst] * (len(rows) - len(values))) / len(rows)
