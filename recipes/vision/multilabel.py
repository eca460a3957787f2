"""The `vision_multilabel` recipe: a table of paths and labels."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.config import DataConfig
from harness.data.splits import hold_out
from harness.data.tables import Record, read_table
from harness.errors import InputError, require
from harness.recipe import Corpus, Labels, Recipe, Row, Task, mean_of

from . import synthetic
from .images import ImageConfig, ImageSamples, Picture

PATH_COLUMNS = ("path", "image", "file", "filename", "filepath", "image_path")
LIST_COLUMNS = ("labels", "label", "tags")
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


@dataclass
class MultilabelRecipe(Recipe):
    images: ImageConfig
    exclusive: list[str]

    def __post_init__(self) -> None:
        group = self.exclusive
        distinct = len(set(group)) == len(group) != 1
        require(distinct, "recipe.exclusive", group, "empty, or two or more different labels")

    def read(self, data: DataConfig) -> Corpus:
        train = self._table(data.train) if data.train else synthetic.pictures("train", True)
        found = {label for picture in train for label in picture.labels}
        if data.valid:
            valid = self._table(data.valid)
        elif data.train:
            train, valid = hold_out(train, data.valid_share, lambda picture: picture.id)
        else:
            valid = synthetic.pictures("valid", True)
        wanted = {*self.exclusive, *(label for picture in valid for label in picture.labels)}
        if not found or wanted - found:
            raise InputError(
                f"No training image has the label {', '.join(sorted(wanted - found)) or 'column'}. "
                "Check the tables' spelling, and recipe.exclusive."
            )
        classes = [*self.exclusive, *sorted(found - set(self.exclusive))]
        target = partial(_multi_hot, classes)
        return Corpus(
            ImageSamples(train, self.images, target),
            ImageSamples(valid, self.images, target),
            {"classes": classes},
            f"Data: {data.train or 'the built-in synthetic shapes'}; {len(train)} images to "
            f"train, {len(valid)} to validate, {len(classes)} labels.",
        )

    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task:
        return MultilabelTask(make_model(num_classes=len(labels["classes"])), len(self.exclusive))

    def _table(self, name: str) -> list[Picture]:
        pictures = []
        for record in read_table(Path(name), PATH_COLUMNS):
            path, labels = record.need(PATH_COLUMNS), _labels(record)
            if self.exclusive and len(set(labels) & set(self.exclusive)) != 1:
                raise record.error(
                    f"{path} needs exactly one of {', '.join(self.exclusive)}. "
                    "Correct the row, or recipe.exclusive."
                )
            pictures.append(Picture(path, record.file(path), labels))
        if not any(isinstance(p.source, Path) and p.source.exists() for p in pictures):
            raise InputError(
                f"{name} lists no image that exists. Relative paths start at the table's folder."
            )
        return pictures


def _multi_hot(classes: list[str], labels: tuple[str, ...]) -> Tensor:
    return torch.tensor([float(name in labels) for name in classes])


def _labels(record: Record) -> tuple[str, ...]:
    """From one column that lists them, or from a column of 0 and 1 for each."""
    listed = record.get(LIST_COLUMNS)
    if listed is not None:
        names = listed if isinstance(listed, list) else re.split(r"[;,|]", str(listed))
        return tuple(filter(None, (str(name).strip() for name in names)))
    labels = []
    for name, value in record.values.items():
        if name.lower() not in PATH_COLUMNS:
            flag = FLAGS.get(re.sub(r"[.,]0+$", "", str(value).lower()))
            if flag is None:
                raise record.error(
                    f"column {name} holds {value!r}. Use 0 and 1, or one column named labels."
                )
            labels += [name] * flag
    return tuple(labels)


@dataclass
class MultilabelTask(Task):
    """The first `exclusive` outputs share a softmax. Each of the others is a sigmoid."""

    model: nn.Module
    exclusive: int

    def loss(self, batch: list[Tensor]) -> Tensor:
        return self._losses(self.model(batch[0]).float(), batch[1])

    def score(self, batch: list[Tensor], size: int) -> list[Row]:
        logits, n = self.model(batch[0]).float(), self.exclusive
        scores = torch.cat([logits[:, :n].log_softmax(1), logits[:, n:]], dim=1)
        columns = scores.tolist(), batch[1].tolist(), self._losses(logits, batch[1]).tolist()
        return [{"scores": s, "target": t, "loss": x} for s, t, x in zip(*columns, strict=True)]

    def score_unusable(self, samples: ImageSamples, index: int) -> Row:
        target = samples.target(samples.pictures[index].labels).tolist()
        # The worst ranking there is: last for the labels that it has, and first for the rest.
        return {"scores": [-math.inf if has else math.inf for has in target], "target": target}

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        scores, targets = (torch.tensor([row[key] for row in rows]) for key in ("scores", "target"))
        each = [
            average_precision(s, t) for s, t in zip(scores.T, targets.T, strict=True) if t.any()
        ]
        return {"map": sum(each) / len(each) if each else math.nan, "loss": mean_of(rows, "loss")}

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Logits go straight into both losses, so that no probability can leave [0, 1]."""
        n = self.exclusive
        group = -(logits[:, :n].log_softmax(1) * targets[:, :n]).sum(1)
        others = F.binary_cross_entropy_with_logits(logits[:, n:], targets[:, n:], reduction="none")
        return (group + others.sum(1)) / (others.shape[1] + bool(n))


def average_precision(scores: Tensor, targets: Tensor) -> float:
    """The precision at each positive, averaged. Samples with equal scores share their rank."""
    ranked, order = scores.nan_to_num(-math.inf).sort(descending=True)
    ends = ranked.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = targets[order].double().cumsum(0)[ends - 1]
    gained = hits.diff(prepend=hits.new_zeros(1))
    return float((gained * hits / ends).sum() / hits[-1])
