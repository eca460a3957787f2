"""Objects that cannot be put back. For each, a fingerprint shows whether a step has changed it."""

import ctypes
import gc
import inspect
import itertools
import pickle
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from harness.state.found.places import SAMPLES, Place
from harness.state.objects import version

CHECKED_ELEMENTS = 2**18  # Of a large array: this many at its start, and as many spread over it.
MAX_PICKLED_BYTES = 2**20


class Opaque(Place):
    can_restore = False

    def holds(self, copy: Any) -> bool:
        return self.read() == copy

    def write(self, copy: Any) -> None:
        return


class LargeDict(Opaque):
    def read(self) -> Any:
        last = itertools.islice(reversed(dict.values(self.owner)), SAMPLES)
        return dict.__len__(self.owner), *map(id, last)


class LargeArray(Opaque):
    def read(self) -> Any:
        head = self.owner.flat[:CHECKED_ELEMENTS].tobytes()
        spread = _spread_bytes(self.owner, CHECKED_ELEMENTS)
        return _spread_bytes(self.owner), zlib.crc32(head), zlib.crc32(spread)

    def seems_to_hold(self, copy: Any) -> bool:
        return _spread_bytes(self.owner) == copy[0]


class Backlog(Opaque):
    """The items that wait in a queue."""

    def read(self) -> Any:
        return self.owner.unfinished_tasks, len(self.owner.queue)


class Position(Opaque):
    """The position of an iterator."""

    may_move_between_steps = True

    def read(self) -> Any:
        return list(_position(self.owner, depth=4))

    def holds(self, copy: Any) -> bool:
        now = self.read()
        return len(now) == len(copy) and all(map(_is_the_same_mark, now, copy))


def _is_the_same_mark(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in (int, bytes) and one == other)


def _position(iterator: Any, depth: int) -> Iterator[Any]:
    inner: list[Any]
    if inspect.isgenerator(iterator):
        frame = iterator.gi_frame
        inner = [frame.f_lasti, *frame.f_locals.values(), iterator.gi_yieldfrom] if frame else []
    elif hasattr(iterator, "__dict__"):
        inner = list(vars(iterator).values())
    else:  # An iterator that is written in C has its position in its own bytes, after the header.
        header, size = object.__basicsize__, type(iterator).__basicsize__
        inner = [ctypes.string_at(id(iterator) + header, size - header)]
        inner += gc.get_referents(iterator)
    for each in inner:
        yield len(each) if type(each) is list else each
        for part in each[:SAMPLES] if type(each) is tuple else [each]:
            if depth and isinstance(part, Iterator):
                yield from _position(part, depth - 1)


class Extension(Opaque):
    """An object of an extension module, such as a simulator. Only its pickle can show a change."""

    is_unreadable = False
    _is_large = False

    def read(self) -> Any:
        if self.is_unreadable or self._is_large:
            return None
        self.is_unreadable = True
        with suppress(Exception):
            content = pickle.dumps(self.owner)
            self.is_unreadable = False
            self._is_large = len(content) > MAX_PICKLED_BYTES
            return None if self._is_large else zlib.crc32(content)
        return None

    def seems_to_hold(self, copy: Any) -> bool:
        return True


class Database(Opaque):
    """A connection to SQLite."""

    may_move_between_steps = True

    def read(self) -> Any:
        with suppress(Exception):  # It may be closed.
            return self.owner.total_changes
        return self.seen


class Table(Opaque):
    """A data frame or a series of pandas."""

    may_move_between_steps = True

    def read(self) -> Any:
        rows = self.owner.iloc[:: len(self.owner) // SAMPLES + 1]
        return self.owner.shape, zlib.crc32(repr(rows.to_numpy().tolist()).encode())

    def seems_to_hold(self, copy: Any) -> bool:
        return self.owner.shape == copy[0]


class Values(Opaque):
    """A tensor or an array that is not copied, because there are too many."""

    def read(self) -> Any:
        if isinstance(self.owner, Tensor):
            return version(self.owner)
        return _spread_bytes(self.owner)


class Unsearched(Opaque):
    """What is too large to search, such as a list of rows. Some places inside it stand for all."""

    may_move_between_steps = True

    def __init__(self, path: str, owner: Any, sample: list[Place]) -> None:
        super().__init__(path, owner)
        self.sample = sample

    def read(self) -> list[Any]:
        return [place.read() for place in self.sample]

    def holds(self, copy: list[Any]) -> bool:
        return all(place.holds(own) for place, own in zip(self.sample, copy, strict=True))

    def seems_to_hold(self, copy: list[Any]) -> bool:
        return True


def _spread_bytes(array: np.ndarray, count: int = SAMPLES) -> bytes:
    elements: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return elements[:: (array.size - 1) // (count - 1) or 1].tobytes()
