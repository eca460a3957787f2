"""Signals and the time limit ask the run to stop between steps, where its state is whole."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from harness.config import TrainerConfig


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
