"""Batches that someone else's loop has chosen, copied so that their steps can be taken again.

A step has one batch, or the window of batches whose gradients it accumulates. Batches are numbered
as they come, and each `Draw` has its batch's number in place of an epoch.

With a `Reloader`, a sample is an index of the data set. Otherwise it is a row of its batch, or the
whole batch if that has no rows.
"""

import itertools
import operator
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from harness.data.samples import (
    Batch,
    DatasetSamples,
    Draw,
    Draws,
    Layout,
    Share,
    behind_subsets,
    checksums,
    flatten,
    has_samples,
)
from harness.data.set_aside import DATA
from harness.data.source import BatchSource
from harness.devices.budget import budget
from harness.devices.transfers import wait_for
from harness.distributed import DistContext
from harness.loops.origins import Origin, origins
from harness.loops.reloader import Reloader
from harness.loops.rows import columns_of, count_rows, row_shapes, with_rows
from harness.state.stash import BatchStasher, Stash, arrays_in, unstash, with_arrays
from harness.tensors import nest

# Without indices, a sample's number is batch x SLOTS + row + 1, or batch x SLOTS for a whole batch.
SLOTS = 2**32
RANK_SLOTS = 2**20  # Each rank's numbers begin this far after those of the rank before.
ROWS_AT_ONCE = 64  # In the search for NaN among the rows of a large batch.


@dataclass
class Record:
    step: int
    samples: Sequence[int]
    copy: Stash | None  # None if it did not load, or if it is old and can be loaded again.
    has_rows: bool  # Whether `axis` of every tensor runs over `samples`.
    bytes_before: int  # Of all earlier records.
    axis: int = 0
    is_divisible: bool = False  # Whether its rows are its only samples, if it has rows.
    origin: Origin | None = None  # Once a sample of it has been named.
    # The device from which `copy` is still being downloaded. Until `batch` has waited for that
    # device, only the shapes in `copy` are valid.
    comes_from: torch.device | None = None

    @property
    def batch(self) -> Stash | None:
        if self.comes_from:
            with suppress(RuntimeError):  # The device is lost, and its post-mortem needs the batch.
                wait_for(self.comes_from)
            self.comes_from = None
        return self.copy


@dataclass
class Window(Batch):
    """A part is one of the loop's batches, or a piece of one."""

    places: list[int] = field(default_factory=list)  # Of each part's batch, in the step.
    is_whole: bool = True  # Whether the parts are the very batches that the loop gave.

    def share(self, index: int) -> float:
        """The share that this part has of its batch."""
        if self.shares:
            return self.shares[index].of_its_batch
        pairs = zip(self.layout, self.places, strict=True)
        own = sum(len(part) for part, place in pairs if place == self.places[index])
        return len(self.layout[index]) / own

    def with_shares(self, shares: list[Share]) -> Self:
        places = list(itertools.compress(self.places, (share.of_its_batch for share in shares)))
        return replace(super().with_shares(shares), places=places)


