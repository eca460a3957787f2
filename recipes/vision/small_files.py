"""Labels in a small file for each image: text, JSON, or Pascal VOC's XML."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from harness.data.lines import read_lines
from harness.data.tables import Header

from .. import listing
from ..unpacked.sheets import Sheet, made_of, small_files
from ..unpacked.tree import Tree
from .labels import LABEL_COLUMNS

Reader = Callable[[str, str | None], list[str]]


def in_small_files(tree: Tree, column: str) -> Iterator[Sheet]:
    readers = {".txt": _of_text, ".cls": _of_text, ".xml": _of_xml, ".json": _of_json}
    for ending, files in small_files(tree).items():
        if read := readers.get(os.path.splitext(f"x{ending}")[1].lower()):
            yield made_of(f"*{ending}", column, partial(_labels, tree, files, read))


def _labels(tree: Tree, files: dict[str, str], read: Reader) -> Iterator[tuple[str, str, object]]:
    """The image of a file that cannot be parsed has no label."""
    for file, small in files.items():
        text = "".join(read_lines(Path(small), tree.data.encoding))
        with suppress(ValueError, ElementTree.ParseError, AttributeError):
            names = list(dict.fromkeys(filter(None, read(text, tree.data.columns.label))))
            yield file, small, names[0] if len(names) == 1 else names


def _of_text(text: str, field: str | None) -> list[str]:
    """A label on each line. A box may follow it, as in YOLO's files."""
    return [re.sub(r"(\s+[\d.]+){4}$", "", line.strip()) for line in text.splitlines()]


def _of_xml(text: str, field: str | None) -> list[str]:
    return [
        each.text or ""
        for each in ElementTree.fromstring(text).findall(f"object/{field or 'name'}")
    ]


def _of_json(text: str, field: str | None) -> list[str]:
    values = json.loads(text)
    found = values.get(Header(tuple(values))[listing.column_names(field, LABEL_COLUMNS)], [])
    return list(map(str, found if isinstance(found, list) else [found]))
