"""Batches that a user's own loop has chosen, copied so that their steps can be taken again."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness import nest
from harness.data.samples import Batch, Draw, Layout
from harness.data.source import BatchSource
from harness.state.stash import Stash, arrays_in, is_array, stash, unstash, with_arrays

# A sample's number is step x SLOTS + row + 1, or step x SLOTS for a batch that has no rows.
SLOTS = 2**32
RANK_SLOTS = 2**20  # Each rank's numbers begin this far after those of the rank before.


@dataclass
class Record:
    samples: Sequence[int]
    batch: Stash | None
    has_rows: bool  # Whether the first axis of every tensor runs over `samples`.
    bytes_before: int  # Of all earlier records.


class RecordedSource(BatchSource):
    """If a batch's tensors share their first axis, each row is a sample. Else the batch is."""

    is_open = True

    def __init__(self, noun: str, rank: int | None = None) -> None:
        self.noun = noun  # What the user calls one step's input: "batch" or "call".
        self.rank = rank  # If there are several.
        self.num_steps, self.samples_per_step = 0, 1
        self.records: dict[int, Record] = {}
        self._bytes = 0
        self.originals: dict[int, Any] = {}  # Until they are loaded. Or what a loader raised.

    def add(self, batch: Any, original: Any, divisible: bool = True) -> None:
        """Record the next step's `batch`. Its first attempt gets `original`, and no copy."""
        rows = batch_length(batch) if divisible else 0
        first = self.num_steps * SLOTS + (self.rank or 0) * RANK_SLOTS
        samples = range(first + 1, first + 1 + rows) if rows > 1 else range(first, first + 1)
        self._add(samples, stash(batch), rows > 1, original)

    def _add(self, samples: Sequence[int], batch: Stash | None, rows: bool, original: Any) -> None:
        self.records[self.num_steps] = Record(samples, batch, rows, self._bytes)
        self.originals[self.num_steps] = original
        self._bytes += batch["bytes"] if batch else 0
        self.samples_per_step = max(self.samples_per_step, len(samples))
        self.num_steps += 1

    def layout(self, step: int) -> Layout:
        record = self.records.get(step)
        pairs = zip(record.samples if record else (), itertools.repeat(step))
        # Several times as quick as calling `Draw` for each row.
        return [list(map(tuple.__new__, itertools.repeat(Draw), pairs))] if record else []

    def load(self, step: int, layout: Layout, upcoming: Iterable[Layout] | None = None) -> Batch:
        original = [self.originals.pop(step)] if step in self.originals else []
        record, origin = self.records[step], self._origin(layout[0][0]) if layout else step
        if origin == step and [[d.sample for d in part] for part in layout] == [[*record.samples]]:
            if original:
                if isinstance(original[0], Exception):
                    raise original[0]
                return Batch(layout, original, step)
            if record.batch:
                return Batch(layout, [unstash(record.batch)], step)
        parts = [self._rebuild(step, part) for part in layout]
        # Without rows, the step may draw its own data, so take the other step's generators too.
        return Batch(layout, parts, step if record.has_rows or self.samples else origin)

    def sample(self, step: int, draw: Draw) -> Any:
        return self.load(step, [[draw]]).parts[0]

    def can_replace(self, step: int, draw: Draw) -> bool:
        origin = self._origin(draw)
        own = _row_shapes(self.records[step])
        return origin is not None and own == _row_shapes(self.records[origin])

    def candidates(self, step: int) -> Sequence[int]:
        return self.records[step].samples if self.records[step].has_rows else ()

    def id(self, sample: int) -> str | int:
        step, slot = divmod(sample, SLOTS)
        rank, slot = (None, slot) if self.rank is None else divmod(slot, RANK_SLOTS)
        whose = "" if rank is None else f" of rank {rank}"
        return f"{self.noun} {step}{whose}" + f", row {slot - 1}" * (slot > 0)

    def identity(self) -> dict[str, Any]:
        return {}

    def bytes_since(self, step: int) -> int:
        return self._bytes - self.records[step].bytes_before if step in self.records else 0

    def forget_before(self, step: int) -> None:
        for old in [old for old in self.records if old < step]:
            del self.records[old]
            self.originals.pop(old, None)

    def _origin(self, draw: Draw) -> int | None:
        """The step whose record holds this sample."""
        return draw.sample // SLOTS

    def _rebuild(self, step: int, draws: list[Draw]) -> Any:
        """The step's batch with these samples in place of its own. Its other values stay."""
        origins: list[Any] = list(map(self._origin, draws))
        batches: dict[int, Any] = {s: self.records[s].batch for s in {step, *origins}}
        if not self.records[step].has_rows:
            arrays = arrays_in(batches[origins[0]]["values"])
            return unstash(batches[step] | {"values": with_arrays(batches[step]["values"], arrays)})
        pairs = zip(origins, draws, strict=True)
        rows = [(s, self.records[s].samples.index(draw.sample)) for s, draw in pairs]
        columns = {s: _columns(batch["values"]) for s, batch in batches.items()}
        size, numbers = len(self.records[step].samples), itertools.count()

        def stack(own: Any) -> Any:
            number = next(numbers)
            if len(own) != size:  # A list of names that is not by sample.
                return own
            items = [columns[s][number][row] for s, row in rows]
            if torch.is_tensor(own):
                return torch.stack(items)
            return np.stack(items) if is_array(own) else type(own)(items)

        values = nest.map_leaves(stack, batches[step]["values"], _is_column)
        return unstash(batches[step] | {"values": values})


def batch_length(batch: Any) -> int:
    """The length of the first axis, if all tensors and arrays agree on it. Otherwise 0."""
    lengths = {len(column) for column in _columns(batch) if is_array(column)}
    return lengths.pop() if len(lengths) == 1 else 0


def _is_column(value: Any) -> bool:
    """A tensor or an array with a first axis, or a list of texts as `default_collate` makes."""
    if is_array(value):
        return value.ndim > 0
    return type(value) in (list, tuple) and bool(value) and all(type(v) is str for v in value)


def _columns(batch: Any) -> list[Any]:
    return nest.leaves(batch, _is_column)


def _row_shapes(record: Record) -> list[Any] | None:
    """Samples of one batch can replace those of another if this is the same for both."""
    if not record.batch:
        return None
    if not record.has_rows:
        return [(type(array), array.ndim) for array in arrays_in(record.batch["values"])]
    columns, size = _columns(record.batch["values"]), len(record.samples)
    return [(c.shape[1:], str(c.dtype)) if is_array(c) else len(c) == size for c in columns]
