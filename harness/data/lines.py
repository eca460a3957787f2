"""The lines of a user's text file, one at a time, however it was saved."""

import gzip
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from harness.errors import InputError

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 1_000_000
SAMPLED_LINES = 1000  # Non-ASCII lines that decide the encoding. A whole file may not fit memory.
ADVICE = "Give a table saved as UTF-8, or name its encoding, such as data.encoding=cp1251."


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A byte-order mark overrides `encoding`. With neither, the file is UTF-8 or Windows-1252."""
    try:
        with opener(path)(path, "rb") as file:
            marked, _ = identify_sig_or_bom(file.read(4))
        encoding = marked or encoding or _detect_encoding(path)
        for _, line in _numbered_lines(path, encoding, MAX_LINE_CHARACTERS):
            yield line.lstrip("\ufeff")  # Concatenated files have a mark in the middle too.
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _detect_encoding(path: Path) -> str:
    sample: dict[int, bytes] = {}
    # Latin-1 keeps every byte as it is, and a character has up to four.
    for number, line in _numbered_lines(path, "latin-1", 4 * MAX_LINE_CHARACTERS):
        if "\0" in line:  # A binary file, or UTF-16 without a byte-order mark.
            raise InputError(f"{path}, line {number}: holds a NUL byte. {ADVICE}")
        if not line.isascii():
            sample[number] = line.encode("latin-1")
            if len(sample) == SAMPLED_LINES:
                break
    # chunk_size=0 turns off the test for natural text, which refuses valid tables such as "ÉTÉ".
    match = from_bytes(
        b"".join(sample.values()),
        cp_isolation=["utf_8", "cp1252"],
        chunk_size=0,
        preemptive_behaviour=False,  # Or "coding=cp1252" in a cell would count as a declaration.
    ).best()
    if match and match.encoding == "cp1252":
        message = "%s is read as Windows-1252. If line %d should not say %r, set data.encoding."
        log.warning(message, path, min(sample), re.findall(r"\w*[^\0-\x7f]\w*", str(match))[0])
    return match.encoding if match else "utf_8"  # Without a match, reading names the bad line.


def _numbered_lines(path: Path, encoding: str, limit: int) -> Iterator[tuple[int, str]]:
    number = 0
    with opener(path)(path, "rt", encoding=encoding) as file:
        lines = iter(partial(file.readline, limit + 1), "")
        try:
            for number, line in enumerate(lines, 1):
                if len(line) > limit and not line.endswith("\n"):
                    raise InputError(
                        f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                        "Give a manifest or table with one sample on each line."
                    )
                yield number, line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # Raised for a whole block of lines.
                number += error.object.count(b"\n", 0, error.start)
            raise InputError(f"{path}, line {number + 1}: not {encoding} text. {ADVICE}") from None
