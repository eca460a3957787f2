"""The watchdog's own process. It follows the pulse, and looks at the stacks when that stops.

Time is counted in ticks of this process. While a laptop sleeps or the job is stopped, none passes.
"""

import json
import mmap
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from harness.devices import cgroup
from harness.process.output import printable
from harness.watchdog import kills, processes, reports, stacks
from harness.watchdog.pulse import DUMP, EXIT, IDLE, PULSE, SLOW, Orders

TICK_S = 0.1
# This factor has two uses. With a timeout, slow work such as validation may take this many times
# the limit. Without one, the limit is this many times the longest step so far.
ROOM = 10
# The factor for slow work without a timeout. A hang is then only reported, so waiting longer does
# little harm.
SLOW_LEARNED = 20
ANSWER_S = 2.0  # A thread that takes longer to answer cannot get the GIL.
# A rank that waits in a collective delays its report this long, so that the rank that is really
# stuck reports first.
GRACE_S = 8.0
KILLS_EVERY_TICKS = 50  # A large process takes seconds to die after its kill is counted.
MAX_WORKERS = 16  # Whose stacks are asked for.
WHERE = {
    "step": "",
    "loader": " in the loader,",
    "disk": " waiting for the disk,",
    "collective": " in a collective, waiting for the other processes,",
}


