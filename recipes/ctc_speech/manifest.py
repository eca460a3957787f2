"""Lists of clips: which format a corpus has, and reading tables, shards and LibriSpeech."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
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
from ..unpacked.splits import Listed, tables_or_search
from ..unpacked.tree import Tree, around
from .clip import AUDIO_COLUMNS, BAD_BOUNDS, CHANNEL, TEXT_COLUMNS, Clip, seconds
from .kaldi import is_kaldi, read_kaldi
from .lhotse import is_lhotse, read_cuts
from .text import TextConfig
from .transcripts import find_transcripts

DURATION_COLUMNS = ("duration", "duration_s", "duration_sec", "duration_seconds")
OFFSET_COLUMNS = ("offset", "start", "start_time", "begin", "begin_time")
END_COLUMNS = ("end", "end_time", "stop")
LIBRISPEECH = ".trans.txt"
AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".mp3", ".ogg", ".opus", ".sph"),
    *(".m4a", ".webm", ".aac", ".wma", ".amr", ".wv1"),  # These need the `audio` extra.
)


def find_splits(path: Path, data: DataConfig) -> tuple[Sequence[Source], Sequence[Source]]:
    """The training and validation sources at `path`: a manifest, a pattern or a folder."""
    if path.name == "wav.scp" and path.is_file():
        return [path.parent], []
    refuse_archive(path)
    if path.is_dir() and data.label_files:
        return find_transcripts(Tree(path, AUDIO_SUFFIXES, data))
    if path.is_dir() and (found := _listed_splits(path)):
        return _or_searched(found, lambda: Tree(path, AUDIO_SUFFIXES, data), data)
    if shards := find_shards(path, AUDIO_SUFFIXES):
        return [shards[0]], [shards[1]] if shards[1] else []
    root = path / "LibriSpeech" if (path / "LibriSpeech").is_dir() else path
    parts, dev = ([p for p in sorted(root.glob(f"{n}-*")) if p.is_dir()] for n in ("train", "dev"))
    if not path.is_dir():
        return _or_searched(([path], []), lambda: around(path, AUDIO_SUFFIXES, data), data)
    if any(file.endswith(LIBRISPEECH) for file in listing.visible_files(path)):
        return (parts, dev) if parts or dev else ([path], [])
    return find_transcripts(Tree(path, AUDIO_SUFFIXES, data))


def _or_searched(
    found: tuple[list[Path], list[Path]], tree: Callable[[], Tree], data: DataConfig
) -> tuple[Sequence[Source], Sequence[Source]]:
    first = [*found[0], *found[1]][0]
    if not (first.is_file() and _reader(first) is _table):
        return found
    entries = partial(read_entries, first, AUDIO_COLUMNS, AUDIO_SUFFIXES, data)
    return tables_or_search(found, entries, lambda: find_transcripts(tree()), data)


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


def read_clips(sources: Sequence[Source], data: DataConfig, rules: TextConfig) -> Packed[Clip]:
    def read() -> Iterator[Clip]:
        for source in sources:
            for clip in _reader(source)(source, data, with_text=True):
                text = rules.normalise(clip.text)
                is_same = text == clip.text
                yield clip if is_same else clip._replace(text=text, before_normalising=clip.text)

    if any(_reader(source) is _librispeech for source in sources):  # It has no one list.
        clips = Packed(Clip, read())
    else:
        clips = indexed(Clip, sources, read, data, rules)
    if not clips:
        raise InputError(f"{sources[0]} lists no clips. Check its transcripts.")
    return clips


def audio_files(folder: Path) -> Iterator[str]:
    return (f for f in listing.visible_files(folder) if f.lower().endswith(AUDIO_SUFFIXES))


def read_untranscribed(path: Path, data: DataConfig) -> Iterator[Clip]:
    """A recording, or all those in a folder, a manifest or shards. Transcripts are ignored."""
    path = path.parent if path.name == "wav.scp" and path.is_file() else path
    if is_kaldi(path):
        return read_kaldi(path, data, with_text=False)
    if source := listed_inputs(path, AUDIO_SUFFIXES):
        return _reader(source)(source, data, with_text=False)
    if not (files := list(audio_files(path)) if path.is_dir() else [str(path)]):
        raise InputError(f"{path} holds no audio. Check the path.")
    return (Clip(file, file) for file in files)


def _reader(source: Source) -> Callable[..., Iterator[Clip]]:
    if not isinstance(source, Path):
        return _table
    if source.is_dir():
        return read_kaldi if is_kaldi(source) else _librispeech
    return read_cuts if is_lhotse(source) else _table


def _table(source: Source, data: DataConfig, with_text: bool) -> Iterator[Clip]:
    texts = listing.column_names(data.columns.text, TEXT_COLUMNS)
    entries = read_entries(source, AUDIO_COLUMNS, AUDIO_SUFFIXES, data)
    top = list(itertools.islice(entries, listing.PROBED_ROWS))
    records = [entry.record for entry in top]
    if with_text and records[0].header.is_numbered and not data.columns.text:
        texts = (listing.only_column(records, _text_columns(top), "text"),)
    if with_text:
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
        if text is None and with_text:
            problem = problem or "the row has no transcript"
        # A bad duration alone is read from the file instead. A segment needs valid bounds.
        elif offset not in (None, "") and (offset_s is None or (duration and duration_s is None)):
            problem = problem or BAD_BOUNDS
        if data.group_pattern and not problem:
            speaker = listing.group_of(name, speaker, data)
        recording, channel = name * isinstance(source, Listed), record.values.get(CHANNEL)
        name += f":{channel + 1}" if isinstance(channel, int) else ""
        name += f"@{offset_s:.10g}" if offset_s else ""
        text = (text or "") if with_text else ""
        bounds = duration_s or 0.0, offset_s
        yield Clip(name, file, text, *bounds, speaker, where, problem, part, channel, recording)


def _text_columns(top: list[listing.Entry]) -> list[str]:
    """Those with words. Of several that mostly say the same, the last is the normalised one."""
    cells = {c: [e.record.values.get(c, "") for e in top] for c in listing.other_columns(top)}
    words = [c for c, own in cells.items() if any(v and to_number(v, ".") is None for v in own)]
    if any(len(set(cells[c])) > len(top) / 2 and " " in "".join(cells[c]) for c in words):
        words = [
            c for c in words if len(set(cells[c])) > 3 or " " in "".join(cells[c])
        ]  # Drops columns with a few one-word values, such as gender.

    def says_the_same(column: str) -> bool:
        pairs = zip(cells[words[0]], cells[column], strict=True)
        return sum(canonical(a) == canonical(b) for a, b in pairs) > len(top) / 2

    if len(words) > 1 and all(map(says_the_same, words)):
        counts = {column: len(" ".join(cells[column]).split()) for column in words}
        # Pass over a column with twice as many words, which spells the text letter by letter.
        return [c for c in words if counts[c] < 2 * min(counts.values())][-1:]
    return words


def _librispeech(folder: Path, data: DataConfig, with_text: bool) -> Iterator[Clip]:
    """SPEAKER/CHAPTER/ holds the audio, and a *.trans.txt with a line for each clip."""
    lists = [file for file in listing.visible_files(folder) if file.endswith(LIBRISPEECH)]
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
                    text=match[2].strip(),
                    speaker=listing.group_of(f"{prefix}/{name}", name.partition("-")[0], data),
                    where=f"{source}, line {number}",
                )
