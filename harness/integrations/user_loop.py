"""What `Guard` and `protect` share: a run that the user's own loop takes one step at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from harness.api import folder_for
from harness.config import Settings
from harness.data.recorded_source import RecordedSource
from harness.data.storage import is_storage_error
from harness.distributed import DistContext
from harness.errors import InputError, Interrupted, TrainingFailed, describe
from harness.healing import events
from harness.healing.incidents import Cause, Unhealable
from harness.reporting.summary import Summary
from harness.state import schemas
from harness.state.parts import has_lazy_layers
from harness.state.run_folder import RunInfo
from harness.state.stash import arrays_in, unstash, with_arrays
from harness.step.module import TrainModule
from harness.step.recorded_settings import RecordedSettings
from harness.step.symptoms import Kind, Symptom
from harness.trainer.run import Run

KEEP_SNAPSHOTS = 5  # An alarm waits for further steps here, so its trial must reach further back.


def require_supported(model: torch.nn.Module) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise InputError("Your own loop is healed in one process. For several, use harness.fit.")
    if has_lazy_layers(model):
        raise InputError("The model has lazy layers. Run one forward pass first, to make them.")


def _read_failure(error: Exception, step: int) -> Unhealable:
    symptom = Symptom(Kind.LOAD, step, describe(error), error)
    reason = "It came from reading the next batch, and a stream cannot be asked for one again."
    cause = Cause.STORAGE if is_storage_error(error) else None
    return Unhealable(symptom, reason, in_step=False, cause=cause)


class UserLoop:
    """docs/own-loop.md describes the attributes without an underscore."""

    def __init__(
        self,
        entry: str,
        module: TrainModule,
        source: RecordedSource,
        recorded: RecordedSettings,
        settings: Settings,
        run_dir: str | Path | None,
        heal: object,
        resume: bool | str | Path | None,
        quiet: bool,
    ) -> None:
        self.losses: list[float] = []  # By step. A rollback replaces those that it undoes.
        self.rolled_back_to: int | None = None  # If the latest step ended in a rollback.
        self._source, self._recorded, self._state = source, recorded, module.state
        module.state.register(loop=recorded)
        if not (isinstance(heal, Mapping) and "keep_snapshots" in heal):
            settings.heal.keep_snapshots = KEEP_SNAPSHOTS
        folder, self._resume = folder_for(run_dir, resume)
        info = RunInfo(entry, asdict(settings))
        self._run = Run(module, source, settings, folder, info, DistContext(), quiet=quiet)
        self._run.may_rerun_script = self._resume == "auto"
        self._run.loop.observers.append(self._observe)
        self._run.checkpointer.user_loop = self._progress
        self._open: ExitStack | None = None
        self._read_error: Exception | None = None  # The last that the user's loader raised.
        self._resumed: dict[str, Any] | None = None  # The checkpoint, until the first new step.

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

    def __enter__(self) -> Self:
        continues = self._run.folder.config_to_resume(self._resume) is not None
        own, stack = self._recorded.state_dict(), ExitStack()
        self._resumed = stack.enter_context(self._run.attempt(continues and self._resume, {}))
        self._open = stack
        if self._resumed:
            self._restore()
            self._after_restore(own)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._open is None:  # Healing has failed, and closed the run.
            return
        if self._resumed:
            self._rejoin()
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

    def _after_restore(self, own: dict[str, Any]) -> None:
        """At the start of a resumed run. `own` has the settings that the restore replaced."""
        raise NotImplementedError

    def _capture(self) -> dict[str, Any]:
        return self._recorded.capture()

    def _restore(self) -> None:
        assert self._resumed is not None
        saved: schemas.UserLoop = self._resumed["user_loop"]
        self._state.restore(self._resumed["state"])
        self._source.num_steps, self.losses = self._state.step, list(saved["losses"])
        self._recorded.resume(saved["settings"], saved["lrs"], self._resumed["base_lrs"])
        self._recorded.mark()

    def _rejoin(self, batch: Any = None) -> Any:
        """The loop has reached the checkpoint's step, and offers `batch` for it.

        If that step had begun, it runs with its saved tensors and generators. The loop could
        not always make them again: it may have drawn from generators in other states.
        """
        assert self._resumed is not None
        arrays, own = self._resumed["user_loop"]["arrays"], self._recorded.state_dict()
        self._restore()
        self._resumed = None
        if arrays is None:
            self._recorded.load_state_dict(own)
            return batch
        saved = unstash(arrays)
        fits = [each.shape for each in saved] == [each.shape for each in arrays_in(batch)]
        return with_arrays(batch, saved) if saved and fits else batch

    def _take_step(self) -> None:
        """The source has just recorded a batch."""
        self.rolled_back_to = None
        self._recorded.record(self._source.num_steps - 1, self._capture())
        with self._ending_on_error():
            self._run.loop.run()
        self._recorded.mark()

    def _require_open(self) -> None:
        if self._open is None:
            raise InputError("Use this in a `with` block, which opens and closes its run.")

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

    def _progress(self, step: int) -> schemas.UserLoop:
        record = self._source.records.get(step)
        batch = record.batch if record else None
        return {
            "losses": self.losses[:step],
            "lrs": self._recorded.lrs[:step],
            "settings": dict(self._recorded.records[step]),
            "arrays": batch and {**batch, "values": arrays_in(batch["values"])},
            "refs": None,
        }
