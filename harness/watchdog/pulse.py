"""What the training process and its watcher share: a few bytes of memory, and the settings."""

import struct
from dataclasses import dataclass

PULSE = struct.Struct("qqq")  # A count of signs of life, the step, and one of the phases below.
IDLE, STEP, SLOW = range(3)  # In the user's own loop; in a step; validating or saving.
DUMP, EXIT = b"d", b"x"  # What the watcher can ask of the training process.


@dataclass
class Orders:
    pid: int
    thread: int  # The one that trains.
    pulse_fd: int
    stacks_fd: int  # Where faulthandler writes.
    folder: str
    memory_note: str  # The path of the training process's note on its memory; see kills.py.
    kill_counter: str  # The file in which the system counts its kills for memory,
    kills: int  # and that count at the start.
    rank: int | None
    timeout_s: float | None
    least_s: float  # Without a timeout, no shorter stall is reported.
    advice: str  # For a hang that is only reported.
    quiet: bool
    last_command: list[str]  # To run once the training process has died, if there is one.
