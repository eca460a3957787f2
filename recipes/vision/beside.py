"""Find the labels of a folder of images: its class folders, tables, small files or vectors."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, partial

from harness.data.tables import Header, Record

from .. import listing
from ..unpacked.lists import lists
from ..unpacked.names import SPLITS, TRAIN
from ..unpacked.sheets import FROM_THE_FOLDER, Rows, Sheet, made_of, without_rivals
from ..unpacked.splits import Listed, Splits, by_split, is_of_splits, split_column
from ..unpacked.tree import Tree
from .labels import IMAGE_COLUMNS, LABEL_COLUMNS, Unlabelled
from .small_files import in_small_files
from .vectors import Vectors

# Words in the name of a folder that may be a part of the corpus, and not a class.
PARTS = {"images", "imgs", "img", "jpegimages", "jpg", "data", "part", *SPLITS}
NOT_LABELS = re.compile(r"(?i)box|landmark|keypoint")
HINTS = ("label|class|truth",)
NEARLY_ALL = 0.9


def may_be_a_part(name: str) -> bool:
    return not PARTS.isdisjoint(re.split(r"[\W\d_]+", name.lower()))


class Beside:
    def __init__(self, tree: Tree, multilabel: bool) -> None:
        self.tree, self.data, self.multilabel = tree, tree.data, multilabel
        self.column = self.data.columns.label or "label"
        self.label_names = listing.column_names(self.data.columns.label, LABEL_COLUMNS)
        texts = list(lists(tree, tree.others, IMAGE_COLUMNS))
        self.vectors = Vectors(tree, texts)
        self.lists = [*texts, *self.vectors.sheets]
        self.splits = Splits(tree, [*self.lists, *self.vectors.splits()])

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
        known = {*classes.values()}
        for file, record in table.rows():
            label = record.text(self.label_names)
            if label in known and classes.get(file) not in (None, label):
                raise record.error(
                    f"its label is not that of its folder. Set 'data.label_files={table.name}', "
                    f"or data.columns.label={FROM_THE_FOLDER}."
                )

    def _class_folders(self, train: list[str], media: set[str]) -> Sheet | None:
        """Labels from the class folders, found at the depth where the training paths diverge."""
        paths = [os.path.dirname(self.tree.name(file)).split("/") for file in train]
        depth, names = 0, Counter[str]()
        for depth in range(max(map(len, paths), default=0)):
            names = Counter(own[depth] for own in paths if own[depth:] and own[depth])
            top, count = max(names.items(), key=lambda pair: pair[1], default=("", 0))
            if len(names) > 1 and not (may_be_a_part(top) and count >= NEARLY_ALL * len(paths)):
                break
            paths = [own for own in paths if own[depth : depth + 1] == [top]]
        are_parts = sum(map(may_be_a_part, names)) >= len(names) / 2
        if len(names) < 2 or (are_parts and self.column != FROM_THE_FOLDER):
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
        """The sheets that label validation images outside the class folders.

        None if no sheet has the folders' classes, but lists label all of those folders' images. The
        caller then takes the labels of both splits from the lists.
        """
        flat = (file for file in self.tree.media if file not in folders.files)
        if not any(self.splits.of(file) == self.splits.valid for file in flat):
            return []
        known = self._of_known({record.values[self.column] for _, record in folders.rows()})
        listed = (sheet.files for sheet in self.lists if self._labelled(sheet))
        return known if known or not set().union(*listed) >= folders.files else None

    def _names_its_labels(self, sheet: Sheet) -> bool:
        names = self.data.columns.labels or self.label_names
        return bool(sheet.top[0].column(tuple(names))) and not sheet.top[0].header.is_numbered

    def _by_their_own_evidence(self) -> list[Sheet]:
        small = [
            s for s in self._small if self._repeats([str(r.values[self.column]) for r in s.top])
        ]
        if whole := [s for s in small if len(s.files) >= NEARLY_ALL * len(self.tree.media)]:
            return without_rivals(whole, HINTS)
        listed = list(filter(None, map(self._labelled, self.lists)))
        found = without_rivals(listed or list(self.vectors.labels(self.column)) or small, HINTS)
        # In a small split no label may repeat, and it is known by those of the others.
        classes = {cell for sheet in found for cell in sheet.columns.get(self.column, ())}
        return [*found, *self._of_known(classes, set().union(*(sheet.files for sheet in found)))]

    def _repeats(self, cells: list[str]) -> bool:
        """Whether the cells could be labels, which repeat, unlike captions and row numbers."""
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
        sheets = [*self.lists, *self.vectors.labels(self.column), *self._small] if classes else []
        for sheet in map(_in_words, sheets):
            if not sheet.files.isdisjoint(besides):
                continue
            if self._names_its_labels(sheet) or self.column in sheet.columns:
                named = sheet.top[0].column(self.label_names)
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
        """Mappings from other names of the classes, such as numbers, to the known class names.

        Each comes from two columns of a table that lists every class once.
        """
        for table in self.vectors.tables:
            columns = [[_plain(r.text((c,)) or "") for r in table] for c in table[0].header.names]
            for names, others in itertools.permutations(columns, 2):
                pairs = zip(names, others, strict=True)
                legend = {other: spellings[name] for name, other in pairs if name in spellings}
                if len(legend) == len(set(legend.values())) == len(spellings):
                    yield legend

    @cached_property
    def _small(self) -> list[Sheet]:
        return [sheet for sheet in in_small_files(self.tree, self.column) if sheet.top]


def _in_words(sheet: Sheet) -> Sheet:
    """After a name, words are columns if every line has as many. Otherwise they are one label."""
    widths = {len(cell.split()) for cell in sheet.columns.get("2", ())}
    if sheet.key != "1" or len(sheet.columns) != 1 or len(widths) != 1 or widths == {1}:
        return sheet
    header = Header(tuple(map(str, range(1, widths.pop() + 2))), is_numbered=True)

    def rows() -> Rows:
        for file, record in sheet.rows():
            cells = record.values["1"], *record.values.get("2", "").split()
            values = dict(zip(header.names, cells, strict=False))
            yield file, Record(record.path, record.line, header, values)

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
