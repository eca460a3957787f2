"""From an image's bytes to a model's input, with or without augmentation."""

import random
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness.seeding import derive_seed

from .config import POLICIES, ImageConfig, InputSpec

MAX_SOURCE_ZOOM = 2.0  # Random crops come from an image of at most this many times the side.


def torchvision_transforms() -> Any:
    from torchvision.transforms import v2  # Slow to import.

    return v2


class Augmenter:
    """Shift, flip and jitter are done in NumPy, at a tenth of torchvision's cost for each image."""

    def __init__(self, config: ImageConfig, spec: InputSpec) -> None:
        self.config, self.spec = config, spec
        std = np.array(spec.std, np.float32)[:, None, None]
        self._scale = 1 / (255 * std)
        self._offset = np.array(spec.mean, np.float32)[:, None, None] / std
        self._shift = round(config.shift * spec.size)
        self._reflected = np.pad(np.arange(spec.size), self._shift, "reflect")

    @cached_property
    def source_spec(self) -> InputSpec:
        """What `augmented` takes: so large that a random crop still has the model's resolution."""
        if self.config.min_area == 1:
            return self.spec
        zoom = min(self.config.min_area**-0.5, MAX_SOURCE_ZOOM)
        return replace(self.spec, size=round(zoom * self.spec.size), crop=1.0)

    def plain(self, pixels: np.ndarray) -> Tensor:
        return _normalised(pixels, self._scale, self._offset)

    def augmented(self, pixels: np.ndarray, index: int, epoch: int) -> Tensor:
        config, size = self.config, self.spec.size
        if self._on_images:
            image = Image.fromarray(pixels.transpose(1, 2, 0))
            pixels = np.asarray(self._on_images(image)).transpose(2, 0, 1)
        top, left = random.randint(0, 2 * self._shift), random.randint(0, 2 * self._shift)
        columns = self._reflected[left : left + size]
        if config.flip and self._mirrors(index, epoch):
            columns = columns[::-1]
        pixels = pixels.take(self._reflected[top : top + size], 1).take(columns, 2)
        contrast, light = (config.jitter * random.uniform(-1, 1) for _ in range(2))
        offset = self._offset - self._scale * (127.5 * (light - contrast))
        values = _normalised(pixels, self._scale * (1 + contrast), offset)
        return self._erase(values) if config.erase else values

    def _mirrors(self, index: int, epoch: int) -> bool:
        """Taking turns shows both views within any two epochs (Jordan, 2024)."""
        if self.config.alternate_flip:
            return (derive_seed(index) + epoch) % 2 == 1
        return random.random() < 0.5

    @cached_property
    def _on_images(self) -> Any:
        config, steps = self.config, []
        if config.min_area == 1 and not config.policy:
            return None
        v2 = torchvision_transforms()
        method = v2.InterpolationMode(self.spec.interpolation)
        if config.min_area < 1:
            areas = config.min_area, 1.0
            steps.append(v2.RandomResizedCrop(self.spec.size, areas, interpolation=method))
        if config.policy:
            policy = getattr(v2, POLICIES[config.policy])
            steps.append(policy(interpolation=v2.InterpolationMode.BILINEAR))
        return v2.Compose(steps)

    def _erase(self, values: Tensor) -> Tensor:
        """torchvision chooses the rectangle. Its own call would double the cost of an image."""
        if torch.rand(()).item() < self.config.erase:
            box = self._erasing.make_params([values])
            if box["v"] is not None:
                top, left = box["i"], box["j"]
                values.numpy()[:, top : top + box["h"], left : left + box["w"]] = 0
        return values

    @cached_property
    def _erasing(self) -> Any:
        return torchvision_transforms().RandomErasing()


def cutmix_mask(images: Tensor, alpha: float) -> Tensor:
    """[height, width]: 1 where an image keeps its own pixels, which is at least half of them."""
    pair = torch.tensor([1.0, 0.0])[:, None, None, None].repeat(1, 1, *images.shape[2:])
    mixed, _ = torchvision_transforms().CutMix(alpha=alpha, num_classes=2)(pair, torch.arange(2))
    return mixed[int(mixed[0].mean() < 0.5), 0]


def _normalised(pixels: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> Tensor:
    values = pixels.astype(np.float32)
    values *= scale
    values -= offset
    return torch.from_numpy(values)
