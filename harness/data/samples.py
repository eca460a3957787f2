"""A set of samples, and loading a batch of them reproducibly."""

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from harness.data import previews, storage
from harness.devices.seeding import seed_host
from harness.errors import BadSample
from harness.tensors import nest


class Inspection(NamedTuple):
    """What `harness check` learns about a sample that can be used."""

    digest: bytes  # Of its input. Duplicates share it.
    remarks: Sequence[str] = ()  # Listed with the sample.
    traits: Sequence[str] = ()  # Only counted, such as "resampled".
    sketch: np.ndarray | None = None  # From `sketch_of`. Near-duplicates have similar ones.


def digest_of(values: np.ndarray) -> bytes:
    return hashlib.blake2b(values.tobytes(), digest_size=12).digest()


class Samples(ABC):
    """A data set. Only `__len__` and `load` are needed."""

    # What each sample adds to a padded batch, such as its frames. With sizes, batches hold
    # samples of similar size, and a batch that runs out of memory is split by size.
    sizes: np.ndarray | None = None
    # The limit on a batch's padded size: its number of samples times the largest one's size.
    size_limit: int | None = None
    weights: np.ndarray | None = None  # How often to draw each, in proportion.
    # For samples in shards: `blocks` gives each sample's block, a stretch of a file that is best
    # read at once. Shuffling mixes only `window` samples at a time, so few blocks are in use.
    blocks: np.ndarray | None = None
    window = 1
    group_name = "group"  # What `group` gives.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: int, augment: bool) -> Any:
        """One sample. The global generators are seeded for it beforehand."""

    def load_in_epoch(self, index: int, epoch: int | None) -> Any:
        """For augmentation that takes turns between epochs. None: without augmentation."""
        return self.load(index, augment=epoch is not None)

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def load_at_once(self, indices: list[int]) -> Any | None:
        """The collated samples, if there is a quicker way to them that involves no randomness."""
        return None

    def load_deferred(self, index: int, epoch: int | None) -> Any:
        """A sample that may leave work to `collate_deferred`, as long as none of it is random."""
        return self.load_in_epoch(index, epoch)

    def collate_deferred(self, items: list[Any]) -> Any:
        """The batch that `load_in_epoch` and `collate` would have given, bit for bit."""
        return self.collate(items)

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

    def group(self, index: int) -> str:
        """Its speaker, patient or the like. Scores and their intervals go by these."""
        return ""

    def recording(self, index: int) -> str:
        """The recording that the sample is cut from.

        It takes the place of `group` unless the set has several groups.
        """
        return ""

    def listing(self) -> Iterator[tuple[str | int, str]]:
        """Every sample's id and label. A resumed run checks that they are the same."""
        return ((self.id(index), self.label(index)) for index in range(len(self)))

    def digests(self) -> list[str]:
        """Of the ids, and of the labels."""
        return digests_of(self.listing())

    def entry(self, index: int) -> Any:
        """Plain data from which a recipe can list this sample again, once it has been deleted."""
        return None

    def strata(self) -> np.ndarray | None:
        """A number for each sample. Suspects are ranked against those with the same number."""
        return None

    def preview(self, index: int) -> previews.Preview:
        """For the run's page: the sample's file, or else the image that it loads as."""
        found = previews.of_item(self.load(index, augment=False))
        with suppress(Exception):  # The file is of some other kind.
            return found._replace(content=previews.of_file(self.file(index)) or found.content)
        return found

    def inspect(self, index: int) -> Inspection:
        """Read a sample in full, and raise if it cannot be used."""
        item = nest.as_tensors(self.load(index, augment=False))
        if nest.non_finite(item):
            raise BadSample("the sample holds NaN or infinity")
        inputs = (tensor.double().numpy() for _, tensor in nest.tensors(item))
        return Inspection(digest_of(next(inputs, np.array(repr(item)))))


def digests_of(listing: Iterator[tuple[str | int, str]]) -> list[str]:
    both = hashlib.sha256(), hashlib.sha256()
    while chunk := list(itertools.islice(listing, 1000)):
        for digest, column in zip(both, zip(*chunk, strict=True), strict=True):
            digest.update("\n".join(map(str, [*column, ""])).encode(errors="replace"))
    return [digest.hexdigest()[:12] for digest in both]


def checksums(samples: Samples) -> dict[str, Any]:
    """Tells whether two runs have the same samples."""
    ids, labels = samples.digests()
    return {
        "the number of samples": len(samples),
        "the checksum of their names": ids,
        "the checksum of their labels": labels,
    }


