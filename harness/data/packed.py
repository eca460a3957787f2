"""Millions of rows in one buffer, which may be a file of the index.

Reading a Python object writes its reference count, so a forked worker copies the object's page.
A buffer is one object, so its pages stay shared however many workers read it.
"""

import copy
import hashlib
import io
import itertools
import marshal
import mmap
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import numpy as np

from harness.data.index import Arrays, IndexCache

T = TypeVar("T", bound=tuple)

CHUNK_ROWS = 1000


class Rows(ABC, Generic[T]):
    """A read-only list of named tuples that hold plain values."""

    index: IndexCache | None = None  # If the rows are kept in one.
    key: object = None  # Identifies the rows' content in that index.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> T: ...

    @abstractmethod
    def chunks(self) -> Iterator[list[T]]:
        """All rows, up to a thousand at a time, which is three times as quick as singly."""

    @abstractmethod
    def select(self, which: np.ndarray) -> "Rows[T]":
        """The rows that a mask or ascending indices choose."""

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self.chunks())

    def pieces(self) -> list["Rows[T]"]:
        """One for each corpus."""
        return [self]

    def locate(self, index: int) -> tuple["Rows[T]", int]:
        """The piece that holds a row, and its index there."""
        return self, index

    def derived(self, name: object, compute: Callable[[], Arrays]) -> Arrays:
        """Arrays that depend only on these rows and `name`. They are cached if the rows are."""
        return self.index.arrays((self.key, name), compute) if self.index else compute()


class Packed(Rows[T]):
    def __init__(self, kind: type[T], rows: Iterable[T]) -> None:
        self._kind, memory = kind, io.BytesIO()
        self._set_edges(_write(rows, memory))
        self._buffer: Any = memory.getvalue()

    @staticmethod
    def cached(
        kind: type[T], read: Callable[[], Iterable[T]], index: IndexCache, key: object
    ) -> "Packed[T]":
        """`read` is called only if the index lacks these rows. It must raise no OSError."""

        def fill(file: IO[bytes]) -> None:
            edges = _write(read(), file)
            file.flush()
            index.store(key, (edges, np.array(_checksum(Path(file.name)))))

        rows = Packed(kind, ())
        if not rows._open(index, key) and index.limit:
            index.write(index.path(key, ".rows"), fill)
            index.prune()
        return rows if rows.index or rows._open(index, key) else Packed(kind, read())

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> T:
        return self._kind(*marshal.loads(self._buffer[self._starts[index] : self._ends[index]]))

    def chunks(self) -> Iterator[list[T]]:
        buffer, load, make = memoryview(self._buffer), marshal.loads, tuple.__new__
        for first in range(0, len(self), CHUNK_ROWS):
            starts, ends = (
                at[first : first + CHUNK_ROWS].tolist() for at in (self._starts, self._ends)
            )
            yield [make(self._kind, load(buffer[a:b])) for a, b in zip(starts, ends, strict=True)]

    def select(self, which: np.ndarray) -> "Packed[T]":
        """They share the buffer."""
        chosen = copy.copy(self)
        chosen._starts, chosen._ends = self._starts[which], self._ends[which]
        chosen.key = self.key, hashlib.blake2b(which.tobytes(), digest_size=16).digest()
        return chosen

    def _set_edges(self, edges: np.ndarray) -> None:
        self._starts, self._ends = edges[:-1], edges[1:]

    def _open(self, index: IndexCache, key: object) -> bool:
        path = index.path(key, ".rows")
        with suppress(OSError, ValueError):  # An empty file cannot be mapped.
            if (found := index.load(key)) and found[1] == _checksum(path):
                self._buffer = _MappedFile(path)
                self._set_edges(found[0])
                self.index, self.key = index, path.name
                index.mark_as_used(path)
        return self.index is not None


class Joined(Rows[T]):
    """Several corpora in a row. Each id begins with its corpus's name, since two may be alike."""

    def __init__(self, corpora: dict[str, Rows[T]]) -> None:
        self.corpora = corpora
        self._names = list(corpora)
        self._edges = np.cumsum([0, *map(len, corpora.values())])
        if all(rows.index for rows in corpora.values()):
            self.index = self.pieces()[0].index
            self.key = [(name, rows.key) for name, rows in corpora.items()]

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> T:
        name, own = self._find(index)
        return _named(name, self.corpora[name][own])

    def chunks(self) -> Iterator[list[T]]:
        for name, rows in self.corpora.items():
            for chunk in rows.chunks():
                yield [_named(name, row) for row in chunk]

    def select(self, which: np.ndarray) -> "Joined[T]":
        mask = np.zeros(len(self), bool)
        mask[which] = True
        masks = zip(self.corpora.items(), np.split(mask, self._edges[1:-1]), strict=True)
        return Joined({name: rows.select(own) for (name, rows), own in masks})

    def pieces(self) -> list[Rows[T]]:
        return list(self.corpora.values())

    def locate(self, index: int) -> tuple[Rows[T], int]:
        name, own = self._find(index)
        return self.corpora[name], own

    def _find(self, index: int) -> tuple[str, int]:
        number = int(self._edges.searchsorted(index, "right")) - 1
        return self._names[number], index - int(self._edges[number])


class _MappedFile(mmap.mmap):
    """Only the pages that are read take memory, and the system can drop those again."""

    path: Path

    def __new__(cls, path: Path) -> "_MappedFile":
        with open(path, "rb") as file:
            mapped = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path = path
        return mapped

    def __reduce__(self) -> tuple[Any, ...]:
        return _MappedFile, (self.path,)  # For a worker that is spawned.


def _named(name: str, row: Any) -> Any:
    return row._replace(id=f"{name}:{row.id}")


def _write(rows: Iterable[tuple[Any, ...]], file: IO[bytes]) -> np.ndarray:
    """Returns where each row begins, and where the last one ends."""
    sizes = array("q", [0])
    sizes.extend(file.write(marshal.dumps(tuple(row))) for row in rows)
    return np.frombuffer(sizes, np.int64).cumsum()


def _checksum(path: Path) -> int:
    value = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value
