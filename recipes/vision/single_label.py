"""The `vision` recipe: one folder for each class."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from harness.config import DataConfig
from harness.data.splits import hold_out
from harness.errors import InputError, require
from harness.recipe import Corpus, Labels, Recipe, Row, Task, mean_of

from . import synthetic
from .images import ImageConfig, ImageSamples, Picture

VALID_FOLDERS = ("valid", "val", "validation", "dev", "test")


@dataclass
class VisionRecipe(Recipe):
    images: ImageConfig
    label_smoothing: float

    def __post_init__(self) -> None:
        smoothing = self.label_smoothing
        require(0 <= smoothing < 1, "recipe.label_smoothing", smoothing, "0 or more, and below 1")

    def read(self, data: DataConfig) -> Corpus:
        train, valid = _splits(data)
        classes = sorted({picture.labels[0] for picture in train})
        if len(classes) < 2:
            raise InputError(f"{data.train} has only one class. Give each class its own folder.")
        if unknown := {picture.labels[0] for picture in valid} - set(classes):
            raise InputError(
                f"Validation has classes that training lacks: {', '.join(sorted(unknown))}. "
                "Give the class folders the same names."
            )
        target = partial(_class_number, {name: i for i, name in enumerate(classes)})
        return Corpus(
            ImageSamples(train, self.images, target),
            ImageSamples(valid, self.images, target),
            {"classes": classes},
            f"Data: {data.train or 'the built-in synthetic shapes'}; {len(train)} images to "
            f"train, {len(valid)} to validate, {len(classes)} classes.",
        )

    def build(self, make_model: Callable[..., nn.Module], labels: Labels) -> Task:
        return VisionTask(make_model(num_classes=len(labels["classes"])), self.label_smoothing)


def _class_number(numbers: dict[str, int], labels: tuple[str, ...]) -> Tensor:
    return torch.tensor(numbers[labels[0]])


def _splits(data: DataConfig) -> tuple[list[Picture], list[Picture]]:
    valid = read_class_folders(Path(data.valid)) if data.valid else None
    if not data.train:
        return synthetic.pictures("train", False), valid or synthetic.pictures("valid", False)
    root = Path(data.train)
    if (root / "train").is_dir():
        own = [root / name for name in VALID_FOLDERS if (root / name).is_dir()]
        # Beside other classes, `train` is a class too.
        if own or [path.name for path in root.iterdir() if path.is_dir()] == ["train"]:
            root = root / "train"
            valid = valid or (read_class_folders(own[0]) if own else None)
    train = read_class_folders(root)
    if valid:
        return train, valid
    return hold_out(train, data.valid_share, lambda p: p.id, lambda p: p.labels)


def read_class_folders(root: Path) -> list[Picture]:
    """Hidden files, and files that are not images, are passed over."""
    if not root.exists():
        raise InputError(f"{root} does not exist. Check the path.")
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give one that has a folder for each class.")
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    pictures = []
    for folder in sorted(path for path in root.iterdir() if path.is_dir()):
        for file in sorted(folder.rglob("*")):
            name = file.relative_to(root)
            hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
            if file.suffix.lower() in suffixes and not hidden and not file.is_dir():
                pictures.append(Picture(name.as_posix(), file, (folder.name,)))
    if not pictures:
        raise InputError(f"{root} has no images in class folders. Lay it out as CLASS/IMAGE.jpg.")
    return pictures


@dataclass
class VisionTask(Task):
    model: nn.Module
    label_smoothing: float

    def to_device(self, batch: list[Tensor], device: torch.device) -> list[Tensor]:
        return [super().to_device(batch[0], device), batch[1]]

    def loss(self, batch: list[Tensor]) -> Tensor:
        return self._losses(self.model(batch[0]), batch[1], self.label_smoothing)

    def score(self, batch: list[Tensor], size: int) -> list[Row]:
        logits, labels = self.model(batch[0]), batch[1]
        hits = (logits.argmax(1).cpu() == labels) & logits.isfinite().all(1).cpu()
        losses = self._losses(logits, labels, 0.0)
        return [{"hit": h, "loss": x} for h, x in zip(hits.tolist(), losses.tolist(), strict=True)]

    def score_unusable(self, samples: ImageSamples, index: int) -> Row:
        return {"hit": False}

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        return {"accuracy": mean_of(rows, "hit"), "loss": mean_of(rows, "loss")}

    def _losses(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        # Checked on the host: on a GPU, a bad label is an assert that ends the process.
        if not 0 <= labels.min() <= labels.max() < logits.shape[1]:
            raise IndexError(f"a label is outside the {logits.shape[1]} classes")
        labels = labels.to(logits.device)
        return F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
