"""The subclass: its options, what it refuses, and its checkpoints."""

import inspect
import logging
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from harness.errors import InputError
from harness.loops.driver import loop_settings
from harness.loops.trainers.lightning import package
from harness.loops.trainers.lightning.fit import Fit
from harness.loops.trainers.link import new_folder
from harness.process.shadowing import shadowed
from harness.reporting.summary import Summary, read_summary
from harness.trainer.options import Heal

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = import_module(package)

log = logging.getLogger(__name__)

KEY = "harness"  # Of the healing state, in a checkpoint.
FITTING = pl.trainer.states.TrainerFn.FITTING
SHARDING = "deepspeed", "fsdp", "xla"


class Trainer(pl.Trainer):
    """Takes the arguments of Lightning's `Trainer`, and heals its runs.

    Args:
        heal: On or off, a policy's name, or any `heal.*` settings.
        run_dir: For the run's logs and post-mortem. By default a new folder in
            `default_root_dir/harness`.
    """

    def __init__(
        self, *, heal: Heal = True, run_dir: str | Path | None = None, **kwargs: Any
    ) -> None:
        loop_settings(heal)  # A wrong setting raises now, and not at the first step.
        if isinstance(named := kwargs.get("strategy"), str) and any(s in named for s in SHARDING):
            _refuse_strategy(named)
        super().__init__(**kwargs)
        self.start_healing(heal, run_dir)

    def start_healing(self, heal: Heal, run_dir: str | Path | None) -> None:
        """The rest of `__init__`. `harness run` calls it on a trainer that a script has made."""
        strategies = pl.strategies
        usual = strategies.SingleDeviceStrategy, strategies.DDPStrategy
        others = strategies.DeepSpeedStrategy, strategies.XLAStrategy
        if not isinstance(self.strategy, usual) or isinstance(self.strategy, others):
            _refuse_strategy(type(self.strategy).__name__)
        self.heal = heal
        self.run_dir = run_dir
        self.summary: Summary | None = None  # Of the last `fit`.
        self._folder = Path(run_dir or "")
        self._fit: Fit | None = None
        # At the end of the last `fit`.
        self._healing_state: dict[str, Any] | None = getattr(self, "_healing_state", None)

    def fit(self, *args: Any, **kwargs: Any) -> None:
        self._folder = Path(self.run_dir or new_folder(self.default_root_dir))
        self.summary = None
        try:
            super().fit(*args, **kwargs)
        finally:
            if self.strategy.launcher and not self.summary:  # It trained in other processes.
                self.summary = read_summary(self._folder)

    def save_checkpoint(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        fit = self._fit
        run = fit and fit.run
        if fit and run and run.is_busy:  # From a signal handler, or from within the step.
            save = partial(self.save_checkpoint, filepath, *args, **kwargs)
            fit.after_the_batch[str(filepath)] = save
            return
        if run and run.driver.is_open:
            run.check()
        elif run and not run.is_sound():
            log.warning("%s was not written, because the run has failed.", filepath)
            return
        state = run.healing_state() if run else fit.saved if fit else self._healing_state
        own = self.strategy.save_checkpoint

        def with_healing(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            can_resume = state and "optimizer_states" in checkpoint
            own(checkpoint | {KEY: state} if can_resume else checkpoint, *args, **kwargs)

        with shadowed(self.strategy, save_checkpoint=with_healing):
            super().save_checkpoint(filepath, *args, **kwargs)

    def _run(self, model: pl.LightningModule, *args: Any, **kwargs: Any) -> Any:
        if self.state.fn != FITTING:
            return super()._run(model, *args, **kwargs)
        if "dataloader_iter" in inspect.signature(model.training_step).parameters:
            raise InputError("Healing needs a training_step that takes a batch, not an iterator.")
        strategy, self._fit = self.strategy, (fit := Fit(self, self._folder, self.heal))
        if self.lightning_module is model and self.global_step:  # This `fit` goes on from the last.
            fit.saved = self._healing_state
        load, process = strategy.load_checkpoint, strategy.process_dataloader

        def load_checkpoint(*args: Any, **kwargs: Any) -> dict[str, Any]:
            checkpoint = load(*args, **kwargs)
            fit.saved = checkpoint.get(KEY)
            return checkpoint

        try:
            with shadowed(
                strategy,
                load_checkpoint=load_checkpoint,
                process_dataloader=lambda loader: fit.track(process(loader)),
            ):
                result = super()._run(model, *args, **kwargs)
        finally:
            self.summary = fit.run.summary if fit.run else None
        # After an exception `_fit` stays set, because callbacks may yet ask for a checkpoint.
        self._fit = None
        self._healing_state = fit.run.healing_state() if fit.run else fit.saved
        return result

    def _run_stage(self) -> Any:
        if not (self._fit and self.state.fn == FITTING):
            return super()._run_stage()
        if any(isinstance(each, torch.optim.LBFGS) for each in self.optimizers):
            raise InputError("Healing does not work with LBFGS. Use Lightning's own Trainer.")
        with self._fit.healing():
            return super()._run_stage()


def _refuse_strategy(name: str) -> None:
    raise InputError(f"Healing does not work with {name}. Use one device, or strategy='ddp'.")
