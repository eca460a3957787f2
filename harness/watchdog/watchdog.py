"""The watchdog within the training process: it gives signs of life, and answers the watcher."""

import faulthandler
import json
import mmap
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO

from harness.devices import cgroup
from harness.distributed import DistContext
from harness.errors import EXIT_INTERRUPTED, require
from harness.process.helpers import command_for
from harness.state.registry import StateRegistry
from harness.state.run_folder import RunFolder
from harness.watchdog import kills
from harness.watchdog.pulse import EXIT, IDLE, PULSE, SLOW, STEP, Orders

LEAST_S = 30.0
SETTINGS = {"train": "trainer.step_timeout_s", "fit": "step_timeout_s"}
WATCHER = "harness.watchdog.watcher"
PAGE_WRITER = "harness.reporting.page.run_page"  # For a run that dies without a word.

# The stack dump file of each open run. SIGURG writes to the last one.
_dump_files: list[IO[bytes]] = []


class Watchdog:
    def __init__(
        self,
        folder: RunFolder,
        state: StateRegistry,
        dist: DistContext,
        timeout_s: float | None,
        entry: str,
        quiet: bool,
    ) -> None:
        self._is_supported = os.name == "posix"
        valid = self._is_supported or timeout_s is None
        require(valid, "trainer.step_timeout_s", timeout_s, "left out on this system")
        self.folder, self.state, self.timeout_s, self.quiet = folder, state, timeout_s, quiet
        self.rank = dist.rank if dist.world_size > 1 else None
        setting = SETTINGS.get(entry)
        self.advice = "It is left to run" + (f"; {setting} would end it." if setting else ".")
        self._pulse: mmap.mmap | bytearray = bytearray(PULSE.size)
        self._note_name = kills.new_name(self.rank)
        self._beats, self._phase = 0, IDLE
        self._watcher = ExitStack()  # Closing this stack ends the watcher process.
        self._reports_to: Path | None = None

    @property
    def memory_note(self) -> Path:
        return self.folder.memory / self._note_name

    def beat(self) -> None:
        self._beats += 1
        PULSE.pack_into(self._pulse, 0, self._beats, self.state.step, self._phase)

    @contextmanager
    def watching(self, is_slow: bool = False) -> Iterator[None]:
        """In this block the beats must keep coming. Outside, a user's loop may take its time."""
        self._phase = SLOW if is_slow else STEP
        self.beat()
        try:
            yield
        finally:
            self._phase = IDLE
            self.beat()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._watcher:
            if self._is_supported:
                self._start(self._watcher)
            yield

    def follow_the_folder(self) -> None:
        """The watcher learns where to report at its start, so a run that moves needs a new one."""
        if self._reports_to not in (None, self.folder.hangs):
            self._watcher.close()
            self._start(self._watcher)

    def _start(self, stack: ExitStack) -> None:
        pulse = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        dumps = stack.enter_context(tempfile.TemporaryFile("ab+", buffering=0))  # noqa: SIM115
        self._reports_to = hangs = self.folder.hangs
        pulse.truncate(PULSE.size)
        self._pulse = mmap.mmap(pulse.fileno(), PULSE.size)
        self.beat()
        stack.enter_context(_dumping_on_signal(dumps))
        orders = Orders(
            pid=os.getpid(),
            thread=threading.get_ident(),
            pulse_fd=pulse.fileno(),
            stacks_fd=dumps.fileno(),
            folder=str(hangs),
            memory_note=str(self.memory_note),
            kill_counter=str(counter := cgroup.kill_counter()),
            kills=cgroup.kills(counter),
            rank=self.rank,
            timeout_s=self.timeout_s,
            least_s=LEAST_S,
            advice=self.advice,
            quiet=self.quiet,
            last_command=[] if self.rank else command_for(PAGE_WRITER, self.folder.path),
        )
        # The watcher inherits this signal mask, so it survives Ctrl-C and other requests to end.
        # Ctrl-Z is not blocked, and suspends the watcher along with the run.
        ends = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ends)
        try:
            watcher = subprocess.Popen(
                command_for(WATCHER, json.dumps(asdict(orders)), flags=("-I", "-S")),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=(orders.pulse_fd, orders.stacks_fd),
                bufsize=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        stack.enter_context(watcher)
        thread = threading.Thread(target=_answer, args=(watcher.stdout, dumps), daemon=True)
        thread.start()
        stack.callback(hangs.with_name(f".busy-{self.rank}").unlink, missing_ok=True)
        stack.callback(thread.join)
        stack.callback(watcher.kill)


@contextmanager
def _dumping_on_signal(file: IO[bytes]) -> Iterator[None]:
    """SIGURG is ignored by default, so it harms no process that lacks the handler."""
    _dump_files.append(file)
    faulthandler.register(signal.SIGURG, file)
    try:
        yield
    finally:
        _dump_files.remove(file)
        faulthandler.unregister(signal.SIGURG)
        if _dump_files:
            faulthandler.register(signal.SIGURG, _dump_files[-1])


def _answer(requests: IO[bytes], dumps: IO[bytes]) -> None:
    while request := requests.read(1):
        if request == EXIT:
            os._exit(EXIT_INTERRUPTED)
        faulthandler.dump_traceback(dumps)
