"""Which split each file is in, by the corpus's lists or else by its folders."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from harness.config import DataConfig
from harness.data.tables import Record
from harness.errors import InputError
from harness.process.output import plural

from .. import listing
from .lists import SPACED, by_form
from .names import EVAL, OTHER, SPLITS, TEST, TRAIN, VALID, split_in
from .sheets import Sheet
from .tree import Tree

log = logging.getLogger(__name__)

VALID_COLUMNS = ("is_valid",)  # As fastai has it: true or false.
SPLIT_COLUMNS = ("split", "subset", "subsets", "set", "data_set", "partition", *VALID_COLUMNS)
# A folder named `train` is a split only if at most this many of its siblings are not splits. Among
# more of them it is a class, such as pictures of trains.
MOST_NEIGHBOURS = 4


def split_column(sheet: Sheet) -> str | None:
    named = (
        c for c, cells in sheet.columns.items() if {cell.lower() for cell in cells} <= {*SPLITS}
    )
    return sheet.top[0].column(SPLIT_COLUMNS) or next(named, None)


def _split_named(record: Record, column: str | None) -> str:
    """The cell, or the split that it stands for."""
    cell = record.values.get(column)
    if column and column == record.column(VALID_COLUMNS):
        return VALID if str(cell).strip().lower() in ("true", "1", "1.0", "yes") else TRAIN
    return str(cell or "")


def _reader_of_splits(sheet: Sheet) -> Callable[[Record], str] | None:
    """A function that gives a row's split, or None if the sheet has no column of splits.

    If no row says `train`, the rows with an unknown word, such as a subset's size, are for
    training.
    """
    if not (column := split_column(sheet)):
        return None

    def said(record: Record) -> str:
        cell = _split_named(record, column)
        return cell and (split_in(f"{cell}/") or OTHER)

    found = {said(record) for _, record in sheet.rows()}
    if found.isdisjoint(SPLITS.values()):
        return None
    rest = OTHER if TRAIN in found else TRAIN
    return lambda record: rest if said(record) == OTHER else said(record) or OTHER


def is_of_splits(name: str) -> bool:
    """Whether a file's name says that it gives each sample's split, as a number."""
    return bool(re.search(r"(?i)split|partition", os.path.basename(name)))


class Splits:
    def __init__(self, tree: Tree, sheets: Sequence[Sheet]) -> None:
        self.tree = tree
        self._listed: dict[str, str] = {}
        self._readers = {sheet: _reader_of_splits(sheet) for sheet in sheets}
        found: set[str | None] = set()

        def order(sheet: Sheet) -> tuple[list[int], bool]:
            """Of several folds the first counts. What a fold holds out is never trained on."""
            fold = re.findall(r"\d+", os.path.basename(sheet.name))[-1:]
            return list(map(int, fold)), split_in(sheet.name) == TRAIN

        for sheet in sorted(sheets, key=order):
            for file, split in self._said_by(sheet):
                self._listed.setdefault(file, split)
                found.add(split)
        self._of_a_folder = cache(self._by_the_folders)
        found.update(map(self._of_a_folder, tree.folders))
        self.valid = next((split for split in (VALID, EVAL, TEST) if split in found), None)
        # Without a training split, all that is not held out is for training.
        self._rest = None if TRAIN in found and (self.valid or self._listed) else TRAIN

    def of(self, file: str) -> str | None:
        return self._listed.get(file) or self._of_a_folder(os.path.dirname(file)) or self._rest

    def of_a_row(self, sheet: Sheet, file: str, record: Record) -> str | None:
        """The segments of one recording may be in several."""
        read = self._readers.get(sheet)
        return read(record) if read else self.of(file)

    def _said_by(self, sheet: Sheet) -> Iterator[tuple[str, str]]:
        if read := self._readers[sheet]:
            yield from ((file, read(record)) for file, record in sheet.rows() if file)
        elif len(sheet.columns) == 1 and is_of_splits(sheet.name):
            (column,) = sheet.columns
            yield from _by_number({f: r.text((column,)) or "" for f, r in sheet.rows() if f})
        elif split := split_in(sheet.name):
            yield from ((file, split) for file in sheet.files)
        elif sheet.key == "2":  # It numbers the files, and another table may go by those numbers.
            files = {record.text(("1",)): file for file, record in sheet.rows() if file}
            for table in filter(is_of_splits, self.tree.others):
                with suppress(InputError):
                    cells = (r.values.values() for r in by_form(Path(table), SPACED, None))
                    yield from _by_number({files[key]: cell for key, cell in cells if key in files})

    def _by_the_folders(self, folder: str) -> str | None:
        parts = self.tree.name(folder).split("/")
        for depth, part in enumerate(parts):
            if split := split_in(f"{part}/"):
                above = "/".join(parts[:depth])
                return split if self._neighbours[above] <= MOST_NEIGHBOURS else None
        return None

    @cached_property
    def _neighbours(self) -> Counter[str]:
        """For each folder: how many in it hold media, and are no split."""
        paths = (self.tree.name(folder).split("/") for folder in self.tree.folders)
        pairs = {("/".join(own[:n]), part) for own in paths for n, part in enumerate(own)}
        return Counter(above for above, part in pairs if not split_in(f"{part}/"))


def _by_number(numbers: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The largest part is for training, and the next by its number for validation."""
    counts = Counter(numbers.values())
    if 1 < len(counts) <= 3:
        train = max(counts, key=lambda number: (counts[number], number))
        splits = dict(
            zip([train, *sorted(counts.keys() - {train})], (TRAIN, VALID, TEST), strict=False)
        )
        yield from ((file, splits[number]) for file, number in numbers.items())


