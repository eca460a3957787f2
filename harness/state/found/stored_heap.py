"""The Python state that a run has changed, as plain data for a checkpoint, and back.

A place is known by its path, such as `self.meter`, so a resumed program has to use the same names.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from harness.state import schemas
from harness.state.found import places
from harness.state.found.places import Place
from harness.state.found.search import Search
from harness.state.found.tensor_watch import Copies
from harness.state.found.walk import is_inside
from harness.state.stash import Stash, arrays_in, stash, unstash

MAX_BYTES = 2**26  # In all. A cache may be far larger, and can be filled again.
MAX_VALUES = 100_000  # In one variable.
SCALARS = (bool, int, float, str, bytes, type(None))


def to_disk(search: Search, copies: dict[Place, Any], tensors: Copies) -> schemas.FoundState:
    return {
        "roots": list(search.kept_roots),
        "places": _to_stored(_named(search.heap.places.values()), copies),
        "tensors": {slot.found.path: value for slot, value in tensors.items() if not slot.is_own},
    }


def from_disk(search: Search, stored: schemas.FoundState) -> None:
    """A value that is put back may hold further places, so walk until none is left."""
    heap, left = search.heap, dict(stored["places"])
    for place in heap.places.values():
        _reset(place)
    search.tensors.restore({})
    heap.start_afresh()
    search.keep(stored["roots"])
    while True:
        search.walk()
        names = _named(heap.places.values())
        if not (matches := [name for name in left if name in names]):
            break
        done: list[str] = []
        for name in matches:
            if not any(is_inside(names[name].path, path) for path in done):
                _write(names[name], left.pop(name))
                done.append(names[name].path)
        heap.changes(is_thorough=True)
    search.load_tensors(stored["tensors"])
    heap.changes(is_thorough=True)


def _named(all_places: Iterable[Place]) -> dict[str, Place]:
    counts: Counter[str] = Counter()
    names = {}
    for place in all_places:
        name = f"{type(place).__name__} {place.path}"
        counts[name] += 1
        names[name if counts[name] == 1 else f"{name} {counts[name]}"] = place
    return names


def _to_stored(names: dict[str, Place], copies: dict[Place, Any]) -> dict[str, Stash]:
    """Store the places that have ever changed, as far as they hold plain data."""
    stored, room = {}, MAX_BYTES
    for name, place in names.items():
        is_wanted = place.has_changed and not isinstance(place, places.WeightAttributes)
        own = _plain(place, copies[place]) if is_wanted and place in copies else None
        if own is not None and (size := sum(map(places.bytes_of, arrays_in(own)))) <= room:
            with suppress(RuntimeError):  # Its tensors are on a device that is lost.
                stored[name] = stash(own)
                room -= size
    return stored


def _write(place: Place, stashed: Stash) -> None:
    content = unstash(stashed)
    place.note_change()
    if isinstance(place, places.Entries):
        for key, value in content.items():
            place.put(key, value)
        place.changed_keys |= content.keys()
    elif isinstance(place, places.Items):
        place.owner[:] = content
    else:
        place.write((content, 0) if isinstance(place, places.TensorValues) else content)


def _reset(place: Place) -> None:
    """A checkpoint lacks what had not changed by its time, so that goes back to its first value."""
    if not (place.has_changed and place.can_restore):
        return
    if isinstance(place, places.Entries):
        keys = place.changed_keys
        now, first = ({k: c[k] for k in keys if k in c} for c in (place.seen, place.first))
        place.repeat(now, first)
    else:
        place.write(place.first)


def _plain(place: Place, copy: Any) -> Any:
    if isinstance(place, places.Entries):
        pairs = ((key, copy[key]) for key in copy if key in place.changed_keys)
        return {key: value for key, value in pairs if _is_plain((key, value))} or None
    if isinstance(place, places.Items):
        copy = None if copy.start else copy.since(0)
    elif isinstance(place, places.TensorValues):
        copy = copy[0]
    return copy if _is_plain(copy) else None


def _is_plain(value: Any) -> bool:
    leaves = zip(range(MAX_VALUES + 1), _leaves(value, depth=8), strict=False)
    return all(count < MAX_VALUES and _is_plain_leaf(leaf) for count, leaf in leaves)


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if depth and type(value) in (list, tuple, dict):
        for each in value.items() if type(value) is dict else value:
            yield from _leaves(each, depth - 1)
    else:
        yield value


def _is_plain_leaf(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fiub" and value.nbytes <= MAX_BYTES
    return type(value) in SCALARS or (
        type(value) is Tensor and places.is_dense(value) and value.nbytes <= MAX_BYTES
    )
