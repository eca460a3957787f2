"""Notice a process that keeps dying at one step, where no handler can run."""

from contextlib import suppress
from pathlib import Path
from typing import IO

NOT_STARTED = -1


class CrashLog:
    """A file that names the running step, and is gone after any orderly end."""

    def __init__(self, config_digest: str) -> None:
        self.config_digest = config_digest  # With other settings, the count starts again.
        self.step = NOT_STARTED  # The step at which earlier attempts died.
        self.count = 0  # How many of them did in a row.
        self._file: IO[bytes] | None = None

    def open(self, path: Path) -> None:
        self.path = path
        with suppress(OSError, ValueError):
            running, step, count, digest = self.path.read_text().split()
            if digest == self.config_digest:
                self.step, self.count = int(step), int(count)
                if int(running) != NOT_STARTED:
                    self.count = self.count + 1 if int(running) == self.step else 1
                    self.step = int(running)
        self._file = self.path.open("wb", buffering=0)
        line = f"{NOT_STARTED:12d} {self.step} {self.count} {self.config_digest}\n"
        self._file.write(line.encode())

    def mark(self, step: int) -> None:
        if self._file:
            with suppress(OSError):
                self._file.seek(0)
                self._file.write(b"%12d" % step)

    def close(self, forget: bool) -> None:
        if self._file:
            self._file.close()
            self._file = None
            if forget:
                with suppress(OSError):
                    self.path.unlink()
