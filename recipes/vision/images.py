"""Images as samples: resized to what the model takes, cached, and with their targets."""

from contextlib import suppress
from functools import partial

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor

from harness.config import DataConfig
from harness.data.near_duplicates import sketch_of
from harness.data.packed import Rows
from harness.data.previews import Preview
from harness.data.samples import Inspection, digest_of
from harness.errors import BadSample

from ..samples import ManifestSamples
from ..shards import parts
from .augment import Augmenter, View
from .config import ImageConfig, InputSpec
from .decoding import as_displayed, open_image, usual_range
from .manifest import ImageRow, InMemoryImages

DARKEST = 20  # Of 255. A darker image gets a remark: 12-bit data in a 16-bit file peaks at 16.
SKETCH_SIDE = 12
CACHED_FROM_PIXELS = 64 * 64  # A smaller file decodes as quickly as it is looked up.


class ImageSamples(ManifestSamples):
    def __init__(
        self,
        rows: Rows[ImageRow],
        config: ImageConfig,
        data: DataConfig,
        classes: list[str],
        multilabel: bool,
    ) -> None:
        super().__init__(rows, data)
        self.config = config
        self.class_to_index = {name: number for number, name in enumerate(classes)}
        self.multilabel = multilabel
        self.rarest_labels: np.ndarray | None = None  # Each training image's rarest class.
        self.look_alikes: dict[str, str] = {}  # Labels that may be misspellings of others.

    def set_input_spec(self, spec: InputSpec) -> None:
        self.input_spec = spec
        self._augmenter = Augmenter(self.config, spec)

    def label(self, index: int) -> str:
        return "; ".join(self.rows[index].labels)

    def group(self, index: int) -> str:
        return self.rows[index].group

    def strata(self) -> np.ndarray | None:
        return self.rarest_labels

    def screen(self) -> dict[int, str]:
        rows, is_broken = self.rows, (bool(row.problem) for row in self.rows)
        (broken,) = rows.derived("broken", lambda: (np.flatnonzero(np.fromiter(is_broken, bool)),))
        return {i: f"{rows[i].where}: {rows[i].problem}" for i in broken.tolist()}

    def load_in_epoch(self, index: int, epoch: int | None) -> tuple[Tensor, Tensor]:
        view, target = self.load_deferred(index, epoch)
        return self._augmenter.image_of(view), torch.from_numpy(target)

    def load_deferred(self, index: int, epoch: int | None) -> tuple[View, np.ndarray]:
        row = self.rows[index]
        if row.problem:
            raise BadSample(row.problem)
        if unknown := [name for name in row.labels if name not in self.class_to_index]:
            raise BadSample(f"no training image has its label {unknown[0]!r}")
        if epoch is None:
            return View(self.pixels(index)), self.target(row)
        source = self.pixels(index, self._augmenter.source_spec)
        return self._augmenter.view(source, index, epoch), self.target(row)

    def collate_deferred(self, items: list[tuple[View, np.ndarray]]) -> list[Tensor]:
        views, targets = zip(*items, strict=True)
        return [self._augmenter.batch_of(views), torch.from_numpy(np.array(targets))]

    def target(self, row: ImageRow) -> np.ndarray:
        known = [self.class_to_index[name] for name in row.labels if name in self.class_to_index]
        if not self.multilabel:
            return np.array(known[0] if known else -1)
        flags = np.zeros(len(self.class_to_index), np.float32)
        flags[known] = 1
        return flags

    def preview(self, index: int) -> Preview:
        return Preview(Image.fromarray(self.pixels(index).transpose(1, 2, 0)))

    def inspect(self, index: int) -> Inspection:
        self.load(index, augment=False)
        pixels = self.pixels(index)
        blank = not np.ptp(pixels, axis=(1, 2)).any()
        remark = "one flat colour" if blank else "nearly black" if pixels.max() < DARKEST else None
        remarks = [f"the image is {remark}"] if remark else []
        remarks += [f"the image has {text}" for text in [self.range_remark(index)] if text]
        alike = [name for name in self.rows[index].labels if name in self.look_alikes]
        remarks += [f"its label {n!r} is a class apart from {self.look_alikes[n]!r}" for n in alike]
        return Inspection(digest_of(pixels), remarks, sketch=sketch(pixels))

    def range_remark(self, index: int) -> str | None:
        """If the image is stretched from its own darkest value to its brightest."""
        # An image that does not open is left for `load` to report.
        with suppress(Exception), open_image(self.rows[index], False) as image:
            fits = image.width * image.height <= self.config.max_megapixels * 1e6
            if image.mode == "F" and fits and not self.config.range:
                values = np.asarray(image)
                if np.isfinite(values).all() and not usual_range(image.mode, values):
                    return (
                        f"values from {values.min():.4g} to {values.max():.4g}, and is stretched "
                        "by itself. For one scale, set recipe.images.range=[black,white]"
                    )
        return None

    def longer_side(self, index: int) -> int | None:
        """By the image's header. None if it does not open."""
        corpus, own = self.rows.locate(index)
        if isinstance(corpus, InMemoryImages):
            return max(corpus.image(corpus[own].id).size)
        with suppress(Exception), open_image(corpus[own], False) as image:  # `load` will raise.
            return max(image.size)
        return None

    def pixels(self, index: int, spec: InputSpec | None = None) -> np.ndarray:
        """[3, size, size] bytes."""
        spec = spec or self.input_spec
        return self._memory.get((index, spec is self.input_spec), partial(self.decode, index, spec))

    def decode(self, index: int, spec: InputSpec) -> np.ndarray:
        corpus, own = self.rows.locate(index)
        row = corpus[own]
        if isinstance(corpus, InMemoryImages):
            return self._square(corpus.image(row.id), spec)
        with open_image(row) as image:
            limit = self.config.max_megapixels
            if image.width * image.height > limit * 1e6:
                raise BadSample(
                    f"the image has {image.width} x {image.height} pixels. "
                    f"Scale it down, or raise recipe.images.max_megapixels={limit:g}"
                )
            if image.width * image.height < CACHED_FROM_PIXELS:
                return self._square(image, spec)
            scale = self.config.range and list(self.config.range)
            content = parts.identity(row.file, row.part)
            key = "pixels 2", spec, scale, PIL.__version__, content
            return self._disk.get(key, lambda: self._square(image, spec))

    def _square(self, image: Image.Image, spec: InputSpec) -> np.ndarray:
        size, method = spec.size, Image.Resampling[spec.interpolation.upper()]
        image.draft(None, (4 * size, 4 * size))  # A large JPEG decodes at a fraction of its size.
        image = as_displayed(image, self.config.range)
        sides = image.size if spec.fit == "squash" else [min(image.size)] * 2
        width, height = (side * spec.crop for side in sides)
        left, top = (image.width - width) / 2, (image.height - height) / 2
        resized = image.resize((size, size), method, (left, top, left + width, top + height))
        return np.asarray(resized).transpose(2, 0, 1).copy()


def sketch(pixels: np.ndarray) -> np.ndarray | None:
    """The edges of a thumbnail. Its brightness alone would be much the same in many images."""
    grey = Image.fromarray(pixels.mean(0, dtype=np.float32))
    thumbnail = np.asarray(grey.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BOX))
    return sketch_of(np.concatenate([np.diff(thumbnail, axis=axis).ravel() for axis in (0, 1)]))