class Watcher:
    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.folder = Path(orders.folder)
        self.pulse = mmap.mmap(orders.pulse_fd, PULSE.size)
        self.longest_s = 0.0  # Of the steps so far.
        self.first_step: int | None = None
        self._counter = Path(orders.kill_counter)
        self._kills = [orders.kills]  # The last two counts.
        self._ticks = 0
        self.old_reports = reports.read(self.folder)
        # While this file keeps changing, the other ranks know that this one is slow for a reason.
        self.excuse = self.folder.with_name(f".busy-{orders.rank}")

    def run(self) -> None:
        while True:
            self._watch(self._read())

    def _watch(self, pulse: tuple[int, int, int]) -> None:
        """Until the pulse changes."""
        _, step, phase = pulse
        self.first_step = step if self.first_step is None else self.first_step
        limit_s = self.orders.timeout_s or max(self.orders.least_s, ROOM * self.longest_s)
        slow_limit_s = limit_s * (ROOM if self.orders.timeout_s else SLOW_LEARNED)
        stalled_s, look_at_s, is_a_step = 0.0, limit_s, phase != SLOW
        excused = reported = False
        while self._tick() == pulse:
            if phase == IDLE or processes.state_of(self.orders.pid) in processes.STOPPED:
                stalled_s, look_at_s = 0.0, limit_s
                continue
            stalled_s += TICK_S
            if excused:
                self._excuse()
            if stalled_s < look_at_s or reported:
                continue
            dump = self._dump()
            stack = stacks.within_the_run(stacks.parse(dump).get(self.orders.thread, []))
            is_slow = phase == SLOW or stacks.shows(stacks.SLOW_WORK, stack)
            has_room = (is_slow or step == self.first_step) and stalled_s < slow_limit_s
            waits = stacks.place_of(stack) == "collective"
            is_a_step &= not is_slow
            if stacks.shows(stacks.DEBUGGER, stack):
                stalled_s, look_at_s, excused, is_a_step = 0.0, limit_s, True, False
            elif has_room or (waits and self._another_is_excused(pulse)):
                look_at_s, excused = stalled_s + limit_s, not waits
            elif self._read() == pulse:
                self._report(step, stalled_s, stack, dump)
                excused, reported = False, True
        if is_a_step:
            self.longest_s = max(self.longest_s, stalled_s)
        if reported:
            self._say(f"step {step}: the run goes on, after {stalled_s:.0f} s.")

    def _read(self) -> tuple[int, int, int]:
        return PULSE.unpack_from(self.pulse)

    def _tick(self) -> tuple[int, int, int]:
        # Forked workers keep the pipe open, so its end alone does not show the parent's death.
        if select.select([sys.stdin], [], [], TICK_S)[0] or os.getppid() != self.orders.pid:
            self._after_the_end()
            raise SystemExit
        self._ticks += 1
        if not self._ticks % KILLS_EVERY_TICKS:
            self._kills = [*self._kills[-1:], cgroup.kills(self._counter)]
        return self._read()

    def _after_the_end(self) -> None:
        """Report that the training process has died.

        A run that ends normally kills its watcher first, so this is only reached after a crash or
        kill.
        """
        if cgroup.kills(self._counter) > self._kills[0]:
            with suppress(OSError):
                note, step = Path(self.orders.memory_note), self._read()[1]
                text = kills.record_a_kill(note, step, self.orders.rank)
                print(printable(text), file=sys.stderr, flush=True)
        if self.orders.last_command:
            nowhere = subprocess.DEVNULL
            subprocess.run(self.orders.last_command, stdout=nowhere, stderr=nowhere, check=False)

    def _excuse(self) -> None:
        if self.orders.rank is not None:
            with suppress(OSError):
                self.excuse.write_text(str(time.monotonic()))

    def _another_is_excused(self, pulse: tuple[int, int, int]) -> bool:
        def excuses() -> list[bytes]:
            with suppress(OSError):
                return [path.read_bytes() for path in sorted(self.folder.parent.glob(".busy-*"))]
            return []

        before = excuses()
        for _ in range(round(GRACE_S / TICK_S) if self.orders.rank is not None else 0):
            if self._tick() != pulse or excuses() != before:
                return True
        return False

    def _dump(self) -> str:
        """Get the training process's stacks from its helper thread, or else by a signal.

        The signal handler needs no GIL, but is safe only while no Python code runs. It is therefore
        used only if the helper thread does not answer.
        """
        asked = self._written_after(lambda: os.write(sys.stdout.fileno(), DUMP))
        return asked or self._written_after(lambda: os.kill(self.orders.pid, signal.SIGURG))

    def _written_after(self, ask: Callable[[], object]) -> str:
        file = self.orders.stacks_fd
        os.ftruncate(file, 0)
        with suppress(ProcessLookupError):
            ask()
        size = 0
        for _ in range(round(ANSWER_S / TICK_S)):
            self._tick()
            size, before = os.fstat(file).st_size, size
            if size == before > 0:
                break
        return os.pread(file, size, 0).decode()

    def _workers(self) -> dict[int, str]:
        """The stacks of forked workers, which have inherited the handler. Others ignore it."""
        children = (pid for pid in processes.children_of(self.orders.pid) if pid != os.getpid())
        return {
            pid: self._written_after(partial(os.kill, pid, signal.SIGURG))
            for pid in list(children)[:MAX_WORKERS]
        }

    def _report(self, step: int, stalled_s: float, stack: stacks.Stack, dump: str) -> None:
        orders, where, line = self.orders, stacks.place_of(stack), stacks.users_line(stack)
        if where == "loader" and not line:
            workers = {pid: text for pid, text in self._workers().items() if text}
            dump += "".join(f"\nWorker process {pid}\n{text}" for pid, text in workers.items())
            threads = (each for text in workers.values() for each in stacks.parse(text).values())
            line = next(
                filter(None, map(stacks.users_line, map(stacks.in_a_worker, threads))), None
            )
        if processes.state_of(orders.pid) == processes.WAITS_FOR_A_DISK:
            where = "disk"
        shown = line or next(iter(stack), "a place that Python cannot show")
        text = f"no progress for {stalled_s:.0f} s. It is stuck{WHERE[where]} at {shown}."
        for other in reports.read(self.folder) if where == "collective" else ():
            if other not in self.old_reports and other["where"] != "collective":
                text += f" The cause is {reports.headline(other)}"
        rank = "" if orders.rank is None else f"-rank-{orders.rank}"
        hang = reports.Hang(
            format=reports.FORMAT,
            step=step,
            rank=orders.rank,
            where=where,
            line=f"{line.file}:{line.line}" if line else None,
            text=text,
            exits=orders.timeout_s is not None,
            file=f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-step-{step}{rank}.txt",
        )
        then = "The process exits, and can be resumed." if hang["exits"] else orders.advice
        self._say(f"{reports.headline(hang)} {then}\n  Stacks: {self.folder / hang['file']}")
        # The run folder may be on the very disk that hangs.
        writer = threading.Thread(target=reports.write, args=(self.folder, hang, dump), daemon=True)
        writer.start()
        writer.join(GRACE_S)
        if hang["exits"]:
            self._end_the_run()

    def _end_the_run(self) -> None:
        os.write(sys.stdout.fileno(), EXIT)
        for _ in range(round(ANSWER_S / TICK_S)):
            self._tick()
        os.kill(self.orders.pid, signal.SIGKILL)

    def _say(self, text: str) -> None:
        if self.orders.timeout_s or not self.orders.quiet:
            with suppress(OSError):
                print(printable(text), file=sys.stderr, flush=True)


def main() -> None:
    watcher = Watcher(Orders(**json.loads(sys.argv[1])))
    try:
        watcher.run()
    except BrokenPipeError:  # The training process has just ended.
        return
    finally:
        watcher.excuse.unlink(missing_ok=True)
