"""The lines of a user's text file, one at a time, however it was saved."""

import codecs
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness.errors import InputError

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 1_000_000
# The UTF-32 mark begins with the UTF-16 one, so it comes first.
MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What other code pages look like when they are read as Windows-1252.
NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[\0\ufffd]|[^\W\d][\xa1\xa3-\xa9\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbf][^\W\d]"
)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Without `encoding`: what a byte-order mark says, else UTF-8, else Windows-1252."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        encoding = next((name for m, name in MARKS.items() if start.startswith(m)), encoding)
        lines = _bounded_lines(path, encoding or "latin-1")
        for line in lines if encoding else _utf8_or_western(path, lines):
            yield line.lstrip("\ufeff")  # Joined files have a mark in the middle too.
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text. Check data.encoding.") from None


def _bounded_lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                    "Give a manifest or table with one sample on each line."
                )
            yield line


def _utf8_or_western(path: Path, lines: Iterator[str]) -> Iterator[str]:
    """`lines` were read as Latin-1, which keeps their bytes."""
    told = False
    for number, line in enumerate(lines, 1):
        if line.isascii() and "\0" not in line:
            yield line
            continue
        raw = line.encode("latin-1")
        try:
            line, plausible = raw.decode(), "\0" not in line
        except UnicodeDecodeError:
            line = raw.decode("cp1252", "replace")
            plausible = not NOT_WESTERN.search(line)
            if plausible and not told:
                told = True
                log.warning(
                    "%s is read as Windows-1252. If line %d should not say %r, set data.encoding.",
                    *(path, number, re.findall(r"\w*[^\0-\x7f]\w*", line)[0]),
                )
        if not plausible:
            raise InputError(
                f"{path}, line {number}: neither UTF-8 nor Western European text. Give a table "
                "saved as UTF-8, or name its encoding, such as data.encoding=cp1251."
            )
        yield line
