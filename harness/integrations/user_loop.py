"""What `Guard` and `protect` share: a `with` block around the user's loop, and resuming it."""

from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from harness.api import folder_for
from harness.config import Settings
from harness.data.recorded_source import RecordedSource
from harness.errors import InputError
from harness.integrations.outer_loop import OuterLoop
from harness.sharding import is_sharded
from harness.state import schemas
from harness.state.parts import has_lazy_layers
from harness.state.stash import arrays_in, unstash, with_arrays
from harness.step.module import TrainModule
from harness.step.recorded_settings import RecordedSettings


def require_supported(model: torch.nn.Module, is_wrapped: bool = False) -> None:
    if any(map(is_sharded, model.parameters())):
        raise InputError("A sharded model is healed only in our loop. Use harness.fit.")
    if torch.distributed.is_available() and torch.distributed.is_initialized() and not is_wrapped:
        raise InputError(
            "In several processes, your own loop needs harness.protect and a model inside "
            "DistributedDataParallel. Or use harness.fit."
        )
    if has_lazy_layers(model):
        raise InputError("The model has lazy layers. Run one forward pass first, to make them.")


class UserLoop(OuterLoop):
    _source: RecordedSource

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
        self._dist = module.sync.dist
        # Each process would make up a timestamp of its own.
        folder, self._resume = self._dist.from_main(lambda: folder_for(run_dir, resume))
        super().__init__(entry, module, source, recorded, settings, folder, heal, quiet=quiet)
        self._run.may_rerun_script = self._resume == "auto"
        self._run.checkpointer.user_loop = self._progress
        self._resumed: dict[str, Any] | None = None  # The checkpoint, until the first new step.

    def __enter__(self) -> Self:
        folder = self._run.folder
        continues = self._dist.from_main(lambda: folder.config_to_resume(self._resume)) is not None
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
        if self._open and self._resumed:
            self._rejoin()
        if error and self._open:  # It is the loop's own, so the other ranks know nothing of it.
            self._dist.leave()
        self._close(error)

    def _after_restore(self, own: dict[str, Any]) -> None:
        """At the start of a resumed run. `own` has the settings that the restore replaced."""
        raise NotImplementedError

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
