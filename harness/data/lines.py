"""The lines of a user's text file, one at a time."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
# UTF-32 comes first, because one of its marks begins with one of UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
NAME_THE_ENCODING = (
    "If all of the file has another encoding, save it as UTF-8 or name that one: "
    "data.encoding=cp1252 for Western Europe, cp1250 for Central Europe, cp1251 for Cyrillic, "
    "gbk for Chinese. It holds for every table of the command."
)
HOLDS_NUL = (
    "holds a NUL byte. Give a table saved as UTF-8. For UTF-16 without a byte-order mark, set "
    "data.encoding=utf-16-le."
)


def encoding_of(start: bytes, named: str | None) -> str:
    """A byte-order mark decides, or else `data.encoding`. Nothing is guessed."""
    marked = (name for name, marks in BYTE_ORDER_MARKS.items() if start.startswith(marks))
    return next(marked, named or "utf-8")


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    try:
        with opener(path)(path, "rb") as file:
            encoding = encoding_of(file.read(4), encoding)
        yield from _lines(path, encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _lines(path: Path, encoding: str) -> Iterator[str]:
    number = 0
    with opener(path)(path, "rt", encoding=encoding) as file:
        lines = iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), "")
        try:
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: {HOLDS_NUL}")
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    raise InputError(
                        f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                        "Give a manifest or table with one sample on each line."
                    )
                yield line.lstrip("\ufeff")  # Concatenated files have a mark in the middle too.
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # Raised for a whole block of lines.
                number += error.object.count(b"\n", 0, error.start)
                if encoding == "utf-8" and b"\0" in error.object:
                    raise InputError(f"{path}, line {number + 1}: {HOLDS_NUL}") from None
            raise InputError(
                f"{path}, line {number + 1}: not {encoding.removesuffix('-sig')} text. "
                f"If only some lines are like that, correct them. {NAME_THE_ENCODING}"
            ) from None
