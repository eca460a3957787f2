"""Between another trainer's loop and the driver: its windows, its counters and its loggers."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from harness.data.samples import DatasetSamples
from harness.data.weighing import weigh
from harness.distributed import DistContext
from harness.errors import InputError, describe
from harness.healing import events
from harness.loops.driver import Driver, loop_settings
from harness.loops.recorded_settings import RecordedSettings
from harness.loops.recorded_source import RecordedSource, Window
from harness.loops.reloader import Reloader
from harness.loops.trainers import healing_state
from harness.loops.trainers.adapter import Adapter, Arrival
from harness.loops.trainers.journal import Attempt, Journal
from harness.loops.trainers.manual_step import ManualStep
from harness.loops.trainers.tracked_loader import Fetched, Tracker
from harness.loops.trainers.window_passes import WindowPasses
from harness.reporting.summary import Summary
from harness.state.found.places import as_number
from harness.state.found.program import Program
from harness.state.found.search import Search
from harness.state.generators import RandomState
from harness.state.objects import ExtraState
from harness.state.parts import adapted_weights, device_of, optimized_parameters
from harness.state.run_folder import RunFolder
from harness.step.function_module import FunctionModule
from harness.step.loss_module import LossModule
from harness.step.module import TrainModule
from harness.step.parallel.users_ddp import UsersDdpSync
from harness.step.stats import ModelStats
from harness.trainer.options import Heal


def new_folder(root: str | Path) -> Path:
    return Path(root, "harness", f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}")


def _has_indices(data: Any) -> bool:
    return isinstance(data, Sized) and not isinstance(data, IterableDataset)


class TrainerLink:
    """For each batch, call `add`, and then `compute_early` or `finish_step`."""

    def __init__(
        self,
        adapter: Adapter,
        tracker: Tracker,
        loader: DataLoader[Any] | None,
        run_dir: Path,
        heal: Heal,
        saved: dict[str, Any] | None,
    ) -> None:
        """The tracker knows the indices of `loader`. `saved` is a healing state to resume from."""
        self.adapter = adapter
        self.tracker = tracker
        device = device_of(optimized_parameters(*adapter.optimizers))
        settings = loop_settings(heal, device=device)
        dist = DistContext()
        if adapter.ddp:
            dist = DistContext.join(device, settings.trainer.rank_timeout_s)
        module = self._make_module(RandomState(device), dist)
        reloader = None
        if loader:
            reloader = Reloader(loader, self._rebuild if adapter.changes_batches else None)
        self._source = RecordedSource("batch", dist, reloader, settings.heal.max_recorded_mb << 20)
        folder = RunFolder(dist.from_main(lambda: run_dir))
        self.driver = Driver(
            adapter.entry, module, self._source, settings, folder, adapter.quiet, True
        )
        self.driver.position = lambda: {"arrivals": self._arrivals}
        self._run = self.driver.run
        self._run.loop.observers.append(self._observe)
        self._run.info.arguments = adapter.arguments
        # While this is set, the state may be in the middle of a step or of an experiment.
        self.is_busy = False
        self._is_intact = True  # False if the run has ended in such a place.
        self._arrivals: list[Arrival] = []  # Of the step that has begun.
        self._failed_to_load = False  # Whether loading the latest batch raised.
        self._news: dict[str, float] = {}  # For the trainer's loggers.
        self._open(saved)

    @property
    def num_batches(self) -> int:
        """Of the step that has begun."""
        return len(self._arrivals)

    @property
    def summary(self) -> Summary | None:
        """Once the run has ended."""
        return getattr(self._run.finalizer, "summary", None)

    def healing_state(self) -> dict[str, Any]:
        """For the trainer to put into its checkpoint."""
        return healing_state.capture(self._run, self.driver.recorded.lrs, self._source.num_batches)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """The trainer reads batches for training in this block."""
        tracking = self.tracker.fetching() if self._source.reloader else nullcontext()
        with self.driver.reading(), tracking:
            yield

    def fetched(self) -> Fetched:
        """Once for each batch that the trainer has read. `add` needs the result."""
        return self.tracker.take() if self._source.reloader else ([], None)

    def add(self, batch: Any, fetched: Fetched) -> None:
        random, gaps = None, 0
        if not self._arrivals:
            self._begin_step()
        elif self.adapter.interleaves:
            gaps = self._program.take_over(self._source.num_steps)
            random = self.driver.recorded.random.state_dict()
        self._arrivals.append(Arrival(self.adapter.position(), random, gaps))
        indices, error = fetched
        self._failed_to_load = error is not None
        self._source.add_loaded(indices, error or batch)

    def compute_early(self) -> Any:
        """The latest batch, which is not its step's last. Returns its output, if it has one yet."""
        assert self._passes is not None
        attempt = None
        with self._working(), self.driver.ending_on_error(), self._run.watchdog.watching():
            window = self._load_latest() if self._program.is_live else None
            if window is None:  # `finish_step` computes all batches again, and meets any error.
                with self.driver.recorded.random.preserved():
                    self.driver.module.reject()
                self._program.catch_up(self._source.num_steps)
            elif self._passes.run_early(window, self._run.healer.runner.conditions(together=True)):
                attempt = self._journal.attempt
        self._program.hand_back(is_a_new_step=False)
        self._journal.tell(attempt)
        return attempt and attempt.outputs.get(len(self._arrivals) - 1)

    def finish_step(self) -> Attempt | None:
        """Returns the attempt that was committed, or None if the step was passed over."""
        position = self._arrivals[-1].position
        self._arrivals = []
        with self._working():
            self.driver.take_step(is_prepared=True)
        attempt = self.driver.output if self.driver.has_trained else None
        was_live = attempt is not None and attempt.is_live
        if not was_live:
            self.adapter.move_to(position)
        self._journal.tell(attempt)
        if not was_live:
            self.adapter.count(attempt)
        self.driver.hand_back()
        self._report()
        return attempt

    def check(self, is_last: bool = False) -> None:
        """Before the trainer saves or validates."""
        with self._working():
            if self.driver.needs_healing(is_last):
                with self.adapter.training():
                    self.driver.heal(is_last)
        self._report()

    def validated(self, results: Mapping[str, object]) -> None:
        """The trainer has validated the weights as they are now."""
        step, loop = self.driver.module.state.step, self._run.loop
        numbers = {name: as_number(value) for name, value in results.items()}
        if self.driver.is_open and numbers:
            loop.validator.results[step] = loop.validator.results.get(step, {}) | numbers
            loop.reporter.trainers_validation(step, numbers)

    def save_if_memory_is_short(self) -> None:
        """The trainer has ended a step. Nobody has asked for this save, so it may fail."""
        relief = self._run.loop.relief
        if relief.trainer_is_to_save:
            relief.trainer_is_to_save = False
            try:
                self.adapter.save(self._run.folder.checkpoints)
            except Exception as error:
                if not self.driver.is_open:
                    raise
                text = f"The trainer could not save the run: {describe(error)}"
                self._run.loop.reporter.warn("save in time", text)

    def close(self, error: BaseException | None = None) -> None:
        if not self.driver.is_open:
            return
        self._is_intact = not (error and self.driver.module.state.non_finite())
        course = self._run.loop.inspector.course
        self.adapter.tell(course)
        self._run.loop.validator.adopt(course)
        try:
            with self.adapter.training():
                self.driver.close(error)
        finally:
            self.tracker.is_left_out = lambda sample: False
        self._report()

    def is_sound(self) -> bool:
        """After the run has ended: whether the model is one that may be saved."""
        return bool(self.summary and self.summary.status != "failed") and self._is_intact

    def _make_module(self, random: RandomState, dist: DistContext) -> TrainModule:
        adapter, model = self.adapter, self.adapter.model
        search = Search(model, adapter.optimizers, adapter.roots(), adapter.named_callbacks)
        search.hooked = {id(callback) for callback, _ in adapter.step_hooks()}
        self._program = program = Program(search)
        self._journal = Journal(program, dist)
        recorded = RecordedSettings(program, random, ExtraState(adapter.stepped_objects()))
        stats = ModelStats(model, adapted_weights(model, adapter.optimizers))
        stats.network = adapter.network()
        sync = UsersDdpSync(stats, dist, [adapter.ddp] if adapter.ddp else [])
        self._passes = None
        if adapter.is_manual:
            step = ManualStep(adapter, self._journal, recorded, sync)
            return FunctionModule(step, program, recorded)
        self._passes = WindowPasses(adapter, self._journal, recorded, sync)
        return LossModule(self._passes, program, recorded)

    def _open(self, saved: dict[str, Any] | None) -> None:
        run = self._run
        if saved and (progress := healing_state.restore(run, saved)):
            self.driver.recorded.lrs, batches = progress
            self.driver.go_on_after([0.0] * run.module.state.step, batches)
        is_used = run.dist.from_main(run.folder.is_used)
        if is_used and not saved:
            raise InputError(
                f"{run.folder.path} already holds a run. Resume from one of its trainer's "
                "checkpoints, or choose another run_dir."
            )
        self.driver.open(is_used)
        self.tracker.is_left_out = self._is_left_out
        run.loop.inspector.schedulers = self.adapter.schedulers()
        if (both := self.adapter.data_sets()) and all(map(_has_indices, both)):
            train, valid = (DatasetSamples(each, None) for each in both)
            run.loop.inspector.compare(train, [valid])

    def _begin_step(self) -> None:
        with self._working():
            self.driver.begin_step()
            self.driver.prepare_early()
        self._journal.begin_step()
        if self._passes:
            self._passes.begin_attempt()

    def _load_latest(self) -> Window | None:
        overrides, step = self._run.healer.runner.overrides, self._source.num_steps
        with suppress(Exception):
            if not self._failed_to_load:
                whole = self._source.latest_layout()
                window = self._source.load_latest(overrides.apply(step, whole, None))
                return weigh(window, whole, overrides.weighing)
        return None

    def _rebuild(self, batch: Any) -> Any:
        with self._program.aside():
            return self.adapter.rebuild(batch)

    def _is_left_out(self, sample: int) -> bool:
        overrides = self._run.healer.runner.overrides
        return sample in overrides.quarantine and overrides.refill_from is None

    @contextmanager
    def _working(self) -> Iterator[None]:
        module, steps_done = self.driver.module, self._source.num_steps
        self.is_busy = True
        try:
            yield
        except BaseException as error:
            self._is_intact = False
            if not isinstance(error, Exception):
                module.reject()  # An interrupt may also have cut short a rollback's replay.
                self._is_intact = module.state.step >= steps_done and not module.state.non_finite()
            self._report()
            raise
        finally:
            self.is_busy = False

    def _observe(self, event: events.Event) -> None:
        if isinstance(event, events.IncidentRecorded):
            healer = self._run.healer
            counts = healer.log.by_cause()
            self._news |= {"incidents": sum(counts.values()), **counts}
            self._news["quarantined"] = len(healer.quarantine)

    def _report(self) -> None:
        if self._news:
            news = self._news | {"lr_scale": self.driver.lr_scale}
            self._news = {}
            self.adapter.report({f"harness/{name}": float(value) for name, value in news.items()})