class RecordedSource(BatchSource):
    knows_its_length = False
    forgets = True

    def __init__(
        self, noun: str, dist: DistContext, reloader: Reloader | None = None, max_bytes: int = 0
    ) -> None:
        """`noun` is the word for a batch in messages, such as "call".

        With a `reloader`, the oldest copies beyond `max_bytes` are dropped, and loaded again if a
        replay needs them.
        """
        self.noun = noun
        self.dist = dist
        self.reloader = reloader
        self.max_bytes = max_bytes
        self.samples = reloader.samples if reloader else None
        self.samples_per_step = 1
        self.records: dict[int, Record] = {}  # By batch.
        self._names: dict[int, tuple[int, str]] = {}  # Index and file, once asked for.
        self._firsts: dict[str | int, int] = {}  # By id: the first sample that was set aside.
        self._bytes = 0
        self._stasher = BatchStasher()
        self._originals: dict[int, Any] = {}  # Until they are loaded. Or what a loader raised.
        self._early: dict[int, tuple[Layout, list[Any]]] = {}  # What `load_latest` has given.
        self.go_on_after(0, 0)

    def go_on_after(self, steps: int, batches: int) -> None:
        self.num_steps = steps
        self.num_batches = batches
        self._starts = {steps: batches}  # By step: the number of its first batch.

    def add(self, batch: Any, original: Any, divisible: bool = True) -> None:
        """Record the next `batch`. Its first attempt gets `original`, and no copy."""
        number = self.num_batches
        self._add((), self._stasher.start(batch), False, original)
        self.records[number].is_divisible = divisible
        self._find_rows(number)

    def add_loaded(self, indices: list[int], batch: Any) -> None:
        """The next batch of a loader, or what loading it raised. Indices need a reloader."""
        if not self.reloader:
            self.add(batch, batch)
            return
        has_rows = self.reloader.keeps_the_rows and count_rows(batch) == len(indices)
        copy = (None, None) if isinstance(batch, Exception) else self._stasher.start(batch)
        self._add(array("q", indices), copy, has_rows, batch)
        room = budget.for_records(self.max_bytes)
        for record in itertools.islice(self.records.values(), len(self.records) - 1):
            if self._bytes - record.bytes_before <= room:
                break
            record.copy = None

    def seal(self) -> None:
        """The next step has all its batches."""
        self._starts[self.num_steps + 1] = self.num_batches
        size = sum(len(self.records[number].samples) for number in self._numbers(self.num_steps))
        self.samples_per_step = max(self.samples_per_step, size * self.dist.world_size)
        self.num_steps += 1

    def latest_layout(self) -> Layout:
        return [self._draws(self.num_batches - 1)]

    def load_latest(self, layout: Layout) -> Window:
        """The batch that was added last, for a loop that computes it before its step is sealed."""
        number = self.num_batches - 1
        parts = self._load(number, layout) if layout else []
        self._early[number] = layout, parts
        place = number - self._starts[self.num_steps]
        return Window(layout, parts, self.num_steps, places=[place] * len(parts))

    def layout(self, step: int) -> Layout:
        return list(map(self._draws, self._numbers(step)))

    def load(self, step: int, layout: Layout, upcoming: Iterable[Layout] | None = None) -> Window:
        numbers = self._numbers(step)
        early = self._early
        self._early = {}
        window = Window([], [], step, is_whole=len(layout) == len(numbers))
        places = [_place(numbers, part, index) for index, part in enumerate(layout)]
        for place in sorted(set(places)):
            number = numbers[place]
            own = [part for part, its in zip(layout, places, strict=True) if its == place]
            early_layout, parts = early.get(number, (None, []))
            window.layout += own
            window.parts += parts if early_layout == own else self._load(number, own)
            window.places += [place] * len(own)
            record = self.records[number]
            window.is_whole &= has_samples(own, record.samples)
            if not (record.has_rows or self.reloader):
                # The step may draw its own data, so it needs that other step's generators too.
                window.origin = self.records[own[0][0].sample // SLOTS].step
        return window

    def sample(self, step: int, draw: Draw) -> Any:
        if self.reloader:
            return self.reloader.sample(draw)
        numbers = self._numbers(step)
        return self._load(numbers[_place(numbers, [draw], 0)], [[draw]])[0]

    def may_be_non_finite(self, step: int, part: Sequence[Draw]) -> Sequence[Draw]:
        if self.reloader or len(part) <= ROWS_AT_ONCE:
            return part
        numbers = self._numbers(step)
        number = numbers[_place(numbers, part, 0)]
        runs = (part[first : first + ROWS_AT_ONCE] for first in range(0, len(part), ROWS_AT_ONCE))
        return flatten(
            [run for run in runs if nest.non_finite(nest.as_tensors(self._rebuild(number, run)))]
        )

    def can_replace(self, step: int, draw: Draw) -> bool:
        return bool(self.reloader) or all(self._mixes(n, draw) for n in self._numbers(step))

    def candidates(self, step: int) -> Sequence[int]:
        first = self.records[self._starts[step]]
        return first.samples if first.has_rows and not self.reloader else super().candidates(step)

    def id(self, sample: int) -> str | int:
        if self.reloader:
            return sample
        if name := self._name(sample):
            return name[0]
        number, slot = divmod(sample, SLOTS)
        whose = ""
        if self.dist.world_size > 1:
            rank, slot = divmod(slot, RANK_SLOTS)
            whose = f" of rank {rank}"
        return f"{self.noun} {number}{whose}" + (f", row {slot - 1}" if slot else "")

    def file(self, sample: int) -> Path | None:
        if self.reloader:
            return super().file(sample)
        name = self._name(sample)
        return Path(name[1]) if name and name[1] else None

    def is_a_batch(self, sample: int) -> bool:
        return not (self.reloader or sample % RANK_SLOTS)

    def distinct(self, samples: Iterable[int]) -> list[int]:
        return [s for s in samples if self._firsts.setdefault(self.id(s), s) == s]

    def names_of(self, samples: Iterable[int]) -> dict[int, tuple[int, str]]:
        return {sample: self._names[sample] for sample in samples if sample in self._names}

    def recall(self, names: dict[int, tuple[int, str]]) -> None:
        self._names |= names

    def use_axis(self, axis: int, step: int) -> bool:
        if self.reloader or self.dist.world_size > 1:
            return False
        self.axis = axis
        for number in range(self._starts.get(step, self.num_batches), self.num_batches):
            self._find_rows(number)
        return True

    def identity(self) -> dict[str, Any]:
        return {DATA: checksums(self.reloader.samples)} if self.reloader else {}

    def bytes_since(self, step: int) -> int:
        first = self.records.get(self._starts.get(step, -1))
        if first and self.reloader:  # Old batches are loaded again, so only their indices stay.
            return int(8 * self.samples_per_step * (self.num_steps - step))
        return self._bytes - first.bytes_before if first else 0

    def forget_before(self, step: int) -> None:
        for old in [old for old in self._starts if old < step]:
            for number in self._numbers(old):
                del self.records[number]
                self._originals.pop(number, None)
            del self._starts[old]

    def _add(
        self,
        samples: Sequence[int],
        copy: tuple[Stash | None, torch.device | None],
        rows: bool,
        original: Any,
    ) -> None:
        batch, device = copy
        record = Record(self.num_steps, samples, batch, rows, self._bytes, comes_from=device)
        self.records[self.num_batches] = record
        self._originals[self.num_batches] = original
        self._bytes += batch["bytes"] if batch else 0
        self.num_batches += 1

    def _name(self, sample: int) -> tuple[int, str] | None:
        """Its index in a data set and its file, if its batch has just come from a loader."""
        record = self.records.get(sample // SLOTS)
        if sample not in self._names and record and record.batch and sample in record.samples:
            origin = record.origin = record.origin or origins.of(record.batch["values"])
            if origin and len(origin.indices) == len(record.samples):
                with suppress(TypeError):  # A data set may have other keys than numbers.
                    key = origin.indices[record.samples.index(sample)]
                    data, index = behind_subsets(origin.dataset, operator.index(key))
                    file = DatasetSamples(data, None).file(index)
                    self._names[sample] = index, str(file or "")
        return self._names.get(sample)

    def _find_rows(self, number: int) -> None:
        record: Any = self.records[number]
        rows = count_rows(record.copy["values"], self.axis) if record.is_divisible else 0
        first = number * SLOTS + self.dist.rank * RANK_SLOTS
        record.samples = range(first + 1, first + 1 + rows) if rows > 1 else range(first, first + 1)
        record.has_rows = rows > 1
        record.axis = self.axis

    def _numbers(self, step: int) -> range:
        is_known = step in self._starts and step + 1 in self._starts
        return range(self._starts[step], self._starts[step + 1]) if is_known else range(0)

    def _draws(self, number: int) -> Sequence[Draw]:
        return Draws(self.records[number].samples, number)

    def _load(self, number: int, layout: Layout) -> list[Any]:
        """The parts that stand for one batch."""
        record = self.records[number]
        original = [self._originals.pop(number)] if number in self._originals else []
        is_the_same = len(layout) == 1 and has_samples(layout, record.samples)
        if is_the_same and self._holder_of(layout[0][0]) is record:
            if original and isinstance(original[0], Exception):
                raise original[0]
            if original or record.batch:
                return original or [unstash(record.batch)]  # type: ignore[arg-type]
        return [self._rebuild(number, part) for part in layout]

    def _holder_of(self, draw: Draw) -> Record | None:
        if not self.reloader:
            return self.records.get(draw.sample // SLOTS)
        record = None if draw.epoch is None else self.records.get(draw.epoch)
        return record if record and draw.sample in record.samples else None

    def _mixes(self, number: int, draw: Draw) -> bool:
        """Whether the recorded copy of this sample fits into this batch."""
        return _shapes(self._holder_of(draw)) == _shapes(self.records[number]) is not None

    def _rebuild(self, number: int, draws: Sequence[Draw]) -> Any:
        """This batch with these samples in place of its own. Its other values stay."""
        own: Any = self.records[number]
        if self.reloader and not (own.has_rows and all(self._mixes(number, d) for d in draws)):
            return self.reloader.batch([*draws])
        holders: list[Any] = list(map(self._holder_of, draws))
        if own.has_rows:
            columns = {id(each): each for each in holders}
            columns = {key: columns_of(r.batch["values"], r.axis) for key, r in columns.items()}
            pairs = zip(holders, draws, strict=True)
            rows = [(columns[id(each)], each.samples.index(draw.sample)) for each, draw in pairs]
            values = with_rows(own.batch["values"], rows, own.axis)
        else:
            values = with_arrays(own.batch["values"], arrays_in(holders[0].batch["values"]))
        return unstash(own.batch | {"values": values})


def _place(numbers: range, part: Sequence[Draw], index: int) -> int:
    """The position, within its step, of the batch that this part stands for.

    A part that has only samples of other steps goes by its `index` in the layout.
    """
    own = (draw.epoch for draw in part if draw.epoch is not None and draw.epoch in numbers)
    return next(own, numbers[min(index, len(numbers) - 1)]) - numbers.start


def _shapes(record: Record | None) -> list[Any] | None:
    if not (record and record.batch):
        return None
    if record.has_rows:
        return row_shapes(record.batch["values"], record.axis)
    return [(type(array), array.ndim) for array in arrays_in(record.batch["values"])]
