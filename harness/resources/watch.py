"""When memory and speed are sampled. A step between two samples pays for two looks at the clock."""

from collections import deque
from contextlib import suppress
from itertools import islice
from statistics import fmean
from time import perf_counter, thread_time
from typing import NamedTuple

import psutil

from harness.checks.finding import Finding, FindingLog
from harness.checks.recorder import can_record, compilations
from harness.errors import describe
from harness.healing.healer import Healer
from harness.reporting.reporter import Reporter
from harness.resources.lines import LineMeter
from harness.resources.memory import MemoryWatch
from harness.resources.slowdown import Interval, SlowdownWatch
from harness.watchdog import kills
from harness.watchdog.watchdog import Watchdog

CHECKS = "memory_growth", "slowdown"
# The pause between two samples is at most this many times the cost of taking one.
SAMPLE_EVERY = 1500
MIN_COST_S = 1e-4  # Some systems count a thread's time in coarse ticks.
FIRST_STEP = 2  # Of an attempt. By then the optimizer has its state.
CURVES_EVERY_S = 5.0
NOTE_EVERY_S = 0.5
NOTED_SHARE = 1 / 8  # Of the room. From here on the run keeps a note, in case it is killed.


class Totals(NamedTuple):
    """Since the attempt began."""

    clock: float
    steps: int
    attempts: int
    in_steps_s: float  # Without waiting for data.
    waited_s: float


class ResourceWatch:
    def __init__(
        self, healer: Healer, log: FindingLog, reporter: Reporter, watchdog: Watchdog
    ) -> None:
        self.module, self.source, self.log = healer.module, healer.source, log
        self.reporter, self.watchdog = reporter, watchdog
        self.memory = MemoryWatch(healer)
        self.slowdown = SlowdownWatch(self.module, self.source)
        self._checks = set() if "all" in log.skipped else {*CHECKS} - {*log.skipped}
        self._steps = 0
        self._in_steps_s = self._next_sample = self._noted_at = 0.0
        self._costs_s: deque[float] = deque(maxlen=3)  # Of the latest samples.
        self._counts_compilations = "slowdown" in self._checks and can_record()
        self._compiled = compilations() if self._counts_compilations else 0
        self._sampled: Totals | None = None
        self._charted: Totals | None = None

    def after_a_step(self, computed_s: float) -> None:
        self._steps += 1
        self._in_steps_s += computed_s
        if self._counts_compilations and self._compiled != compilations():
            self._compiled = compilations()
            self.log.add(self.slowdown.after_a_compilation())
            self._sampled = None
        if perf_counter() >= self._next_sample and self._steps >= FIRST_STEP:
            with suppress(OSError, MemoryError, psutil.Error):  # The step's own error says more.
                self._sample()

    def stop(self) -> None:
        """Remove any trace hook, and draw the curves' last point."""
        self.memory.stop()
        self.slowdown.stop()
        if self._sampled and self._charted and self._sampled.steps > self._charted.steps:
            self._chart(self._sampled)

    def write_note(self, ends_in_a_restart: bool = False) -> kills.Note:
        path = self.watchdog.memory_note
        note = self.memory.note(path, self.watchdog.rank)
        note["ending"] = "restart" if ends_in_a_restart else None
        with suppress(OSError):
            kills.write(path.parent, note)
        return note

    def _sample(self) -> None:
        start_s, before, memory = thread_time(), self._sampled, self.memory
        attempts, waited_s = self.module.attempts, self.source.waited_s
        now = Totals(perf_counter(), self._steps, attempts, self._in_steps_s, waited_s)
        is_plain = before and now.attempts - before.attempts == now.steps - before.steps
        if before and is_plain and not LineMeter.is_in_use():
            self.slowdown.add(self._interval(before, now))
        had_trimmed = memory.has_trimmed
        memory.sample()
        if memory.has_trimmed != had_trimmed:
            self.slowdown.start_afresh()
        self._costs_s.append(thread_time() - start_s)
        self._look_closer()
        is_notable = memory.has_news and memory.worst.share > NOTED_SHARE
        if is_notable and now.clock - self._noted_at > NOTE_EVERY_S:
            memory.has_news, self._noted_at = False, now.clock
            self.write_note()
        if self._charted is None:
            self._charted = now
        elif now.clock - self._charted.clock >= CURVES_EVERY_S:
            self._chart(now)
        self._sampled = now._replace(clock=perf_counter())
        self._next_sample = self._sampled.clock + self._pause(now, before)

    def _look_closer(self) -> None:
        """Advance the searches for leaks and slowdowns, which take turns with the one trace hook.

        An error in either search must not stop the run.
        """
        try:
            if "memory_growth" in self._checks and not self.slowdown.is_profiling:
                self.log.add(self.memory.investigate())
            is_free = self.slowdown.is_profiling or not LineMeter.is_in_use()
            if "slowdown" in self._checks and is_free:
                self.log.add(self.slowdown.advance())
        except Exception as error:
            self._checks = set()
            self.stop()
            text = f"Leaks and slowdowns could not be looked into: {describe(error)}"
            self.log.add([Finding("memory_growth", text, is_mistake=False)])

    def _pause(self, now: Totals, before: Totals | None) -> float:
        """The seconds until the next sample.

        The pause starts short and at most doubles each time. While memory grows, it stays short
        enough that a sample falls on each mark of `Growth`.
        """
        if LineMeter.is_in_use() or not before:
            return 0.0
        factor = min(2, *(0.6 * growth.samples_to_a_mark for growth in self.memory.kinds))
        return min(
            factor * (now.clock - before.clock), SAMPLE_EVERY * max(min(self._costs_s), MIN_COST_S)
        )

    def _interval(self, before: Totals, now: Totals) -> Interval:
        steps = now.steps - before.steps
        sizes = [result.batch_bytes for result in islice(reversed(self.reporter.history), steps)]
        seconds, waited_s = now.clock - before.clock, now.waited_s - before.waited_s
        return Interval(steps, seconds / steps, waited_s / steps, fmean(sizes or [0]))

    def _chart(self, now: Totals) -> None:
        before, self._charted = self._charted, now
        assert before is not None
        steps = now.steps - before.steps
        total, in_steps, data = (
            1000 * (getattr(now, name) - getattr(before, name)) / steps
            for name in ("clock", "in_steps_s", "waited_s")
        )
        parts = {"data": data, "step": in_steps, "between steps": total - in_steps - data}
        self.reporter.curves({"memory_mb": self.memory.curves, "time_ms": parts})
