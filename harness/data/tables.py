"""Read JSONL, CSV and TSV files into rows that know where they came from."""

import codecs
import csv
import io
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError

DELIMITERS = ",\t;|"
MAX_TITLE_ROWS = 20  # Rows above a header.


@dataclass(slots=True)
class Record:
    """One row. Column names are trimmed; `get` finds them in any case."""

    path: Path
    line: int
    values: dict[str, Any]

    def get(self, names: Collection[str]) -> Any:
        """The value of the first of `names` that this row has, else None."""
        values = {key.lower(): value for key, value in self.values.items()}
        return next((values[name] for name in names if name in values), None)

    def need(self, names: Collection[str]) -> str:
        value = self.get(names)
        if value is None or isinstance(value, dict | list):
            raise self.error(f"no text under any of: {', '.join(names)}. Add or rename the field.")
        return str(value)

    def file(self, name: str) -> Path:
        """A path as written in this row. A relative one starts at the table's folder."""
        return self.path.parent / Path(name.strip().replace("\\", "/")).expanduser()

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {problem}")


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 by its byte-order mark."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except IsADirectoryError:
        raise InputError(
            f"{path} is a folder. Give a file, or use recipe=vision for folders of images."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not UTF-8 text. Give a manifest or table, saved as UTF-8."
        ) from None


def read_jsonl(path: Path) -> Iterator[Record]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise InputError(f"{path}, line {number}: not valid JSONL. Give each line one object.")
        yield Record(path, number, {key.strip(): value for key, value in values.items()})


def read_table(path: Path, key_columns: Collection[str]) -> Iterator[Record]:
    """Rows below the header, which is the first line that names one of `key_columns`."""
    if path.suffix.lower() in (".jsonl", ".json"):
        yield from read_jsonl(path)
        return
    lines = io.StringIO(read_text(path), newline=None).readlines()
    start, delimiter = _find_header(path, lines, key_columns)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [name.strip() for name in next(reader)]
        named = [name for name in header if name]
        if len(set(named)) < len(named):
            raise csv.Error("two columns have the same name")
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than the header's {len(header)}")
            if any(cells):
                cells += [""] * (len(header) - len(cells))
                values = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                yield Record(path, start + reader.line_num, values)
    except csv.Error as error:
        where = f"{path}, line {start + reader.line_num}"
        raise InputError(f"{where}: {error}. Check the quotes and separators.") from None


def _find_header(path: Path, lines: list[str], key_columns: Collection[str]) -> tuple[int, str]:
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in DELIMITERS:
            cells = [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]
            if len(cells) > 1 and any(cell in key_columns for cell in cells):
                return number, delimiter
    raise InputError(f"{path} has no header. Name one column {' or '.join(key_columns)}.")
