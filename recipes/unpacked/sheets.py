"""Whatever says something about a corpus's media, as rows that each have their file."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from harness.data.lines import read_lines
from harness.data.tables import Header, Record, canonical, read_table
from harness.errors import InputError

from .. import listing
from .tree import Tree, by_name, nearest

KEY = "path"  # The column of the files, in rows that we make.
FROM_THE_FOLDER = "folder"  # As the column of labels: the name of each file's folder.
NOT_LISTS = (".xml", ".html", ".md", ".pdf", ".py", ".m", ".mat", ".npy", ".npz", ".tar", ".zip")
SPLIT_WORDS = re.compile(r"(?i)(?<![a-z])(trainval|train|valid|val|dev|test)(?![a-z])")
MAY_DIFFER = 0.1  # Of the rows of two files that count as saying the same.

Rows = Iterator[tuple[str | None, Record]]  # None: its file is not there.


@dataclass(eq=False)
class Sheet:
    name: str  # A file's path in the corpus, or a pattern for many small files.
    key: str  # The column that names the media.
    rows: Callable[[], Rows]

    @cached_property
    def top(self) -> list[Record]:
        found = (record for file, record in self.rows() if file)
        return list(itertools.islice(found, listing.PROBED_ROWS))

    @cached_property
    def files(self) -> set[str]:
        return {file for file, _ in self.rows() if file}

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The first cells of each that has any, apart from the key."""
        names = (name for name in self.top[0].header.names if name != self.key) if self.top else ()
        cells = {name: [record.text((name,)) or "" for record in self.top] for name in names}
        return {name: own for name, own in cells.items() if any(own)}

    def with_only(self, column: str, value: Callable[[Record], Any]) -> "Sheet":
        header = Header((KEY, column))

        def rows() -> Rows:
            for file, record in self.rows():
                yield file, replace(record, header=header, values={column: value(record)})

        return Sheet(self.name, KEY, rows)


def made_of(name: str, column: str, cells: Callable[[], Iterable[tuple[str, str, Any]]]) -> Sheet:
    """`cells` gives each file, the file or folder that labels it, and what that says."""
    header = Header((KEY, column))
    return Sheet(
        name, KEY, lambda: ((f, Record(Path(p), 0, header, {column: v})) for f, p, v in cells())
    )


def lists(tree: Tree, files: Iterable[str], key_names: tuple[str, ...]) -> Iterator[Sheet]:
    """The text files with a column that names the media."""
    keys = listing.column_names(tree.data.columns.path, key_names + listing.KEY_COLUMNS)
    for file in files:
        if file.lower().endswith(NOT_LISTS) or _named_after(tree, file):
            continue
        # Any bytes decode as Latin-1. A list that is not in `data.encoding` fails when it is read.
        for encoding, read in itertools.product((tree.data.encoding, "latin-1"), READERS):
            if key := _key(tree, partial(read, Path(file), keys, encoding)):
                first = next(read(Path(file), keys, encoding))
                name, own = first.text((key,)) or "", keys
                if (
                    read is _delimited
                    and first.header.is_numbered
                    and _is_a_heading(tree, name, file)
                ):
                    key, own = name, (name,)
                yield keyed(
                    tree, tree.name(file), key, partial(read, Path(file), own, tree.data.encoding)
                )
                break


def _is_a_heading(tree: Tree, name: str, file: str) -> bool:
    return bool(re.fullmatch(r"[^\d.]+", name)) and not tree.find(name, file)


def keyed(tree: Tree, name: str, key: str, records: Callable[[], Iterable[Record]]) -> Sheet:
    def rows() -> Rows:
        return ((tree.find(r.text((key,)) or "", str(r.path)), r) for r in records())

    return Sheet(name, key, rows)


def _key(tree: Tree, records: Callable[[], Iterable[Record]]) -> str | None:
    with suppress(InputError):
        return key_of(tree, list(itertools.islice(records(), listing.PROBED_ROWS)))
    return None


