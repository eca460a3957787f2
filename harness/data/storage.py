"""Wait out a fault of the storage, which says nothing about the sample that is being read."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

FIRST_PAUSE_S = 0.05  # Each further pause is twice as long.
LONGEST_PAUSE_S = 10.0
MAX_WRAPPERS = 10  # A chain of exceptions may be a cycle.
# A missing file or a refused permission is a fact about one sample, so neither is listed.
_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ETIMEDOUT),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENODEV, errno.ENXIO, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}


def is_storage_error(error: BaseException | None) -> bool:
    """Also if a decoder or an HTTP client has wrapped it in an error of its own."""
    for _ in range(MAX_WRAPPERS):
        if error is None:
            break
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        if isinstance(error, OSError) and (error.errno in _ERRNOS or _is_busy_server(error)):
            return True
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return False


def _is_busy_server(error: OSError) -> bool:
    """urllib's errors have a `status`, and those of requests a `response.status_code`."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", getattr(error, "status", None))
    return isinstance(status, int) and (status in (408, 429) or status >= 500)


@dataclass
class Patience:
    limit_s: float  # For one outage.
    waited_s: float = 0.0  # For all of them together.
    gave_up_on: Exception | None = None

    def pauses(self, share: float = 1.0) -> Iterator[None]:
        """Sleeps before each item, ever longer, until this share of the limit is spent."""
        left, pause = share * self.limit_s, FIRST_PAUSE_S
        while left > 0 and not self.gave_up_on:
            time.sleep(pause := min(pause, left, LONGEST_PAUSE_S))
            self.waited_s += pause
            left, pause = left - pause, 2 * pause
            yield


_patience: ContextVar[Patience | None] = ContextVar("patience", default=None)


@contextmanager
def patient(limit_s: float) -> Iterator[Patience]:
    """Inside the block, `read` tries again after a fault of the storage."""
    token = _patience.set(patience := Patience(limit_s))
    try:
        yield patience
    finally:
        _patience.reset(token)


def is_patient() -> bool:
    """Whether `read` would try again."""
    return _patience.get() is not None


def read(load: Callable[[], T]) -> T:
    if (patience := _patience.get()) is None:
        return load()
    pauses = patience.pauses()
    while True:
        try:
            return load()
        except Exception as error:
            if not is_storage_error(error):
                raise
            if next(pauses, "spent"):
                patience.gave_up_on = patience.gave_up_on or error
                raise
