"""Undo a forward pass without a snapshot, by copying only what it can change."""

from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain, starmap
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor, nn

from harness.devices.private_names import foreach
from harness.state.parts import can_fill
from harness.tensors import nest
from harness.tensors.sharding import is_sharded

_form = attrgetter("shape", "dtype", "device")


def _are_as_before(buffers: list[Any], seen: list[Any], forms: list[Any]) -> bool:
    if len(buffers) != len(seen) or not all(map(is_, buffers, seen)):
        return False
    return forms == list(map(_form, filter(partial(is_not, None), buffers)))


class Savepoint:
    """It holds the buffers, and the weights that a forward pass has been seen to write to."""

    def __init__(self, model: nn.Module, fixed: Collection[Tensor] = ()) -> None:
        # A forward pass gets copies of sharded weights, so it cannot write to them.
        self._params = [w for w in model.parameters() if w not in fixed and not is_sharded(w)]
        self._modules = list(model.modules())
        self._written: set[Tensor] = set()  # Such as a momentum teacher's weights.
        self._buffers: list[tuple[nn.Module, str, Any, Any]] = []
        self._fills: list[tuple[list[Tensor], ...]] = []  # Copies and their buffers, by type.
        self._seen: list[Any] = []
        self._forms: list[Any] = []
        self._weights: dict[Tensor, Tensor] = {}
        self._watched: list[tuple[Tensor, Tensor]] = []

    def hold(self, weights: Iterable[Tensor]) -> None:
        """From now on, for a step that updates them by itself."""
        self._written.update(weights)

    def take(self, watch: bool, others: Iterable[Tensor] = ()) -> None:
        """Copy the buffers, the weights that are known to be written to, and the `others`.

        With `watch`, also copy all remaining weights to the host, for `finds_new_writes`.
        """
        with torch.no_grad():
            self._copy_the_buffers()
            self._weights = {weight: weight.clone() for weight in (*self._written, *others)}
        rest = [p for p in self._params if p not in self._written] if watch else []
        self._watched = [(weight, nest.host_copy(weight)) for weight in rest]

    def _copy_the_buffers(self) -> None:
        """If the buffers are the same tensors, refill the last copies in one call per dtype."""
        holders = list(map(attrgetter("_buffers"), self._modules))
        buffers = list(chain.from_iterable(map(dict.values, holders))) if self._fills else []
        if self._fills and _are_as_before(buffers, self._seen, self._forms):
            for copies, originals in self._fills:
                foreach("copy_", copies, originals)
            return
        self._fills = []
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.clone())
            for module in self._modules
            for name, buffer in module._buffers.items()
        ]
        pairs = [(copy, buffer) for *_, buffer, copy in self._buffers if buffer is not None]
        if all(type(each) is dict for each in holders) and all(starmap(can_fill, pairs)):
            by_type: dict[Any, list[Any]] = {}
            for pair in pairs:
                by_type.setdefault(_form(pair[1])[1:], []).append(pair)
            self._fills = [tuple(map(list, zip(*own, strict=True))) for own in by_type.values()]
            self._seen = [buffer for *_, buffer, _ in self._buffers]
            self._forms = [_form(buffer) for _, buffer in pairs]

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
