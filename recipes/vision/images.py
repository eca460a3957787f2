"""Images as samples: decoding, resizing and augmentation."""

import io
import os
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import PIL
import torch
from PIL import Image, ImageOps
from torch import Tensor

from harness.config import DataConfig
from harness.data.packed import Rows
from harness.data.samples import Inspection, digest_of
from harness.errors import BadSample, require

from ..samples import ManifestSamples
from ..shards import parts
from .manifest import ImageRow, InMemoryImages

Image.MAX_IMAGE_PIXELS = None  # Pillow refuses 200-megapixel photos. `max_megapixels` applies.
DARKEST = 20  # Of 255. A darker image gets a remark: 12-bit data in a 16-bit file peaks at 16.
DARK_SHARE = 0.125  # Floats that stay below this share of white are on some other scale.
CACHED_FROM_PIXELS = 64 * 64  # A smaller file decodes as quickly as it is looked up.


@dataclass
class ImageConfig:
    size: int | None  # Images are scaled to cover a square of this side. None: the model's own.
    shift: float  # Largest random shift, as a share of the side.
    flip: bool  # Mirror half of the training images, and score the mean of both views.
    jitter: float = 0.0  # Largest random change of brightness and of contrast, as a share.
    max_megapixels: float = 250.0  # A larger image is refused by its header.
    # The values of black and of white, in float and 16- or 32-bit images. None: the usual ones.
    range: list[float] | None = None

    def __post_init__(self) -> None:
        require(self.size is None or self.size >= 8, "recipe.images.size", self.size, "at least 8")
        require(0 <= self.shift <= 0.5, "recipe.images.shift", self.shift, "0 to 0.5")
        require(0 <= self.jitter < 1, "recipe.images.jitter", self.jitter, "0 or more, and below 1")
        ends = self.range
        ascends = ends is None or (len(ends) == 2 and ends[0] < ends[1])
        require(ascends, "recipe.images.range", ends, "[black,white], such as [-1000,400]")


@dataclass(frozen=True)
class InputSpec:
    """The preprocessing that a model expects. Its `input_spec` attribute overrides this one."""

    size: int = 32
    crop: float = 1.0  # The share of the shorter side that is kept.
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # Of values between 0 and 1.
    std: tuple[float, ...] = (0.25, 0.25, 0.25)


def usual_range(mode: str, values: np.ndarray) -> tuple[float, float] | None:
    """None for floats that would be clipped or come out dark in any of the usual ranges."""
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    low, high = values.min(), values.max()
    white = next((white for white in whites if high <= 1.01 * white), 2**31 - 1)
    is_dark = white > 1 and high < DARK_SHARE * white
    return None if mode == "F" and (low < -0.01 * white or is_dark) else (0, white)


