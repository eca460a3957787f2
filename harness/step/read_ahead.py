"""Wait for the device once in a call of a user's step function.

The gradients have to be read before the update, and the loss is returned only after it. But by
then the loss is in one of the function's variables, so all their numbers come along.
"""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from harness.process.code_owners import owner_of
from harness.state.objects import version
from harness.step import stats

MAX_TERMS = 32  # Of a dict that may hold the losses.

Groups = dict[str, list[Tensor]]
Read = Callable[[Groups], dict[str, list[float]]]


class ReadAhead:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._readings: dict[str, tuple[list[Tensor], list[float]]] = {}
        self._numbers: dict[tuple[Any, ...], tuple[Tensor, float]] = {}  # Each keeps its address.

    def early(self, groups: Groups, caller: CodeType) -> dict[str, list[float]]:
        """Also reads the numbers in the user's functions that `caller` has called."""
        numbers = list(filter(self._is_a_number, _variables(caller)))
        found = stats.read(groups | {"numbers": numbers})
        pairs = zip(numbers, found.pop("numbers"), strict=True)
        self._numbers = {_key(number): (number, value) for number, value in pairs}
        self._readings = {name: (list(groups[name]), values) for name, values in found.items()}
        return found

    def read(self, groups: Groups) -> dict[str, list[float]]:
        """As `stats.read`. It waits only for what has not been read early."""
        known = {name: self._known(name, group) for name, group in groups.items()}
        found = stats.read({name: groups[name] for name, own in known.items() if own is None})
        return {name: found[name] if own is None else own for name, own in known.items()}

    def _known(self, name: str, group: list[Tensor]) -> list[float] | None:
        tensors, values = self._readings.get(name, ([], []))
        if list(map(id, tensors)) == list(map(id, group)):
            return list(values)
        numbers = [self._numbers.get(_key(each)) for each in filter(self._is_a_number, group)]
        found = [number[1] for number in numbers if number]
        return found if len(found) == len(group) else None

    def _is_a_number(self, value: Any) -> bool:
        is_a_scalar = type(value) is Tensor and not value.ndim and value.layout == torch.strided
        if not (is_a_scalar and value.is_floating_point() and value.device == self.device):
            return False
        try:
            return bool(value.data_ptr())
        except RuntimeError:  # A CUDA graph has taken its memory back, or it never had any.
            return False


def _key(number: Tensor) -> tuple[Any, ...]:
    """A detached tensor has the same."""
    return number.data_ptr(), number.dtype, version(number)


def _variables(caller: CodeType) -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame and frame.f_code is not caller:
        if owner_of(frame.f_code.co_filename) == "user":
            value: Any
            for value in (
                *frame.f_locals.values(),
                *map(frame.f_globals.get, frame.f_code.co_names),
            ):
                is_short = issubclass(type(value), dict) and dict.__len__(value) <= MAX_TERMS
                yield from dict.values(value) if is_short else [value]
        frame = frame.f_back
