"""Read a few evenly spread elements of many tensors, in one operation for each type and device."""

import operator
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from harness.state.found.places import is_dense
from harness.state.found.walk import Found
from harness.state.objects import version

WIDTH = 32  # The elements of each tensor.


class Route:
    """Looks up the items of a dict or a list, also after the program has replaced the container."""

    def __init__(self, container: Found) -> None:
        self._container = container
        self._items = container.value

    def follow(self) -> None:
        now = self._container.holder.get(self._container.key)
        if type(now) is type(self._items):
            self._items = now

    def get(self, key: Any) -> Any:
        if isinstance(self._items, dict):
            return self._items.get(key)
        return self._items[key] if key < len(self._items) else None


def by_route(found: Found, routes: dict[int, Route]) -> Found:
    """`routes` are shared among the items of each container."""
    container = found.container
    if not (
        container
        and container.holder is not None
        and type(container.value) in (dict, OrderedDict, list)
    ):
        return found
    return found._replace(holder=routes.setdefault(id(container.value), Route(container)))


class Replaceable(Protocol):
    found: Found

    def look_up(self) -> Tensor: ...


def can_sample(tensor: Any) -> bool:
    if not (is_dense(tensor) and tensor.numel()) or 0 in tensor.stride():
        return False
    return tensor.itemsize > 1 or not tensor.is_floating_point()


@dataclass
class Reading:
    tensors: list[Tensor]
    versions: list[int]
    parts: list[Tensor]  # On the host.
    index: np.ndarray  # Of each tensor's elements in those.
    is_mixed: bool = False  # Whether some of its `values` are from an earlier reading.

    @cached_property
    def values(self) -> np.ndarray:
        """A row for each tensor."""
        parts = (part.double().numpy() for part in self.parts)
        return np.concatenate([np.zeros(0), *parts])[self.index]

    def equals(self, earlier: "Reading") -> bool:
        """A quick comparison. True is certain, but after False the rows may still be equal."""
        is_alike = self.index is earlier.index and self.versions == earlier.versions
        pairs = zip(self.parts, earlier.parts, strict=False)
        return is_alike and not earlier.is_mixed and all(a is b or a.equal(b) for a, b in pairs)

    def moved_since(self, earlier: "Reading") -> np.ndarray:
        """Whether each row has changed. Bits are compared, so that NaN equals NaN."""
        return np.any(self.values.view(np.int64) != earlier.values.view(np.int64), 1)

    def written_since(self, earlier: "Reading") -> np.ndarray:
        return np.not_equal(self.versions, earlier.versions)

    def update_rows(self, later: "Reading", rows: np.ndarray) -> None:
        self.values[rows] = later.values[rows]
        self.versions = np.where(rows, later.versions, self.versions).tolist()
        self.is_mixed = True

    def take_rows(self, earlier: "Reading", rows: np.ndarray) -> None:
        if (self.moved_since(earlier) & rows).any():
            self.values[rows] = earlier.values[rows]
            self.is_mixed = True


class Sampler:
    def __init__(self, slots: Sequence[Replaceable], is_saved: Sequence[bool] = ()) -> None:
        self._slots = slots
        self._is_saved = is_saved or [False] * len(slots)
        self._other_rows = [row for row, own in enumerate(self._is_saved) if not own]
        held = [slot.found for slot in slots if slot.found.holder is not None]
        self._routes = {found.holder for found in held if isinstance(found.holder, Route)}
        self._getters = [found.holder.get for found in held]
        self._keys = [found.key for found in held]
        self._lay_out()

    def read(self, stale: Reading | None = None) -> Reading:
        """With `stale`, the saved tensors keep their rows of that reading, which saves a wait."""
        tensors = self.tensors()
        if stale is None or stale.index is not self._index:
            parts = [torch.cat(views).cpu() for _, views in self._views]
            return Reading(tensors, self.versions(), parts, self._index)
        pairs = zip(stale.parts, self._views, strict=True)
        parts = [old if is_saved else torch.cat(views).cpu() for old, (is_saved, views) in pairs]
        versions = list(stale.versions)
        for row in self._other_rows:
            versions[row] = self._version(tensors[row])
        return Reading(tensors, versions, parts, self._index)

    def others_are_equal(self, one: Reading, other: Reading) -> bool:
        """A quick comparison of the tensors that are not saved. Only True is certain."""
        if one.is_mixed or not (one.index is other.index is self._index):
            return False
        parts = zip(self._views, one.parts, other.parts, strict=True)
        has_versions = all(one.versions[row] == other.versions[row] for row in self._other_rows)
        return has_versions and all(is_saved or a.equal(b) for (is_saved, _), a, b in parts)

    def versions(self) -> list[int]:
        return list(map(self._version, self._tensors))

    def tensors(self) -> list[Tensor]:
        """The slots' tensors. The same list object is returned until one is replaced or moved.

        This runs twice in every step, so it uses `map` in place of a Python loop.
        """
        is_the_same = all(map(operator.is_, self._look_up(), self._held))
        if not (is_the_same and self._addresses == list(map(Tensor.data_ptr, self._tensors))):
            self._lay_out()
        return self._tensors

    def _look_up(self) -> list[Any]:
        for route in self._routes:
            route.follow()
        return list(map(operator.call, self._getters, self._keys))

    def _lay_out(self) -> None:
        self._held = self._look_up()
        self._tensors = [slot.look_up() for slot in self._slots]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        has_versions = not any(map(Tensor.is_inference, self._tensors))
        self._version: Any = operator.attrgetter("_version") if has_versions else version
        views = list(map(_spread_view, self._tensors))
        groups: dict[Any, list[int]] = {}
        for row, view in enumerate(views):
            groups.setdefault((self._is_saved[row], view.device, view.dtype), []).append(row)
        self._views = [(key[0], [views[row] for row in rows]) for key, rows in groups.items()]
        self._index = np.zeros((len(views), WIDTH), int)
        start = 0
        for row in (row for rows in groups.values() for row in rows):
            self._index[row] = start + np.arange(WIDTH) % len(views[row])
            start += len(views[row])


def _spread_view(tensor: Tensor) -> Tensor:
    values = tensor.detach().resolve_conj()
    values = torch.view_as_real(values) if values.is_complex() else values
    count = min(WIDTH, values.numel())
    return values.as_strided([count], [(values.numel() - 1) // max(1, count - 1) or 1])
