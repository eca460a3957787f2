"""What a user's step function changes besides modules and optimizers, as parts of the registry."""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.state.parts import can_fill, gradients_of
from harness.state.stash import Stash, stash, unstash
from harness.tensors import nest


def version(tensor: Tensor) -> int:
    """Autograd's count of the in-place writes to a tensor and to its views."""
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode, and cannot be written to outside it.
        return 0


def versions(tensors: list[Tensor | None]) -> list[int | None]:
    try:
        return list(map(getattr, tensors, repeat("_version"), repeat(None)))
    except RuntimeError:
        return [None if tensor is None else version(tensor) for tensor in tensors]


def finish_scaler_step(scaler: torch.amp.GradScaler) -> None:
    """After an abandoned step, `unscale_` and `step` would raise until `update` is called."""
    with suppress(AssertionError):  # The scaler has not been used yet.
        scaler.update(scaler.get_scale())


class ExtraState:
    """Schedulers, scalers, tensors and anything else with a `state_dict`.

    It can tell which have changed since `mark`, without having copied their tensors.
    """

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.objects = objects
        self.unwatched: set[int] = set()  # By their places in `objects`. They never seem to change.
        self.mark()

    def state_dict(self) -> list[Stash]:
        return [stash(_state_of(each)) for each in self.objects]

    def load_state_dict(self, states: Sequence[Stash | None]) -> None:
        for each, state in zip(self.objects, states, strict=True):
            if state and isinstance(each, Tensor):
                each.detach().copy_(state["values"])
            elif state:
                each.load_state_dict(unstash(state))
        self.mark()

    def leave_out(self, is_watched_elsewhere: Callable[[Tensor], bool]) -> None:
        """Stop watching the objects that hold such a tensor."""
        for place, each in enumerate(self.objects):
            if any(is_watched_elsewhere(tensor) for _, tensor in nest.tensors(_state_of(each))):
                self.unwatched.add(place)
        self.mark()

    def mark(self) -> None:
        pairs = enumerate(self.objects)
        self._marks = [[] if place in self.unwatched else _leaves(each) for place, each in pairs]

    def changes(self) -> list[Stash | None]:
        """The state of each object that has changed since `mark`, and None for the others."""
        before = self._marks
        self.mark()
        return [
            None if len(old) == len(new) and all(map(_same, old, new)) else stash(_state_of(each))
            for each, old, new in zip(self.objects, before, self._marks, strict=True)
        ]


def _state_of(each: Any) -> Any:
    return each if isinstance(each, Tensor) else each.state_dict()


def tensors_of_a_scaler(each: Any) -> list[Tensor]:
    """A `GradScaler`'s tensors on a device. Reading its `state_dict` instead would force a sync."""
    own = vars(each).values() if isinstance(each, torch.amp.GradScaler) else ()
    return [value for value in own if isinstance(value, Tensor) and not value.is_cpu]


def _leaves(each: Any) -> list[tuple[Any, int]]:
    """Each value in an object's state, with its version if it is a tensor."""
    values = tensors_of_a_scaler(each) or nest.leaves(
        _state_of(each), lambda value: not isinstance(value, (dict, list, tuple))
    )
    return [
        (v.detach() if v.requires_grad else v, version(v))
        if isinstance(v, Tensor)
        else (copy.copy(v), 0)
        for v in values
    ]


def _same(old: tuple[Any, int], new: tuple[Any, int]) -> bool:
    (was, was_version), (now, now_version) = old, new
    if was is now or type(was) is not type(now):
        return was is now and was_version == now_version
    if isinstance(was, Tensor):  # `state_dict` may return the live tensor, or a clone.
        return was_version == now_version if was.is_set_to(now) else torch.equal(was, now)
    return np.array_equal(was, now) if isinstance(was, np.ndarray) else was == now


class Gradients:
    """The gradients, which are state when the user's step accumulates them over several calls."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self._versions: list[int | None] = []
        self._marked: list[weakref.ref[Any]] = []  # Of the parameters that have a version.

    def state_dict(self) -> list[Tensor | None]:
        return gradients_of(self.params)

    def load_state_dict(self, grads: list[Tensor | None]) -> None:
        for param, grad in zip(self.params, grads, strict=True):
            if param.grad is not None and grad is not None and can_fill(param.grad, grad):
                param.grad.detach().copy_(grad)
            else:
                param.grad = None if grad is None else grad.to(param.device, copy=True)

    def mark(self) -> None:
        # Weak references: `zero_grad` must still be able to free the memory.
        grads = self.state_dict()
        self._versions = versions(grads)
        self._marked = list(map(weakref.ref, compress(grads, map(is_not, grads, repeat(None)))))

    def undo(self) -> bool:
        """Drop the gradients made since `mark`. False if an earlier one has been added to."""
        exact, marked = True, iter(self._marked)
        for param, then in zip(self.params, self._versions, strict=True):
            if then is None or next(marked)() is not param.grad or param.grad is None:
                param.grad = None
            else:
                exact &= version(param.grad) == then
        return exact
