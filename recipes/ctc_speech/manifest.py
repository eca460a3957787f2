"""Lists of clips: manifests, tables, and the folders of Common Voice and LibriSpeech."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.config import DataConfig
from harness.data.lines import read_lines
from harness.data.packed import Packed
from harness.data.tables import to_number
from harness.errors import InputError

from .. import listing

AUDIO_COLUMNS = ("audio_filepath", "audio", "audio_path", "audio_file", "wav", "wav_filename")
TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription", "wrd", "normalized_text")
DURATION_COLUMNS = ("duration", "duration_s", "duration_sec", "duration_seconds")
OFFSET_COLUMNS = ("offset", "start", "start_time", "begin", "begin_time")
END_COLUMNS = ("end", "end_time", "stop")
AUDIO_SUFFIXES = (".flac", ".wav", ".mp3", ".ogg", ".opus")

Normalise = Callable[[str], str]


class Clip(NamedTuple):
    id: str  # The path as the manifest has it, with the offset if there is one.
    file: str
    text: str = ""
    duration_s: float = 0.0  # As listed. Zero if unknown.
    offset_s: float | None = None  # With an offset, the clip is `duration_s` of a longer file.
    speaker: str = ""
    where: str = ""
    problem: str = ""  # Why its row cannot be used.


def find_splits(path: Path) -> tuple[list[Path], list[Path]]:
    """The training and validation sources at `path`: a manifest, or a corpus's folder."""
    if not path.is_dir():
        return [path], []
    train, valid = listing.find_split_tables(path)
    if train or valid:
        return [train] if train else [], [valid] if valid else []
    root = path / "LibriSpeech" if (path / "LibriSpeech").is_dir() else path
    parts, dev = ([p for p in sorted(root.glob(f"{n}-*")) if p.is_dir()] for n in ("train", "dev"))
    return (parts, dev) if parts or dev else ([path], [])


def read_clips(sources: list[Path], data: DataConfig, normalise: Normalise) -> Packed[Clip]:
    def read(source: Path) -> Iterator[Clip]:
        return (_librispeech if source.is_dir() else _table)(source, data, normalise)

    clips = Packed(Clip, itertools.chain.from_iterable(map(read, sources)))
    if not clips:
        raise InputError(f"{sources[0]} lists no clips. Check its transcripts.")
    return clips


def _table(path: Path, data: DataConfig, normalise: Normalise) -> Iterator[Clip]:
    texts = listing.column_names(data.columns.text, TEXT_COLUMNS)
    entries = listing.read_entries(path, AUDIO_COLUMNS, data)
    top = list(itertools.islice(entries, listing.PROBED_ROWS))
    listing.require_column([entry.record for entry in top], texts, "text")
    for record, name, file, speaker, where, problem in itertools.chain(top, entries):
        text, offset = record.text(texts), record.get(OFFSET_COLUMNS)
        duration = record.get(DURATION_COLUMNS)
        offset_s, duration_s = _seconds(offset), _seconds(duration)
        if offset_s is not None and duration is None and (duration := record.get(END_COLUMNS)):
            end_s = _seconds(duration) or 0
            duration_s = round(end_s - offset_s, 6) if end_s > offset_s else None
        if text is None:
            problem = problem or "the row has no transcript"
        # A bad duration alone is read from the file instead. A segment needs valid bounds.
        elif offset not in (None, "") and (offset_s is None or (duration and duration_s is None)):
            problem = problem or "the segment's bounds are not seconds, such as 2.5"
        if data.group_pattern and not problem:
            speaker = listing.group_of(name, speaker, data)
        name += f"@{offset_s:.10g}" if offset_s else ""
        text = normalise(text or "")
        yield Clip(name, file, text, duration_s or 0.0, offset_s, speaker, where, problem)


def _seconds(value: Any) -> float | None:
    number = to_number(value)
    return number if number is not None and 0 <= number < math.inf else None


def _librispeech(folder: Path, data: DataConfig, normalise: Normalise) -> Iterator[Clip]:
    """SPEAKER/CHAPTER/ holds the audio, and a *.trans.txt with a line for each clip."""
    lists = [file for file in listing.visible_files(folder) if file.endswith(".trans.txt")]
    if not lists:
        raise InputError(
            f"{folder} has no train.jsonl, train.tsv, train.csv or *.trans.txt. "
            "Give a manifest, or use recipe=vision for folders of images."
        )
    for file in lists:
        parent, source = os.path.split(file)
        audio = {
            Path(n).stem: n
            for n in sorted(os.listdir(parent))
            if n.lower().endswith(AUDIO_SUFFIXES)
        }
        prefix = Path(parent).relative_to(folder.parent).as_posix()
        for number, line in enumerate(read_lines(Path(file), data.encoding), 1):
            if match := re.match(r"\s*(\S+)(.*)", line):
                name = audio.get(match[1], f"{match[1]}.flac")
                yield Clip(
                    id=f"{prefix}/{name}",
                    file=os.path.join(parent, name),
                    text=normalise(match[2]),
                    speaker=listing.group_of(f"{prefix}/{name}", name.partition("-")[0], data),
                    where=f"{source}, line {number}",
                )
