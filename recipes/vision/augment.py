"""From an image's bytes to a model's input, with or without augmentation."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from harness.devices.seeding import derive_seed

from .config import POLICIES, ImageConfig, InputSpec

MAX_SOURCE_ZOOM = 2.0  # Random crops come from an image of at most this many times the side.

Rectangle = tuple[slice, slice, slice]  # Channels, rows and columns.


def torchvision_transforms() -> Any:
    from torchvision.transforms import v2  # Slow to import.

    return v2


class View(NamedTuple):
    """An image's bytes, after any crop and flip, and what is chosen for the other steps."""

    pixels: np.ndarray
    gain: float = 1.0
    light: float = 0.0  # It is added to each byte.
    erased: Rectangle | None = None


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
        """What `view` takes: so large that a random crop still has the model's resolution."""
        if self.config.min_area == 1:
            return self.spec
        zoom = min(self.config.min_area**-0.5, MAX_SOURCE_ZOOM)
        return replace(self.spec, size=round(zoom * self.spec.size), crop=1.0)

    def view(self, pixels: np.ndarray, index: int, epoch: int) -> View:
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
        return View(pixels, 1 + contrast, 127.5 * (light - contrast), self._rectangle())

    def image_of(self, view: View) -> Tensor:
        values = self._normalised(view.pixels, view.gain, view.light)
        if view.erased:
            values[view.erased] = 0
        return torch.from_numpy(values)

    def batch_of(self, views: Sequence[View]) -> Tensor:
        """The stack of each `image_of`, in less time."""
        pixels, gains, lights, rectangles = zip(*views, strict=True)
        gain, light = np.array([gains, lights], np.float32)[..., None, None, None]
        values = self._normalised(np.stack(pixels), gain, light)
        for image, erased in zip(values, rectangles, strict=True):
            if erased:
                image[erased] = 0
        return torch.from_numpy(values)

    def _normalised(self, pixels: np.ndarray, gain: Any, light: Any) -> np.ndarray:
        values = pixels.astype(np.float32)
        values *= self._scale * gain
        values -= self._offset - self._scale * light
        return values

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

    def _rectangle(self) -> Rectangle | None:
        """torchvision chooses it. Its own erasing would double the cost of an image."""
        if not (self.config.erase and torch.rand(()).item() < self.config.erase):
            return None
        box = self._choose_box()
        top, left = box["i"], box["j"]
        fits = box["v"] is not None
        return np.s_[:, top : top + box["h"], left : left + box["w"]] if fits else None

    @cached_property
    def _choose_box(self) -> Any:
        shaped = torch.empty(3, self.spec.size, self.spec.size)
        return partial(torchvision_transforms().RandomErasing().make_params, [shaped])


def cutmix_mask(images: Tensor, alpha: float) -> Tensor:
    """[height, width]: 1 where an image keeps its own pixels, which is at least half of them."""
    pair = torch.tensor([1.0, 0.0])[:, None, None, None].repeat(1, 1, *images.shape[2:])
    mixed, _ = torchvision_transforms().CutMix(alpha=alpha, num_classes=2)(pair, torch.arange(2))
    return mixed[int(mixed[0].mean() < 0.5), 0]
