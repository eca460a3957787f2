"""Tables that need not name an image: labels and splits by position, and numbers for classes."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness.data.tables import Record
from harness.errors import InputError

from ..unpacked.lists import SPACED, by_form, key_of, keyed
from ..unpacked.names import SPLITS
from ..unpacked.sheets import Sheet, made_of
from ..unpacked.tree import Tree
from . import matlab

# A folder with more such files than this has one for each image, so they are not tables.
MAX_FILES = 50
MAX_BYTES = 2**22  # Of a text file.


class Vectors:
    def __init__(self, tree: Tree, lists: Sequence[Sheet]) -> None:
        """`lists` are the text files that name images."""
        self.tree, self._listed = tree, {sheet.name for sheet in lists}
        self.sheets: list[Sheet] = []  # MATLAB's tables that do name images.
        self.tables: list[list[Record]] = []
        for path in self._files(".mat"):
            try:
                tables = list(filter(None, matlab.tables_in(path)))
            except InputError as error:
                tree.doubt = str(error)
                continue
            for table in tables:
                if key := key_of(tree, table.copy):
                    self.sheets.append(keyed(tree, tree.name(path), key, table.copy))
                else:
                    self.tables.append(table)
        for path in self._files(".txt"):
            with suppress(InputError):
                if path.stat().st_size < MAX_BYTES:
                    self.tables += filter(None, [list(by_form(path, SPACED, tree.data.encoding))])
        self._numbered = list(filter(None, map(self._by_number, tree.folders.values())))

    def labels(self, column: str) -> Iterator[Sheet]:
        """From a vector that has as many values as just one of the numbered folders has images."""
        for path, _, values in self._vectors():
            fitting = [files for files in self._numbered if len(files) == len(values)]
            if len(fitting) == 1 and 1 < len(set(values)) < len(values):
                cells = list(zip(fitting[0], itertools.repeat(path), values))
                yield made_of(self.tree.name(path), column, cells.copy)

    def splits(self) -> Iterator[Sheet]:
        """A vector that is named after a split holds the numbers of its images."""
        for path, name, values in self._vectors() if len(self._numbered) == 1 else ():
            files = {str(number): file for number, file in enumerate(self._numbered[0], 1)}
            if name in SPLITS and len(files.keys() & values) == len(values):
                yield made_of(name, "split", [(files[n], path, SPLITS[name]) for n in values].copy)

    def _files(self, suffix: str) -> list[Path]:
        files = [file for file in self.tree.others if file.endswith(suffix)]
        beside = Counter(map(os.path.dirname, files))
        few = (file for file in files if beside[os.path.dirname(file)] <= MAX_FILES)
        paths = (Path(file) for file in few if self.tree.name(file) not in self._listed)
        return sorted(paths, key=lambda path: len(path.parts))[:MAX_FILES]

    def _by_number(self, files: list[str]) -> list[str]:
        """A folder's images in their order, if their names count from 1."""
        ends = (re.search(r"\d{1,20}$", self.tree.stem(file)) for file in files)
        numbers = {int(end[0]): file for end, file in zip(ends, files, strict=True) if end}
        is_whole = numbers.keys() == set(range(1, len(files) + 1))
        return [numbers[number] for number in sorted(numbers) if is_whole]

    def _vectors(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each one's file, name and values."""
        for table in self.tables:
            path, header = str(table[0].path), table[0].header
            if not header.is_numbered or not any(record.values["2"] for record in table):
                for column in header.names[:1] if header.is_numbered else header.names:
                    yield path, column, [record.values[column] for record in table]
