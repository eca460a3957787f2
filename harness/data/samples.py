"""A set of samples, and loading a batch of them reproducibly."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from harness import nest
from harness.errors import BadSample
from harness.seeding import seed_host


class Inspection(NamedTuple):
    """What `harness check` learns about a sample that can be used."""

    digest: bytes  # Of its input. Duplicates share it.
    remarks: Sequence[str] = ()  # Listed with the sample.
    traits: Sequence[str] = ()  # Only counted, such as "resampled".


def digest_of(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.tobytes(), digest_size=12).digest()


class Samples(ABC):
    """A data set. Only `__len__` and `load` are needed."""

    # What each sample adds to a padded batch, such as its frames. With sizes, batches hold
    # samples of similar size, and a batch that runs out of memory is split by size.
    sizes: np.ndarray | None = None
    size_limit: int | None = None  # On a batch's samples times the largest one's size.
    weights: np.ndarray | None = None  # How often to draw each, in proportion. Not with `sizes`.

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

    def where(self, index: int) -> str:
        """The table and the line that list this sample, if any do."""
        return ""

    def label(self, index: int) -> str:
        return ""

    def listing(self) -> Iterator[tuple[str | int, str]]:
        """Every sample's id and label. A resumed run checks that they are the same."""
        return ((self.id(index), self.label(index)) for index in range(len(self)))

    def strata(self) -> np.ndarray | None:
        """A number for each sample. Suspects are ranked against those with the same number."""
        return None

    def inspect(self, index: int) -> Inspection:
        """Read a sample in full, and raise if it cannot be used."""
        item = nest.as_tensors(self.load(index, augment=False))
        if nest.non_finite(item):
            raise BadSample("the sample holds NaN or infinity")
        inputs = (tensor.double().numpy() for _, tensor in nest.tensors(item))
        return Inspection(digest_of(next(inputs, np.array(repr(item)))))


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
