"""Read JSONL, CSV and TSV files as rows that know where they came from.

A row that cannot be parsed is a row too, and carries its problem: one torn line in 300,000 must
not stop a run. `csv` parses only single rows: given a file, an unpaired quote swallows later rows.
"""

import csv
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.data.lines import MAX_LINE_CHARACTERS, read_lines
from harness.errors import InputError

DELIMITERS = "\t,;|"
MAX_TITLE_ROWS = 50  # Rows above a header.
MAX_CELL_LINES = 50  # The most lines that one quoted cell may span.
FILE_NAME = re.compile(r"\S\.[a-z]\w{1,4}\W*$", re.IGNORECASE)

Lines = Iterator[tuple[int, str]]


def canonical(name: str) -> str:
    """A column's name without its case, spaces and punctuation: "File Name" is filename."""
    return re.sub(r"[\W_]+", "", name.casefold())


class Header(dict[tuple[str, ...], str | None]):
    """Maps a column's accepted names to the name that this table uses, and caches the result."""

    def __init__(
        self, names: tuple[str, ...], is_numbered: bool = False, unit: str = "line"
    ) -> None:
        self.names = names
        self.unit = unit  # What a record's `line` counts.
        self.is_numbered = is_numbered  # The table has no header, so its columns are 1, 2, ...

    def __missing__(self, wanted: tuple[str, ...]) -> str | None:
        own = {canonical(name): name for name in self.names}
        self[wanted] = next((own[key] for key in map(canonical, wanted) if key in own), None)
        return self[wanted]


@dataclass(slots=True)
class Record:
    path: Path
    line: int
    header: Header
    values: dict[Any, Any]
    problem: str = ""

    def column(self, names: tuple[str, ...]) -> str | None:
        """The first of `names` that this row has, spelled as in the file."""
        return self.header[names]

    def get(self, names: tuple[str, ...]) -> Any:
        return self.values.get(self.header[names])

    def text(self, names: tuple[str, ...]) -> str | None:
        value = self.values.get(self.header[names])
        if value is None or type(value) is str:
            return value
        return None if isinstance(value, dict | list) else str(value)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.header.unit} {self.line}: {problem}")


def read_table(
    path: Path, key_columns: tuple[str, ...], encoding: str | None = None, needs_header: bool = True
) -> Iterator[Record]:
    """The rows of a file. A header is the first line that names one of `key_columns`."""
    lines: Lines = enumerate(read_lines(path, encoding), 1)
    lines = itertools.dropwhile(lambda row: not row[1].strip(), lines)
    top = list(itertools.islice(lines, MAX_TITLE_ROWS))
    if not top:
        return iter(())
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if top[0][1].lstrip().startswith("[") and suffix in (".json", ".jsonl"):
        raise InputError(f"{path} is one JSON list. Save it as JSONL, with one object a line.")
    if top[0][1].lstrip().startswith("{") or suffix == ".jsonl":
        return _json_rows(path, itertools.chain(top, lines))
    keys = {canonical(name) for name in key_columns if not name.isdecimal()}
    for place, (number, line) in enumerate(top):
        for delimiter in DELIMITERS:
            header = _cells(line, delimiter) or []
            alone = place == 0 and delimiter == DELIMITERS[-1]
            if (len(header) > 1 or alone) and not keys.isdisjoint(map(canonical, header)):
                named = [canonical(name) or name for name in header if name]
                if len(set(named)) < len(named):
                    raise InputError(f"{path}, line {number}: two columns have the same name.")
                rest = itertools.chain(top[place + 1 :], lines)
                return _delimited_rows(path, rest, tuple(header), delimiter, key_columns)
    if not needs_header and (found := _common_shape([line for _, line in top])):
        return _numbered_rows(path, itertools.chain(top, lines), *found)
    raise no_header(path, key_columns)


