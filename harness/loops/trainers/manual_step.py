"""A trainer's step in which the user calls `backward` and steps the optimizers."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.loops.recorded_settings import RecordedSettings
from harness.loops.trainers.adapter import Adapter, Piece
from harness.loops.trainers.journal import Attempt, Journal
from harness.state.parts import all_parameters
from harness.step.function_module import StepFunction
from harness.step.module import Conditions
from harness.step.parallel.users_ddp import UsersDdpSync


class ManualStep(StepFunction):
    def __init__(
        self, adapter: Adapter, journal: Journal, settings: RecordedSettings, sync: UsersDdpSync
    ) -> None:
        self.adapter = adapter
        self.journal = journal
        self.settings = settings
        self.sync = sync
        self.objects = settings.objects
        self.scalers = [adapter.scaler] if adapter.scaler else []
        if not self.scalers:
            # With a loss scaler, the gradients of an attempt in fp32 could not be compared.
            self.precision = adapter.precision
        self._params = all_parameters(adapter.model, adapter.optimizers)
        self._losses: list[Tensor] = []  # That the running call has passed to `backward`.

    def __call__(self, batch: Any, conditions: Conditions) -> dict[str, Tensor]:
        """Returns the losses, which such a step seldom does itself."""
        adapter, journal = self.adapter, self.journal
        if not journal.is_live:
            journal.begin_attempt()
        journal.begin_part(0)
        (arrival,) = self.settings.records[conditions.step]["arrivals"]
        self._losses = []
        trainable = [(param, param.requires_grad) for param in self._params]
        try:
            with (
                nullcontext() if journal.is_live else adapter.at(arrival.position),
                adapter.intercepting(journal, conditions.precision != self.precision),
                torch.enable_grad(),
            ):
                _, output = adapter.passes(batch, Piece(1, True, self._backward))
        except BaseException:  # It may have frozen the weights of its other optimizers.
            for param, was in trainable:
                param.requires_grad_(was)
            raise
        journal.attempt.outputs[0] = output
        if len(self._losses) == 1:
            return {"loss": self._losses[0]}
        return {f"loss {number}": loss for number, loss in enumerate(self._losses, 1)}

    def committed(self, output: Any) -> Attempt:
        return self.journal.attempt

    def _backward(self, loss: Tensor, own: Callable[[Tensor], Any]) -> Any:
        self._losses.append(loss.detach().float().mean())
        ddp = self.adapter.ddp
        exchanges = ddp and ddp.require_backward_grad_sync  # Not in the user's own `no_sync`.
        exchanging = self.sync.exchanging(loss) if exchanges else nullcontext()
        with exchanging, self.adapter.without_exchange():
            return own(loss)
