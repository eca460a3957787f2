"""What the recipes share in listing a corpus: finding its files, its groups and its splits."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.config import DataConfig
from harness.data.tables import Record, read_table
from harness.errors import InputError

PATH_COLUMNS = ("path", "file", "filename", "filepath")
GROUP_COLUMNS = ("group", "speaker", "speaker_id", "client_id", "spk_id", "patient", "patient_id")
TRAIN_NAMES = ("train", "training")
VALID_NAMES = ("valid", "val", "validation", "dev", "eval", "test", "testing")
TABLE_SUFFIXES = (".jsonl", ".json", ".tsv", ".csv")
MEDIA_FOLDERS = ("clips", "images", "wavs", "audio")  # Beside a table that has bare file names.
PROBED_ROWS = 1000  # Rows that are used to check the columns and find the root folder.


class Entry(NamedTuple):
    """The fields of a table's row that every recipe reads."""

    record: Record
    id: str  # The path as the table has it, or the line if it has none.
    file: str
    group: str
    where: str
    problem: str


def column_names(configured: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (configured,) if configured else usual


def read_entries(table: Path, usual_paths: tuple[str, ...], data: DataConfig) -> Iterator[Entry]:
    paths = column_names(data.columns.path, usual_paths + PATH_COLUMNS)
    groups, source = column_names(data.columns.group, GROUP_COLUMNS), table.name
    records = read_table(table, paths, data.encoding)
    top = list(itertools.islice(records, PROBED_ROWS))
    if not top:
        raise InputError(f"{table} is empty. Give it a row for each sample.")
    require_column(top, paths, "path")
    if data.columns.group:
        require_column(top, groups, "group")
    root = _root(table, [_normalise_path(r.text(paths) or "") for r in top], data)
    prefix = os.path.join(root, "")
    for record in itertools.chain(top, records):
        name = (record.text(paths) or "").strip()
        plain = name[:1].isalnum() and "\\" not in name and ":" not in name  # The fast path.
        yield Entry(
            record,
            name or f"{source}:{record.line}",
            prefix + name if plain else os.path.join(root, _normalise_path(name)),
            record.text(groups) or "",
            f"{source}, line {record.line}",
            record.problem or ("" if name else "the row names no file"),
        )


def require_column(records: list[Record], names: tuple[str, ...], setting: str) -> None:
    if not any(record.column(names) for record in records):
        first = records[0]
        raise first.error(
            f"{first.problem}. Check the file's format."
            if first.problem
            else f"no column is named {' or '.join(names[:3])}. "
            f"Choose one of {', '.join(first.header.names[:12])} with data.columns.{setting}."
        )


def _normalise_path(name: str) -> str:
    name = name.strip().replace("\\", "/")
    return os.path.expanduser(name) if name.startswith("~") else name


def _root(table: Path, names: list[str], data: DataConfig) -> str:
    """Where relative paths start: the first likely folder in which any of them exists."""
    folders = [table.parent, *(table.parent / name for name in MEDIA_FOLDERS), Path.cwd()]
    for folder in [Path(data.root).expanduser()] if data.root else folders:
        if any(os.path.isfile(os.path.join(folder, name)) for name in names):
            return str(folder)
    raise InputError(
        f"None of the first {len(names)} files in {table} exists, such as "
        f"{next(filter(None, names), '')!r}. Set data.root to the folder where its paths start."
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

    def first(names: tuple[str, ...]) -> Path | None:
        paths = (folder / f"{name}{suffix}" for name in names for suffix in TABLE_SUFFIXES)
        return next((path for path in paths if path.is_file()), None)

    return first((*TRAIN_NAMES, "metadata")), first(VALID_NAMES)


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


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