def key_of(tree: Tree, top: list[Record]) -> str | None:
    """The column that names most media. Mere numbers must do so in most rows, or it is chance."""

    def hits(column: str) -> int:
        names = {record.text((column,)) or "" for record in top}
        found = [name for name in names if tree.find(name, str(top[0].path))]
        return len(found) * (len(found) > len(top) / 2 or not all(map(str.isdecimal, found)))

    counts = {
        c: hits(c) for c in (top[0].header.names[: listing.MAX_SEARCHED_COLUMNS * 2] if top else ())
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _delimited(path: Path, keys: tuple[str, ...], encoding: str | None) -> Iterator[Record]:
    return read_table(path, keys, encoding, needs_header=False)


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    lines = ((number, line.strip()) for number, line in enumerate(read_lines(path, encoding), 1))
    return ((number, line) for number, line in lines if line and line[0] not in "#;")


def _by_pattern(
    pattern: str, path: Path, keys: tuple[str, ...], encoding: str | None
) -> Iterator[Record]:
    header, form = Header(("1", "2"), is_numbered=True), re.compile(pattern)
    for number, line in _lines(path, encoding):
        if match := form.fullmatch(line):
            rest = re.sub(r"\\(?=\W)", "", match["rest"] or "")
            yield Record(path, number, header, {"1": match["key"], "2": rest})


def spaced(path: Path, keys: tuple[str, ...], encoding: str | None) -> Iterator[Record]:
    """A name and the rest of its line, or a number and a name."""
    return _by_pattern(r"(?P<key>\S+?):?(?:\s+(?P<rest>.*))?", path, keys, encoding)


def _nested(path: Path, keys: tuple[str, ...], encoding: str | None) -> Iterator[Record]:
    """One JSON document. A row is an innermost object of a list, with the values around it."""

    def rows(node: Any, around: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if isinstance(node, list):
            yield from (row for each in node for row in rows(each, around))
        elif isinstance(node, dict):
            inner = [v for v in node.values() if isinstance(v, list) and v and type(v[0]) is dict]
            own = {k: v for k, v in node.items() if not (isinstance(v, dict) or v in inner)}
            # A recording's duration is not that of its segments.
            passed = around | {
                k: v for k, v in own.items() if not isinstance(v, int | float | list)
            }
            yield from rows(inner[0], passed) if inner else [around | own]

    if path.suffix.lower() == ".json":
        header = cache(partial(Header, unit="row"))
        with suppress(ValueError, RecursionError, OSError):
            for number, values in enumerate(rows(json.loads(path.read_bytes()), {}), 1):
                yield Record(path, number, header(tuple(values)), values)


READERS: tuple[Callable[[Path, tuple[str, ...], str | None], Iterator[Record]], ...] = (
    _delimited,
    _nested,
    spaced,
    partial(
        _by_pattern, r"(?P<key>.+?\.[A-Za-z]\w{2,3})(?:\s+(?P<rest>.*))?"
    ),  # With spaces in it.
    partial(_by_pattern, r"(?P<rest>.*?)\s*\((?P<key>\S+)\)"),  # NIST's and Sphinx's.
    partial(_by_pattern, r'\(\s*(?P<key>\S+)\s+"(?P<rest>.*)"\s*\)'),  # Festival's.
)


def _named_after(tree: Tree, file: str) -> str | None:
    """The stem of a recording or an image, if the file's name is that and an ending."""
    name = os.path.basename(file)
    starts = (name[: dot.start()] for dot in reversed(list(re.finditer(r"\.", name))))
    return next(filter(tree.has, starts), None)


def small_files(tree: Tree) -> dict[str, dict[str, str]]:
    """By their ending, such as `.normalized.txt`: the file that is named after each medium."""
    kinds = defaultdict(list)
    for file in tree.others:
        if stem := _named_after(tree, file):
            kinds[os.path.basename(file)[len(stem) :]].append((stem, file))

    def pair(index: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
        for file in tree.media:
            folder = os.path.basename(os.path.dirname(file))
            keys = (f"{start}{s}" for s in tree.stems(file) for start in (f"{folder}/", ""))
            found = next(filter(None, map(index.get, keys)), None)
            if found and (own := found[0] if len(found) == 1 else nearest(found, file)):
                yield file, own

    return {ending: dict(pair(by_name(files))) for ending, files in kinds.items()}


def without_rivals(sheets: Collection[Sheet], hints: tuple[str, ...]) -> list[Sheet]:
    """If two say different things of the same media, the first of the `hints` in a name decides."""

    def rank(sheet: Sheet) -> list[bool]:
        return [not re.search(hint, os.path.basename(sheet.name), re.IGNORECASE) for hint in hints]

    chosen: list[Sheet] = []
    rivals: dict[str, str] = {}  # By the pattern that chooses it: a file's name.
    owners: dict[str, Sheet] = {}
    for sheet in sorted(sheets, key=lambda sheet: (rank(sheet), -len(sheet.files))):
        rival = next((owners[file] for file in sorted(sheet.files) if file in owners), None)
        if rival and rank(rival) != rank(sheet) and sheet.files <= owners.keys():
            continue
        if rival and _differ(sheet, rival):
            if rank(rival) == rank(sheet):
                for own, other in itertools.permutations([rival.name, sheet.name]):
                    rivals.setdefault(_pattern(own, other), own)
        elif new := sheet.files - owners.keys():
            chosen.append(sheet)
            owners |= dict.fromkeys(new, sheet)
    if rivals:
        overrides = [f"'data.label_files={pattern}'" for pattern in sorted(rivals)]
        raise InputError(
            f"These all seem to hold the labels, and they differ: "
            f"{listing.first_few(sorted(rivals.values()))}. Set {' or '.join(overrides[:5])}."
        )
    return chosen


def _differ(first: Sheet, second: Sheet) -> bool:
    def said(sheet: Sheet) -> dict[str, str]:
        own = ((file, record) for file, record in sheet.rows() if file in shared)
        cells = ((f, [r.text((c,)) or "" for c in sheet.columns]) for f, r in own)
        return {file: canonical("".join(each)) for file, each in cells}

    shared = first.files & second.files
    return len(said(first).items() - said(second).items()) > MAY_DIFFER * len(shared)


def _pattern(name: str, rival: str) -> str:
    """It fits the files like this one, of every split and speaker, and not the rival."""
    suffix, rivals = (os.path.splitext(own)[1] for own in (name, rival))
    if suffix != rivals:
        return f"*{suffix}"
    general, rivals = (
        re.sub(r"\w*?\d[^\W_]*", "*", SPLIT_WORDS.sub("*", os.path.basename(n)))
        for n in (name, rival)
    )
    return general if general != rivals else SPLIT_WORDS.sub("*", name)
