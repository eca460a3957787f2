"""Text files that list a corpus's media: tables, JSON documents, and a name with each line."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.data.lines import read_lines
from harness.data.tables import Header, Record, read_table
from harness.errors import InputError

from .. import listing
from .sheets import Rows, Sheet, named_after
from .tree import Tree

NOT_LISTS = (".xml", ".html", ".md", ".pdf", ".py", ".m", ".mat", ".npy", ".npz", ".tar", ".zip")
MAX_COLUMNS = 16  # That are searched for the media's names.
SPACED = r"(?P<key>\S+?):?(?:\s+(?P<rest>.*))?"  # Also a number and then a name.
FORMS = (
    SPACED,
    r"(?P<key>.+?\.[A-Za-z]\w{2,3})(?:\s+(?P<rest>.*))?",  # A file's name may have spaces.
    r"(?P<rest>.*)\((?P<key>[^\s()]+)\)",  # NIST's and Sphinx's.
    r'\(\s*(?P<key>\S+)\s+"(?P<rest>.*)"\s*\)',  # Festival's.
)

Records = Callable[[], Iterable[Record]]


def lists(tree: Tree, files: Iterable[str], key_names: tuple[str, ...]) -> Iterator[Sheet]:
    """Those of the files that have a column of the media's names."""
    keys = listing.column_names(tree.data.columns.path, key_names + listing.KEY_COLUMNS)
    for file in files:
        if not (file.lower().endswith(NOT_LISTS) or named_after(tree, file)):
            sheet = _as_a_list(tree, Path(file), keys)
            yield from [sheet] if sheet and sheet.top else ()


def _as_a_list(tree: Tree, path: Path, keys: tuple[str, ...]) -> Sheet | None:
    name, encoding = tree.name(path), tree.data.encoding
    if key := key_of(tree, (document := list(_in_a_document(path))).copy):
        return keyed(tree, name, key, document.copy)
    table = partial(read_table, path, keys, needs_header=False)
    readers = [table, *(partial(by_form, path, form) for form in FORMS)]
    # Any bytes decode as Latin-1. A list that is not in `data.encoding` then fails when it is read.
    for tried, read in itertools.product((encoding, "latin-1"), readers):
        if key := key_of(tree, partial(read, tried)):
            first = next(read(tried))
            cell = first.text((key,)) or ""
            is_a_heading = re.fullmatch(r"[^\d.]+", cell) and not tree.find(cell, str(path))
            if read is table and first.header.is_numbered and is_a_heading:
                return keyed(tree, name, cell, partial(read_table, path, (cell,), encoding))
            return keyed(tree, name, key, partial(read, encoding))
    return None


def keyed(tree: Tree, name: str, key: str, records: Records) -> Sheet:
    def rows() -> Rows:
        return ((tree.find(r.text((key,)) or "", str(r.path)), r) for r in records())

    return Sheet(name, key, rows)


def key_of(tree: Tree, records: Records) -> str | None:
    """The column that names the most media files, if any does.

    Plain numbers match file names by chance, so a numeric column must match in most rows.
    """
    try:
        top = list(itertools.islice(records(), listing.PROBED_ROWS))
    except InputError:
        return None

    def hits(column: str) -> int:
        names = {record.text((column,)) or "" for record in top}
        found = [name for name in names if tree.find(name, str(top[0].path))]
        return len(found) * (len(found) > len(top) / 2 or not all(map(str.isdecimal, found)))

    counts = {column: hits(column) for column in (top[0].header.names[:MAX_COLUMNS] if top else ())}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def by_form(path: Path, form: str, encoding: str | None) -> Iterator[Record]:
    header, pattern = Header(("1", "2"), is_numbered=True), re.compile(form)
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if not line.startswith(("#", ";")) and (match := pattern.fullmatch(line)):
            rest = re.sub(r"\\(?=\W)", "", match["rest"] or "").strip()
            yield Record(path, number, header, {"1": match["key"], "2": rest})


def _in_a_document(path: Path) -> Iterator[Record]:
    if path.suffix.lower() == ".json":
        header = cache(partial(Header, unit="row"))
        with suppress(ValueError, RecursionError, OSError):  # It may have an object on each line.
            for number, values in enumerate(_innermost(json.loads(path.read_bytes()), {}), 1):
                yield Record(path, number, header(tuple(values)), values)


def _innermost(node: Any, around: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each innermost object of a list, with the text of those around it."""
    if isinstance(node, list):
        yield from (row for each in node for row in _innermost(each, around))
    elif isinstance(node, dict):
        inner = (v for v in node.values() if isinstance(v, list) and v and type(v[0]) is dict)
        if objects := next(inner, None):
            # Numbers are not passed on, since a recording's duration is not that of its segments.
            texts = {key: value for key, value in node.items() if isinstance(value, str)}
            yield from _innermost(objects, around | texts)
        else:
            yield around | node
