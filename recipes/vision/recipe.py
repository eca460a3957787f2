"""The two vision recipes: from folders, tables or archives to a corpus, and on to a task."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn

from harness.config import DataConfig
from harness.data import packed
from harness.data.packed import Packed
from harness.data.splits import hold_out
from harness.errors import InputError, require, require_choice
from harness.process.output import plural
from harness.tasks.recipe import Corpus, Labels, Published, Recipe, Task

from .. import listing, mixing
from ..deleted import with_deleted
from ..listing import evenly_spaced
from ..shards.entries import Source, indexed
from . import synthetic
from .archives import read_archive
from .config import ImageConfig
from .exported import ExportedClassifier
from .images import ImageSamples
from .labels import Unlabelled, look_alikes
from .manifest import (
    ImageRow,
    find_splits,
    read_class_folders,
    read_image_table,
    read_unlabelled,
)
from .mirroring import harm_of_mirrors
from .multilabel import MultilabelTask
from .single_label import VisionTask
from .timm_model import Timm

log = logging.getLogger(__name__)

MAX_UNKNOWN_SHARE = 0.1  # Of validation images. If more have a class that training lacks, stop.
PROBED_IMAGES = 20  # These are opened at the start, to see their size and range of values.
SMALL_SIDE = 64  # Images up to this size are what `max_zoom` is for.
SIZE_STEP = 32  # Most models halve the resolution five times.

Rows = packed.Rows[ImageRow]


@dataclass
class ImageRecipe(Recipe):
    mixes = lists_inputs = True
    multilabel: ClassVar[bool]  # Whether an image can have any number of labels.

    images: ImageConfig
    balance: str = "none"  # For uneven classes: `weights` in the loss, or `sampling`.
    mixup: float = 0.0  # The alpha of its Beta distribution. 0 is off.
    cutmix: float = 0.0  # The same. With both, each batch gets one of them.

    def __post_init__(self) -> None:
        require_choice("recipe.balance", self.balance, ("none", "weights", "sampling"))
        require(self.mixup >= 0, "recipe.mixup", self.mixup, "0 or more")
        require(self.cutmix >= 0, "recipe.cutmix", self.cutmix, "0 or more")

    def read(self, data: DataConfig) -> Corpus:
        train_rows, valid_rows = mixing.read_splits(data, self._splits, self.set_aside)
        counts = _count_labels(train_rows)
        classes = self._classes(counts, data)
        labels: Labels = {"classes": classes}
        if self.balance == "weights":
            labels |= {"counts": [counts[c] for c in classes], "images": len(train_rows)}
        if self.resumed_labels and set(classes) <= set(self.resumed_labels["classes"]):
            labels, classes = self.resumed_labels, self.resumed_labels["classes"]
        train = ImageSamples(train_rows, self.images, data, classes, self.multilabel)
        train.rarest_labels = _rarest_labels(train_rows, counts)
        if self.balance == "sampling":
            train.weights = 1 / np.bincount(train.rarest_labels)[train.rarest_labels]
            train.weights[list(train.screen())] = 0
        train.weights = mixing.in_shares(train_rows, data, train.weights)
        valid = self._eval_samples(valid_rows, data, labels)
        source = mixing.describe_data(train_rows, data) or "the built-in synthetic shapes"
        description = (
            f"Data: {source}; {plural(len(train), 'image')} to train, "
            f"{len(valid):,} to validate, {len(classes)} classes."
        )
        train.look_alikes = look_alikes(counts)
        pairs = [f"{name!r} and {like!r}" for name, like in train.look_alikes.items()]
        if pairs:
            description += (
                f"\nThese are separate classes: {listing.first_few(pairs)}. "
                "If they are meant to be one, correct the labels."
            )
        corpora = train_rows.pieces()
        if len(corpora) > 1 and sum(len(_count_labels(own)) for own in corpora) == len(classes):
            description += (
                "\nThe corpora have no class in common. If they should, give them the same names."
            )
        if torn := train.torn_shards(train.screen()):
            description += f"\n{torn}"
        looked_at = evenly_spaced(len(train), PROBED_IMAGES)
        if remark := next(filter(None, map(train.range_remark, looked_at)), None):
            description += f"\nAt least one image has {remark}."
        if (zoom := self.images.max_zoom) and not (self.images.size or self.resumed_labels):
            side = max(filter(None, map(train.longer_side, looked_at)), default=math.inf)
            if side <= SMALL_SIDE:
                labels["largest_size"] = SIZE_STEP * math.ceil(zoom * side / SIZE_STEP)
        is_undecided = self.images.flip is None and not self.resumed_labels
        if is_undecided and (harm := harm_of_mirrors(train)):
            labels["flip"] = False
            description += (
                f"\nThe images are not mirrored, since that changes their labels: {harm}. "
                "recipe.images.flip=true overrides this."
            )
        train.config = self.images.settled(labels)
        return Corpus(train, valid, labels, description)

    def read_test(self, data: DataConfig, labels: Labels) -> ImageSamples:
        given = data.valid and self._valid(Path(data.valid), data, labels["classes"])
        rows = given or mixing.read_splits(data, self._splits)[1]
        return self._eval_samples(rows, data, labels)

    def read_files(self, files: list[Path], data: DataConfig, labels: Labels) -> ImageSamples:
        rows = Packed(ImageRow, (row for path in files for row in read_unlabelled(path, data)))
        return self._eval_samples(rows, data, labels)

    def open(self, model: Published) -> tuple[Task, Labels] | None:
        net: Any
        if model.program and "size" in model.about:
            net = ExportedClassifier(model.program, model.about)
            labels = model.labels or {"classes": model.about["outputs"]}
            if not (model.labels or self._adopt(labels["classes"], net.exclusive)):
                return None
            net.exclusive = len(vars(self)["exclusive"] if self.multilabel else labels["classes"])
            self.images = replace(self.images, flip=False, fit=net.input_spec.fit)
        elif "architecture" in model.about:
            net = Timm(None, name=model.name)
            labels = model.labels or net.own_labels()
            if not model.labels:  # It is scored as its authors score it.
                is_squashed = net.net.pretrained_cfg.get("crop_mode") == "squash"
                self.images = replace(
                    self.images, flip=False, fit="squash" if is_squashed else "crop"
                )
        else:
            return None
        return self.build(lambda **offered: net, labels), labels

    def _adopt(self, classes: list[str], exclusive: int) -> bool:
        """Whether a model fits this recipe, if that many of its outputs share a softmax."""
        return exclusive == len(classes)

    def _classes(self, counts: Counter[str], data: DataConfig) -> list[str]:
        if len(counts) < 2 - self.multilabel:
            raise InputError(
                f"{data.train} has too few classes: {sorted(counts)}. Check its labels. If its "
                "class folders lie deeper, give the folder that holds them."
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

    def _splits(self, data: DataConfig, set_aside: Sequence[Any]) -> tuple[Rows, Rows]:
        valid: Rows | None = None
        if not data.train:
            train: Rows = synthetic.shapes("train", self.multilabel)
            valid = synthetic.shapes("valid", self.multilabel)
        elif archived := read_archive(path := Path(data.train), "train"):
            train = archived
            if not (data.valid or "-ubyte" in path.name):
                valid = read_archive(path, "test")
        else:
            source, own_valid = find_splits(path, data, self.multilabel)
            train = with_deleted(self._read_rows(source, data), set_aside)
            try:
                valid = self._read_rows(own_valid, data) if own_valid and not data.valid else None
            except Unlabelled as error:  # As a competition's test set is.
                held_out = "Part of the training set is held out, since %s gives no labels (%s)"
                log.warning(held_out, own_valid[0], error)
        if data.valid:
            valid = self._valid(Path(data.valid), data, _count_labels(train))
        if valid:
            return train, valid

        def choose() -> tuple[np.ndarray]:
            groups = (row.group or row.id for row in train)
            strata = _rarest_labels(train, _count_labels(train))
            return (hold_out(groups, data.valid_share, strata),)

        (held,) = train.derived(("held out", data.valid_share), choose)
        return train.select(~held), train.select(held)

    def _valid(self, path: Path, data: DataConfig, classes: Collection[str]) -> Rows:
        if archived := read_archive(path, "test"):
            return archived
        train, valid = find_splits(path, data, self.multilabel, classes)
        return self._read_rows(valid or train, data)

    def _read_rows(self, sources: Sequence[Source], data: DataConfig) -> Rows:
        if isinstance(folder := sources[0], Path) and folder.is_dir():
            return Packed(ImageRow, self._checked(read_class_folders(folder, data)))

        def read() -> Iterator[ImageRow]:
            for source in sources:
                yield from self._checked(read_image_table(source, data, self.multilabel))

        settings = self.multilabel, getattr(self, "exclusive", None)
        return indexed(ImageRow, sources, read, data, settings)

    def _checked(self, rows: Iterator[ImageRow]) -> Iterator[ImageRow]:
        return rows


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
        alphas = self.mixup, self.cutmix
        return VisionTask(model, labels, self.images, *alphas, count, self.label_smoothing)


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
        return MultilabelTask(
            model, labels, self.images, self.mixup, self.cutmix, len(self.exclusive)
        )

    def _adopt(self, classes: list[str], exclusive: int) -> bool:
        self.exclusive = classes[:exclusive] if exclusive > 1 else []
        return True

    def _classes(self, counts: Counter[str], data: DataConfig) -> list[str]:
        if missing := [name for name in self.exclusive if name not in counts]:
            raise InputError(
                f"No usable training image has the label {missing[0]}. Check recipe.exclusive."
            )
        others = [name for name in super()._classes(counts, data) if name not in self.exclusive]
        return [*self.exclusive, *others]

    def _checked(self, rows: Iterator[ImageRow]) -> Iterator[ImageRow]:
        group = set(self.exclusive)
        problem = f"it needs exactly one of recipe.exclusive: {', '.join(self.exclusive)}"
        for row in rows:
            fits = not group or row.problem or len(group & set(row.labels)) == 1
            yield row if fits else row._replace(problem=problem)


def _count_labels(rows: Rows) -> Counter[str]:
    def count() -> tuple[np.ndarray, np.ndarray]:
        counts = Counter(name for row in rows for name in row.labels)
        return np.array(list(counts), str), np.array(list(counts.values()), int)

    names, counts = rows.derived("label counts", count)
    return Counter(dict(zip(names.tolist(), counts.tolist(), strict=True)))


def _rarest_labels(rows: Rows, counts: Counter[str]) -> np.ndarray:
    """A number for each image's rarest label, which is its class if it has one label."""
    ranks = {name: i for i, name in enumerate(sorted(counts, key=lambda n: (counts[n], n)))}
    rarest = (min(map(ranks.__getitem__, r.labels), default=len(ranks)) for r in rows)
    return rows.derived("rarest labels", lambda: (np.fromiter(rarest, np.int32),))[0]