def no_header(path: Path, key_columns: tuple[str, ...]) -> InputError:
    return InputError(
        f"{path} has no header with a column named {' or '.join(key_columns[:3])}. "
        "Add one, or give the column's name in data.columns.path."
    )


def _common_shape(lines: list[str]) -> tuple[str, int] | None:
    """A delimiter that gives most lines the same number of cells, and that number.

    The comma comes last, since a transcript may well have one in every line.
    """
    lines = [line for line in lines if line.strip()]
    for delimiter in "\t|;,":
        width, count = Counter(len(_split(line, delimiter)) for line in lines).most_common(1)[0]
        if width > 1 and count > len(lines) / 2:
            return delimiter, width
    return None


def _split(line: str, delimiter: str) -> list[str]:
    """Lists with `|`, such as LJSpeech's, never quote a cell."""
    quoted = None if delimiter == "|" else _cells(line, delimiter)
    return quoted or [cell.strip() for cell in line.split(delimiter)]


def _numbered_rows(path: Path, lines: Lines, delimiter: str, width: int) -> Iterator[Record]:
    header = Header(tuple(map(str, range(1, width + 1))), is_numbered=True)
    for number, line in lines:
        if any(cells := _split(line, delimiter)):
            problem = f"the row has {len(cells)} cells, and the others {width}"
            values = dict(zip(header.names, cells, strict=False))
            yield Record(path, number, header, values, problem if any(cells[width:]) else "")


def _json_rows(path: Path, lines: Lines) -> Iterator[Record]:
    decode = json.JSONDecoder(parse_float=str, strict=False).raw_decode  # "1.50" keeps its zero.
    header = lru_cache(256)(Header)
    for number, line in lines:
        if not (line := line.strip()):
            continue
        try:
            values, end = decode(line)
        except (ValueError, RecursionError):
            values = None
        if isinstance(values, dict) and line[end:] in ("", ","):
            yield Record(path, number, header(tuple(values)), values)
        else:
            yield Record(path, number, header(()), {}, "the line is not one JSON object")


def _cells(text: str, delimiter: str) -> list[str] | None:
    """The cells of one row, or None if its quoting is not valid CSV."""
    if '"' not in text:
        return [cell.strip() for cell in text.split(delimiter)]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    for form in (text, re.sub(f'" +(?=[{delimiter}]|$)', '"', text)):  # Spaces after a quote.
        try:
            reader = csv.reader([form], delimiter=delimiter, skipinitialspace=True, strict=True)
            return [cell.strip() for cell in next(reader)]
        except csv.Error:
            continue
    return None


def _delimited_rows(
    path: Path, lines: Lines, header: tuple[str, ...], delimiter: str, keys: tuple[str, ...]
) -> Iterator[Record]:
    columns = Header(header)
    key = header.index(columns[keys] or "")
    ahead: deque[tuple[int, str]] = deque()

    def with_line_breaks(text: str) -> list[str] | None:
        """Continue a quoted cell on the next lines. Give up at a line that names a file."""
        ahead.extend(itertools.islice(lines, MAX_CELL_LINES - len(ahead)))
        for count, (_, line) in enumerate(ahead, 1):
            own = line.split(delimiter)
            if len(own) > max(1, key) and FILE_NAME.search(own[key]):
                return None
            if cells := _cells(text := text + line, delimiter):
                for _ in range(count):
                    ahead.popleft()
                return cells
        return None

    while row := ahead.popleft() if ahead else next(lines, None):
        number, line = row
        # Common Voice and others do not escape quotes, so invalid CSV is split literally.
        cells = _cells(line, delimiter) or with_line_breaks(line)
        literal = line.split(delimiter)
        if cells is None or (len(cells) < len(header) and len(literal) == len(header)):
            cells = [cell.strip() for cell in literal]
        if any(cells) and tuple(cells) != header:
            values = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            surplus = any(cells[len(header) :])
            problem = f"the row has more cells than the header. Quote cells that hold {delimiter!r}"
            yield Record(path, number, columns, values, problem if surplus else "")
