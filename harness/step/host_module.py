"""A host's usual step: the passes of each batch in a window, and then one update.

A host may come with a window's batches one by one. Each is then computed on arrival, as a part
of the step's first attempt, and that attempt ends when the last one has come.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness import nest
from harness.data.samples import Batch
from harness.data.window_source import Window
from harness.distributed import DistContext
from harness.errors import is_dead_device, release_frames
from harness.state.objects import ExtraState, finish_scaler_step
from harness.state.parts import optimized_parameters
from harness.step import stats
from harness.step.host import Arrival, Host, Piece
from harness.step.journal import Journal
from harness.step.module import Conditions, OnPart, TrainModule
from harness.step.parallel.users_ddp import UsersDdpSync
from harness.step.recorded_settings import RecordedSettings
from harness.step.result import StepResult
from harness.step.symptoms import check_gradients, check_loss


class HostModule(TrainModule):
    settings: RecordedSettings
    sync: UsersDdpSync

    def __init__(
        self, host: Host, settings: RecordedSettings, dist: DistContext, fixed: Collection[Tensor]
    ) -> None:
        super().__init__(host.model, host.optimizers, settings, fixed=fixed)
        self.host, self.device, self.precision = host, settings.random.device, host.precision
        self.journal = Journal(host.model, host.effects, dist)
        self.sync = UsersDdpSync(self.stats, dist, [host.ddp] if host.ddp else [])
        self.state.register(objects=ExtraState([host.scaler] if host.scaler else []))
        self.loss_scale.lower_to(self._host_scale())
        self._losses: list[Tensor | None] = []  # Of each part that this attempt has computed.
        self._early_error: tuple[int, Exception] | None = None  # With its part's index.
        self._variances: list[Tensor] = []  # At the start of the attempt.
        self._has_exchanged = False
        self._harmless_steps: set[int] = set()  # Kept in spite of a non-finite loss.

    def warnings(self) -> list[str | None]:
        if not (steps := self._harmless_steps):
            return []
        return [
            f"In {len(steps)} of {self.state.step} steps, first in step {min(steps)}, a batch had "
            "a NaN or infinite loss, as when all its targets are ignored. The gradients were "
            "finite, so those steps were kept."
        ]

    def split_notes(self) -> list[str]:
        notes = self._notes_on_statistics()
        return notes + ([] if self.host.weighs_tokens else super().split_notes())

    def go_live(self, step: int) -> None:
        """The host's first batch of this step has come."""
        self._begin(step)
        self.journal.go_live()
        self._losses, self._early_error = [], None

    def compute_early(self, window: Window, conditions: Conditions) -> bool:
        """One batch, before the window is full. Returns whether it is sound.

        If not, the attempt will fail. It goes on even so, for the host to see the other batches.
        """
        done, error = len(self._losses), None
        try:
            with self.host.intercepting(self.journal, conditions.precision != self.precision):
                for index in range(len(window.parts)):
                    self._compute_part(window, index, conditions, exchanges=False)
        except Exception as raised:
            if is_dead_device(error := raised):
                raise
            release_frames(error)
            self._early_error = self._early_error or (len(self._losses), error)
        if error or (nest.non_finite(self._losses[done:]) and not self._is_harmless(window)):
            self.savepoint.restore()  # The host may validate before the window is full.
            self.journal.drop_logs()
            return False
        return True

    def run_passes(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> None:
        assert isinstance(batch, Window)
        if not self.journal.is_live:
            self.journal.begin_hidden()
            self._zero_grad()
            self._losses, self._early_error = [], None
        if self._early_error:
            on_part(self._early_error[0])
            raise self._early_error[1]
        arrivals, self._has_exchanged = self._arrivals(conditions.step), False
        self.host.prepare(batch, arrivals[-1].position, self.sync.agree)
        with self.host.intercepting(self.journal, conditions.precision != self.precision):
            for index in range(len(self._losses), len(batch.parts)):
                on_part(index)
                with self._as_on_arrival(batch, index, arrivals):
                    self._compute_part(batch, index, conditions, index == len(batch.parts) - 1)
        if self.sync.together and not self._has_exchanged:  # This rank's last batch is left out.
            self.sync.exchange_as_they_are()

    def _begin(self, step: int) -> None:
        if not self.journal.is_live:
            super()._begin(step)
            self._variances = self.stats.variance_norms()

    def _arrivals(self, step: int) -> list[Arrival]:
        return self.settings.records[step]["arrivals"]

    @contextmanager
    def _as_on_arrival(self, window: Window, index: int, arrivals: list[Arrival]) -> Iterator[None]:
        if self.journal.is_live:
            yield
            return
        place = window.places[index]
        position, random = arrivals[min(place, len(arrivals) - 1)]
        if random and place not in window.places[:index]:
            self.settings.random.load_state_dict(random)
        with self.host.at(position):
            yield

    def _compute_part(
        self, window: Window, index: int, conditions: Conditions, exchanges: bool
    ) -> None:
        place, share = window.places[index], window.share(index)
        self.journal.begin_part(place)
        # Training keeps the host's own loss scale. A probe may ask for another.
        factor = 1.0 if conditions.together else conditions.loss_scale / self._host_scale()
        backward = partial(self._backward, factor=factor, exchanges=exchanges)
        piece = Piece(share, place not in window.places[:index], backward)
        with torch.enable_grad(), self.host.without_exchange():
            loss, self.journal.attempt.outputs[place] = self.host.passes(window.parts[index], piece)
        self._losses.append(None if loss is None else loss.detach().float().mean())

    def _backward(
        self, loss: Tensor, own: Callable[[Tensor], Any], factor: float, exchanges: bool
    ) -> Any:
        loss = loss if factor == 1 else loss * factor
        self._has_exchanged |= exchanges
        with self.sync.exchanging(loss) if exchanges else nullcontext():
            return own(loss)

    def _measure(self, batch: Batch, conditions: Conditions, on_part: OnPart) -> StepResult:
        assert isinstance(batch, Window)
        step, params = conditions.step, optimized_parameters(*self.optimizers)
        with self.sync.attempt(conditions.together):
            with self.stats.observing(step, self._variances) as measured:
                self.run_passes(batch, conditions, on_part)
            losses = [loss for loss in self._losses if loss is not None]
            norms = stats.norms(stats.gradient_values(params))
            readings = stats.read(measured | {"loss": losses, "gradients": norms})
            values = readings.pop("loss")
            loss = sum(values) / max(1, len(set(batch.places)))
            # With no gradient at all, the step has nothing to learn from, and is a bad batch.
            if not math.isfinite(loss) and any(readings["gradients"]) and self._is_harmless(batch):
                values = list(filter(math.isfinite, values))
                loss = sum(values) / max(1, len(values))
                self._harmless_steps.update([step] * conditions.together)
            if symptom := check_loss(step, loss):
                self.sync.fail()
            self.sync.agree()
        scale = self._host_scale() if conditions.together else conditions.loss_scale
        norm = math.hypot(*readings["gradients"]) / scale
        # Once a lower scale is known to fit, the host's scaler skips the update as it always would.
        if not (self.precision == conditions.precision == "fp16" and conditions.loss_scale < scale):
            symptom = symptom or check_gradients(step, norm, params)
        loss = loss if values else math.nan
        return StepResult(
            step, symptom, loss=loss, grad_norm=norm, loss_scale=scale, readings=readings
        )

    def _is_harmless(self, window: Window) -> bool:
        """Whether only the loss is not finite. A mean over no targets is 0/0, with no gradient."""
        gradients = stats.gradient_values(optimized_parameters(*self.optimizers))
        return not nest.non_finite([window.parts, gradients])

    def _undo(self) -> None:
        self.journal.is_live, self._early_error = False, None
        self.savepoint.restore()
        self._zero_grad()

    def _update(self, result: StepResult, conditions: Conditions) -> None:
        step, host, journal = conditions.step, self.host, self.journal
        try:
            if result.samples:
                position = self._arrivals(step)[-1].position
                journal.begin_part(len(self._arrivals(step)) - 1)
                with (
                    nullcontext() if journal.is_live else host.at(position),
                    host.intercepting(journal, conditions.precision != self.precision),
                    self._backing_off(step, conditions.lr_scale),
                    self.stats.watching_update(step),
                ):
                    journal.attempt.update = host.update()
            else:
                self._zero_grad()
        except Exception:
            journal.is_live = False
            if host.scaler:
                finish_scaler_step(host.scaler)
            raise
        number = journal.commit(step)
        result.output = number if result.samples else None
        result.lr = self.settings.lrs[step] * conditions.lr_scale
        self.loss_scale.lower_to(self._host_scale())

    @contextmanager
    def _backing_off(self, step: int, scale: float) -> Iterator[None]:
        """Around `optimizer.step` itself, since the host's hooks may set the LR just before."""
        (optimizer,) = self.optimizers

        def before(*_: Any) -> None:
            updating.close()  # A subclass's `step` may call its parent's.
            updating.enter_context(self.settings.updating(optimizer, step, scale))

        with (
            ExitStack() as updating,
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(lambda *_: updating.close()),
        ):
            yield

    def _host_scale(self) -> float:
        return self.host.scaler.get_scale() if self.host.scaler else 1.0

    def _zero_grad(self) -> None:
        for param in optimized_parameters(*self.optimizers):
            param.grad = None
