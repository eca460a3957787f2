"""One call of `fit`: hand each batch of Lightning's loop to the run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness.data.tracked_loader import Tracker
from harness.errors import InputError
from harness.integrations.host_run import Heal, HostData, HostRun
from harness.integrations.lightning.host import LightningHost, ManualHost
from harness.step.shadowing import shadowed

ENTRY = "integrations.lightning.Trainer"


class Fit:
    def __init__(self, trainer: Any, run_dir: Path, heal: Heal) -> None:
        self.trainer, self.run_dir, self.heal = trainer, run_dir, heal
        self.tracker = Tracker()
        self.saved: dict[str, Any] | None = None  # The healing state that is resumed.
        self.run: HostRun | None = None  # From the first batch on.
        self.after_the_batch: dict[str, Callable[[], None]] = {}  # What has had to wait, by name.
        self._fetched: Any = None
        self._output: Any = {}  # Of the last batch that trained.

    def track(self, loader: Any) -> Any:
        """A loader that is made anew for each epoch may have other samples under its indices."""
        trainer = self.trainer
        wanted = trainer.training and not trainer.reload_dataloaders_every_n_epochs
        return self.tracker.track(loader) if wanted else loader

    @contextmanager
    def healing(self) -> Iterator[None]:
        """Surrounds the loop. An LR finder has run before it, with faults that are meant."""
        fit_loop, epoch_loop = self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop
        advance, validate, end = epoch_loop.advance, epoch_loop.val_loop.run, fit_loop.on_run_end

        def healed_advance(fetcher: Any) -> None:
            run = self.run or self._open()
            with ExitStack() as stack:
                stack.enter_context(
                    shadowed(epoch_loop.automatic_optimization, run=self._automatic)
                )
                stack.enter_context(shadowed(epoch_loop.manual_optimization, run=self._manual))
                advance(_Fetcher(fetcher, run, self._note))
            while self.after_the_batch:
                self.after_the_batch.popitem()[1]()

        def checked_validate() -> Any:
            if self.run:
                self.run.check()
            return validate()

        def closing_end() -> None:
            if self.run:
                self.run.close()
            end()

        try:
            with (
                shadowed(epoch_loop, advance=healed_advance),
                shadowed(epoch_loop.val_loop, run=checked_validate),
                shadowed(fit_loop, on_run_end=closing_end),
            ):
                yield
        except BaseException as error:
            if self.run:
                self.run.close(error)
            raise

    def _open(self) -> HostRun:
        trainer = self.trainer
        kind = LightningHost if trainer.lightning_module.automatic_optimization else ManualHost
        self.host = kind(trainer)
        loader = self.tracker.original(trainer.train_dataloader)
        data = HostData(self.tracker, loader, self.host.transfer)
        quiet = bool(trainer.barebones)
        self.run = HostRun(ENTRY, self.host, data, self.run_dir, self.heal, self.saved, quiet)
        return self.run

    def _note(self, fetched: Any) -> None:
        self._fetched = fetched

    def _automatic(self, optimizer: Any, batch_idx: int, kwargs: dict[str, Any]) -> Any:
        run = self._add(batch_idx, kwargs)
        if self.trainer.fit_loop._should_accumulate():
            return self._or_the_last(run.compute_early())
        place = run.num_batches - 1
        attempt = run.finish_step()
        return self._ended(run, attempt and attempt.outputs.get(place))

    def _manual(self, kwargs: dict[str, Any]) -> Any:
        run = self._add(self.trainer.fit_loop.batch_idx, kwargs)
        attempt = run.finish_step()
        return self._ended(run, attempt and attempt.outputs[0][0])

    def _add(self, batch_idx: int, kwargs: dict[str, Any]) -> HostRun:
        assert self.run is not None
        if self.trainer.optimizers != self.host.optimizers:
            raise InputError("Healing cannot follow a change of optimizer. Call fit for each.")
        self.host.kwargs, self.host.batch_idx = dict(kwargs), batch_idx
        self.run.add(self.host.kwargs.pop("batch"), self._fetched)
        return self.run

    def _ended(self, run: HostRun, output: Any) -> Any:
        trainer = self.trainer
        in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if 0 <= trainer.max_steps <= trainer.global_step or (
            in_last_epoch and trainer.is_last_batch
        ):
            run.check(is_last=True)  # Before the last validation and checkpoint.
        return self._or_the_last(output)

    def _or_the_last(self, output: Any) -> Any:
        """`on_train_batch_end` expects an output, also for a batch that was passed over."""
        if output is not None:
            self._output = output
        return self._output


class _Fetcher:
    """Lightning's own, with the run watching each fetch."""

    def __init__(self, fetcher: Any, run: HostRun, note: Callable[[Any], None]) -> None:
        self._fetcher, self._run, self._note = fetcher, run, note

    def __next__(self) -> Any:
        with self._run.fetching():
            batch = next(self._fetcher)
        self._note(self._run.fetched())
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)
