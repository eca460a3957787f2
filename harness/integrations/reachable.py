"""Find what a user's function can reach, to tell whether it changes something it was not given.

This follows the function's globals, its closure, its `self` and the helpers in its own module.
It cannot see further, so finding nothing proves nothing.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness import nest
from harness.state.generators import GENERATOR_TYPES, RandomState

MAX_DEPTH = 4
MAX_ITEMS = 100  # A larger container is data, and no state.
SUMMED_ELEMENTS = 4096  # Of each tensor, for its fingerprint.


def is_stateful(value: Any) -> bool:
    methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return methods or isinstance(value, Tensor | GENERATOR_TYPES)


def _yields_batches(value: Any) -> bool:
    from_torch = isinstance(value, Iterator) and type(value).__module__.startswith("torch.")
    return from_torch or inspect.isgenerator(value)


def reachable(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Stateful objects by the names that the code has for them, and None for empty variables."""
    found: dict[str, Any] = {}
    level, seen = list(roots.items()), set()
    for _ in range(MAX_DEPTH):
        current, level = level, []
        for name, value in current:
            if value is None or is_stateful(value) or _yields_batches(value):
                found.setdefault(name, value)
            elif id(value) not in seen:
                seen.add(id(value))
                level += _parts(name, value)
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(value):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), *value.keywords.items())
        yield from ((type(each).__name__, each) for each in value.args)
    elif inspect.isfunction(value):
        function = inspect.unwrap(value)
        with suppress(ValueError, TypeError):  # A variable of the closure is not yet assigned.
            variables = inspect.getclosurevars(function)
            for key, each in {**variables.globals, **variables.nonlocals}.items():
                if not inspect.isfunction(each) or each.__module__ == function.__module__:
                    yield key, each
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= MAX_ITEMS:
            yield from ((f"{name}[{key!r}]", each) for key, each in items)
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        attributes = getattr(value, "__dict__", {}).items()
        yield from ((f"{name}.{key}", each) for key, each in attributes if key[:1] != "_")


def fingerprint(value: Any, scalars: bool = False) -> list[Any]:
    """Differs once the object has changed. A lone scalar may be just a running sum, for a log."""
    if _yields_batches(value) and not is_stateful(value):
        return [object()]  # Its position cannot be seen, so assume that the function advances it.
    if isinstance(value, GENERATOR_TYPES):
        state = RandomState(torch.device("cpu"), [value]).state_dict()["host"][-1]
    elif isinstance(value, Tensor):
        state = value if scalars or value.numel() > 1 else []
    else:
        state = [] if value is None else value.state_dict()
    leaves = nest.leaves(state, lambda leaf: isinstance(leaf, Tensor | np.ndarray | int | float))
    return [repr(_checksum(leaf)) for leaf in leaves]  # As text, so that NaN equals NaN.


def _checksum(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
        return leaf.shape, leaf.detach().flatten()[:SUMMED_ELEMENTS].cpu().double().sum().item()
    if isinstance(leaf, np.ndarray):
        return leaf.flat[:SUMMED_ELEMENTS].tobytes()
    return None if isinstance(leaf, Tensor) else leaf
