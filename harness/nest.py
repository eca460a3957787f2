"""Batches and states are nests: tensors and other values in any containers."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def tensors(nest: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a nest, with a dotted path to it."""
    if isinstance(nest, Tensor):
        yield path, nest
        return
    items: Any = ()
    if isinstance(nest, Mapping):
        items = nest.items()
    elif isinstance(nest, list | tuple):
        items = enumerate(nest)
    elif dataclasses.is_dataclass(nest):
        items = ((f.name, getattr(nest, f.name)) for f in dataclasses.fields(nest))
    for key, value in items:
        yield from tensors(value, f"{path}.{key}" if path else str(key))


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """A new nest of the same containers, with `function` applied to each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, MutableMapping):
        mapping = copy.copy(nest)
        for key, value in nest.items():
            mapping[key] = map_tensors(function, value)
        return mapping
    if isinstance(nest, list | tuple):
        values = [map_tensors(function, value) for value in nest]
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        record = copy.copy(nest)
        for f in dataclasses.fields(nest):
            object.__setattr__(record, f.name, map_tensors(function, getattr(nest, f.name)))
        return record
    return nest


def host_copy(nest: Any) -> Any:
    """A copy in host memory that shares nothing with the original."""
    devices = set()

    def to_host(tensor: Tensor) -> Tensor:
        if tensor.is_cuda:  # Such a copy goes to pinned memory, and all share one wait.
            devices.add(tensor.device)
        return tensor.detach().to("cpu", copy=True, non_blocking=tensor.is_cuda)

    copied = map_tensors(to_host, nest)
    for device in devices:
        torch.cuda.synchronize(device)
    return copied


def non_finite(nest: Any) -> list[str]:
    """The paths of the tensors that hold a NaN or an infinity."""
    floats = [(p, t.detach()) for p, t in tensors(nest) if t.is_floating_point()]
    # A finite sum clears a tensor in one pass, without a mask as large as itself.
    sums: dict[torch.device, list[Tensor]] = {}
    for _, tensor in floats:
        sums.setdefault(tensor.device, []).append(tensor.sum())
    if all(torch.stack(each).isfinite().all() for each in sums.values()):  # One read for all.
        return []
    return [p for p, t in floats if not t.sum().isfinite() and not torch.isfinite(t).all()]


def bytes_in(nest: Any) -> int:
    return sum(t.numel() * t.element_size() for _, t in tensors(nest))


def as_tensors(nest: Any) -> Any:
    """A sample with its NumPy arrays and floats as tensors, for inspection."""
    if isinstance(nest, Mapping):
        return {key: as_tensors(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return [as_tensors(value) for value in nest]
    if isinstance(nest, float | np.ndarray | np.number):
        array = np.array(nest)
        return torch.from_numpy(array) if array.dtype.kind in "fiub" else nest
    return nest