def as_displayed(image: Image.Image, given_range: Sequence[float] | None = None) -> Image.Image:
    """What a viewer shows: upright, in 8-bit RGB, with white behind what is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these.
        values = np.asarray(image, dtype=np.float32)
        if not np.isfinite(values).all():
            raise BadSample("the image holds NaN or infinity")
        black, white = (
            given_range or usual_range(image.mode, values) or (values.min(), values.max())
        )
        scaled = (values - black) * (255 / ((white - black) or 1))
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _open(row: ImageRow, ahead: bool = True) -> Image.Image:
    content = parts.read(row.file, row.part, ahead) if row.part else None
    if not (os.path.getsize(row.file) if content is None else content):
        raise BadSample("the file is empty")
    try:
        return Image.open(row.file if content is None else io.BytesIO(content))
    except PIL.UnidentifiedImageError:  # Its message would hold a buffer's address.
        raise BadSample("unreadable: not an image of a known kind, or damaged") from None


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
        std = np.array(spec.std, np.float32)[:, None, None]
        self._scale = 1 / (255 * std)
        self._offset = np.array(spec.mean, np.float32)[:, None, None] / std
        self._shift = round(self.config.shift * spec.size)
        self._reflected = np.pad(np.arange(spec.size), self._shift, "reflect")

    def label(self, index: int) -> str:
        return "; ".join(self.rows[index].labels)

    def strata(self) -> np.ndarray | None:
        return self.rarest_labels

    def screen(self) -> dict[int, str]:
        rows, is_broken = self.rows, (bool(row.problem) for row in self.rows)
        (broken,) = rows.derived("broken", lambda: (np.flatnonzero(np.fromiter(is_broken, bool)),))
        return {i: f"{rows[i].where}: {rows[i].problem}" for i in broken.tolist()}

    def load(self, index: int, augment: bool) -> tuple[Tensor, Tensor]:
        row = self.rows[index]
        if row.problem:
            raise BadSample(row.problem)
        if unknown := [name for name in row.labels if name not in self.class_to_index]:
            raise BadSample(f"no training image has its label {unknown[0]!r}")
        pixels, size, scale, offset = (
            self.pixels(index),
            self.input_spec.size,
            self._scale,
            self._offset,
        )
        if augment:
            top, left = random.randint(0, 2 * self._shift), random.randint(0, 2 * self._shift)
            columns = self._reflected[left : left + size]
            if self.config.flip and random.random() < 0.5:
                columns = columns[::-1]
            pixels = pixels.take(self._reflected[top : top + size], 1).take(columns, 2)
            contrast, light = (self.config.jitter * random.uniform(-1, 1) for _ in range(2))
            scale, offset = scale * (1 + contrast), offset - scale * (127.5 * (light - contrast))
        values = pixels.astype(np.float32)
        values *= scale
        values -= offset
        return torch.from_numpy(values), self.target(row)

    def target(self, row: ImageRow) -> Tensor:
        known = [self.class_to_index[name] for name in row.labels if name in self.class_to_index]
        if not self.multilabel:
            return torch.from_numpy(np.array(known[0] if known else -1))
        flags = np.zeros(len(self.class_to_index), np.float32)
        flags[known] = 1
        return torch.from_numpy(flags)

    def inspect(self, index: int) -> Inspection:
        self.load(index, augment=False)
        pixels = self.pixels(index)
        blank = not np.ptp(pixels, axis=(1, 2)).any()
        remark = "one flat colour" if blank else "nearly black" if pixels.max() < DARKEST else None
        remarks = [f"the image is {remark}"] if remark else []
        remarks += [f"the image has {text}" for text in [self.range_remark(index)] if text]
        alike = [name for name in self.rows[index].labels if name in self.look_alikes]
        remarks += [f"its label {n!r} is a class apart from {self.look_alikes[n]!r}" for n in alike]
        return Inspection(digest_of(pixels), remarks)

    def range_remark(self, index: int) -> str | None:
        """If the image is stretched from its own darkest value to its brightest."""
        with suppress(Exception), _open(self.rows[index], False) as image:  # `load` will raise.
            fits = image.width * image.height <= self.config.max_megapixels * 1e6
            if image.mode == "F" and fits and not self.config.range:
                values = np.asarray(image)
                if np.isfinite(values).all() and not usual_range(image.mode, values):
                    return (
                        f"values from {values.min():.4g} to {values.max():.4g}, and is stretched "
                        "by itself. For one scale, set recipe.images.range=[black,white]"
                    )
        return None

    def pixels(self, index: int) -> np.ndarray:
        """[3, size, size] bytes."""
        return self._memory.get(index, self._decode)

    def _decode(self, index: int) -> np.ndarray:
        corpus, own = self.rows.locate(index)
        row = corpus[own]
        if isinstance(corpus, InMemoryImages):
            return self._resize_and_crop(corpus.image(row.id))
        with _open(row) as image:
            limit = self.config.max_megapixels
            if image.width * image.height > limit * 1e6:
                raise BadSample(
                    f"the image has {image.width} x {image.height} pixels. "
                    f"Scale it down, or raise recipe.images.max_megapixels={limit:g}"
                )
            if image.width * image.height < CACHED_FROM_PIXELS:
                return self._resize_and_crop(image)
            scale = self.config.range and list(self.config.range)
            content = parts.identity(row.file, row.part)
            key = "pixels 2", self.input_spec, scale, PIL.__version__, content
            return self._disk.get(key, lambda: self._resize_and_crop(image))

    def _resize_and_crop(self, image: Image.Image) -> np.ndarray:
        size, method = self.input_spec.size, Image.Resampling[self.input_spec.interpolation.upper()]
        image.draft(None, (4 * size, 4 * size))  # A large JPEG decodes at a fraction of its size.
        image = as_displayed(image, self.config.range)
        side = min(image.size) * self.input_spec.crop
        left, top = (image.width - side) / 2, (image.height - side) / 2
        resized = image.resize((size, size), method, (left, top, left + side, top + side))
        return np.asarray(resized).transpose(2, 0, 1).copy()
