"""Batches and states are nests: tensors and other values in any containers.

torch's pytrees are private, and do not look inside unregistered dataclasses or mappings.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.devices.budget import budget
from harness.devices.transfers import to_host
from harness.tensors.sharding import local

# These walks run several times in every step, so the common types come before the slow checks.
_ATOMS = frozenset({int, float, bool, str, type(None), Tensor})


def _items(nest: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a container. Nothing for any other value."""
    if type(nest) in _ATOMS:
        return ()
    if isinstance(nest, (list, tuple)):
        return enumerate(nest)
    if isinstance(nest, (dict, Mapping)):
        return nest.items()
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return ((field.name, getattr(nest, field.name)) for field in dataclasses.fields(nest))
    return ()


def tensors(nest: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a nest, with a dotted path to it."""
    if isinstance(nest, Tensor):
        yield path, nest
    for key, value in _items(nest):
        yield from tensors(value, f"{path}.{key}" if path else str(key))


def leaves(nest: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """In the order in which `map_leaves` meets them."""
    if is_leaf(nest):
        return [nest]
    return [leaf for _, value in _items(nest) for leaf in leaves(value, is_leaf)]


def map_leaves(function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """A new nest of the same containers, with `function` applied to each leaf."""
    if is_leaf(nest):
        return function(nest)
    if type(nest) in _ATOMS:
        return nest
    mapped = {key: map_leaves(function, value, is_leaf) for key, value in _items(nest)}
    if isinstance(nest, (list, tuple)):
        values = mapped.values()
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(list(values))
    if type(nest) is dict:
        return mapped
    if isinstance(nest, Mapping):
        changed = {key: value for key, value in mapped.items() if value is not nest[key]}
        if not isinstance(nest, MutableMapping):
            return mapped if changed else nest
        mapping = copy.copy(nest)
        for key, value in changed.items():
            mapping[key] = value
        return mapping
    record = copy.copy(nest) if mapped else nest
    for name, value in mapped.items():
        object.__setattr__(record, name, value)
    return record


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    return map_leaves(function, nest, torch.is_tensor)


def is_mutable(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray, set))


def host_copy(nest: Any) -> Any:
    """A copy in host memory that shares no tensor, array or container with the original."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(copies)
        own = value.copy()
        budget.count(own, getattr(own, "nbytes", 0))
        return own

    copies = iter(to_host([leaf for leaf in leaves(nest, is_mutable) if isinstance(leaf, Tensor)]))
    return map_leaves(copied, nest, is_mutable)


def is_fractional(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def non_finite(nest: Any) -> list[str]:
    """The paths of the tensors that hold a NaN or an infinity."""
    floats = [(p, local(t).detach()) for p, t in tensors(nest) if is_fractional(t)]
    # A finite sum proves a tensor finite, without allocating a mask of the tensor's size.
    sums: dict[torch.device, list[Tensor]] = {}
    for _, tensor in floats:
        sums.setdefault(tensor.device, []).append(tensor.sum())
    if all(torch.stack(each).isfinite().all() for each in sums.values()):  # One device sync.
        return []
    return [p for p, t in floats if not t.sum().isfinite() and not torch.isfinite(t).all()]


def bytes_in(nest: Any) -> int:
    return sum(t.numel() * t.element_size() for t in leaves(nest, torch.is_tensor))


def as_tensors(nest: Any) -> Any:
    """A sample with its NumPy arrays and numbers as tensors, for inspection."""

    def convert(value: Any) -> Any:
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "fiub" else value

    def is_numeric(value: Any) -> bool:
        if type(value) is list and len(value) > 2:  # As `datasets` gives audio and token ids.
            return all(type(item) is type(value[0]) in (int, float) for item in value)
        return isinstance(value, int | float | np.ndarray | np.number)

    return map_leaves(convert, nest, is_numeric)
