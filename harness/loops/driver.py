"""The driver takes the steps of every loop that is not ours.

For each step the loop calls `begin_step`, adds its batches to the source, and calls `take_step`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from harness.config import Settings
from harness.data.storage import is_storage_error
from harness.errors import RAISED, Interrupted, TrainingFailed, describe
from harness.healing import events
from harness.healing.incidents import Cause, Unhealable
from harness.loops.recorded_settings import RecordedSettings
from harness.loops.recorded_source import RecordedSource
from harness.loops.stored_step import StoredStep
from harness.state.found.walk import Found
from harness.state.run_folder import RunFolder, RunInfo
from harness.step.module import TrainModule
from harness.step.symptoms import Kind, Symptom
from harness.trainer.options import Heal, make_settings
from harness.trainer.run import Run

# A trial needs batches that the user's loop has not chosen yet. An alarm therefore waits for
# further steps, and its trial needs snapshots from further back than in our own loop.
KEEP_SNAPSHOTS = 5


def loop_settings(heal: Heal, clip: Any = None, seed: int = 0, **trainer: Any) -> Settings:
    settings = make_settings(seed, {}, None, clip, trainer, heal)
    if not (isinstance(heal, Mapping) and "keep_snapshots" in heal):
        settings.heal.keep_snapshots = KEEP_SNAPSHOTS
    return settings


class Driver:
    _numbers = itertools.count()  # Of this process's runs.

    def __init__(
        self,
        entry: str,
        module: TrainModule,
        source: RecordedSource,
        settings: Settings,
        folder: RunFolder,
        quiet: bool,
        is_saved_elsewhere: bool = False,
    ) -> None:
        assert isinstance(module.settings, RecordedSettings)
        number = next(self._numbers)
        if StoredStep.requested:  # The script's own run folder must stay as it is.
            folder, quiet = RunFolder(Path(StoredStep.requested.scratch.name, str(number))), True
        self.module = module
        self.source = source
        self.program = module.program
        self.recorded = module.settings
        module.state.register(loop=self.recorded, found=self.program)
        info = RunInfo(entry, settings.only("trainer.device", "heal"))
        info.place = {"step": "", "after": [number]}
        options: dict[str, Any] = {"quiet": quiet, "is_saved_elsewhere": is_saved_elsewhere}
        self.run = Run(module, source, settings, folder, info, module.sync.dist, **options)
        self.run.loop.observers.append(self._observe)
        self.position: Callable[[], dict[str, Any]] = dict  # The loop's own, for a step's record.
        self.losses: list[float] = []  # By step. A rollback replaces those that it undoes.
        self.rolled_back_to: int | None = None  # If the latest step ended in a rollback.
        self.has_trained = False  # False if the latest step was passed over.
        self.output: Any = None  # Of the last step that trained.
        self.output_rows = 0  # The samples of that step.
        self._has_finite_weights = False  # Whether the latest step has shown that by itself.
        self._open: ExitStack | None = None
        self._read_error: Exception | None = None  # The last that the loop's loader raised.

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def lr_scale(self) -> float:
        return self.run.healer.lr_scale(max(len(self.losses) - 1, 0))

    def open(self, resume: bool | str) -> dict[str, Any] | None:
        """Returns the checkpoint that it resumes."""
        stack = ExitStack()
        saved = stack.enter_context(self.run.attempt(resume, {}))
        self._open = stack
        return saved

    def go_on_after(self, losses: list[float], batches: int | None = None) -> None:
        """The steps up to the state's own were taken in an earlier attempt."""
        step = self.module.state.step
        self.losses = list(losses)
        self.source.go_on_after(step, step if batches is None else batches)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The loop reads a batch in this block. If it catches an error of that, the run goes on."""
        try:
            with self.run.watchdog.watching(), self.source.waiting():
                yield
        except StopIteration:
            raise
        except Exception as error:
            self._read_error = error
            raise

    def begin_step(self, arguments: Iterable[Found] = ()) -> None:
        """`arguments` are those of the step that may be state."""
        step = self.source.num_steps
        self.rolled_back_to = None
        self.has_trained = False
        if len(self.recorded.groups) != len(self.recorded.base_lrs):
            # The loop has added weights to an optimizer, so no earlier state fits.
            self.module.read_parameters()
            self.run.loop.forget_the_past()
        self.recorded.record(step, self._capture(arguments))
        self.program.begin(step)

    def prepare_early(self) -> None:
        """Do what is due before the step, for a trainer that computes batches as they arrive."""
        step = self.source.num_steps
        with self.ending_on_error():
            while not self.run.loop.prepare():
                self.run.loop.catch_up()
        if self.program.arrive(step):
            self.recorded.apply(step)
        self.module.go_live(step)

    def take_step(self, is_prepared: bool = False) -> None:
        """Afterwards, call `hand_back`."""
        self.source.seal()
        if StoredStep.requested and StoredStep.requested.has_come(self.run.info.place):
            StoredStep.requested.take_and_exit(self)
        with self.ending_on_error():
            if is_prepared:
                self.run.loop.step()
            self.run.loop.catch_up()  # A rollback may have left it at an earlier step.

    def check_weights(self) -> None:
        """After a step, for a loop that may validate or save at any time without telling us."""
        loop, stats = self.run.loop, self.module.stats
        if self.has_trained and self._has_finite_weights:
            return
        with self.ending_on_error():
            while self.run.settings.heal.enabled and any(loop.dist.all_gather(stats.is_broken())):
                loop.dispatch(self.run.healer.check(may_wait=True))
                loop.catch_up()

    def hand_back(self) -> None:
        self.program.hand_back()
        self.recorded.mark()

    def needs_healing(self, is_last: bool) -> bool:
        """Before the loop saves or validates. After its last step, no alarm can wait longer."""
        healer = self.run.healer
        with self.ending_on_error():
            self.run.loop.follow_the_model()
            self.program.take_over(self.source.num_steps)  # An average may have just begun.
            return bool((is_last and healer.waiting) or healer.monitor.check_state())

    def heal(self, is_last: bool) -> None:
        """Heal what `needs_healing` has found.

        If the next step has begun, its attempt is rejected, and its batches are computed again.
        """
        step, loop, own = self.source.num_steps, self.run.loop, self._capture()
        self.module.reject()
        self.recorded.records.setdefault(step, own)
        with self.ending_on_error():
            while loop.dispatch(self.run.healer.check(may_wait=not is_last)):
                loop.catch_up()
        self.program.catch_up(step)
        self.recorded.set_as_in(own)
        self.program.hand_back(is_a_new_step=False)

    def close(self, error: BaseException | None) -> None:
        """The loop has ended, perhaps with an `error` of its own."""
        if self._open is None:  # Healing has failed, and closed the run.
            return
        self.program.is_live = False  # The loop may have stopped in the middle of a window.
        own = self.recorded.records[self.source.num_steps] = self._capture()
        try:
            # The user's own error is theirs to see unchanged.
            with suppress(TrainingFailed) if error else nullcontext(), self.ending_on_error():
                if error is not None and error is self._read_error:
                    raise _read_failure(self._read_error, self.module.state.step)
                if isinstance(error, Exception) and self.run.loop.relief.is_the_cause(error):
                    raise error
                if isinstance(error, Exception):
                    raise Interrupted(f"{RAISED} {describe(error)}")
                if error is not None:
                    raise Interrupted
                self.run.loop.run()
            if self._open is not None:
                self._open.close()
        finally:
            self._open = None
            self.recorded.set_as_in(own)  # A last rollback may have replayed other settings.

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """An exception in this block ends the run, and writes its summary."""
        assert self._open is not None
        stack = self._open
        self._open = None
        with stack:
            yield
            self._open = stack.pop_all()

    def _capture(self, arguments: Iterable[Found] = ()) -> dict[str, Any]:
        self.program.take_over(self.source.num_steps, arguments)
        return self.recorded.capture() | self.position()

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.RolledBack):
            del self.losses[event.step :]
            if self.rolled_back_to is None or event.step < self.rolled_back_to:
                self.rolled_back_to = event.step
        elif isinstance(event, events.Committed):
            result = event.result
            # A step without a loss repeats the one before it, so that means stay finite.
            before = self.losses[-1] if self.losses else 0.0
            self.losses[result.step :] = [result.loss if result.has_loss else before]
            self.has_trained = bool(result.num_samples) and result.step == self.source.num_steps - 1
            self._has_finite_weights = result.has_finite_weights
            if result.num_samples:
                # Take it out of the result, which the reporter keeps for hundreds of steps.
                self.output = result.output
                result.output = None
                self.output_rows = result.num_samples


def _read_failure(error: Exception, step: int) -> Unhealable:
    symptom = Symptom(Kind.LOAD, step, describe(error), error)
    reason = "It came from reading the next batch, and a stream cannot be asked for one again."
    cause = Cause.STORAGE if is_storage_error(error) else None
    return Unhealable(symptom, reason, in_step=False, cause=cause)
