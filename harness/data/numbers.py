"""Numbers as spreadsheets write them, with either mark for decimals and for thousands."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

# Such as 1,250: a little over one, or a little over a thousand.
_TWO_READINGS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")


def to_number(value: Any, decimal: str | None = None) -> float | None:
    """Parse a cell. None if it is no number, or is ambiguous ("1,250") and `decimal` is None."""
    if type(value) is not str:
        return _float(value)
    if decimal != "," and (number := _float(value)) is not None:
        return number
    text = _compact(value)
    if match := _TWO_READINGS.fullmatch(text):
        if match[1] == "," and not decimal:
            return None
        mark = decimal or "."
    else:
        mark = _own_mark(text) or ""
    thousands = "".join(each for each in ",." if each != mark)
    return _float(re.sub(f"[{thousands}]", "", text).replace(",", "."))


def has_two_readings(value: Any) -> bool:
    return type(value) is str and "," in value and bool(_TWO_READINGS.fullmatch(_compact(value)))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The mark that these cells show to be the decimal one, if they show one alone."""
    texts = (_compact(cell) for cell in cells if type(cell) is str)
    clear = (t for t in texts if not _TWO_READINGS.fullmatch(t) and to_number(t) is not None)
    marks = set(filter(None, map(_own_mark, clear)))
    return marks.pop() if len(marks) == 1 else None


def _own_mark(text: str) -> str | None:
    """The last mark is the decimal one, unless it parts several groups of three digits."""
    if re.fullmatch(r"[-+]?\d{1,3}([.,])\d{3}(\1\d{3})+", text):
        return "." if "," in text else ","
    return next((character for character in reversed(text) if character in ",."), None)


def _compact(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())


def _float(value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (ValueError, TypeError, OverflowError):
        return None
