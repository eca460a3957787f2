"""A copy of a nest in host memory that remembers which device each tensor came from."""

import math
import weakref
from collections.abc import Collection
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from harness.devices.transfers import downloads_from, is_plain, start_download
from harness.tensors import nest
from harness.tensors.checksums import bits_of

ITEM_BYTES = 64  # A number or a short text, with its place in a list.
MIN_SHARED_BYTES = 2**16  # A smaller tensor is copied as quickly as it is compared.


class Stash(TypedDict):
    values: Any
    placements: list[tuple[str, bool]]  # Of each tensor: its device and `requires_grad`.
    bytes: int


def is_array(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray))


def _is_a_long_list(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 256


def arrays_in(values: Any) -> list[Any]:
    return nest.leaves(values, is_array)


def with_arrays(values: Any, arrays: list[Any]) -> Any:
    """The same nest with other tensors and arrays, given in the order of `arrays_in`."""
    others = iter(arrays)
    return nest.map_leaves(lambda own: next(others), values, is_array)


def stash(values: Any) -> Stash:
    return _stash_of(values, nest.host_copy(values))


class BatchStasher:
    """A loop that trains on all its data at once repeats its tensors. Those share one copy."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # By id, with the copy.

    def start(self, values: Any) -> tuple[Stash, torch.device | None]:
        """Also gives the device, if any, that has to be waited for before its tensors are read."""
        tensors = nest.leaves(values, torch.is_tensor)
        device = downloads_from(tensors)
        shared = {id(t): self._latest[id(t)][1] for t in tensors if self._is_as_before(t)}

        def copy(leaf: Any) -> Any:
            if id(leaf) in shared:
                return shared[id(leaf)]
            is_far = device and isinstance(leaf, Tensor) and not leaf.is_cpu
            return start_download(leaf) if is_far else nest.host_copy(leaf)

        is_mixed = device or shared
        copied = (
            nest.map_leaves(copy, values, nest.is_mutable) if is_mixed else nest.host_copy(values)
        )
        pairs = zip(tensors, nest.leaves(copied, torch.is_tensor), strict=True)
        self._latest = {id(t): (weakref.ref(t), own) for t, own in pairs if _may_be_shared(t)}
        return _stash_of(values, copied, shared), device

    def _is_as_before(self, tensor: Tensor) -> bool:
        if id(tensor) not in self._latest:
            return False
        original, copy = self._latest[id(tensor)]
        is_alike = original() is tensor and _may_be_shared(tensor) and _form(tensor) == _form(copy)
        # NumPy compares several times as fast as torch does.
        return is_alike and np.array_equal(bits_of(tensor).numpy(), bits_of(copy).numpy())


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _may_be_shared(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cpu and tensor.nbytes >= MIN_SHARED_BYTES


def _stash_of(values: Any, copied: Any, shared: Collection[int] = ()) -> Stash:
    arrays = arrays_in(values)
    tensors = [array for array in arrays if isinstance(array, Tensor)]
    size = sum(math.prod(each.shape) * each.itemsize for each in arrays if id(each) not in shared)
    size += ITEM_BYTES * sum(map(len, nest.leaves(values, _is_a_long_list)))
    placements = [(str(tensor.device), tensor.requires_grad) for tensor in tensors]
    return {"values": copied, "placements": placements, "bytes": size}


def unstash(stashed: Stash) -> Any:
    """A fresh copy each time: whoever receives it may change it in place."""
    placements = iter(stashed["placements"])

    def place(tensor: Tensor) -> Tensor:
        device, requires_grad = next(placements)
        return tensor.to(device).requires_grad_(requires_grad)

    return nest.map_tensors(place, nest.host_copy(stashed["values"]))
