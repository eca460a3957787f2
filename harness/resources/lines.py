"""In which of the user's lines does a quantity rise: a list's length, the heap, or the clock?

Python's and torch's profilers know functions and allocations, but not the line of a loop that
appends, or that takes the time. The interpreter's own trace hook does.
"""

import inspect
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import dataloader

from harness.process.code_owners import owner_of

MAX_EVENTS = 300_000  # About a second. The user's loop may do anything before its next step.


class Line(NamedTuple):
    file: str
    number: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        return f"{self} (`{self.source}`)" if self.source else str(self)


class LineMeter:
    """A library's work counts for the line that called it, and the harness's own for None."""

    _running: "LineMeter | None" = None

    def __init__(self, read: Callable[[], float]) -> None:
        self.rises: dict[Line | None, float] = defaultdict(float)
        self.loading: set[Line | None] = set()  # The lines that ask a DataLoader for a batch.
        self.is_on = False
        self._read = read
        # Without `disable`, torch.compile would try to compile the trace hook itself.
        self._hook: Any = torch.compiler.disable(self._event)

    @staticmethod
    def is_in_use() -> bool:
        return LineMeter._running is not None

    def __enter__(self) -> "LineMeter":
        """It measures nothing while a debugger or a coverage tool has the hook."""
        if sys.gettrace() is None:
            self._line: Line | None = None
            self._last, self._events, self._pid = self._read(), 0, os.getpid()
            self.is_on, LineMeter._running = True, self
            for frame in _frames(inspect.currentframe()):
                frame.f_trace = self._hook
            sys.settrace(self._hook)
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_on = False
        if LineMeter._running is self:
            LineMeter._running = None
        if sys.gettrace() is self._hook:
            sys.settrace(None)
            for frame in _frames(inspect.currentframe()):
                frame.f_trace = None

    def highest(self) -> Line | None:
        """The line in which it rose most, if it rose in any."""
        lines = {line: rise for line, rise in self.rises.items() if line and rise > 0}
        return max(lines, key=lines.__getitem__, default=None)

    def _event(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._events += 1
        if not self.is_on or self._events > MAX_EVENTS or os.getpid() != self._pid:
            self.__exit__()
            return None
        file = frame.f_code.co_filename
        owner = owner_of(file)
        if event == "call" and file == dataloader.__file__:
            self.loading.add(self._line)
        if event == "call" and owner != "user" and not (owner == "harness" and self._line):
            return None
        now = self._read()
        self.rises[self._line] += now - self._last
        self._last = now
        running = next(_frames(frame.f_back), None) if event == "return" else frame
        is_users = running and owner_of(running.f_code.co_filename) == "user"
        self._line = (
            Line(running.f_code.co_filename, running.f_lineno) if running and is_users else None
        )
        return self._hook


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The user's and the harness's, from this one outwards."""
    while frame:
        if owner_of(frame.f_code.co_filename) in ("user", "harness"):
            yield frame
        frame = frame.f_back
