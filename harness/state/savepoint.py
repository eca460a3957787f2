"""Undo a forward pass without a snapshot, by copying only what it can change."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from harness.state.parts import can_fill
from harness.tensors import nest
from harness.tensors.sharding import is_sharded


class Savepoint:
    """It holds the buffers, and the weights that a forward pass has been seen to write to."""

    def __init__(self, model: nn.Module, fixed: Collection[Tensor] = ()) -> None:
        # A forward pass gets copies of sharded weights, so it cannot write to them.
        self._params = [w for w in model.parameters() if w not in fixed and not is_sharded(w)]
        self._modules = list(model.modules())
        self._written: set[Tensor] = set()  # Such as a momentum teacher's weights.
        self._buffers: list[tuple[nn.Module, str, Any, Any]] = []
        self._weights: dict[Tensor, Tensor] = {}
        self._watched: list[tuple[Tensor, Tensor]] = []

    def hold(self, weights: Iterable[Tensor]) -> None:
        """From now on, for a step that updates them by itself."""
        self._written.update(weights)

    def take(self, watch: bool, others: Iterable[Tensor] = ()) -> None:
        """Of the `others` too. With `watch`, also copy all weights, for `finds_new_writes`."""
        with torch.no_grad():
            self._buffers = [
                (module, name, buffer, None if buffer is None else buffer.clone())
                for module in self._modules
                for name, buffer in module._buffers.items()
            ]
            self._weights = {weight: weight.clone() for weight in (*self._written, *others)}
        rest = [p for p in self._params if p not in self._written] if watch else []
        self._watched = [(weight, nest.host_copy(weight)) for weight in rest]

    def finds_new_writes(self) -> bool:
        """Whether a watched weight has changed. From now on, each savepoint holds it.

        Values are compared because a write through `.data` leaves no other sign.
        """
        watched, self._watched = self._watched, []
        changed = [weight for weight, old in watched if not torch.equal(weight.cpu(), old)]
        written = {weight for weight in changed if not nest.non_finite(weight)}  # NaN is a fault.
        self._written |= written
        return bool(written)

    def restore(self) -> None:
        for module, name, buffer, values in self._buffers:
            if can_fill(buffer, values):
                buffer.data.copy_(values)
            elif buffer is not None:
                buffer.data = values.clone()
            module._buffers[name] = buffer  # The module may have replaced it.
        for weight, values in self._weights.items():
            with torch.inference_mode(weight.is_inference()):
                weight.detach().copy_(values)
