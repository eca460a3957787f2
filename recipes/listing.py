"""What the recipes share in listing a corpus: finding its files, its groups and its splits."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.config import DataConfig
from harness.data.tables import Record, no_header, read_table
from harness.errors import InputError

from .locating import Locator, locate

PATH_COLUMNS = ("path", "file", "filename", "filepath")
# Used if a table has none of the PATH_COLUMNS.
ID_COLUMNS = ("image_id", "audio_id", "utt_id", "utterance_id", "file_id", "id")
KEY_COLUMNS = PATH_COLUMNS + ID_COLUMNS
GROUP_COLUMNS = ("group", "speaker", "speaker_id", "client_id", "spk_id", "patient", "patient_id")
TRAIN_NAMES = ("train", "training")
VALID_NAMES = ("valid", "val", "validation", "dev", "eval", "test", "testing")
TABLE_SUFFIXES = tuple(
    kind + packing for packing in ("", ".gz") for kind in (".jsonl", ".json", ".tsv", ".csv")
)
PROBED_ROWS = 1000  # Rows that are used to check the columns and find the root folder.
MAX_SEARCHED_COLUMNS = 8  # For the files, in a table without a header.


class Entry(NamedTuple):
    """The fields of a table's row that every recipe reads."""

    record: Record
    id: str  # The path as the table has it, or the line if it has none.
    file: str
    group: str
    where: str
    problem: str
    path_column: str | None
    part: tuple[Any, ...] = ()  # Where in the file the sample is, if that is a shard.
    # The clip is already cut, so any start and end times in its row must not be applied.
    is_cut_out: bool = False


def column_names(configured: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (configured,) if configured else usual


def read_entries(
    table: Path, usual_paths: tuple[str, ...], suffixes: Sequence[str], data: DataConfig
) -> Iterator[Entry]:
    """The files may be given by ids, which lack one of the `suffixes`."""
    paths = column_names(data.columns.path, usual_paths + KEY_COLUMNS)
    groups, source = column_names(data.columns.group, GROUP_COLUMNS), table.name
    records = read_table(table, paths, data.encoding, needs_header=False)
    top = list(itertools.islice(records, PROBED_ROWS))
    if not top:
        raise InputError(f"{table} is empty. Give it a row for each sample.")
    if top[0].header.is_numbered and not top[0].column(paths):
        paths = (_column_of_files(top, paths, suffixes, data),)
    require_column(top, paths, "path")
    if data.columns.group:
        require_column(top, groups, "group")
    names = [(record.text(paths) or "").strip() for record in top]
    locator = require_files(table, names, suffixes, data)
    for record in itertools.chain(top, records):
        name = (record.text(paths) or "").strip()
        yield Entry(
            record,
            name or f"{source}:{record.line}",
            locator.file(name),
            record.text(groups) or "",
            f"{source}, line {record.line}",
            record.problem or ("" if name else "the row names no file"),
            record.column(paths),
        )


def require_files(
    table: Path, names: list[str], suffixes: Sequence[str], data: DataConfig
) -> Locator:
    if not (locator := locate(table, names, suffixes, data)):
        raise InputError(
            f"None of the first {len(names)} files in {table} exists, such as "
            f"{next(filter(None, names), '')!r}. Set data.root to the folder where its paths start."
        )
    return locator


def _column_of_files(
    top: list[Record], wanted: tuple[str, ...], suffixes: Sequence[str], data: DataConfig
) -> str:
    """In a table without a header. If its first row names no file, that is a header after all."""
    first = top[0]
    for column in first.header.names[:MAX_SEARCHED_COLUMNS]:
        if locate(first.path, [first.text((column,)) or ""], suffixes, data):
            return column
    error = no_header(first.path, wanted)
    raise InputError(
        f"{error} If line {first.line} is a sample, its file is missing: see data.root."
    )


def other_columns(top: list[Entry]) -> list[str]:
    """Those besides the files' own, that have anything in them."""
    names = [name for name in top[0].record.header.names if name != top[0].path_column]
    return [name for name in names if any(entry.record.values.get(name) for entry in top)]


def only_column(records: list[Record], candidates: list[str], setting: str) -> str:
    """In a table without a header, where nothing but their number tells the columns apart."""
    if len(candidates) != 1:
        first = records[0]
        shown = ", ".join(f"{name}: {str(value)[:20]!r}" for name, value in first.values.items())
        raise first.error(
            f"the table has no header. Give the number of a column in data.columns.{setting} "
            f"({shown[:200]})."
        )
    return candidates[0]


def require_column(records: list[Record], names: tuple[str, ...], setting: str) -> None:
    if not any(record.column(names) for record in records):
        first = records[0]
        raise first.error(
            f"{first.problem}. Check the file's format."
            if first.problem
            else f"no column is named {' or '.join(names[:3])}. "
            f"Choose one of {', '.join(first.header.names[:12])} with data.columns.{setting}."
        )


def group_of(name: str, listed: str, data: DataConfig) -> str:
    """The group that `data.group_pattern` finds in a path, or else the `listed` one."""
    if not data.group_pattern:
        return listed
    if not (match := re.search(data.group_pattern, name)):
        raise InputError(f"data.group_pattern={data.group_pattern} is not found in {name}.")
    return match[match.lastindex or 0]


def find_split_tables(folder: Path) -> tuple[Path | None, Path | None]:
    """The training and validation tables in a corpus's folder, as Common Voice has them."""
    return _first(folder, (*TRAIN_NAMES, "metadata")), _first(folder, VALID_NAMES)


def find_split_metadata(folder: Path) -> tuple[Path | None, Path | None]:
    """The same where each split is a folder with a metadata table, as on the Hugging Face hub."""
    train, valid = ([f"{name}/metadata" for name in own] for own in (TRAIN_NAMES, VALID_NAMES))
    return _first(folder, train), _first(folder, valid)


def _first(folder: Path, names: Sequence[str]) -> Path | None:
    paths = (folder / f"{name}{suffix}" for name in names for suffix in TABLE_SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def by_split(paths: list[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Those to train and to validate on, by the words in their names below `root`."""
    words = {p: set(re.split(r"[\W\d_]+", str(p.relative_to(root)).lower())) for p in paths}
    train = [path for path in paths if words[path] & set(TRAIN_NAMES)]
    others = [path for path in paths if not words[path] & set(TRAIN_NAMES)]
    named = ([path for path in others if name in words[path]] for name in VALID_NAMES)
    valid = next(filter(None, named), [])
    train = train or [path for path in others if words[path].isdisjoint(VALID_NAMES)]
    return (train, valid) if train else (valid, [])


def visible_files(folder: Path) -> Iterator[str]:
    """The files at any depth, in a fixed order, without hidden ones. Links are followed once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_visible, folders))
        yield from (os.path.join(parent, name) for name in sorted(filter(is_visible, files)))


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def evenly_spaced(total: int, count: int) -> range:
    """At most `count` indices below `total`."""
    return range(0, total, -(-total // count) or 1)


def first_few(names: list[str]) -> str:
    return ", ".join(names[:5] + ["..."] * (len(names) > 5))
