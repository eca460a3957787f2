"""Signals and the time limit ask the run to stop between steps, where its state is whole."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from harness.config import TrainerConfig

# The signals with which a person or a scheduler asks a program to save or to stop.
REQUESTS = [
    signal.Signals[name]
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


@contextmanager
def handling(more: list[str], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Within the block, SIGINT, SIGTERM and the signals named in `more` go to `handler`.

    So does SIGHUP if it would end the process, which under `nohup` it does not.
    """
    names = {"SIGINT", "SIGTERM", *more} & set(signal.Signals.__members__)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        names.add("SIGHUP")
    if threading.current_thread() is not threading.main_thread():
        names = set()
    before = {
        number: signal.signal(number, handler) for number in map(signal.Signals.__getitem__, names)
    }
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


class Interrupts:
    def __init__(self, config: TrainerConfig) -> None:
        self.received: int | None = None
        self.deadline = time.monotonic() + config.max_seconds

    def requested(self) -> bool:
        return self.received is not None or time.monotonic() >= self.deadline

    def receive(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second one ends the process at once.


@contextmanager
def deferring_handlers() -> Iterator[None]:
    """A program's own handlers run after the block, when its model and its variables are whole.

    A second signal is handled at once, so that a step that hangs can still be left.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in REQUESTS if is_main}
    own = {n: h for n, h in handlers.items() if callable(h) and h is not signal.default_int_handler}
    received: dict[int, FrameType | None] = {}

    def defer(number: int, frame: FrameType | None) -> None:
        if number in received:
            own[number](number, received.pop(number))
        else:
            received[number] = frame

    for number in own:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number in (each for each in own if signal.getsignal(each) is defer):
            signal.signal(number, own[number])
        for number in list(received):
            own[number](number, received.pop(number))
