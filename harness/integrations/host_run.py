"""A run inside another trainer's loop: what the adapters for Lightning and Transformers share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from harness.api import make_settings
from harness.data.loader_source import LoaderSource
from harness.data.recorded_source import RecordedSource
from harness.data.tracked_loader import Tracker
from harness.data.window_source import Window, WindowSource
from harness.distributed import DistContext
from harness.errors import InputError
from harness.healing import events
from harness.integrations import healing_state
from harness.integrations.outer_loop import OuterLoop
from harness.reporting.summary import Summary
from harness.state.generators import RandomState
from harness.state.objects import ExtraState
from harness.state.parts import adapted_weights, device_of, optimized_parameters
from harness.state.run_folder import RunFolder
from harness.step.host import Arrival, Host
from harness.step.host_module import HostModule
from harness.step.journal import Attempt
from harness.step.manual_module import ManualModule
from harness.step.recorded_settings import RecordedSettings

Heal = bool | str | Mapping[str, Any]


def check_heal(heal: Heal) -> None:
    """Raise when the trainer is made, and not only at its first step."""
    make_settings(0, {}, None, None, {}, heal)


def new_folder(root: str | Path) -> Path:
    return Path(root, "harness", f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}")


@dataclass
class HostData:
    tracker: Tracker
    loader: DataLoader[Any] | None  # If the tracker knows the indices of all batches.
    transform: Callable[[Any], Any] | None = None  # What the host does to a batch from it.


class HostRun(OuterLoop):
    """For each batch the adapter calls `add`, and then `compute_early` or `finish_step`."""

    _source: WindowSource

    def __init__(
        self,
        entry: str,
        host: Host,
        data: HostData,
        run_dir: Path,
        heal: Heal,
        saved: dict[str, Any] | None,
        quiet: bool = False,
    ) -> None:
        """`saved` is from the checkpoint that the host resumes, if that has a healing state."""
        self.host, self.data = host, data
        device = device_of(optimized_parameters(*host.optimizers))
        settings = make_settings(0, {}, None, None, {"device": device}, heal)
        dist = DistContext()
        if host.ddp:
            dist = DistContext.join(device, settings.trainer.rank_timeout_s)
        batches = RecordedSource("batch", dist.rank if host.ddp else None)
        if data.loader:
            batches = LoaderSource(data.loader, settings.heal.max_recorded_mb * 2**20)
            batches.transform = data.transform
        objects = ExtraState(host.stepped_objects())
        recorded = RecordedSettings(host.model, host.optimizers, RandomState(device), objects)
        self._fixed = adapted_weights(host.model, host.optimizers)
        kind = ManualModule if host.is_manual else HostModule
        self._module = module = kind(host, recorded, dist, self._fixed)
        module.stats.network = host.network()
        folder = RunFolder(dist.from_main(lambda: run_dir))
        source = WindowSource(batches, dist.world_size)
        super().__init__(entry, module, source, recorded, settings, folder, heal, quiet)
        self._run.checkpointer.host_saves = True
        self._journal, self._loop = module.journal, self._run.loop
        self.is_busy = False  # Then the state may be in the middle of a step, or of an experiment.
        self._is_intact = True  # False if the run has ended in such a place.
        self._arrivals: list[Arrival] = []  # Of the step that has begun.
        self._failed_to_load = False  # The latest batch.
        self._committed: Attempt | None = None
        self._news: dict[str, float] = {}  # For the host's loggers.
        self._begin(saved)

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def num_batches(self) -> int:
        """Of the step that has begun."""
        return len(self._arrivals)

    def healing_state(self) -> dict[str, Any]:
        """For the host to put into its checkpoint."""
        return healing_state.capture(self._run, self._recorded.lrs, self._source.batches.num_steps)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """The host reads batches for training in this block."""
        tracking = self.data.tracker.fetching() if self.data.loader else nullcontext()
        try:
            with self._run.watchdog.watching(), self._source.waiting(), tracking:
                yield
        except StopIteration:
            raise
        except Exception as error:
            self._read_error = error
            raise

    def fetched(self) -> tuple[list[int], Exception | None] | None:
        """Once for each batch that the host has read. `add` needs the result."""
        return self.data.tracker.take() if self.data.loader else None

    def add(self, batch: Any, fetched: tuple[list[int], Exception | None] | None) -> None:
        batches, is_first = self._source.batches, not self._arrivals
        if is_first:
            self._begin_step()
        draws_on = is_first or not self.host.interleaves
        random = None if draws_on else self._recorded.random.state_dict()
        self._arrivals.append(Arrival(self.host.position(), random))
        indices, error = fetched or ([], None)
        self._failed_to_load = error is not None
        if isinstance(batches, LoaderSource):
            batches.add_indexed(indices, error or batch)
        else:
            batches.add(batch, batch)

    def compute_early(self) -> Any:
        """The latest batch, which is not its step's last. Returns its output, if it has one yet."""
        module, runner, attempt = self._module, self._run.healer.runner, None
        assert isinstance(module, HostModule)
        with self._working(), self._run.watchdog.watching():
            window = self._load_latest() if self._journal.is_live else None
            if window is None:  # `finish_step` computes all batches again, and meets any error.
                with self._recorded.random.preserved():
                    module.reject()
            elif module.compute_early(window, runner.conditions(together=True)):
                attempt = self._journal.attempt
        self._journal.tell(attempt)
        return attempt and attempt.outputs.get(len(self._arrivals) - 1)

    def finish_step(self) -> Attempt | None:
        """Returns the attempt that was committed, or None if the step was passed over."""
        arrivals, self._arrivals, self._committed = self._arrivals, [], None
        self._source.seal()
        with self._working():
            self._loop.step()
            self._loop.run()  # A rollback may have left it at an earlier step.
        attempt = self._committed
        if not (was_live := self._journal.settle(attempt)):
            self.host.move_to(arrivals[-1].position)
        self._journal.tell(attempt)
        if not was_live:
            self.host.count(attempt)
        self._recorded.mark()
        self._report()
        return attempt

    def check(self, is_last: bool = False) -> None:
        """Before the host saves or validates. After its last step, no alarm can wait longer."""
        healer = self._run.healer
        with self._working():
            self._loop.follow_the_model()
            is_sound = not (is_last and healer.waiting) and not healer.monitor.check_state()
        if is_sound:
            return
        own, step = self._capture(), self._source.num_steps
        self._module.reject()  # Any batches of the next step will be computed again.
        if not self._arrivals:
            self._journal.open(step)
            self._recorded.records[step] = own
        with self._working(), self.host.training():
            while self._rolls_back(is_last):
                self._loop.run()
        self._journal.settle(None)
        self._recorded.apply(own)
        self._report()

    def close(self, error: BaseException | None = None) -> None:
        if self._open is None:
            return
        self._is_intact = not (error and self._state.non_finite())
        self._journal.is_live = False  # The host may have stopped in the middle of a window.
        self._journal.open(self._source.num_steps)
        try:
            with self.host.training():
                self._close(error)
        finally:
            self.data.tracker.is_left_out = lambda sample: False
            self._journal.settle(None)
        self._report()

    def is_sound(self) -> bool:
        """After the run has ended: whether the model is one that may be saved."""
        summary = self.summary_if_ended()
        return bool(summary and summary.status != "failed") and self._is_intact

    def summary_if_ended(self) -> Summary | None:
        return getattr(self._run.finalizer, "summary", None)

    def _begin(self, saved: dict[str, Any] | None) -> None:
        run, source, stack = self._run, self._source, ExitStack()
        if saved and (progress := healing_state.restore(run, saved)):
            self._recorded.lrs, source.batches.num_steps = progress
            source.num_steps, self.losses = self._state.step, [0.0] * self._state.step
        is_used = run.dist.from_main(run.folder.is_used)
        if is_used and not saved:
            raise InputError(
                f"{run.folder.path} already holds a run. Resume from one of its trainer's "
                "checkpoints, or choose another run_dir."
            )
        stack.enter_context(run.attempt(is_used, {}))
        self._open = stack
        self.data.tracker.is_left_out = self._is_left_out

    def _load_latest(self) -> Window | None:
        overrides, own = self._run.healer.runner.overrides, self._source.latest_layout()
        with suppress(Exception):
            if not self._failed_to_load:
                return self._source.load_latest(overrides.apply(self._state.step, own, None))
        return None

    def _rolls_back(self, is_last: bool) -> bool:
        self._source.is_open = not is_last
        try:
            return self._loop.dispatch(self._run.healer.check())
        finally:
            self._source.is_open = True

    def _is_left_out(self, sample: int) -> bool:
        overrides = self._run.healer.runner.overrides
        return sample in overrides.quarantine and overrides.refill_from is None

    def _begin_step(self) -> None:
        step, recorded, module = self._source.num_steps, self._recorded, self._module
        attempts = module.attempts
        self._journal.open(step)
        self._source.open()
        with self._working():
            if len(recorded.groups) != len(recorded.base_lrs):
                self._take_up_new_groups()
            recorded.record(step, record := self._capture() | {"arrivals": self._arrivals})
            while not self._loop.prepare():
                self._loop.run()
        if module.attempts != attempts:
            recorded.apply(record)
        module.go_live(step)

    def _take_up_new_groups(self) -> None:
        """A callback has added weights to an optimizer, so no earlier state can be restored."""
        if not self._fixed.isdisjoint(optimized_parameters(*self.host.optimizers)):
            raise InputError("The weights under an adapter cannot join the optimizer in mid-run.")
        self._recorded.read_base_lrs()
        self._loop.forget_the_past()

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.is_busy = True
        try:
            with self._ending_on_error():
                yield
        except BaseException as error:
            self._is_intact = not isinstance(error, Exception) and self._survives_interrupt()
            self._report()
            raise
        finally:
            self.is_busy = False

    def _survives_interrupt(self) -> bool:
        """Undo the step that it has cut short. It may also have cut short a rollback's replay."""
        self._module.reject()
        return self._state.step >= self._journal.step and not self._state.non_finite()

    def _observe(self, event: events.Event) -> None:
        super()._observe(event)
        healer = self._run.healer
        if isinstance(event, events.Committed) and event.result.step == self._journal.step:
            self._committed = self._journal.committed(event.result.output)
        elif isinstance(event, events.IncidentRecorded):
            counts = healer.log.by_cause()
            self._news |= {"incidents": sum(counts.values()), **counts}
            self._news |= {"quarantined": len(healer.quarantine)}

    def _report(self) -> None:
        if news := self._news:
            self._news, news["lr_scale"] = {}, self.lr_scale
            self.host.report({f"harness/{name}": float(value) for name, value in news.items()})
