"""One row of a speech corpus, whatever its format."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from harness.config import DataConfig
from harness.data.numbers import to_number
from harness.errors import InputError

from ..shards import parts

BAD_BOUNDS = "the segment's bounds are not seconds, such as 2.5"

Normalise = Callable[[str], str]  # A reader that is given None for this reads no transcripts.


class Clip(NamedTuple):
    id: str  # The path as the manifest has it, with the offset if there is one.
    file: str
    text: str = ""
    duration_s: float = 0.0  # As listed. Zero if unknown.
    offset_s: float | None = None  # With an offset, the clip is `duration_s` of a longer file.
    speaker: str = ""
    where: str = ""
    problem: str = ""  # Why its row cannot be used.
    part: parts.Part = ()
    channel: int | None = None  # None: all of them, mixed down.
    recording: str = ""  # Its name, if the id does not begin with that.


def seconds(value: Any, decimal: str | None = ".") -> float | None:
    number = to_number(value, decimal)
    return number if number is not None and 0 <= number < math.inf else None


def command_part(where: str, command: str, data: DataConfig) -> parts.Part:
    if not data.allow_commands:
        raise InputError(
            f"{where} gives a command for its audio, which was not run: {command[:100]}. "
            "If you trust this corpus, set data.allow_commands=true."
        )
    return parts.from_command(data.root or ".")