class DatasetSamples(Samples):
    """A map-style dataset. Its augmentation cannot be turned off, only seeded differently."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, index: int, augment: bool) -> Any:
        return self.dataset[index]

    def collate(self, items: list[Any]) -> Any:
        return self.collate_fn(items)

    def file(self, index: int) -> Path | None:
        """A data set may keep a list of its files, alone or with their labels."""
        data, index = behind_subsets(self.dataset, index)
        lists = (each for each in getattr(data, "__dict__", {}).values() if type(each) is list)
        for entry in (each[index] for each in lists if index < len(each) == len(data)):
            name = entry[0] if type(entry) in (tuple, list) and entry else entry
            if isinstance(name, str | Path) and os.path.isfile(name):
                return Path(name)
        return None

    def load_at_once(self, indices: list[int]) -> Any | None:
        """Only for containers that run none of the user's code, which a subclass may."""
        if self.collate_fn is not default_collate:
            return None
        data = self.dataset
        while type(data) is Subset:
            keys = [data.indices[index] for index in indices]
            if not all(map(_is_one_position, keys)):
                return None
            data, indices = data.dataset, list(map(int, keys))
        if type(data) is TensorDataset and all(map(_is_in_plain_rows, data.tensors)):
            return list(data[torch.tensor(indices, device="cpu")])
        return default_collate([data[i] for i in indices]) if type(data) in (list, tuple) else None


def behind_subsets(data: Any, index: int) -> tuple[Any, int]:
    """The whole data set that a sample of a split is from, and its index there."""
    while type(data) is Subset and _is_one_position(key := data.indices[index]):
        data, index = data.dataset, int(key)
    return data, index


def _is_one_position(key: Any) -> bool:
    """A `Subset` passes any key on, such as a name or a window of positions."""
    if isinstance(key, torch.Tensor):
        return key.ndim == 0 and key.dtype in (torch.int32, torch.int64)
    return type(key) is int or isinstance(key, np.integer)


def _is_in_plain_rows(tensor: torch.Tensor) -> bool:
    """Whether indexing this tensor gives the same memory layout as stacking its rows.

    A different layout could select other kernels, and so change the rounding.
    """
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return False  # Not every version of torch can index these.
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    # `is_contiguous` would also pass one-channel images that are channels-last.
    return is_plain and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


class Draw(NamedTuple):
    """One draw of a sample. The epoch seeds its augmentation."""

    sample: int
    epoch: int | None  # None: without augmentation.


class Draws(Sequence[Draw]):
    """The draws of one batch, stored as indices and one epoch.

    `Draw` objects are made only on access, which saves their cost in a healthy step.
    """

    def __init__(self, samples: Sequence[int], epoch: int) -> None:
        self.samples = samples
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Draw]:
        return map(Draw, self.samples, itertools.repeat(self.epoch))

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return list(Draws(self.samples[place], self.epoch))
        return Draw(self.samples[place], self.epoch)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Draws):
            return (self.samples, self.epoch) == (other.samples, other.epoch)
        return list(self) == other


Layout = list[Sequence[Draw]]  # The micro-batches of one step.


def samples_of(draws: Sequence[Draw]) -> list[int]:
    return list(draws.samples) if isinstance(draws, Draws) else [draw.sample for draw in draws]


class Share(NamedTuple):
    """The weight of one part of a split batch: within that batch, and within the whole step.

    The two differ when a step accumulates several batches.
    """

    of_its_batch: float
    of_the_step: float


@dataclass
class Batch:
    """A loaded step: one collated part for each micro-batch of its layout."""

    layout: Layout
    parts: list[Any]
    # For a recorded batch: the step whose random generator states belong with it.
    origin: int | None = None
    shares: list[Share] | None = None  # If the parts are not weighted by their samples.

    def weight(self, index: int) -> float:
        """Of this part's loss, in that of the step."""
        if self.shares:
            return self.shares[index].of_the_step
        return len(self.layout[index]) / sum(map(len, self.layout))

    def with_shares(self, shares: list[Share]) -> Self:
        """Without the parts that count for nothing."""
        counts = [share.of_its_batch for share in shares]
        layout, parts = (list(itertools.compress(own, counts)) for own in (self.layout, self.parts))
        kept = list(itertools.compress(shares, counts))
        return replace(self, layout=layout, parts=parts, shares=kept)


def flatten(layout: Layout) -> list[Draw]:
    return [draw for part in layout for draw in part]


def has_samples(layout: Layout, samples: Sequence[int]) -> bool:
    """Whether it has exactly these, in this order."""
    if len(layout) == 1 and isinstance(layout[0], Draws) and layout[0].samples is samples:
        return True
    if sum(map(len, layout)) != len(samples):
        return False
    return [draw.sample for draw in flatten(layout)] == [*samples]


def position_of(seed: int, draw: Draw) -> tuple[object, ...]:
    """What the generators are seeded from, for this draw."""
    return seed, "sample", draw.epoch, draw.sample


def load_sample(samples: Samples, seed: int, draw: Draw) -> Any:
    def load() -> Any:
        seed_host(*position_of(seed, draw))
        return samples.load_in_epoch(draw.sample, draw.epoch)

    return storage.read(load)


def load_batch(samples: Samples, seed: int, layout: Layout) -> Batch:
    parts = [samples.collate([load_sample(samples, seed, d) for d in draws]) for draws in layout]
    return Batch(layout, parts)
