"""One row of a speech corpus, whatever its format."""

import math
from typing import Any, NamedTuple

from harness.config import DataConfig
from harness.data.numbers import to_number
from harness.errors import InputError

from ..shards import parts

AUDIO_COLUMNS = ("audio_filepath", "audio", "audio_path", "audio_file", "wav", "wav_filename")
TEXT_COLUMNS = (
    "text",
    "sentence",
    "transcript",
    "transcription",
    "wrd",
    "normalized_text",
    "txt",
    "normed_text",
    "text_tn",
)
CHANNEL = "channel of the segment"  # A column in rows that we make.
BAD_BOUNDS = "the segment's bounds are not seconds, such as 2.5"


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
    before_normalising: str = ""  # The transcript, if that has changed it.

    @property
    def written(self) -> str:
        return self.before_normalising or self.text

    @property
    def source(self) -> str:
        """The recording that it is cut from, or else the clip itself."""
        return self.recording or (self.id.rpartition("@")[0] if self.offset_s else self.id)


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
