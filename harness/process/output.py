"""Output that cannot end a run, and in which users' text cannot steer a terminal."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

# Control characters but tab and newline, and those that reverse the direction of a line.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
GONE = errno.EPIPE, errno.EIO  # The reader has ended, or the terminal has.


def printable(text: object) -> str:
    """With each control character as its escape, such as \\x1b."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(text: object) -> None:
    print(printable(text))


def say_error(text: object) -> None:
    print(f"error: {printable(text)}", file=sys.stderr)


def discard(stream: Any) -> None:
    """Redirect the stream's file descriptor to the null device.

    That also drops what is still buffered, and what native code or a later child process writes.
    """
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Forgiving:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.failure: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stream"), name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self.stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self.stream.flush())

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            if self.stream is not None:  # It is None if the process was started without it.
                action()
        except (OSError, ValueError) as error:
            self.failure = self.failure or error
            if getattr(error, "errno", None) in GONE:
                discard(self.stream)


def forgiving(stream: Any) -> Any:
    return stream if isinstance(stream, Forgiving) else Forgiving(stream)


@contextmanager
def forgiving_output() -> Iterator[None]:
    """For every `print` in the block, the user's own included."""
    streams = forgiving(sys.stdout), forgiving(sys.stderr)
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            yield
        finally:
            for stream in streams:
                stream.flush()


def aligned(table: Iterable[Iterable[object]]) -> list[str]:
    """A small table as indented lines."""
    rows = [
        [
            f"{cell:.3f}" if isinstance(cell, float) else "" if cell is None else str(cell)
            for cell in row
        ]
        for row in table
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
