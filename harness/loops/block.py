"""What `Guard` and `protect` share: a `with` block around the user's loop, and resuming it."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from harness.config import Settings
from harness.errors import InputError
from harness.loops.driver import Driver
from harness.loops.own_checkpoint import has_trained_on
from harness.loops.recorded_source import RecordedSource
from harness.reporting.summary import Summary
from harness.state import schemas
from harness.state.found.walk import Found
from harness.state.parts import has_lazy_layers
from harness.state.stash import arrays_in, unstash, with_arrays
from harness.step.module import TrainModule
from harness.tensors.sharding import is_sharded
from harness.trainer.options import folder_for

log = logging.getLogger(__name__)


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


class Block:
    """docs/own-loop.md describes the attributes that are public."""

    def __init__(
        self,
        entry: str,
        module: TrainModule,
        source: RecordedSource,
        settings: Settings,
        run_dir: str | Path | None,
        resume: bool | str | Path | None,
        quiet: bool,
    ) -> None:
        self._dist = module.sync.dist
        # Each process would make up a timestamp of its own.
        folder, self._resume = self._dist.from_main(lambda: folder_for(run_dir, resume))
        self._driver = Driver(entry, module, source, settings, folder, quiet)
        self._run = self._driver.run
        self._source = source
        self._recorded = self._driver.recorded
        self._run.may_rerun_script = self._resume == "auto"
        self._run.checkpointer.user_loop = self._progress
        self._resumed: dict[str, Any] | None = None  # The checkpoint, until the first new step.
        # Our checkpoint, if the script has loaded its own. `_resume_if_asked` may still use it.
        self._offered: dict[str, Any] | None = None

    @property
    def losses(self) -> list[float]:
        return self._driver.losses

    @property
    def steps(self) -> int:
        self._resume_if_asked()
        return len(self.losses)

    @property
    def rolled_back_to(self) -> int | None:
        return self._driver.rolled_back_to

    @property
    def lr_scale(self) -> float:
        return self._driver.lr_scale

    @property
    def lr(self) -> float:
        own = self._recorded.lrs[self.steps - 1] if self.steps else self._recorded.base_lrs[0]
        return own * self.lr_scale

    @property
    def summary(self) -> Summary:
        """After the block."""
        return self._run.finalizer.summary

    def __enter__(self) -> Self:
        run = self._run
        has_its_own = self._dist.from_main(self._has_its_own_checkpoint)
        resume = self._resume or (has_its_own and "auto")
        continues = self._dist.from_main(lambda: run.folder.config_to_resume(resume)) is not None
        run.checkpointer.keeps_the_state = has_its_own
        self._at_entry = self._recorded.state_dict()
        saved = self._driver.open(continues and resume)
        if saved and has_its_own:
            self._go_on_after(saved)
        elif saved:
            self._resume_from(saved)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._driver.is_open and self._resumed:
            self._rejoin()
        if error and self._driver.is_open:  # The other ranks know nothing of the loop's own error.
            self._dist.leave()
        self._driver.close(error)

    def _has_its_own_checkpoint(self) -> bool:
        store = self._run.checkpointer.store
        first = store.newest(up_to=0) if self._run.folder.is_used() else None
        last = first and store.newest()
        return bool(
            first and last and has_trained_on(self._run.module, first["state"], last["state"])
        )

    def _go_on_after(self, saved: dict[str, Any]) -> None:
        """The script has resumed by itself. Its steps follow the saved ones in the same logs."""
        log.info("The script has loaded a checkpoint of its own, so it goes on with those weights.")
        self._driver.go_on_after(saved["user_loop"]["losses"])
        self._recorded.lrs = list(saved["user_loop"]["lrs"])
        self._offered = saved if self._resume else None

    def _resume_if_asked(self) -> None:
        """Load our checkpoint after all, if the script had loaded one of its own.

        A loop that reads `steps` or `epoch` starts from our position, so it needs the weights that
        belong to that position.
        """
        offered = self._offered
        self._offered = None
        if offered:
            log.info(
                "Your loop asks where to begin, so it gets the weights of that step after all."
            )
            self._resume_from(offered)

    def _resume_from(self, saved: dict[str, Any]) -> None:
        self._resumed = saved
        self._restore()
        self._after_restore(self._at_entry)

    def _after_restore(self, own: dict[str, Any]) -> None:
        """At the start of a resumed run. `own` has the settings that the restore replaced."""
        raise NotImplementedError

    def _restore(self) -> None:
        assert self._resumed is not None
        saved: schemas.UserLoop = self._resumed["user_loop"]
        self._run.module.state.restore(self._resumed["state"])
        self._driver.go_on_after(saved["losses"])
        self._recorded.resume(saved["settings"], saved["lrs"], self._resumed["base_lrs"])

    def _rejoin(self, batch: Any = None) -> Any:
        """The loop has reached the checkpoint's step, and offers `batch` for it.

        If that step had begun, it runs with its saved tensors and generators. The loop could
        not always make them again: it may have drawn from generators in other states.
        """
        assert self._resumed is not None
        arrays = self._resumed["user_loop"]["arrays"]
        if arrays is not None:
            self._restore()
        self._resumed = None
        if arrays is None:
            return batch
        saved = unstash(arrays)
        fits = [each.shape for each in saved] == [each.shape for each in arrays_in(batch)]
        return with_arrays(batch, saved) if saved and fits else batch

    def _take_step(self, arguments: Iterable[Found] = ()) -> None:
        """The source has just recorded a batch."""
        self._offered = None
        self._driver.begin_step(arguments)
        self._driver.take_step()
        # The loop may validate or save as soon as we return, so it must not get broken weights.
        self._driver.check_weights()
        self._driver.hand_back()

    def _require_open(self) -> None:
        if not self._driver.is_open:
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
