"""What goes into a checkpoint, and taking a run up again from one."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.checks.finding import FindingLog
from harness.data import set_aside
from harness.errors import InputError
from harness.healing.healer import Healer
from harness.reporting.reporter import Reporter
from harness.state import schemas
from harness.state.checkpoints import CheckpointStore
from harness.state.parts import optimized_parameters
from harness.state.registry import Snapshot
from harness.state.run_folder import RunFolder, RunInfo
from harness.tensors import nest
from harness.trainer.validation import Validator

log = logging.getLogger(__name__)


@dataclass
class Checkpointer:
    folder: RunFolder
    store: CheckpointStore
    healer: Healer
    validator: Validator
    reporter: Reporter
    findings: FindingLog
    info: RunInfo
    user_loop: Callable[[int], schemas.UserLoop | None] = lambda step: None
    # Another trainer saves and resumes the run. Only step 0 is saved here, for the diagnosis.
    is_saved_elsewhere: bool = False
    keeps_the_state: bool = False  # The user's script has loaded a checkpoint of its own.

    def __post_init__(self) -> None:
        self.module = self.healer.module
        self.source = self.healer.source
        self.store.model = self.module.model
        self._described: dict[int, str] = {}

    def save(self, state: Snapshot, has_device: bool = True) -> None:
        """Write a checkpoint of `state`, which must have passed the healer's check.

        Only the newest checkpoints are kept, so saving bad states could push out all the good ones.
        """
        state = self.module.state.for_disk(state, has_device and not self.is_saved_elsewhere)
        content: schemas.StepCheckpoint = {
            **self._description(),
            "state": state,
            "healing": self.healer.state_dict(),
            "tick": self.reporter.tick - (self.module.state.step - state["step"]),
            "base_lrs": self.module.settings.base_lrs,
            "identity": self._identity,
            "validations": dict(self.validator.results),
            "validation_identity": self.validator.identity,
            "user_loop": self.user_loop(state["step"]),
            "mistakes": self.findings.state_dict(),
            "set_aside": self.describe(self.healer.quarantine),
            "names": self.source.names_of(self.healer.quarantine),
            "stream": self.source.position(state["step"]),
        }
        is_shared = not self.module.sync.is_sharded
        self.store.save(state["step"], content, self._untrained() if is_shared else ())

    def save_best(self, metrics: dict[str, float]) -> None:
        """The weights that were scored, which are the averaged ones if there is an average."""
        step = self.module.state.step
        with self.module.average.applied():
            weights = nest.host_copy(self.module.model.state_dict())
        best = schemas.BestCheckpoint(
            **self._description(), step=step, weights=weights, metrics=metrics
        )
        self.store.save_best(best)
        self.validator.best = {"step": step, "metrics": metrics}

    def save_last_good(self) -> None:
        def unsaved() -> Snapshot | None:
            state = self.healer.last_good()
            return state if state and state["step"] > max(self.store.steps(), default=-1) else None

        if not self.is_saved_elsewhere and (state := self.store.to_save(unsaved)):
            self.save(state)

    def require_saved(self) -> None:
        self.store.wait()
        if self.store.unsaved:
            raise InputError(f"{self.store.unsaved} Make room, and resume the run.")

    def resume(self) -> dict[str, Any] | None:
        """Returns the checkpoint, or None if the run was killed before its first."""
        store = self.store
        saved = store.on_all_ranks(lambda up_to: store.newest(up_to=up_to), math.inf)
        if saved is None and store.dist.from_main(store.steps):
            raise InputError(f"No checkpoint in {store.folder} is intact.")
        if saved is None:
            return None
        step, length, validator = saved["state"]["step"], self.source.num_steps, self.validator
        for name, value in self._identity.items():
            if (was := saved["identity"].get(name)) != value:
                samples = self.source.samples if name == set_aside.DATA else None
                if samples and set_aside.differs_only_in_those(
                    samples, set_aside.with_later_ones(saved, self.folder.set_aside)
                ):
                    continue
                raise InputError(
                    f"Cannot resume {self.folder.path}: {name} changed since it was "
                    f"saved ({_difference(was, value)}). "
                    "Put that back as it was, or start a new run from its weights with init_from."
                )
        if step > length and self.source.knows_its_length:
            raise InputError(
                f"The run is at step {step}, beyond a length of {length} steps. "
                "Raise max_steps, or start a new run."
            )
        if self.keeps_the_state:
            self.module.state.step = step
        else:
            self.module.state.restore(saved["state"])
        self.healer.load_state_dict(saved["healing"])
        self.source.recall(saved.get("names", {}))
        self.findings.load_state_dict(saved["mistakes"])
        self.reporter.tick = saved["tick"]
        if saved["validation_identity"] == validator.identity:
            validator.best = store.dist.from_main(store.best)
            validator.results = saved["validations"]
        else:
            log.info("Validation has changed, so earlier scores and the best are forgotten.")
        # At the run's end, validate again: the summary's scores are measured, never recalled.
        validator.forget_after(step - (step == length))
        self.store.tidy(saved["kept"])
        log.info("Resuming from step %d.", step)
        if position := saved.get("stream"):
            log.info(self.source.seek(step, position))
        if step == length > 0:
            log.info("That is the run's whole length. Raise max_steps to train on.")
        if saved["base_lrs"] != (lrs := self.module.settings.base_lrs):
            self.healer.drop_backoff()
            log.info("The LR is now %g, without any earlier backoff.", lrs[0])
        return saved

    def describe(self, quarantined: Collection[int]) -> list[str]:
        """What a resume must know of these samples. Nothing, for a source that has no listing."""
        if not (self.source.knows_its_length and (samples := self.source.samples)):
            return []
        for index in set(quarantined).difference(self._described):
            self._described[index] = set_aside.describe(samples, index)
        return [self._described[index] for index in quarantined]

    def _untrained(self) -> list[str]:
        trained = {p for p in optimized_parameters(*self.module.optimizers) if p.requires_grad}
        named = self.module.model.named_parameters(remove_duplicate=False)
        return [name for name, weight in named if weight not in trained]

    def _description(self) -> schemas.Description:
        outputs = list(self.module.task.outputs()) if self.module.task else []
        return {"config": self.info.config, "labels": self.info.labels, "outputs": outputs}

    @cached_property
    def _of_the_data(self) -> dict[str, Any]:
        return self.source.identity()

    @property
    def _identity(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it continues."""
        entry = self.info.entry
        loop = "the trainer's" if entry in ("train", "fit") else f"one with harness.{entry}"
        about = {"the loop": loop, "the vocabulary or class list": self.info.labels}
        return about | self.module.identity() | self._of_the_data


def _difference(was: Any, now: Any) -> str:
    if isinstance(was, dict) and isinstance(now, dict):
        key = next(key for key in was | now if was.get(key) != now.get(key))
        return f"{key}: {_difference(was.get(key), now.get(key))}"
    if isinstance(was, list) and isinstance(now, list):
        gone, new = ([x for x in a if x not in b][:10] for a, b in ((was, now), (now, was)))
        return f"new {new}, gone {gone}" if gone or new else "another order"
    return f"was {was}, is {now}"
