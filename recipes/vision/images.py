"""Images as samples: decoding, resizing and augmentation."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from harness.data.samples import Samples
from harness.errors import require

from ..cache import Cache


@dataclass
class ImageConfig:
    size: int  # Images are scaled to cover a square of this side, and cropped to its centre.
    shift: float  # Largest random shift, as a share of the side.
    flip: bool  # Mirror half of the training images.

    def __post_init__(self) -> None:
        require(self.size >= 8, "recipe.images.size", self.size, "at least 8")
        require(0 <= self.shift <= 0.5, "recipe.images.shift", self.shift, "0 to 0.5")


@dataclass(slots=True)
class Picture:
    id: str
    source: Path | Callable[[], Image.Image]
    labels: tuple[str, ...]


def as_displayed(image: Image.Image) -> Image.Image:
    """What a viewer shows: upright, in 8-bit RGB, with white behind what is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these.
        values = np.asarray(image, dtype=np.float32)
        if not np.isfinite(values).all():
            raise ValueError("the image holds NaN or infinity")
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class ImageSamples(Samples):
    def __init__(
        self,
        pictures: list[Picture],
        config: ImageConfig,
        target: Callable[[tuple[str, ...]], Tensor],
    ) -> None:
        self.pictures = pictures
        self.config = config
        self.target = target
        self._cache = Cache()

    def __len__(self) -> int:
        return len(self.pictures)

    def id(self, index: int) -> str:
        return self.pictures[index].id

    def file(self, index: int) -> Path | None:
        source = self.pictures[index].source
        return source if isinstance(source, Path) else None

    def load(self, index: int, augment: bool) -> tuple[Tensor, Tensor]:
        pixels, size = self._cache.get(index, self._decode), self.config.size
        if augment:
            shift = round(self.config.shift * size)
            top, left = random.randint(0, 2 * shift), random.randint(0, 2 * shift)
            pixels = F.pad(pixels, [shift] * 4, "reflect")[:, top : top + size, left : left + size]
            if self.config.flip and random.random() < 0.5:
                pixels = pixels.flip(-1)
        return (pixels - 127.5) / 64, self.target(self.pictures[index].labels)

    def _decode(self, index: int) -> Tensor:
        source, side = self.pictures[index].source, self.config.size
        with Image.open(source) if isinstance(source, Path) else source() as image:
            fitted = ImageOps.fit(as_displayed(image), (side, side))
        return torch.from_numpy(np.array(fitted)).permute(2, 0, 1).contiguous()