@dataclass(frozen=True)
class Listed:
    """The rows of one split that one sheet labels. It is read as a table is."""

    name: str
    entries: Callable[[], Iterator[listing.Entry]]

    def __str__(self) -> str:
        return self.name


def by_split(
    sheets: Sequence[Sheet], splits: Splits, group_of: Callable[[str], str] = lambda file: ""
) -> tuple[list[Listed], list[Listed]]:
    """Those to train and to validate on. This says what they are, and what is left out."""
    tree, owners = splits.tree, {file: s for s in reversed(sheets) for file in s.files}
    groups = listing.column_names(tree.data.columns.group, listing.GROUP_COLUMNS)

    def entries(sheet: Sheet, split: str | None) -> Iterator[listing.Entry]:
        for file, record in sheet.rows():
            if file and owners[file] is sheet and splits.of_a_row(sheet, file, record) == split:
                group = record.text(groups) or group_of(file)
                where = _where(tree, record)
                yield listing.Entry(
                    record, tree.name(file), file, group, where, record.problem, sheet.key
                )

    used = {
        (sheet, splits.of_a_row(sheet, file, record))
        for sheet in sheets
        for file, record in sheet.rows()
        if file and owners[file] is sheet
    }
    labelled = {split for _, split in used}
    held = splits.valid
    if TRAIN not in labelled:  # A part of a corpus may be given, to be scored.
        held = next((split for split in (VALID, EVAL, TEST) if split in labelled), None)
        if not held or (not tree.data.label_files and TRAIN in map(splits.of, tree.media)):
            raise InputError(
                f"In {tree.root}, {sheets[0].name} labels nothing that is for training. "
                f"{tree.doubt or 'Give a table of those samples.'}"
            )
    train, valid = (
        [Listed(s.name, partial(entries, s, split)) for s in sheets if split and (s, split) in used]
        for split in (TRAIN, held)
    )
    taken = [sheet for sheet in sheets if {(sheet, TRAIN), (sheet, held)} & used]
    names = listing.first_few([*dict.fromkeys(sheet.name for sheet in taken)])
    notes = [f"The labels in {tree.root} are taken from {names}."]
    if held and not valid:
        notes += [f"Its {held} split has no labels.", tree.doubt]
    wanted = {TRAIN, held if valid else TRAIN} if train else set()
    notes += _left_out(taken, splits, owners, wanted)
    log.warning(" ".join(dict.fromkeys(filter(None, notes))))
    return (train, valid) if train else (valid, [])


def _left_out(
    sheets: Sequence[Sheet], splits: Splits, labelled: Container[str], wanted: Container[str | None]
) -> Iterator[str]:
    tree = splits.tree
    if tree.passed_over:
        yield f"The files in {listing.first_few(sorted(tree.passed_over))} are no samples."
    unlabelled = [f for f in tree.media if f not in labelled and splits.of(f) in wanted]
    unused = [f for f in tree.media if f in labelled and splits.of(f) in (None, OTHER)]
    for lacking, files in ("label", unlabelled), ("split", [] if tree.data.label_files else unused):
        if files:
            count, first = plural(len(files), "file"), tree.name(files[0])
            yield from (f"Left out for lack of a {lacking}: {count}, such as {first}.", tree.doubt)
    if missing := [record for sheet in sheets for file, record in sheet.rows() if not file]:
        count, first = plural(len(missing), "row"), _where(tree, missing[0])
        yield f"Left out for lack of a file: {count}, such as {first}."


def tables_or_search(
    tables: tuple[list[Path], list[Path]],
    entries: Callable[[], Iterator[listing.Entry]],
    search: Callable[[], tuple[list[Listed], list[Listed]]],
    data: DataConfig,
) -> tuple[Sequence[Path | Listed], Sequence[Path | Listed]]:
    """Use `tables` if the first can be read as a manifest, and otherwise `search` the folder.

    `entries` reads that table. It fails if the file is a plain list, or its media lie deeper.
    """
    try:
        next(entries())
    except InputError:
        with suppress(InputError):  # Reading the table says more.
            return search()
        return tables
    is_alone = not (data.whole or all(tables))
    return (is_alone and _by_column([*tables[0], *tables[1]][0], entries)) or tables


def _by_column(
    table: Path, entries: Callable[[], Iterator[listing.Entry]]
) -> tuple[list[Listed], list[Listed]] | None:
    """For a table that holds the training rows among others. None if it does not."""

    def split(entry: listing.Entry) -> str | None:
        return split_in(f"{_split_named(entry.record, entry.record.column(SPLIT_COLUMNS))}/")

    counts = Counter(map(split, entries() if next(entries()).record.column(SPLIT_COLUMNS) else ()))
    if not (counts[TRAIN] and (valid := next(filter(counts.get, (VALID, EVAL, TEST)), None))):
        return None
    rest = counts.total() - counts[TRAIN] - counts[valid]
    log.warning("%s gives its own splits.%s", table, f" {rest:,} rows are in neither." * bool(rest))
    train, held = (
        Listed(str(table), partial(lambda own: (e for e in entries() if split(e) == own), own))
        for own in (TRAIN, valid)
    )
    return [train], [held]


def _where(tree: Tree, record: Record) -> str:
    return tree.name(record.path) + f", {record.header.unit} {record.line}" * bool(record.line)
