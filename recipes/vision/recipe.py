"""The two vision recipes: from folders, tables or archives to a corpus, and on to a task."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import nn

from harness.config import DataConfig
from harness.data.packed import Packed
from harness.data.splits import hold_out
from harness.errors import InputError, require, require_choice
from harness.recipe import Corpus, Labels, Recipe, Task

from .. import listing
from . import synthetic
from .archives import read_archive
from .images import ImageConfig, ImageSamples
from .manifest import ImageRow, find_split_folders, read_class_folders, read_image_table
from .multilabel import MultilabelTask
from .single_label import VisionTask

MAX_UNKNOWN_SHARE = 0.1  # Of validation images. If more have a class that training lacks, stop.

Rows = Packed[ImageRow]


@dataclass
class ImageRecipe(Recipe):
    multilabel: ClassVar[bool]  # Whether an image can have any number of labels.

    images: ImageConfig
    balance: str = "none"  # For uneven classes: `weights` in the loss, or `sampling`.
    mixup: float = 0.0  # The alpha of its Beta distribution. 0 is off.

    def __post_init__(self) -> None:
        require_choice("recipe.balance", self.balance, ("none", "weights", "sampling"))
        require(self.mixup >= 0, "recipe.mixup", self.mixup, "0 or more")

    def read(self, data: DataConfig) -> Corpus:
        train_rows, valid_rows = self._splits(data)
        counts = _count_labels(train_rows)
        classes = self._classes(counts, data)
        labels: Labels = {"classes": classes}
        if self.balance == "weights":
            labels |= {"counts": [counts[c] for c in classes], "images": len(train_rows)}
        train = ImageSamples(train_rows, self.images, data, classes, self.multilabel)
        train.rarest_labels = _rarest_labels(train_rows, counts)
        if self.balance == "sampling":
            train.weights = 1 / np.bincount(train.rarest_labels)[train.rarest_labels]
            train.weights[list(train.screen())] = 0
        valid = self._eval_samples(valid_rows, data, labels)
        description = (
            f"Data: {data.train or 'the built-in synthetic shapes'}; "
            f"{listing.plural(len(train), 'image')} to train, {len(valid):,} to validate, "
            f"{len(classes)} classes."
        )
        return Corpus(train, valid, labels, description)

    def read_test(self, data: DataConfig, labels: Labels) -> ImageSamples:
        rows = self._valid(Path(data.valid), data) if data.valid else self._splits(data)[1]
        return self._eval_samples(rows, data, labels)

    def read_files(self, files: list[Path], data: DataConfig, labels: Labels) -> ImageSamples:
        rows = Packed(ImageRow, (ImageRow(str(file), str(file)) for file in files))
        return self._eval_samples(rows, data, labels)

    def _classes(self, counts: Counter[str], data: DataConfig) -> list[str]:
        if len(counts) < 2 - self.multilabel:
            raise InputError(
                f"{data.train} has too few classes: {sorted(counts)}. Check its labels."
            )
        return sorted(counts)

    def _eval_samples(self, rows: Rows, data: DataConfig, labels: Labels) -> ImageSamples:
        known = set(labels["classes"])
        unknown = {name: n for name, n in _count_labels(rows).items() if name not in known}
        if sum(unknown.values()) > max(1, MAX_UNKNOWN_SHARE * len(rows)):
            raise InputError(
                f"Validation has classes that training lacks: {', '.join(sorted(unknown)[:10])}. "
                "Give the classes the same names in both."
            )
        return ImageSamples(rows, self.images, data, labels["classes"], self.multilabel)

    def _splits(self, data: DataConfig) -> tuple[Rows, Rows]:
        valid = self._valid(Path(data.valid), data) if data.valid else None
        if not data.train:
            train: Rows = synthetic.shapes("train", self.multilabel)
            valid = valid or synthetic.shapes("valid", self.multilabel)
        elif archived := read_archive(path := Path(data.train), "train"):
            train = archived
            if not (valid or "-ubyte" in path.name):
                valid = read_archive(path, "test")
        else:
            path, own_valid = _find_splits(path)
            train = self._read_rows(path, data)
            valid = valid or (self._read_rows(own_valid, data) if own_valid else None)
        if valid:
            return train, valid
        groups = (row.group or row.id for row in train)
        held = hold_out(groups, data.valid_share, _rarest_labels(train, _count_labels(train)))
        return train.select(~held), train.select(held)

    def _valid(self, path: Path, data: DataConfig) -> Rows:
        train, valid = _find_splits(path)
        return read_archive(path, "test") or self._read_rows(valid or train, data)

    def _read_rows(self, path: Path, data: DataConfig) -> Rows:
        if path.is_dir():
            return read_class_folders(path, data)
        if path.name.endswith((".gz", ".tgz", ".tar", ".zip")):
            raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
        return read_image_table(path, data, self.multilabel)


@dataclass
class VisionRecipe(ImageRecipe):
    multilabel = False

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        smoothing = self.label_smoothing
        require(0 <= smoothing < 1, "recipe.label_smoothing", smoothing, "0 or more, and below 1")

    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task:
        count = len(labels["classes"])
        model = make_model(num_classes=count)
        return VisionTask(model, labels, self.images, self.mixup, count, self.label_smoothing)


@dataclass
class MultilabelRecipe(ImageRecipe):
    multilabel = True

    exclusive: list[str] = field(default_factory=list)  # Each image has exactly one of these.

    def __post_init__(self) -> None:
        super().__post_init__()
        group = self.exclusive
        distinct = len(set(group)) == len(group) != 1
        require(distinct, "recipe.exclusive", group, "empty, or two or more different labels")

    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task:
        model = make_model(num_classes=len(labels["classes"]))
        return MultilabelTask(model, labels, self.images, self.mixup, len(self.exclusive))

    def _classes(self, counts: Counter[str], data: DataConfig) -> list[str]:
        if missing := [name for name in self.exclusive if name not in counts]:
            raise InputError(
                f"No usable training image has the label {missing[0]}. Check recipe.exclusive."
            )
        others = [name for name in super()._classes(counts, data) if name not in self.exclusive]
        return [*self.exclusive, *others]

    def _read_rows(self, path: Path, data: DataConfig) -> Rows:
        rows, group = super()._read_rows(path, data), set(self.exclusive)
        if not group:
            return rows
        problem = f"it needs exactly one of recipe.exclusive: {', '.join(self.exclusive)}"
        checked = (
            row
            if row.problem or len(group & set(row.labels)) == 1
            else row._replace(problem=problem)
            for row in rows
        )
        return Packed(ImageRow, checked)


def _find_splits(path: Path) -> tuple[Path, Path | None]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return path, None
    table, valid = listing.find_split_tables(path)
    # Beside class folders, a metadata.csv is a stray file.
    return (table, valid) if table and table.stem != "metadata" else find_split_folders(path)


def _count_labels(rows: Rows) -> Counter[str]:
    return Counter(name for row in rows for name in row.labels)


def _rarest_labels(rows: Rows, counts: Counter[str]) -> np.ndarray:
    """A number for each image's rarest label, which is its class if it has one label."""
    ranks = {name: i for i, name in enumerate(sorted(counts, key=lambda n: (counts[n], n)))}
    rarest = (min(map(ranks.__getitem__, r.labels), default=len(ranks)) for r in rows)
    return np.fromiter(rarest, np.int32)
