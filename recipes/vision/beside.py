"""Find the labels of a folder of images: its class folders, tables, small files or vectors."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from xml.etree import ElementTree

from harness.data.lines import read_lines
from harness.data.tables import Header, Record
from harness.errors import InputError

from .. import listing
from ..unpacked import sheets as reading
from ..unpacked.names import SPLITS, TRAIN
from ..unpacked.sheets import Sheet, made_of, small_files, without_rivals
from ..unpacked.splits import Listed, Splits, by_split, is_of_splits, split_column
from ..unpacked.tree import Tree
from . import matlab
from .labels import IMAGE_COLUMNS, LABEL_COLUMNS, Unlabelled

# Words in the name of a folder that may be a part of the corpus, and not a class.
PARTS = {
    "images",
    "imgs",
    "img",
    "jpegimages",
    "jpg",
    "data",
    "part",
    *SPLITS,
}
NOT_LABELS = re.compile(r"(?i)box|landmark|keypoint")
HINTS = ("label|class|truth",)
NEARLY_ALL = 0.9
MAX_FILES = 50  # That are searched for tables that name no image. More are one for each image.


def may_be_a_part(name: str) -> bool:
    return not PARTS.isdisjoint(re.split(r"[\W\d_]+", name.lower()))


class Beside:
    def __init__(self, tree: Tree, multilabel: bool) -> None:
        self.tree, self.data, self.multilabel = tree, tree.data, multilabel
        self.column = self.data.columns.label or "label"
        self._texts = list(reading.lists(tree, tree.others, IMAGE_COLUMNS))
        self.lists = [*self._texts, *self._in_matlab()]
        self.splits = Splits(tree, [*self.lists, *self._split_vectors()])

    def find(self, classes: Collection[str] = ()) -> tuple[list[Listed], list[Listed]]:
        """With `classes`, a column is known by holding those."""
        media, tables = self.tree.media, list(filter(self._names_its_labels, self.lists))
        if self.data.label_files:  # Lists of bare names then choose among the class folders' files.
            listed = {file for sheet in self.lists if not sheet.columns for file in sheet.files}
            media = [file for file in media if file in listed]
        train = [file for file in media if self.splits.of(file) == TRAIN] or media
        named = {file for sheet in tables for file in sheet.files}
        if folders := self._class_folders(train, set(media)):
            if len(named.intersection(train)) > len(train) / 2:
                self._refuse_a_contradiction(tables[0], folders)
            elif (rest := self._rest(folders)) is not None:
                return by_split([folders, *rest], self.splits)
        sheets = self._of_known(classes) or self._by_their_own_evidence()
        if not sheets:
            files = [file for file in self.tree.others if re.search("(?i)label|annot|truth", file)]
            seems = f"They may be in {self.tree.name(files[0])}. " if files else ""
            advice = (
                "Give a table with a path and a label for each, or lay them out as CLASS/IMAGE.jpg."
            )
            raise Unlabelled(
                f"{self.tree.root} has no images in class folders, and no file that we can match "
                f"with its images. {seems}{self.tree.doubt or advice}"
            )
        return by_split(sheets, self.splits)

    def _refuse_a_contradiction(self, table: Sheet, folders: Sheet) -> None:
        classes = {file: record.values[self.column] for file, record in folders.rows()}
        names, known = (
            listing.column_names(self.data.columns.label, LABEL_COLUMNS),
            {*classes.values()},
        )
        for file, record in table.rows():
            if record.text(names) in known and classes.get(file) not in (None, record.text(names)):
                raise record.error(
                    f"its label is not that of its folder. Set 'data.label_files={table.name}', "
                    f"or data.columns.label={reading.FROM_THE_FOLDER}."
                )

    def _class_folders(self, train: list[str], media: set[str]) -> Sheet | None:
        """They begin where the training images' folders part."""
        paths = [os.path.dirname(self.tree.name(file)).split("/") for file in train]
        depth, names = 0, Counter[str]()
        for depth in range(max(map(len, paths), default=0)):
            names = Counter(own[depth] for own in paths if own[depth:] and own[depth])
            top, count = max(names.items(), key=lambda pair: pair[1], default=("", 0))
            if len(names) > 1 and not (may_be_a_part(top) and count >= NEARLY_ALL * len(paths)):
                break
            paths = [own for own in paths if own[depth : depth + 1] == [top]]
        are_parts = sum(map(may_be_a_part, names)) >= len(names) / 2
        if len(names) < 2 or (are_parts and self.column != reading.FROM_THE_FOLDER):
            return None
        below = {tuple(own[depth:]) for own in paths if own[depth:]}
        is_by_initial = all(own[1:] and own[0] == own[1][0] for own in below)
        classes = {"/".join(own) if is_by_initial else own[0] for own in below}

        def cells() -> Iterator[tuple[str, str, str]]:
            for folder, files in self.tree.folders.items():
                parts = self.tree.name(folder).split("/")
                ends = ("/".join(parts[n:]) if is_by_initial else p for n, p in enumerate(parts))
                own = [name for name in ends if name in classes]
                # A class may be called `train`, as the folder above it is.
                yield from ((file, folder, own[-1]) for file in files if own and file in media)

        return made_of("the folders' names", self.column, cells)

    def _rest(self, folders: Sheet) -> list[Sheet] | None:
        """For validation images in no class folder. None if only lists can label both splits."""
        flat = (file for file in self.tree.media if file not in folders.files)
        if not any(self.splits.of(file) == self.splits.valid for file in flat):
            return []
        known = self._of_known({record.values[self.column] for _, record in folders.rows()})
        listed = (sheet.files for sheet in self.lists if self._labelled(sheet))
        return known if known or not set().union(*listed) >= folders.files else None

    def _names_its_labels(self, sheet: Sheet) -> bool:
        names = self.data.columns.labels or listing.column_names(
            self.data.columns.label, LABEL_COLUMNS
        )
        return bool(sheet.top[0].column(tuple(names))) and not sheet.top[0].header.is_numbered

    def _by_their_own_evidence(self) -> list[Sheet]:
        small = [
            s for s in self._small() if self._repeats([str(r.values[self.column]) for r in s.top])
        ]
        if whole := [s for s in small if len(s.files) >= NEARLY_ALL * len(self.tree.media)]:
            return without_rivals(whole, HINTS)
        listed = list(filter(None, map(self._labelled, self.lists)))
        found = without_rivals(listed or list(self._by_position()) or small, HINTS)
        # In a small split no label may repeat, and it is known by those of the others.
        classes = {cell for sheet in found for cell in sheet.columns.get(self.column, ())}
        return [*found, *self._of_known(classes, set().union(*(sheet.files for sheet in found)))]

    def _repeats(self, cells: list[str]) -> bool:
        """Labels do. Captions and running numbers do not."""
        return self.multilabel or 1 < len(set(cells)) < len(cells)

    def _labelled(self, sheet: Sheet) -> Sheet | None:
        """A table with a header is left as it is, since its own reader knows what to ask."""
        name = os.path.basename(sheet.name)
        if not self.data.label_files and (NOT_LABELS.search(name) or is_of_splits(name)):
            return None
        sheet = _in_words(sheet)
        columns = {
            c: own
            for c, own in sheet.columns.items()
            if c != split_column(sheet) and not NOT_LABELS.search(c)
        }
        if self._names_its_labels(sheet) or self.column in columns:
            return sheet
        if not (columns := {name: own for name, own in columns.items() if self._repeats(own)}):
            return None
        if not sheet.top[0].header.is_numbered and len(sheet.columns) > 1:
            return sheet
        # Of a class and the coarser groups that follow from it, the class is the label.
        kinds = len(set(zip(*columns.values(), strict=True)))
        finest = [name for name, own in columns.items() if len(set(own)) == kinds][:1]
        if not (finest and (len(columns) == 1 or kinds <= len(sheet.top) / 2)):
            return sheet
        return sheet.with_only(self.column, lambda record: record.values.get(finest[0]))

    def _of_known(self, classes: Collection[str], besides: Collection[str] = ()) -> list[Sheet]:
        """The sheets with a column of these classes, or of numbers that some table gives them."""
        found = []
        spellings = {_plain(name): name for name in classes}
        for sheet in map(
            _in_words, [*self.lists, *self._by_position(), *self._small()] if classes else ()
        ):
            if not sheet.files.isdisjoint(besides):
                continue
            if self._names_its_labels(sheet) or self.column in sheet.columns:
                named = sheet.top[0].column(
                    listing.column_names(self.data.columns.label, LABEL_COLUMNS)
                )
                columns = {c: own for c, own in sheet.columns.items() if c == named}
            else:
                columns = {} if NOT_LABELS.search(os.path.basename(sheet.name)) else sheet.columns
            legends = [spellings, *(self._legends(spellings) if len(columns) == 1 else ())]
            fitting = [
                (c, own) for c, cells in columns.items() for own in legends if _fits(cells, own)
            ]
            if fitting and len({column for column, _ in fitting}) == 1:
                found.append(sheet.with_only(self.column, partial(_looked_up, *fitting[0])))
        return without_rivals(found, HINTS)

    def _legends(self, spellings: dict[str, str]) -> Iterator[dict[str, str]]:
        """From a table that has each class once: what another of its columns calls them."""
        for table in self._tables:
            columns = [[_plain(r.text((c,)) or "") for r in table] for c in table[0].header.names]
            for names, others in itertools.permutations(columns, 2):
                legend = {
                    o: spellings[n] for n, o in zip(names, others, strict=True) if n in spellings
                }
                if len(legend) == len(set(legend.values())) == len(spellings):
                    yield legend

    @cached_property
    def _tables(self) -> list[list[Record]]:
        """Those of MATLAB, and the text files that name no image."""
        listed, tables = {sheet.name for sheet in self._texts}, list[list[Record]]()
        for suffix in ".mat", ".txt":
            files = [
                f
                for f in self.tree.others
                if f.endswith(suffix) and self.tree.name(f) not in listed
            ]
            beside = Counter(map(os.path.dirname, files))
            few = (Path(file) for file in files if beside[os.path.dirname(file)] <= MAX_FILES)
            for path in sorted(few, key=lambda path: len(path.parts))[:MAX_FILES]:
                try:
                    if suffix == ".mat":
                        tables += matlab.tables_in(path)
                    elif path.stat().st_size < 2**22:
                        tables.append(list(reading.spaced(path, (), self.data.encoding)))
                except InputError as error:
                    self.tree.doubt = str(error) if suffix == ".mat" else self.tree.doubt
        return list(filter(None, tables))

    def _in_matlab(self) -> Iterator[Sheet]:
        for table in (table for table in self._tables if table[0].path.suffix == ".mat"):
            if key := reading.key_of(self.tree, table[: listing.PROBED_ROWS]):
                yield reading.keyed(self.tree, self.tree.name(table[0].path), key, table.copy)

    @cached_property
    def _numbered(self) -> list[list[str]]:
        """The images of each folder in which their names count from 1, in that order."""
        found = []
        for files in self.tree.folders.values():
            ends = (re.search(r"\d{1,20}$", self.tree.stem(file)) for file in files)
            numbers = {int(end[0]): file for end, file in zip(ends, files, strict=True) if end}
            if numbers.keys() == set(range(1, len(files) + 1)):
                found.append([numbers[number] for number in sorted(numbers)])
        return found

    def _vectors(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each one's file, name and values."""
        listed = {sheet.name for sheet in self.lists}
        for table in (own for own in self._tables if self.tree.name(own[0].path) not in listed):
            path, header = str(table[0].path), table[0].header
            if not header.is_numbered or not any(record.values["2"] for record in table):
                for column in header.names[:1] if header.is_numbered else header.names:
                    yield path, column, [record.values[column] for record in table]

    def _by_position(self) -> Iterator[Sheet]:
        """A vector with as many values as one such folder has images."""
        for path, _, values in self._vectors():
            fitting = [files for files in self._numbered if len(files) == len(values)]
            if len(fitting) == 1 and self._repeats(values):
                cells = [
                    (file, path, value) for file, value in zip(fitting[0], values, strict=True)
                ]
                yield made_of(self.tree.name(path), self.column, cells.copy)

    def _split_vectors(self) -> Iterator[Sheet]:
        """A vector that is named after a split holds the numbers of its images."""
        for path, name, values in self._vectors() if len(self._numbered) == 1 else ():
            files = dict(zip(map(str, itertools.count(1)), self._numbered[0], strict=False))
            if name in SPLITS and len(set(values) & files.keys()) == len(values):
                yield made_of(name, "split", [(files[n], path, SPLITS[name]) for n in values].copy)

    def _small(self) -> Iterator[Sheet]:
        for ending, own in small_files(self.tree).items():
            if read := SMALL.get(os.path.splitext(ending)[1].lower() or ending.lower()):

                def cells(
                    own: dict[str, str] = own, read: Reader = read
                ) -> Iterator[tuple[str, str, object]]:
                    for file, small in own.items():
                        text = "".join(read_lines(Path(small), self.data.encoding))
                        names: list[str] = []
                        with suppress(ValueError, ElementTree.ParseError, AttributeError):
                            names = read(text, self.data.columns.label)
                        names = list(dict.fromkeys(filter(None, names)))
                        yield file, small, names[0] if len(names) == 1 else names

                yield made_of(f"*{ending}", self.column, cells)


def _in_words(sheet: Sheet) -> Sheet:
    """After a name, words are columns if every line has as many. Otherwise they are one label."""
    widths = {len(cell.split()) for cell in sheet.columns.get("2", ())}
    if sheet.key != "1" or len(sheet.columns) != 1 or len(widths) != 1 or widths == {1}:
        return sheet
    header = Header(tuple(map(str, range(1, widths.pop() + 2))), is_numbered=True)

    def rows() -> reading.Rows:
        for file, record in sheet.rows():
            cells = record.values["1"], *record.values.get("2", "").split()
            yield (
                file,
                Record(
                    record.path, record.line, header, dict(zip(header.names, cells, strict=False))
                ),
            )

    return Sheet(sheet.name, "1", rows)


def _plain(name: str) -> str:
    """`/a/abbey` is the folder a/abbey, and 7 is the folder 00007."""
    return name.strip("/ ").lstrip("0") or name[:1]


def _known(cell: str, legend: dict[str, str]) -> str | None:
    """A box may follow the label."""
    return legend.get(_plain(cell)) or legend.get(_plain(cell.partition(" ")[0]))


def _fits(cells: list[str], legend: dict[str, str]) -> bool:
    known = list(filter(None, (_known(cell, legend) for cell in cells)))
    return len(known) >= NEARLY_ALL * len(cells) and len(set(known)) > 1


def _looked_up(column: str, legend: dict[str, str], record: Record) -> str:
    cell = record.text((column,)) or ""
    return _known(cell, legend) or cell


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


Reader = Callable[[str, str | None], list[str]]
SMALL: dict[str, Reader] = {".txt": _of_text, ".cls": _of_text, ".xml": _of_xml, ".json": _of_json}
