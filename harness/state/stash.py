"""A copy of a nest in host memory that remembers which device each tensor came from."""

import math
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from harness.devices.transfers import downloads_from, start_download
from harness.tensors import nest

ITEM_BYTES = 64  # A number or a short text, with its place in a list.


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


def start_stash(values: Any) -> tuple[Stash, torch.device | None]:
    """Also gives the device, if any, that has to be waited for before its tensors are read."""
    device = downloads_from(nest.leaves(values, torch.is_tensor))
    if device is None:
        return stash(values), None

    def copy(leaf: Any) -> Any:
        is_far = isinstance(leaf, Tensor) and not leaf.is_cpu
        return start_download(leaf) if is_far else nest.host_copy(leaf)

    return _stash_of(values, nest.map_leaves(copy, values, nest.is_mutable)), device


def _stash_of(values: Any, copied: Any) -> Stash:
    arrays = arrays_in(values)
    tensors = [array for array in arrays if isinstance(array, Tensor)]
    size = sum(math.prod(array.shape) * array.itemsize for array in arrays)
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
