"""Steps that get lastingly slower on batches of the same size, and what makes them so."""

import re
import timeit
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import NamedTuple

import torch

from harness.checks.finding import Finding
from harness.data.source import BatchSource
from harness.devices.private_names import find
from harness.resources.bounds import Bound
from harness.resources.leaks import Look, Subject, piled_up_hooks, roots_of
from harness.resources.lines import Line, LineMeter
from harness.step.module import TrainModule

WINDOW_S, WINDOW_STEPS, WINDOW_SAMPLES = 1.0, 20, 4  # A window has at least all of these.
LASTING_WINDOWS = 3
# Steps count as slower by one of these factors once that has cost so many seconds.
SLOWER = (2.0, 3.0), (1.5, 30.0)
# The machine is blamed only after the run has lost this much time, since brief load is common.
MACHINE_S = 10.0
SAME_SIZE = 1.2
EXPLAINS = 2 / 3  # Of the time that a step has gained.
PROFILED_STEPS, PROFILED_S = 8, 0.1
MAX_RECOMPILES = 32
DENORMAL_SHARE = 0.01
SCHEDULER = Path("/proc/thread-self/schedstat")


class Interval(NamedTuple):
    """Between two samples. The rest are means over its steps."""

    steps: int
    step_s: float  # From one step's end to the next one's.
    data_s: float
    batch_bytes: float


@dataclass
class Window:
    last_step: int
    steps: int
    step_s: float
    data_s: float
    batch_bytes: float
    trained: int  # The weights that have gradients.
    queued: float  # The share of its time that the training thread waited for a core.
    probe_s: float  # For a fixed piece of work.
    profile: dict[Line | None, float] = field(default_factory=dict)  # Seconds for each step.
    loading: set[Line | None] = field(default_factory=set)

    def is_like(self, other: "Window") -> bool:
        sizes = self.batch_bytes, other.batch_bytes
        return max(sizes) <= SAME_SIZE * min(sizes) and self.trained == other.trained


