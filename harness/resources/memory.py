"""Follow the memory of the trainer, its workers and its device, and say what the run has to do."""

import inspect
import math
import mmap
import traceback
from contextlib import suppress
from enum import Flag, auto
from pathlib import Path

from harness.checks.finding import Finding
from harness.devices.allocator import all_in_use, heap_in_use, return_freed_memory
from harness.devices.budget import budget
from harness.devices.limits import ADDRESSES, DATA, Limits
from harness.healing.healer import Healer
from harness.resources import gauges, in_workers
from harness.resources.growth import SHORT_SHARE, Growth
from harness.resources.leaks import Look, Subject, look, roots_of
from harness.watchdog import kills

MB = 2**20
# Address space that is reserved once a leak is found, and never touched, so it costs no RAM. If the
# run hits a ulimit, releasing the reserve leaves room to write the post-mortem.
RESERVE_BYTES = 16 * MB


class Need(Flag):
    SAVE = auto()
    NEW_WORKERS = auto()
    NEW_PROCESS = auto()


class MemoryWatch:
    def __init__(self, healer: Healer) -> None:
        self.healer, self.module, self.source = healer, healer.module, healer.source
        self.may_restart = False
        self.own = Growth("memory", self._look_here)
        self.workers = Growth("the loader workers' memory", self._look_in_a_worker)
        self.device = Growth("the device's memory", self._look_at_the_device)
        self.kinds = self.own, self.workers, self.device
        self.need = Need(0)  # Until the loop has met it.
        self.has_news = False  # For the note.
        self.curves: dict[str, float] = {}  # For TensorBoard, in megabytes.
        self._limits = Limits()
        self._worker_gauge = gauges.WorkerGauge(self._limits)
        self._peak_gauge = gauges.PeakGauge()
        frames = traceback.walk_stack(inspect.currentframe())
        self._lasting_frames = frozenset(frame.f_code for frame, _ in frames)
        self._saves_at = 1 / 2  # The share of the room at which the next checkpoint is due.
        self._first_heap: int | None = None
        self._is_mostly_pool = False
        self.has_trimmed = False
        self._reserve: mmap.mmap | None = None

    @property
    def worst(self) -> Growth:
        return max(self.kinds, key=lambda growth: growth.share)

    def sample(self) -> None:
        step, limit = self.module.state.step, self._limits.tightest()
        level = gauges.own_level(self._limits, limit)
        if self.own.add(step, level, limit):
            self.has_news = True
            self._mind_the_pool()
        self.curves |= {"program": level / MB, "harness": budget.held / MB, "free": limit.free / MB}
        if reading := self._worker_gauge.read(self.workers.unit):
            self.has_news |= self.workers.add(step, *reading)
            self.workers.copies = self._worker_gauge.count
            self.curves["workers' growth"] = reading[0] / MB
        if on_device := gauges.read_device(self.module.device):
            allocated, its_limit, self.device.peak = on_device
            self.has_news |= self.device.add(step, allocated, its_limit)
            self.curves["device"] = allocated / MB
        worst, log = self.worst, self.healer.log
        is_leaking = worst.share > 0 and worst.leak is not None and not worst.is_bounded
        log.steps_of_room = worst.limit.free / max(worst.rate, 1) if is_leaking else math.inf
        if is_leaking and self._reserve is None and limit.name in (DATA, ADDRESSES):
            self._reserve = mmap.mmap(-1, RESERVE_BYTES, access=mmap.ACCESS_COPY)
        if worst.share > 1 / 4:
            self._decide()
        else:
            log.is_outgrown = False

    def investigate(self) -> list[Finding]:
        left = self._steps_left()
        found = [each for growth in self.kinds for each in growth.investigate(left)]
        self.has_news |= bool(found)
        return found

    def note(self, path: Path, rank: int | None) -> kills.Note:
        growth, note = self.worst, kills.blank(path.name, self.module.state.step, rank)
        if growth.share:
            first, leak = growth.marks[0].level, growth.leak
            points = *growth.marks, growth.now
            note["curve"] = [(step, max(round((level - first) / MB), 0)) for step, level in points]
            note["text"], note["share"] = growth.describe(), growth.share
            note["leak"], note["line"] = (leak.text, leak.line) if leak else ("", None)
            note["is_on_the_host"] = growth is not self.device
        return note

    def is_exhausted(self) -> bool:
        """Whether growth has used up this process's memory. Call it after an error.

        It releases the reserve and takes a fresh sample, since none is taken during healing trials.
        """
        had_reserve, self._reserve = self._reserve is not None, None
        with suppress(Exception):  # Anything may fail now.
            self.sample()
        self._reserve = None
        return self.own.share > 1 / 2 and self.own.limit.free < (1 + had_reserve) * RESERVE_BYTES

    def stop(self) -> None:
        for growth in self.kinds:
            growth.stop()
        self._reserve = None

    def _decide(self) -> None:
        left, worst = self._steps_left(), self.worst
        is_a_leak = worst.is_named or (self.may_restart and not worst.is_bounded)
        self.healer.log.is_outgrown = worst.share >= (1 / 2 if is_a_leak else SHORT_SHARE)
        can_replace = self.source.has_workers and self.healer.config.enabled
        is_due = worst.share >= (self._saves_at if is_a_leak else max(self._saves_at, SHORT_SHARE))
        if is_due and not (worst.fits(left) or (worst is self.workers and can_replace)):
            # Save again each time the remaining room halves, so that a kill loses little work.
            self._saves_at = (1 + worst.share) / 2
            self.need |= Need.SAVE
        self.own.peak = self._peak_gauge.read()
        if can_replace and self.workers.size >= self.own.size and self.workers.is_short(left):
            self.need |= Need.NEW_WORKERS
        elif self.may_restart and any(growth.is_short(left) for growth in self.kinds):
            self.need |= Need.NEW_PROCESS

    def _steps_left(self) -> int | None:
        source = self.source
        return source.num_steps - self.module.state.step if source.knows_its_length else None

    def _mind_the_pool(self) -> None:
        """Growth that is not in use is the allocator's, which can be told to give it back."""
        in_use = all_in_use() - budget.held
        self._first_heap = in_use if self._first_heap is None else self._first_heap
        unused = self.own.size - (in_use - self._first_heap)
        self._is_mostly_pool = unused > 3 / 4 * self.own.size
        if unused > self.own.room / 4:
            return_freed_memory()
            self.has_trimmed = True
            self.own.limit = self._limits.tightest()
            self.own.drop_to(gauges.own_level(self._limits, self.own.limit))

    def _subject(self, growth: Growth) -> Subject:
        def level() -> float:
            return growth.now.level

        roots = roots_of(self.module, self.source)
        return Subject(roots, level, growth.unit, lasting_frames=self._lasting_frames)

    def _look_here(self, is_thorough: bool) -> Look:
        subject = self._subject(self.own)
        settings, snapshots = self.module.settings, self.healer.snapshots

        def allocated() -> int:
            """The records for a replay may keep alive what the loop has dropped."""
            return heap_in_use() - budget.held - settings.bytes_since(snapshots.earliest)

        subject.allocated = allocated
        return look(subject, is_thorough and not self._is_mostly_pool)

    def _look_at_the_device(self, is_thorough: bool) -> Look:
        subject = self._subject(self.device)
        subject.device = self.module.device.type
        return look(subject, is_thorough)

    def _look_in_a_worker(self, is_thorough: bool) -> Look:
        """It holds up the run, so it is made only once the growth is large."""
        yield from ()
        if not is_thorough:
            return None
        samples = self.source.samples or in_workers.samples_of_a_loader(
            roots_of(self.module, self.source)
        )
        return in_workers.look_in_a_worker(samples) if samples else None
