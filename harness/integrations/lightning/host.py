"""How Lightning computes a batch and updates the weights, in the core's terms."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.integrations.lightning.effects import ModuleEffects
from harness.step.host import Host, Piece
from harness.step.journal import Attempt, Journal
from harness.step.shadowing import shadowed

# The callbacks' hooks that run inside a step.
HOOKS = "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
PRECISIONS = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


class Position(NamedTuple):
    counters: list[dict[str, Any]]
    accumulate_grad_batches: int
    kwargs: dict[str, Any]  # Of `training_step`, apart from the batch.
    batch_idx: int


class LightningHost(Host):
    """With automatic optimisation."""

    interleaves = True

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.epoch_loop = trainer, trainer.fit_loop.epoch_loop
        self.model = self.module = trainer.lightning_module
        self.optimizers = list(trainer.optimizers)
        self.effects = ModuleEffects(self.module)
        self.precision = PRECISIONS.get(str(trainer.precision), "fp32")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            self.ddp = trainer.strategy.model
        self.kwargs: dict[str, Any] = {}
        self.batch_idx = 0
        batches, updates = self.epoch_loop.batch_progress, self._updates()
        epochs = trainer.fit_loop.epoch_progress
        self._counters = [
            batches,
            *(c for p in (epochs, batches, updates) for c in (p.total, p.current)),
        ]
        self._hooks = [
            (callback, hook)
            for callback in trainer.callbacks
            for hook in HOOKS
            if getattr(getattr(callback, hook), "__func__", None) is not getattr(pl.Callback, hook)
        ]
        self._last: tuple[Any, Piece] | None = None  # The batch that was computed last.
        self._loss: Tensor | None = None

    def network(self) -> nn.Module:
        """A `training_step` often passes its own module by, and calls the network inside it."""
        inner = [
            each for each in self.module.children() if next(each.parameters(), None) is not None
        ]
        return inner[0] if len(inner) == 1 else self.module

    def position(self) -> Position:
        counters = [dict(vars(each)) for each in self._counters]
        return Position(counters, self.trainer.accumulate_grad_batches, self.kwargs, self.batch_idx)

    def move_to(self, position: Position) -> None:
        counters, self.trainer.accumulate_grad_batches, self.kwargs, self.batch_idx = position
        for counter, values in zip(self._counters, counters, strict=True):
            vars(counter).update(values)

    def count(self, attempt: Attempt | None) -> None:
        self._count_updates(1)

    @contextmanager
    def training(self) -> Iterator[None]:
        with shadowed(self.trainer.state, stage=RunningStage.TRAINING), torch.inference_mode(False):
            yield

    @contextmanager
    def intercepting(self, journal: Journal, in_fp32: bool) -> Iterator[None]:
        trainer, results = self.trainer, self.trainer.fit_loop.epoch_loop._results
        with ExitStack() as stack:
            stack.enter_context(shadowed(results, log=journal.log(results.log)))
            for logger in trainer.loggers:
                stack.enter_context(shadowed(logger, log_metrics=journal.log(logger.log_metrics)))
            for callback, hook in self._hooks:
                once = journal.callback((id(callback), hook), self._named(callback, hook))
                stack.enter_context(shadowed(callback, **{hook: once}))
            if not journal.is_live:
                stack.enter_context(shadowed(trainer, profiler=PassThroughProfiler()))
            if in_fp32:
                stack.enter_context(shadowed(trainer.precision_plugin, forward_context=nullcontext))
            yield

    def passes(self, batch: Any, piece: Piece) -> tuple[Tensor | None, Any]:
        loop, (optimizer,) = self.epoch_loop.automatic_optimization, self.optimizers
        self._last = batch, piece
        result = loop._training_step({"batch": batch} | self.kwargs)
        if piece.is_first and (zero_grad := loop._make_zero_grad_fn(self.batch_idx, optimizer)):
            zero_grad()
        self._loss = result.loss
        if result.closure_loss is None:
            return None, {}
        loss = result.closure_loss if piece.share == 1 else result.closure_loss * piece.share
        if backward := loop._make_backward_fn(optimizer):  # None while SWA updates BatchNorm.
            piece.backward(loss, backward)
        return loss.detach() * self.trainer.accumulate_grad_batches, result.asdict()

    def update(self) -> None:
        """Lightning expects the passes to run inside `optimizer.step`. They are done already."""
        last, self._last, losses = self._last, None, [self._loss if self._last else torch.zeros(())]

        def closure() -> Tensor | None:
            if not losses and last:  # An optimizer such as SAM wants them a second time.
                with torch.enable_grad():
                    self.passes(*last)
                return self._loss
            return losses.pop()

        self.epoch_loop.automatic_optimization._optimizer_step(self.batch_idx, closure)

    def report(self, values: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=self.epoch_loop._batches_that_stepped)

    def transfer(self, batch: Any) -> Any:
        """What Lightning does to a batch between the loader and the step."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        return self.trainer.strategy.batch_to_device(self.module._on_before_batch_transfer(batch))

    def _updates(self) -> Any:
        return self.epoch_loop.automatic_optimization.optim_progress.optimizer.step

    def _count_updates(self, updates: int) -> None:
        for _ in range(updates):
            self._updates().increment_ready()
            self._updates().increment_completed()

    def _named(self, callback: pl.Callback, hook: str) -> Callable[..., Any]:
        """`self.log` has to know which hook calls it, also when that is called late."""
        function = getattr(callback, hook)

        def named(*args: Any, **kwargs: Any) -> Any:
            with shadowed(self.module, _current_fx_name=hook):
                return function(*args, **kwargs)

        return named


class ManualHost(LightningHost):
    """With manual optimisation: `passes` is the user's whole step."""

    is_manual = True
    _usual_updates = 1  # Of a step. `max_steps` counts them, so one that is passed over must too.

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._run = self.epoch_loop.manual_optimization.run

    def stepped_objects(self) -> list[Any]:
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return schedulers + ([self.scaler] if self.scaler else [])

    def passes(self, batch: Any, piece: Piece) -> tuple[Tensor | None, Any]:
        strategy, own = self.trainer.strategy, self.trainer.strategy.backward
        before = self.trainer.global_step

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            return piece.backward(loss, lambda loss: own(loss, *args, **kwargs))

        try:
            with shadowed(strategy, backward=backward):
                output = self._run({"batch": batch} | self.kwargs)
        except BaseException:
            with suppress(ValueError):  # A profiler refuses to start an action that is still open.
                self.trainer.profiler.stop("optimizer_step")
            raise
        self._usual_updates = self.trainer.global_step - before
        return None, (output, self._usual_updates)

    def count(self, attempt: Attempt | None) -> None:
        self._count_updates(attempt.outputs[0][1] if attempt else self._usual_updates)

    def _updates(self) -> Any:
        return self.epoch_loop.manual_optimization.optim_step_progress
