"""A set of samples, and loading a batch of them reproducibly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from harness.seeding import seed_host


class Samples(ABC):
    # What each sample adds to a padded batch, such as its frames. With sizes, batches hold
    # samples of similar size, and a batch that runs out of memory is split by size.
    sizes: np.ndarray | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: int, augment: bool) -> Any:
        """One sample. The global generators are seeded for it beforehand."""

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def id(self, index: int) -> str | int:
        """What the user calls this sample."""
        return index

    def file(self, index: int) -> Path | None:
        return None


class DatasetSamples(Samples):
    """A map-style dataset. Its augmentation has no switch, so "none" is just another draw."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, index: int, augment: bool) -> Any:
        return self.dataset[index]

    def collate(self, items: list[Any]) -> Any:
        return self.collate_fn(items)


class Draw(NamedTuple):
    """A sample as one epoch augments it."""

    sample: int
    epoch: int | None  # None: without augmentation.


Layout = list[list[Draw]]  # The micro-batches of one step.


@dataclass
class Batch:
    """A loaded step: one collated part for each micro-batch of its layout."""

    layout: Layout
    parts: list[Any]


def flatten(layout: Layout) -> list[Draw]:
    return [draw for part in layout for draw in part]


def load_sample(samples: Samples, seed: int, draw: Draw) -> Any:
    seed_host(seed, "sample", draw.epoch, draw.sample)
    return samples.load(draw.sample, augment=draw.epoch is not None)


def load_part(samples: Samples, seed: int, draws: Sequence[Draw]) -> Any:
    return samples.collate([load_sample(samples, seed, draw) for draw in draws])


def load_batch(samples: Samples, seed: int, layout: Layout) -> Batch:
    return Batch(layout, [load_part(samples, seed, draws) for draws in layout])
