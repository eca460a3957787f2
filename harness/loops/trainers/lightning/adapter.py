"""How Lightning computes a batch and updates the weights."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from harness.checks.course import Course
from harness.loops.trainers.adapter import Adapter, Piece, overrides
from harness.loops.trainers.journal import Attempt, Journal
from harness.loops.trainers.lightning import package
from harness.process.shadowing import shadowed
from harness.state.found.walk import Found
from harness.state.objects import version
from harness.tensors import nest

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = import_module(package)

# The callbacks' hooks that run inside a step.
HOOKS = "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
BATCH_HOOK = "on_train_batch_start"
DATA = {"datamodule", "train_dataloader"}  # What a step may reach through its trainer.
PRECISIONS = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


class Position(NamedTuple):
    counters: list[dict[str, Any]]
    accumulate_grad_batches: int
    kwargs: dict[str, Any]  # Of `training_step`, apart from the batch.
    batch_idx: int
    metrics: dict[str, Any]  # `trainer.callback_metrics`, which a step may read.


class LightningAdapter(Adapter):
    """With automatic optimisation."""

    entry = "integrations.lightning.Trainer"
    interleaves = True
    changes_batches = True

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.epoch_loop = trainer.fit_loop.epoch_loop
        self.model = self.module = trainer.lightning_module
        self.optimizers = list(trainer.optimizers)
        self.quiet = bool(trainer.barebones)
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
            if overrides(callback, pl.Callback, hook)
        ]
        self._batch_hooks = [c for c in trainer.callbacks if overrides(c, pl.Callback, BATCH_HOOK)]
        if overrides(self.module, pl.LightningModule, BATCH_HOOK):
            self._batch_hooks.append(self.module)
        self._editors: set[int] = set()  # The ids of those that have changed a batch in place.
        self._last: tuple[Any, Piece] | None = None  # The batch that was computed last.
        self._loss: Tensor | None = None

    def arguments(self) -> dict[str, Any]:
        """Lightning keeps no list of them, but has an attribute for most."""
        trainer, names = self.trainer, inspect.signature(pl.Trainer.__init__).parameters
        values = {name: getattr(trainer, name) for name in names if hasattr(trainer, name)}
        values |= {"devices": trainer.num_devices}
        batch_size = getattr(trainer.train_dataloader, "batch_size", None)
        return {"trainer": values, "batch_size": batch_size, "hparams": dict(self.module.hparams)}

    def roots(self) -> list[Found]:
        roots = [Found("self", self.module)]
        methods = filter(inspect.isfunction, vars(type(self.module)).values())
        for name in {name for method in methods for name in method.__code__.co_names} & DATA:
            value = getattr(self.trainer, name)
            data = value.dataset if isinstance(value, DataLoader) else value
            roots.append(Found(f"self.trainer.{name}", data))
        return roots

    def callbacks(self) -> list[Any]:
        return self.trainer.callbacks

    def step_hooks(self) -> list[tuple[Any, str]]:
        return self._hooks

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.trainer.lr_scheduler_configs]

    def data_sets(self) -> tuple[Any, Any] | None:
        train, valid = self.trainer.train_dataloader, self.trainer.val_dataloaders
        if not (isinstance(train, DataLoader) and isinstance(valid, DataLoader)):
            return None
        # Other samplers may split one data set between the two.
        samplers = (getattr(each.batch_sampler, "sampler", None) for each in (train, valid))
        is_whole = all(type(each) in (RandomSampler, SequentialSampler) for each in samplers)
        return (train.dataset, valid.dataset) if is_whole else None

    def tell(self, course: Course) -> None:
        stock = (c for c in self.trainer.callbacks if isinstance(c, pl.callbacks.ModelCheckpoint))
        savers = {saver.monitor: saver for saver in stock if saver.monitor}
        course.chosen = {metric: saver.mode for metric, saver in savers.items()}
        paths = {metric: saver.best_model_path for metric, saver in savers.items()}
        course.checkpoint_of = lambda step, metric: paths.get(metric)

    @property
    def _metrics(self) -> dict[str, Any]:
        return self.trainer._logger_connector._callback_metrics

    def network(self) -> nn.Module:
        """A `training_step` often passes its own module by, and calls the network inside it."""
        inner = [
            each for each in self.module.children() if next(each.parameters(), None) is not None
        ]
        return inner[0] if len(inner) == 1 else self.module

    def position(self) -> Position:
        counters = [dict(vars(each)) for each in self._counters]
        accumulate = self.trainer.accumulate_grad_batches
        return Position(counters, accumulate, self.kwargs, self.batch_idx, dict(self._metrics))

    def move_to(self, position: Position) -> None:
        self.trainer.accumulate_grad_batches = position.accumulate_grad_batches
        self.kwargs = position.kwargs
        self.batch_idx = position.batch_idx
        self._metrics.clear()
        self._metrics.update(position.metrics)
        for counter, values in zip(self._counters, position.counters, strict=True):
            vars(counter).update(values)

    def count(self, attempt: Attempt | None) -> None:
        self._count_updates(1)

    @contextmanager
    def training(self) -> Iterator[None]:
        with (
            shadowed(self.trainer.state, stage=pl.trainer.states.RunningStage.TRAINING),
            torch.inference_mode(False),
        ):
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
                stack.enter_context(shadowed(trainer, profiler=pl.profilers.PassThroughProfiler()))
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
        """Step the optimizer, with a closure that returns the loss that is already computed.

        Lightning expects the forward and backward passes to run inside `optimizer.step`.
        """
        last, self._last, losses = self._last, None, [self._loss if self._last else torch.zeros(())]

        def closure() -> Tensor | None:
            if not losses and last:  # An optimizer such as SAM wants them a second time.
                with torch.enable_grad():
                    self.passes(*last)
                return self._loss
            return losses.pop()

        self.epoch_loop.automatic_optimization._optimizer_step(self.batch_idx, closure)

    def save(self, folder: Path) -> None:
        self.trainer.save_checkpoint(folder / "before-the-limit.ckpt")

    def report(self, values: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=self.epoch_loop._batches_that_stepped)

    def rebuild(self, batch: Any) -> Any:
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.strategy.batch_to_device(self.module._on_before_batch_transfer(batch))
        with shadowed(self.epoch_loop._results, log=lambda *args, **kwargs: None):
            for owner in (each for each in self._batch_hooks if id(each) in self._editors):
                others = () if owner is self.module else (trainer, self.module)
                self._named(owner, BATCH_HOOK)(*others, batch, self.batch_idx)
        return batch

    @contextmanager
    def watching_batch_hooks(self) -> Iterator[None]:
        """A hook that changes a batch in place has to change one that is rebuilt, too."""

        def watched(owner: Any, hook: Callable[..., Any], *arguments: Any) -> Any:
            before = _marks(batch := arguments[-2])
            result = hook(*arguments)
            if _marks(batch).keys() != before.keys():
                self._editors.add(id(owner))
            return result

        with ExitStack() as stack:
            for owner in self._batch_hooks:
                hook = partial(watched, owner, getattr(owner, BATCH_HOOK))
                stack.enter_context(shadowed(owner, **{BATCH_HOOK: hook}))
            yield

    def _updates(self) -> Any:
        return self.epoch_loop.automatic_optimization.optim_progress.optimizer.step

    def _count_updates(self, updates: int) -> None:
        for _ in range(updates):
            self._updates().increment_ready()
            self._updates().increment_completed()

    def _named(self, callback: Any, hook: str) -> Callable[..., Any]:
        """`self.log` has to know which hook calls it, also when that is called late."""
        function = getattr(callback, hook)

        def named(*args: Any, **kwargs: Any) -> Any:
            with shadowed(self.module, _current_fx_name=hook):
                return function(*args, **kwargs)

        return named


class ManualAdapter(LightningAdapter):
    """With manual optimisation: `passes` is the user's whole step."""

    is_manual = True
    _usual_updates = 1  # Of a step. `max_steps` counts them, so one that is passed over must too.

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._run = self.epoch_loop.manual_optimization.run

    def stepped_objects(self) -> list[Any]:
        return self.schedulers() + ([self.scaler] if self.scaler else [])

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


def _marks(batch: Any) -> dict[tuple[int, int], Tensor]:
    """The tensors stay alive in it, so that no new one can have the id of an old one."""
    tensors = (tensor for _, tensor in nest.tensors(batch))
    return {(id(each), version(each)): each for each in tensors}
