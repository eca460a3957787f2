"""One call of `fit`: hand each batch of Lightning's loop to the run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.loops.trainers.lightning.adapter import LightningAdapter, ManualAdapter
from harness.loops.trainers.link import TrainerLink
from harness.loops.trainers.tracked_loader import Tracker
from harness.process.shadowing import shadowed
from harness.trainer.options import Heal


class Fit:
    def __init__(self, trainer: Any, run_dir: Path, heal: Heal) -> None:
        self.trainer = trainer
        self.run_dir = run_dir
        self.heal = heal
        self.tracker = Tracker()
        self.saved: dict[str, Any] | None = None  # The healing state that is resumed.
        self.run: TrainerLink | None = None  # From the first batch on.
        self.after_the_batch: dict[str, Callable[[], None]] = {}  # What has had to wait, by name.
        self._fetched: Any = None
        self._until_the_step = ExitStack()
        self._output: Any = {}  # Of the last batch that trained.

    def track(self, loader: Any) -> Any:
        """A loader that is made anew for each epoch may have other samples under its indices."""
        trainer = self.trainer
        wanted = trainer.training and not trainer.reload_dataloaders_every_n_epochs
        return self.tracker.track(loader) if wanted else loader

    @contextmanager
    def healing(self) -> Iterator[None]:
        """Heal the fit loop in this block. An LR finder is not healed: it is meant to diverge."""
        fit_loop, epoch_loop = self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop
        advance, validate, end = epoch_loop.advance, epoch_loop.val_loop.run, fit_loop.on_run_end

        def healed_advance(fetcher: Any) -> None:
            run = self.run or self._open()
            with (
                shadowed(epoch_loop.automatic_optimization, run=self._automatic),
                shadowed(epoch_loop.manual_optimization, run=self._manual),
                self._until_the_step,
            ):
                self._until_the_step.enter_context(self.adapter.watching_batch_hooks())
                advance(_Fetcher(fetcher, run, self._note))
            while self.after_the_batch:
                self.after_the_batch.popitem()[1]()
            if not run.num_batches:
                run.save_if_memory_is_short()

        def checked_validate() -> Any:
            if not self.run:
                return validate()
            self.run.check()
            results = validate()
            # There is one dict for each loader.
            self.run.validated({name: value for own in results for name, value in own.items()})
            return results

        def closing_end() -> None:
            if self.run:
                self.run.close()
            end()

        def outermost_run() -> None:
            with shadowed(fit_loop, run=a_finders_run):
                loop()

        def a_finders_run() -> None:
            """A callback may also run a finder in mid-training. It puts the model back itself."""
            with (
                shadowed(epoch_loop, advance=advance),
                shadowed(epoch_loop.val_loop, run=validate),
                shadowed(fit_loop, on_run_end=end),
            ):
                loop()

        loop = fit_loop.run
        try:
            with (
                shadowed(epoch_loop, advance=healed_advance),
                shadowed(epoch_loop.val_loop, run=checked_validate),
                shadowed(fit_loop, on_run_end=closing_end, run=outermost_run),
            ):
                yield
        except BaseException as error:
            if self.run:
                self.run.close(error)
            raise

    def _open(self) -> TrainerLink:
        trainer = self.trainer
        kind = (
            LightningAdapter if trainer.lightning_module.automatic_optimization else ManualAdapter
        )
        self.adapter = kind(trainer)
        loader = self.tracker.original(trainer.train_dataloader)
        self.run = TrainerLink(
            self.adapter, self.tracker, loader, self.run_dir, self.heal, self.saved
        )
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

    def _add(self, batch_idx: int, kwargs: dict[str, Any]) -> TrainerLink:
        assert self.run is not None
        self._until_the_step.close()
        if self.trainer.optimizers != self.adapter.optimizers:
            raise InputError("Healing cannot follow a change of optimizer. Call fit for each.")
        self.adapter.kwargs = dict(kwargs)
        self.adapter.batch_idx = batch_idx
        self.run.add(self.adapter.kwargs.pop("batch"), self._fetched)
        return self.run

    def _ended(self, run: TrainerLink, output: Any) -> Any:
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

    def __init__(self, fetcher: Any, run: TrainerLink, note: Callable[[Any], None]) -> None:
        self._fetcher = fetcher
        self._run = run
        self._note = note

    def __next__(self) -> Any:
        with self._run.fetching():
            batch = next(self._fetcher)
        self._note(self._run.fetched())
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)
