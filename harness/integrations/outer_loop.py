"""A run that someone else's loop takes one step at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any

from harness.config import Settings
from harness.data.source import BatchSource
from harness.data.storage import is_storage_error
from harness.errors import Interrupted, TrainingFailed, describe
from harness.healing import events
from harness.healing.incidents import Cause, Unhealable
from harness.reporting.summary import Summary
from harness.state.run_folder import RunFolder, RunInfo
from harness.step.module import TrainModule
from harness.step.recorded_settings import RecordedSettings
from harness.step.symptoms import Kind, Symptom
from harness.trainer.run import Run

KEEP_SNAPSHOTS = 5  # An alarm waits for further steps here, so its trial must reach further back.


def _read_failure(error: Exception, step: int) -> Unhealable:
    symptom = Symptom(Kind.LOAD, step, describe(error), error)
    reason = "It came from reading the next batch, and a stream cannot be asked for one again."
    cause = Cause.STORAGE if is_storage_error(error) else None
    return Unhealable(symptom, reason, in_step=False, cause=cause)


class OuterLoop:
    """docs/own-loop.md describes the attributes that are public."""

    def __init__(
        self,
        entry: str,
        module: TrainModule,
        source: BatchSource,
        recorded: RecordedSettings,
        settings: Settings,
        folder: RunFolder,
        heal: object,
        quiet: bool,
    ) -> None:
        self.losses: list[float] = []  # By step. A rollback replaces those that it undoes.
        self.rolled_back_to: int | None = None  # If the latest step ended in a rollback.
        self._source, self._recorded, self._state = source, recorded, module.state
        module.state.register(loop=recorded)
        if not (isinstance(heal, Mapping) and "keep_snapshots" in heal):
            settings.heal.keep_snapshots = KEEP_SNAPSHOTS
        info = RunInfo(entry, asdict(settings))
        self._run = Run(module, source, settings, folder, info, module.sync.dist, quiet=quiet)
        self._run.loop.observers.append(self._observe)
        self._open: ExitStack | None = None
        self._read_error: Exception | None = None  # The last that the loop's loader raised.

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def lr_scale(self) -> float:
        return self._run.healer.lr_scale(max(self.steps - 1, 0))

    @property
    def lr(self) -> float:
        own = self._recorded.lrs[self.steps - 1] if self.steps else self._recorded.base_lrs[0]
        return own * self.lr_scale

    @property
    def summary(self) -> Summary:
        """After the block."""
        return self._run.finalizer.summary

    def _close(self, error: BaseException | None) -> None:
        """The loop has ended, perhaps with an `error` of its own."""
        if self._open is None:  # Healing has failed, and closed the run.
            return
        own = self._recorded.records[self._source.num_steps] = self._capture()
        try:
            # The user's own error is theirs to see unchanged.
            with suppress(TrainingFailed) if error else nullcontext(), self._ending_on_error():
                if error is not None and error is self._read_error:
                    raise _read_failure(self._read_error, self._state.step)
                if error is not None:
                    raise Interrupted
                self._source.is_open = False
                self._run.loop.run()
            if self._open is not None:
                self._open.close()
        finally:
            self._open = None
            self._recorded.apply(own)  # A last rollback may have replayed other settings.

    def _capture(self) -> dict[str, Any]:
        return self._recorded.capture()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """An exception in this block ends the run, and writes its summary."""
        assert self._open is not None
        stack, self._open = self._open, None
        with stack:
            yield
            self._open = stack.pop_all()

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.RolledBack):
            del self.losses[event.step :]
            self._warn_of_lost_writes(event.step)
            if self.rolled_back_to is None or event.step < self.rolled_back_to:
                self.rolled_back_to = event.step
        elif isinstance(event, events.Committed):
            result = event.result
            # A step without a loss repeats the one before it, so that means stay finite.
            before = self.losses[-1] if self.losses else 0.0
            self.losses[result.step :] = [result.loss if result.has_loss else before]

    def _warn_of_lost_writes(self, start: int) -> None:
        records = self._recorded.records.items()
        # A single write may be the very damage that the rollback undoes.
        if sum(record["wrote_weights"] for step, record in records if step > start) > 1:
            self._run.healer.warn(
                "lost writes",
                f"Your loop writes to weights between steps, and the rollback to step {start} "
                "could not repeat that. Move such an update into the step.",
            )
