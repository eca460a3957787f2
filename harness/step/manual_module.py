"""A host's step in which the user calls `backward` and steps the optimizers, as with `protect`."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.distributed import DistContext
from harness.step.ddp_function_module import JointFunctionModule
from harness.step.host import Host, Piece
from harness.step.journal import Journal
from harness.step.module import Conditions, OnPart
from harness.step.recorded_settings import RecordedSettings
from harness.step.result import StepResult


class ManualModule(JointFunctionModule):
    needs_result = False

    def __init__(
        self, host: Host, settings: RecordedSettings, dist: DistContext, fixed: Collection[Tensor]
    ) -> None:
        scalers = [host.scaler] if host.scaler else []
        super().__init__(host.passes, host.model, host.optimizers, settings, scalers, fixed)
        self.host = host
        if not scalers:  # With one, the gradients of an attempt in fp32 could not be compared.
            self.precision = host.precision
        self.journal = Journal(host.model, host.effects, dist)
        self.join(dist, [host.ddp] if host.ddp else [])
        self._losses: list[Tensor] = []  # That the running call has passed to `backward`.

    def go_live(self, step: int) -> None:
        self._undecided = step
        self.journal.go_live()

    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> Any:
        host, journal = self.host, self.journal
        if not journal.is_live:
            journal.begin_hidden()
        (arrival,) = self.settings.records[conditions.step]["arrivals"]
        with (
            nullcontext() if journal.is_live else host.at(arrival.position),
            host.intercepting(journal, conditions.precision != self.precision),
            torch.enable_grad(),
        ):
            return super().run_passes(batch, conditions, on_part)

    def _call(self, part: Any) -> Any:
        """Returns the losses, which such a step seldom does itself."""
        self.journal.begin_part(0)
        self._losses = []
        trainable = [(param, param.requires_grad) for param in self.refs.params]
        try:
            _, self.journal.attempt.outputs[0] = self.function(part, Piece(1, True, self._backward))
        except BaseException:  # It may have frozen the weights of its other optimizers.
            for param, was in trainable:
                param.requires_grad_(was)
            raise
        if len(self._losses) == 1:
            return {"loss": self._losses[0]}
        return {f"loss {number}": loss for number, loss in enumerate(self._losses, 1)}

    def _backward(self, loss: Tensor, own: Callable[[Tensor], Any]) -> Any:
        self._losses.append(loss.detach().float().mean())
        ddp = self.host.ddp
        exchanges = ddp and ddp.require_backward_grad_sync  # Not in the user's own `no_sync`.
        exchanging = self.sync.exchanging(loss) if exchanges else nullcontext()
        with exchanging, self.host.without_exchange():
            return own(loss)

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        result = super()._measure(batch, conditions, on_part)
        result.output = None
        return result

    def _undo(self) -> None:
        self.journal.is_live = False
        super()._undo()

    def _update(self, result: StepResult, conditions: Conditions) -> None:
        super()._update(result, conditions)
        number = self.journal.commit(conditions.step)
        result.output = number if result.samples else None
