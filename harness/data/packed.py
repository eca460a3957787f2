"""Millions of rows in one buffer.

Reading a Python object writes its reference count, so a forked worker copies the object's page.
A buffer is one object, so its pages stay shared however many workers read it.
"""

import copy
import itertools
import marshal
from array import array
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T", bound=tuple)

CHUNK_ROWS = 1000


class Packed(Generic[T]):
    """A read-only list of named tuples that hold plain values."""

    def __init__(self, kind: type[T], rows: Iterable[T]) -> None:
        self._kind = kind
        self._buffer = bytearray()
        ends = array("q", [0])
        for row in rows:
            self._buffer += marshal.dumps(tuple(row))
            ends.append(len(self._buffer))
        edges = np.frombuffer(ends, np.int64)
        self._starts, self._ends = edges[:-1], edges[1:]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> T:
        return self._kind(*marshal.loads(self._buffer[self._starts[index] : self._ends[index]]))

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[T]]:
        """All rows, a thousand at a time, which is three times as quick as singly."""
        buffer, load, make = memoryview(self._buffer), marshal.loads, tuple.__new__
        for first in range(0, len(self), CHUNK_ROWS):
            starts, ends = (
                at[first : first + CHUNK_ROWS].tolist() for at in (self._starts, self._ends)
            )
            yield [make(self._kind, load(buffer[a:b])) for a, b in zip(starts, ends, strict=True)]

    def select(self, which: np.ndarray) -> "Packed[T]":
        """The rows that a mask or a list of indices chooses. They share the buffer."""
        chosen = copy.copy(self)
        chosen._starts, chosen._ends = self._starts[which], self._ends[which]
        return chosen