class SlowdownWatch:
    def __init__(self, module: TrainModule, source: BatchSource) -> None:
        self.module, self.source = module, source
        self.is_profiling = False  # While true, this watch holds Python's trace hook.
        self._intervals: list[Interval] = []
        self._findings: list[Finding] = []
        self._latest: Window | None = None
        self._recompiles = 0
        self._has_slowed_before = False
        self._judging = self._judge()

    def start_afresh(self) -> None:
        """Take a new baseline, because the harness itself has changed what a step costs."""
        self.stop()
        self._judging = self._judge()

    def add(self, interval: Interval) -> None:
        self._intervals.append(interval)

    def advance(self) -> list[Finding]:
        next(self._judging, None)
        found, self._findings = self._findings, []
        return found

    def stop(self) -> None:
        self._judging.close()

    def after_a_compilation(self) -> list[Finding]:
        """A few are usual: for the first step, for validation, and for a shorter last batch."""
        self._recompiles += 1
        limit = find("torch._dynamo.config:recompile_limit", 8)
        reasons = find("torch._dynamo.utils:guard_failures", {})
        failures = {code: each for code, each in reasons.items() if each}
        if self._recompiles < min(limit, MAX_RECOMPILES) or not failures:
            return []
        code = max(failures, key=lambda each: len(failures[each]))
        reason = re.sub(r"^\d+/\d+: |\s*[#\n][\s\S]*", "", str(failures[code][-1]))
        text = (
            f"torch.compile is recompiling: {self._recompiles} steps so far have compiled "
            f"something, most often `{code.co_name}` at {code.co_filename}:{code.co_firstlineno}, "
            f"last because of `{reason}`. Keep that the same from step to step, or make it dynamic."
        )
        return [Finding("slowdown", text)]

    def _judge(self) -> Generator[None, None, None]:
        early: Window | None = None
        slow: list[Window] = []
        while True:
            now = self._latest = yield from self._window()
            if not (early and now.is_like(early)) or now.step_s < early.step_s / SAME_SIZE:
                yield from self._profile(now)
                early, slow = now, []
                continue
            slow = [*slow, now] if now.step_s >= SLOWER[-1][0] * early.step_s else []
            if not _has_lasted(slow, early):
                continue
            if finding := _of_the_machine(slow, early):
                if _lost_s(slow, early) >= MACHINE_S:
                    self._say(finding, slow, early)
                continue
            yield from self._profile(now)
            hooks = yield from self._hooks()
            cause = Finding("slowdown", hooks.text) if hooks else self._cause(now, early)
            self._say(cause, slow, early)
            self._has_slowed_before = True
            early, slow = now, []

    def _window(self) -> Generator[None, None, Window]:
        own: list[Interval] = []
        self._intervals = own
        start, queued_s = perf_counter(), _queued_s()
        while not (
            len(own) >= WINDOW_SAMPLES
            and sum(each.steps for each in own) >= WINDOW_STEPS
            and perf_counter() - start >= WINDOW_S
        ):
            yield
        return Window(
            self.module.state.step,
            sum(each.steps for each in own),
            median(each.step_s for each in own),
            median(each.data_s for each in own),
            fmean(each.batch_bytes for each in own),
            sum(weight.requires_grad for weight in self.module.stats.weights.values()),
            (_queued_s() - queued_s) / (perf_counter() - start),
            min(timeit.repeat(lambda: sum(range(2000)), number=1, repeat=5)),
        )

    def _profile(self, window: Window) -> Iterator[None]:
        self.is_profiling, steps, end = True, 0, perf_counter() + PROFILED_S
        try:
            with LineMeter(perf_counter) as meter:
                while meter.is_on and steps < PROFILED_STEPS and perf_counter() < end:
                    yield
                    steps += 1
        finally:
            self.is_profiling = False
        window.profile = {line: seconds / max(steps, 1) for line, seconds in meter.rises.items()}
        window.loading = meter.loading

    def _hooks(self) -> Look:
        subject = Subject(roots_of(self.module, self.source), lambda: self.module.state.step, 1)
        self.is_profiling = True
        try:
            hooks = yield from piled_up_hooks(subject)
        finally:
            self.is_profiling = False
        return hooks if hooks and hooks.bound != Bound.SURE else None

    def _cause(self, now: Window, early: Window) -> Finding:
        added_s = now.step_s - early.step_s
        gains = {line: s - early.profile.get(line, 0) for line, s in now.profile.items()}
        line = likeliest = max(gains, key=gains.__getitem__, default=None)
        gained_s = sum(gain for gain in gains.values() if gain > 0)
        if not line or gains[line] < EXPLAINS * max(gained_s, added_s):
            line = None
        if now.data_s - early.data_s > added_s / 2 or (line and line in now.loading):
            where = f", at {line.quoted()}" if line else ""
            return Finding("slowdown", f"The time goes to the loader{where}.")
        if denormal := self._denormal_numbers():
            return Finding("slowdown", denormal)
        if line and line in early.profile:
            return Finding("slowdown", f"The time goes to {line.quoted()}, whose work has grown.")
        if likeliest and self._has_slowed_before and now.batch_bytes:
            text = f"They keep getting slower, most of all at {likeliest.quoted()}."
            return Finding("slowdown", text)
        # A run may be meant to do more work from some step on, so this is only a note. If that work
        # keeps growing, a later window reports it as a mistake.
        if line:
            text = f"The time goes to {line.quoted()}, which did not run before."
        else:
            text = "No single line of yours accounts for that, and nor does the machine."
        return Finding("slowdown", text, is_mistake=False)

    def _denormal_numbers(self) -> str | None:
        tensors = self.module.state.checked_tensors() if self.module.device.type == "cpu" else []
        plain = [each.detach() for each in tensors if type(each.data) is torch.Tensor]
        floats = (each for each in plain if each.is_floating_point() and not each.is_sparse)
        sampled = [each.flatten()[:: each.numel() // 1024 + 1] for each in floats]
        count = sum(int(((t != 0) & (t.abs() < torch.finfo(t.dtype).tiny)).sum()) for t in sampled)
        share = count / max(sum(map(len, sampled)), 1)
        if share < DENORMAL_SHARE:
            return None
        return (
            f"{share:.0%} of the weights and the optimizer's state are denormal numbers, on which "
            "a CPU is slow. Call `torch.set_flush_denormal(True)`."
        )

    def _say(self, cause: Finding, slow: list[Window], early: Window) -> None:
        text = (
            f"Steps take {_ms(slow[-1].step_s)} at step {slow[-1].last_step:,}, and took "
            f"{_ms(early.step_s)} at step {early.last_step:,}, on batches of the same size."
        )

        def has_passed() -> bool:
            return bool(self._latest and self._latest.step_s < SLOWER[-1][0] * early.step_s)

        self._findings.append(
            Finding("slowdown", f"{text} {cause.text}", cause.is_mistake, has_passed)
        )


def _has_lasted(slow: list[Window], early: Window) -> bool:
    if len(slow) < LASTING_WINDOWS:
        return False
    ratio = min(each.step_s for each in slow[-LASTING_WINDOWS:]) / early.step_s
    return any(ratio >= factor and _lost_s(slow, early) >= seconds for factor, seconds in SLOWER)


def _lost_s(slow: list[Window], early: Window) -> float:
    return sum((each.step_s - early.step_s) * each.steps for each in slow)


def _of_the_machine(slow: list[Window], early: Window) -> Finding | None:
    """Blame the machine, if waiting for a core and throttling explain most of the slowdown."""
    recent = slow[-LASTING_WINDOWS:]
    queued = median(each.queued for each in recent)
    shared = (1 - early.queued) / max(1 - queued, 0.01)
    throttled = median(each.probe_s for each in recent) / early.probe_s
    if (shared * throttled) ** 2 < median(each.step_s for each in recent) / early.step_s:
        return None
    if shared >= throttled:
        why = f"the run waits for a core {queued:.0%} of the time. Look at what else runs there"
    else:
        why = f"a fixed piece of work takes {throttled:.1f} times as long. It may be throttled"
    return Finding("slowdown", f"The cause is the machine: {why}.")


def _queued_s() -> float:
    """How long this thread has waited for a core. Only Linux tells."""
    with suppress(OSError):
        return int(SCHEDULER.read_bytes().split()[1]) / 1e9
    return 0.0


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds < 0.01 else 0}f} ms"
