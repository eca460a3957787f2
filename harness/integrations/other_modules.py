"""Modules that a guard's loss function uses besides the model, such as a momentum teacher."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from harness.integrations.reachable import fingerprint, reachable
from harness.recipe import Loss
from harness.state.parts import has_lazy_layers

WATCHED_CALLS = 10


class OtherModules:
    """A part of the registry that holds what the loss function writes to in its first calls.

    The rest is frozen, or is the loop's to update. A replay would not redo that, so it stays.
    """

    def __init__(self, loss_fn: Callable[[Any, Any], Loss], model: nn.Module) -> None:
        self.loss_fn = loss_fn
        self.written: set[str] = set()
        self._calls = 0
        own = {*model.parameters(), *model.buffers()}
        found = [
            each for each in reachable({"loss": loss_fn}).values() if isinstance(each, nn.Module)
        ]
        self.modules = nn.ModuleList(
            each
            for each in dict.fromkeys(found)
            if {*each.parameters(), *each.buffers()} - own and not has_lazy_layers(each)
        )

    def watched_loss(self) -> Callable[[Any, Any], Loss]:
        return update_wrapper(partial(self._watch), self.loss_fn, updated=())

    def _watch(self, model: nn.Module, batch: Any) -> Loss:
        self._calls += 1
        if self._calls > WATCHED_CALLS:
            return self.loss_fn(model, batch)
        before = self._fingerprints()
        try:
            return self.loss_fn(model, batch)
        finally:
            self.written |= {n for n, now in self._fingerprints().items() if now != before.get(n)}

    def state_dict(self) -> dict[str, Any]:
        tensors, undecided = self.modules.state_dict(), self._calls < WATCHED_CALLS
        kept = {name: t for name, t in tensors.items() if undecided or name in self.written}
        return {"written": self.written, "tensors": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written |= state["written"]
        written = {name: t for name, t in state["tensors"].items() if name in self.written}
        self.modules.load_state_dict(written, strict=False)

    def _fingerprints(self) -> dict[str, Any]:
        tensors = [*self.modules.named_parameters(), *self.modules.named_buffers()]
        return {name: fingerprint(tensor, scalars=True) for name, tensor in tensors}
