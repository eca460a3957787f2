"""A trainer's usual step: the passes of each batch in a window, and then one update.

A trainer may come with a window's batches one by one. Each is then computed on arrival, as a part
of the step's first attempt, and that attempt ends when the last one has come.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.data.samples import Batch
from harness.errors import is_dead_device, release_frames
from harness.loops.recorded_settings import RecordedSettings
from harness.loops.recorded_source import Window
from harness.loops.trainers.adapter import Adapter, Arrival, Piece
from harness.loops.trainers.journal import Journal
from harness.numerics.precision import LossScale
from harness.state.objects import ExtraState, finish_scaler_step
from harness.state.parts import optimized_parameters
from harness.step import stats
from harness.step.module import Conditions, OnPart
from harness.step.parallel.users_ddp import UsersDdpSync
from harness.step.passes import Pass, Passes
from harness.step.result import StepResult
from harness.tensors import nest


class WindowPasses(Passes):
    sync: UsersDdpSync

    def __init__(
        self, adapter: Adapter, journal: Journal, settings: RecordedSettings, sync: UsersDdpSync
    ) -> None:
        self.adapter = adapter
        self.journal = journal
        self.settings = settings
        self.sync = sync
        self.device = settings.random.device
        self.precision = adapter.precision
        self.loss_scale = LossScale(floor=1.0)
        self.loss_scale.lower_to(self._trainers_scale())
        self.state = {"objects": ExtraState([adapter.scaler] if adapter.scaler else [])}
        self._has_exchanged = False
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._losses: list[Tensor | None] = []  # Of each part that this attempt has computed.
        self._early_error: tuple[int, Exception] | None = None  # With its part's index.

    def run_early(self, window: Window, conditions: Conditions) -> bool:
        """One batch, before the window is full. Returns whether it is sound.

        If not, the attempt will fail. It goes on even so, for the trainer to see the other batches.
        """
        done = len(self._losses)
        try:
            with self._intercepting(conditions):
                for index in range(len(window.parts)):
                    self._compute_part(window, index, conditions, exchanges=False)
        except Exception as error:
            if is_dead_device(error):
                raise
            release_frames(error)
            self._early_error = self._early_error or (len(self._losses), error)
        else:
            if not nest.non_finite(self._losses[done:]):
                return True
            if not nest.non_finite([window.parts, stats.gradient_values(self._params())]):
                return True  # A mean over no targets is 0/0, and has no gradient.
        # Restore the buffers now, since the trainer may validate before the window is full.
        self.journal.program.savepoint.restore()
        self.journal.drop_logs()
        return False

    def run(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> list[Pass]:
        assert isinstance(batch, Window)
        if not self.journal.is_live:
            self.journal.begin_attempt()
            self.begin_attempt()
            for param in self._params():
                param.grad = None
        if self._early_error:
            on_part(self._early_error[0])
            raise self._early_error[1]
        self._has_exchanged = False
        self.adapter.prepare(batch, self._arrivals(conditions.step)[-1].position, self.sync.agree)
        self.has_a_loss_per_sample = self.adapter.weighs_tokens
        with self._intercepting(conditions):
            for index in range(len(self._losses), len(batch.parts)):
                on_part(index)
                with self._as_on_arrival(batch, index, conditions.step):
                    self._compute_part(batch, index, conditions, index == len(batch.parts) - 1)
        if self.sync.together and not self._has_exchanged:  # This rank's last batch is left out.
            self.sync.exchange_as_they_are()
        batches = len(set(batch.places))
        losses = (loss for loss in self._losses if loss is not None)
        return [Pass(loss if batches == 1 else loss / batches, {}, None) for loss in losses]

    def scale(self, conditions: Conditions) -> float:
        """Training keeps the trainer's own loss scale. A probe may ask for another."""
        return self._trainers_scale() if conditions.together else conditions.loss_scale

    def update(self, result: StepResult, conditions: Conditions) -> None:
        step, adapter, journal = conditions.step, self.adapter, self.journal
        if result.num_samples:
            arrivals = self._arrivals(step)
            journal.begin_part(len(arrivals) - 1)
            try:
                with (
                    nullcontext() if journal.is_live else adapter.at(arrivals[-1].position),
                    self._intercepting(conditions),
                    self._backing_off(step, conditions.lr_scale),
                    self.sync.stats.watching_update(step),
                ):
                    journal.attempt.update = adapter.update()
            except Exception:
                if adapter.scaler:
                    finish_scaler_step(adapter.scaler)
                raise
            result.output = journal.attempt
        result.lr = self.settings.lrs[step] * conditions.lr_scale
        self.loss_scale.lower_to(self._trainers_scale())

    def _params(self) -> list[Tensor]:
        return optimized_parameters(*self.adapter.optimizers)

    def _arrivals(self, step: int) -> list[Arrival]:
        return self.settings.records[step]["arrivals"]

    def _intercepting(self, conditions: Conditions) -> AbstractContextManager:
        return self.adapter.intercepting(self.journal, conditions.precision != self.precision)

    @contextmanager
    def _as_on_arrival(self, window: Window, index: int, step: int) -> Iterator[None]:
        if self.journal.is_live:
            yield
            return
        place, arrivals = window.places[index], self._arrivals(step)
        position, random, gaps = arrivals[min(place, len(arrivals) - 1)]
        self.journal.program.catch_up(step, gaps)
        if random and place not in window.places[:index]:
            self.settings.random.load_state_dict(random)
        with self.adapter.at(position):
            yield

    def _compute_part(
        self, window: Window, index: int, conditions: Conditions, exchanges: bool
    ) -> None:
        place = window.places[index]
        self.journal.begin_part(place)
        factor = 1.0 if conditions.together else conditions.loss_scale / self._trainers_scale()
        backward = partial(self._backward, factor=factor, exchanges=exchanges)
        is_first = place not in window.places[:index]
        piece = Piece(window.share(index), is_first, backward, window.shares is not None)
        with torch.enable_grad(), self.adapter.without_exchange():
            loss, output = self.adapter.passes(window.parts[index], piece)
        self.journal.attempt.outputs[place] = output
        self._losses.append(None if loss is None else loss.detach().float().mean())

    def _backward(
        self, loss: Tensor, own: Callable[[Tensor], Any], factor: float, exchanges: bool
    ) -> Any:
        loss = loss if factor == 1 else loss * factor
        self._has_exchanged |= exchanges
        with self.sync.exchanging(loss) if exchanges else nullcontext():
            return own(loss)

    @contextmanager
    def _backing_off(self, step: int, scale: float) -> Iterator[None]:
        """Around `optimizer.step` itself, since the trainer's hooks may set the LR just before."""
        (optimizer,) = self.adapter.optimizers

        def before(*_: Any) -> None:
            updating.close()  # A subclass's `step` may call its parent's.
            updating.enter_context(self.settings.updating(optimizer, step, scale))

        with (
            ExitStack() as updating,
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(lambda *_: updating.close()),
        ):
            yield

    def _trainers_scale(self) -> float:
        return self.adapter.scaler.get_scale() if self.adapter.scaler else 1.0
