"""Sheets: any source of labels or splits, presented as rows that each belong to a media file."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.data.tables import Header, Record, canonical
from harness.errors import InputError

from .. import listing
from .tree import Tree, by_name, near, nearest

KEY = "path"  # The column of the files, in rows that we make.
FROM_THE_FOLDER = "folder"  # As the column of labels: the name of each file's folder.
SPLIT_WORDS = re.compile(r"(?i)(?<![a-z])(trainval|train|valid|val|dev|test)(?![a-z])")
MAY_DIFFER = 0.1  # Of the rows of two files that count as saying the same.

Rows = Iterator[tuple[str | None, Record]]  # None: its file is not there.


@dataclass(eq=False)
class Sheet:
    name: str  # A file's path in the corpus, or a pattern for many small files.
    key: str  # The column that names the media.
    rows: Callable[[], Rows]

    def __post_init__(self) -> None:
        self.files: set[str] = set()
        self.count = 0  # Of the rows that have a file.
        first, later, step = [], [], 1
        for file, record in self.rows():
            if file:
                self.files.add(file)
                self.count += 1
                if self.count <= listing.PROBED_ROWS:
                    first.append(record)
                elif self.count % step == 0:
                    later.append(record)
                    if len(later) > listing.PROBED_ROWS:
                        later, step = later[::2], 2 * step
        # A list may be sorted by its labels, so its first rows alone would not show them.
        self.top: list[Record] = first + later

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The cells in `top` of each that has any, apart from the key."""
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


def named_after(tree: Tree, file: str) -> str | None:
    """The stem of a recording or an image, if the file's name is that and an ending."""
    name = os.path.basename(file)
    starts = (name[: dot.start()] for dot in reversed(list(re.finditer(r"\.", name))))
    return next(filter(tree.has, starts), None)


def small_files(tree: Tree) -> dict[str, dict[str, str]]:
    """By their ending, such as `.normalized.txt`: the file that is named after each medium."""
    kinds = defaultdict(list)
    for file in tree.others:
        if stem := named_after(tree, file):
            kinds[os.path.basename(file)[len(stem) :]].append((stem, file))

    def pair(index: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
        for file in tree.media:
            found = next(filter(None, (near(index, s, file) for s in tree.stems(file))), None)
            if found and (own := found[0] if len(found) == 1 else nearest(found, file)):
                yield file, own

    return {ending: dict(pair(by_name(files))) for ending, files in kinds.items()}


def without_rivals(sheets: Collection[Sheet], hints: tuple[str, ...]) -> list[Sheet]:
    """Choose among sheets that label the same files.

    A sheet whose name matches an earlier pattern in `hints` wins. If two of equal rank disagree,
    this raises an InputError that tells the user how to choose.
    """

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
