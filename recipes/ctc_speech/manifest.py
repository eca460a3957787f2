"""Lists of clips: which format a corpus has, and reading tables, shards and LibriSpeech."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.config import DECIMAL_MARKS, DataConfig
from harness.data.lines import read_lines
from harness.data.numbers import decimal_mark, has_two_readings, to_number
from harness.data.packed import Packed
from harness.data.tables import canonical
from harness.errors import InputError

from .. import listing
from ..shards.entries import Source, indexed, listed_inputs, read_entries
from ..shards.finding import find_shards, refuse_archive
from .clip import BAD_BOUNDS, Clip, Normalise, seconds
from .kaldi import is_kaldi, read_kaldi
from .lhotse import is_lhotse, read_cuts

AUDIO_COLUMNS = ("audio_filepath", "audio", "audio_path", "audio_file", "wav", "wav_filename")
TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription", "wrd", "normalized_text", "txt")
DURATION_COLUMNS = ("duration", "duration_s", "duration_sec", "duration_seconds")
OFFSET_COLUMNS = ("offset", "start", "start_time", "begin", "begin_time")
END_COLUMNS = ("end", "end_time", "stop")
AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".mp3", ".ogg", ".opus", ".sph"),
    *(".m4a", ".webm", ".aac", ".wma", ".amr"),  # These need the `audio` extra.
)


def find_splits(path: Path) -> tuple[Sequence[Source], Sequence[Source]]:
    """The training and validation sources at `path`: a manifest, a pattern or a folder."""
    if path.name == "wav.scp" and path.is_file():
        return [path.parent], []
    refuse_archive(path)
    if path.is_dir() and (found := _listed_splits(path)):
        return found
    if shards := find_shards(path, AUDIO_SUFFIXES):
        return [shards[0]], [shards[1]] if shards[1] else []
    root = path / "LibriSpeech" if (path / "LibriSpeech").is_dir() else path
    parts, dev = ([p for p in sorted(root.glob(f"{n}-*")) if p.is_dir()] for n in ("train", "dev"))
    return (parts, dev) if parts or dev else ([path], [])


def _listed_splits(folder: Path) -> tuple[list[Path], list[Path]] | None:
    for first, second in listing.find_split_tables(folder), listing.find_split_metadata(folder):
        if first or second:
            return [first] if first else [], [second] if second else []
    if is_kaldi(folder):
        return [folder], []
    cuts = sorted(filter(is_lhotse, folder.glob("[!.]*.jsonl*")))
    if not (found := cuts or sorted(filter(is_kaldi, folder.iterdir()))):
        return None
    train, valid = listing.by_split(found, folder)
    if len(train) > 1 and not cuts:  # Such as train and train_sp, which has the same speech.
        names = ", ".join(each.name for each in train[:8])
        raise InputError(f"{folder} has several training sets: {names}. Give one, or a list.")
    return train, valid


def read_clips(sources: Sequence[Source], data: DataConfig, normalise: Normalise) -> Packed[Clip]:
    def read() -> Iterator[Clip]:
        for source in sources:
            yield from _reader(source)(source, data, normalise)

    if any(_reader(source) is _librispeech for source in sources):  # It has no one list.
        clips = Packed(Clip, read())
    else:
        clips = indexed(Clip, sources, read, data, normalise)
    if not clips:
        raise InputError(f"{sources[0]} lists no clips. Check its transcripts.")
    return clips


def audio_files(folder: Path) -> Iterator[str]:
    return (f for f in listing.visible_files(folder) if f.lower().endswith(AUDIO_SUFFIXES))


def read_untranscribed(path: Path, data: DataConfig) -> Iterator[Clip]:
    """A recording, or all those in a folder, a manifest or shards. Transcripts are ignored."""
    path = path.parent if path.name == "wav.scp" and path.is_file() else path
    if is_kaldi(path):
        return read_kaldi(path, data, None)
    if source := listed_inputs(path, AUDIO_SUFFIXES):
        return _reader(source)(source, data, None)
    if not (files := list(audio_files(path)) if path.is_dir() else [str(path)]):
        raise InputError(f"{path} holds no audio. Check the path.")
    return (Clip(file, file) for file in files)


def _reader(source: Source) -> Callable[..., Iterator[Clip]]:
    if not isinstance(source, Path):
        return _table
    if source.is_dir():
        return read_kaldi if is_kaldi(source) else _librispeech
    return read_cuts if is_lhotse(source) else _table


def _table(source: Source, data: DataConfig, normalise: Normalise | None) -> Iterator[Clip]:
    texts = listing.column_names(data.columns.text, TEXT_COLUMNS)
    entries = read_entries(source, AUDIO_COLUMNS, AUDIO_SUFFIXES, data)
    top = list(itertools.islice(entries, listing.PROBED_ROWS))
    records = [entry.record for entry in top]
    if normalise and records[0].header.is_numbered and not data.columns.text:
        texts = (listing.only_column(records, _text_columns(top), "text"),)
    if normalise:
        listing.require_column(records, texts, "text")
    timed = (r.get(c) for r in records for c in (DURATION_COLUMNS, OFFSET_COLUMNS, END_COLUMNS))
    decimal = DECIMAL_MARKS[data.decimal] if data.decimal else decimal_mark(timed)
    for entry in itertools.chain(top, entries):
        record, name, file, speaker, where, problem, _, part, is_cut_out = entry
        text, offset = record.text(texts), None if is_cut_out else record.get(OFFSET_COLUMNS)
        duration = record.get(DURATION_COLUMNS)
        offset_s, duration_s = seconds(offset, decimal), seconds(duration, decimal)
        if offset_s is not None and duration is None and (duration := record.get(END_COLUMNS)):
            end_s = seconds(duration, decimal) or 0
            duration_s = round(end_s - offset_s, 6) if end_s > offset_s else None
        if not decimal and offset not in (None, ""):
            for bound in filter(has_two_readings, (offset, duration)):
                raise record.error(
                    f"the comma in {bound} may mark decimals or thousands. "
                    "Set data.decimal=comma for the first, or data.decimal=point."
                )
        if text is None and normalise:
            problem = problem or "the row has no transcript"
        # A bad duration alone is read from the file instead. A segment needs valid bounds.
        elif offset not in (None, "") and (offset_s is None or (duration and duration_s is None)):
            problem = problem or BAD_BOUNDS
        if data.group_pattern and not problem:
            speaker = listing.group_of(name, speaker, data)
        name += f"@{offset_s:.10g}" if offset_s else ""
        text = normalise(text or "") if normalise else ""
        yield Clip(name, file, text, duration_s or 0.0, offset_s, speaker, where, problem, part)


def _text_columns(top: list[listing.Entry]) -> list[str]:
    """Those with words. Of two that mostly say the same, the last is the normalised one."""
    cells = {c: [e.record.values.get(c, "") for e in top] for c in listing.other_columns(top)}
    words = [c for c, own in cells.items() if any(v and to_number(v, ".") is None for v in own)]
    if len(words) == 2:
        pairs = zip(cells[words[0]], cells[words[1]], strict=True)
        if sum(canonical(a) == canonical(b) for a, b in pairs) > len(top) / 2:
            return words[1:]
    return words


def _librispeech(folder: Path, data: DataConfig, normalise: Normalise) -> Iterator[Clip]:
    """SPEAKER/CHAPTER/ holds the audio, and a *.trans.txt with a line for each clip."""
    lists = [file for file in listing.visible_files(folder) if file.endswith(".trans.txt")]
    if not lists:
        raise InputError(
            f"{folder} has no train.jsonl, train.tsv, train.csv, wav.scp, shards or *.trans.txt. "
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
