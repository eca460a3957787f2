"""Lists of labelled images: which format a corpus has, and reading folders, tables and shards."""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from harness.config import DataConfig
from harness.data.packed import Packed
from harness.data.tables import read_table
from harness.errors import InputError

from .. import listing
from ..shards import parts
from ..shards.entries import Source, listed_inputs, read_entries
from ..shards.finding import find_shards, refuse_archive
from ..unpacked.names import SPLITS, split_in, words_of
from ..unpacked.sheets import FROM_THE_FOLDER
from ..unpacked.splits import Listed, tables_or_search
from ..unpacked.tree import BESIDE_IMAGES, NOT_SAMPLES, Tree, around
from .beside import Beside, may_be_a_part
from .labels import IMAGE_COLUMNS, LABEL_COLUMNS, LabelReader, LeftOut, Unlabelled

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")  # That an id may lack.
# Pillow claims these, but in a data set they are other data.
NOT_IMAGES = {"HDF5", "MPEG", "EPS", "BUFR", "GRIB", "WMF"}


class ImageRow(NamedTuple):
    id: str
    file: str  # Empty in `InMemoryImages`.
    labels: tuple[str, ...] = ()
    group: str = ""
    where: str = ""
    problem: str = ""  # Why its row cannot be used.
    part: parts.Part = ()


class InMemoryImages(Packed[ImageRow]):
    """Rows whose images are not files. `image` returns the one with a given id."""

    def __init__(self, rows: Iterable[ImageRow], image: Callable[[str], Image.Image]) -> None:
        super().__init__(ImageRow, rows)
        self.image = image


def find_splits(
    path: Path, data: DataConfig, multilabel: bool, classes: Collection[str] = ()
) -> tuple[Sequence[Source], Sequence[Source]]:
    """The training and validation sources at `path`. `classes` are those of a trained model."""

    def search(tree: Tree, known: Collection[str] = classes) -> tuple[list[Listed], list[Listed]]:
        return Beside(tree, multilabel).find(known)

    suffixes = _pillows_suffixes()
    if path.is_dir() and (data.label_files or data.columns.label == FROM_THE_FOLDER):
        return search(Tree(path, suffixes, data))
    if tables := _tables(path, data):
        tree = partial(Tree if path.is_dir() else around, path, suffixes, data)
        rows = partial(read_entries, tables[0], IMAGE_COLUMNS, IMAGE_SUFFIXES, data)
        return tables_or_search((tables[:1], tables[1:]), rows, lambda: search(tree()), data)
    if shards := find_shards(path, suffixes):
        return [shards[0]], [shards[1]] if shards[1] else []
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    train, valid = _split_folders(path)
    names = _class_names(train)
    are_classes = len(names) > 1 and (data.whole or sum(map(may_be_a_part, names)) < len(names) / 2)
    if not are_classes or not (valid or data.whole or _is_plain(train, names)):
        try:
            return search(Tree(path, suffixes, data))
        except Unlabelled:  # Classes may have such names too, as `real_images` has.
            if not names or _are_no_classes(names):
                raise
    _refuse_a_split_as_a_class(train, path)
    if valid and not {*names} & {*(own := _class_names(valid))} and len(own) < 2:

        def entries() -> Iterator[listing.Entry]:
            found = search(Tree(path, suffixes, data, valid), names)[0]
            return (entry for each in found for entry in each.entries())

        return [train], [Listed(str(valid), entries)]
    return [train], [valid] if valid else []


def _tables(path: Path, data: DataConfig) -> list[Path]:
    """To train on, and perhaps to validate on."""
    if path.is_dir():
        for table, valid in listing.find_split_tables(path), listing.find_split_metadata(path):
            if table and (table.stem != "metadata" or _lists_the_images(table, data)):
                return [table, valid] if valid else [table]
    elif path.is_file() and not find_shards(path, ()):
        refuse_archive(path)
        return [path]
    return []


def _are_no_classes(names: list[str]) -> bool:
    """Folders whose names differ only in their split, or `images` beside its masks."""
    rests = [frozenset(words_of(name) - SPLITS.keys()) for name in names if split_in(f"{name}/")]
    is_about = (NOT_SAMPLES.match(name) or BESIDE_IMAGES.match(name) for name in names)
    is_one_set = "images" in map(str.lower, names) and (len(names) == 1 or any(is_about))
    return is_one_set or len(set(rests)) < len(rests)


def _is_plain(root: Path, classes: list[str]) -> bool:
    """Whether no list gives splits of its class folders, and they hold neither splits nor masks."""
    inner = [folder.name for folder in (root / classes[0]).glob("[!.]*/")]
    splits = {split_in(name) for name in (*inner, *(file.name for file in root.glob("*.txt")))}
    return len(splits - {None}) < 2 and not any(map(BESIDE_IMAGES.match, inner))


def _class_names(root: Path) -> list[str]:
    folders = (folder for folder in root.iterdir() if listing.is_visible(folder.name))
    return [folder.name for folder in folders if any(_images_in(folder))]


def _lists_the_images(metadata: Path, data: DataConfig) -> bool:
    """Whether a `metadata` table is the manifest, and not a stray file beside class folders."""
    if data.columns.label or data.columns.labels or data.columns.path:
        return True
    folder, files = metadata.parent, (*IMAGE_COLUMNS, *listing.PATH_COLUMNS)
    try:
        first = next(read_table(metadata, files, data.encoding))
    except (InputError, StopIteration):
        return not any(folder.glob("[!.]*/"))
    if not first.column(files) or any(any(folder.glob(f"{n}/[!.]*/")) for n in listing.TRAIN_NAMES):
        return False
    others = {str(value) for name, value in first.values.items() if name != first.column(files)}
    has_labels = first.column(LABEL_COLUMNS) or (others and others <= {"0", "1"})
    if has_labels or len(list(folder.glob("[!.]*/"))) < 2:
        return True
    log.warning("The classes are the folders. To read %s, set data.columns.label.", metadata)
    return False


def _formats() -> list[str]:
    Image.init()
    return [kind for kind in Image.OPEN if kind not in NOT_IMAGES]


def _pillows_suffixes() -> list[str]:
    formats = _formats()
    return [suffix for suffix, kind in Image.registered_extensions().items() if kind in formats]


def _split_folders(root: Path) -> tuple[Path, Path | None]:
    """The training and validation folders of a corpus. Without any, `root` holds the classes."""
    folders = {
        p.name.lower(): p for p in root.iterdir() if p.is_dir() and listing.is_visible(p.name)
    }
    train, valid = (
        next((folders[name] for name in names if name in folders), None)
        for names in (listing.TRAIN_NAMES, listing.VALID_NAMES)
    )
    # A `train` folder beside others, with no validation folder, is a class: pictures of trains.
    if train and (valid or len(folders) == 1):
        return train, valid
    return root, None


def _refuse_a_split_as_a_class(classes: Path, root: Path) -> None:
    for folder in root.glob("[!.]*/") if classes == root else ():
        words = re.split(r"[\W_]|ing", folder.name.lower())
        if "train" in words and sum(1 for _ in folder.glob("[!.]*/")) > 1:
            raise InputError(
                f"{folder} looks like a split, not a class. Give it as data.train, and another "
                "as data.valid."
            )


def _images_in(folder: Path) -> Iterator[str]:
    """At any depth. Hidden files, and files that are not images, are passed over."""
    formats, suffixes = _formats(), set(_pillows_suffixes())

    def is_image(file: str) -> bool:
        """A damaged one still counts, by its suffix, so that it gets named."""
        if os.path.splitext(file)[1].lower() in suffixes:
            return True
        with suppress(Exception), Image.open(file, formats=formats):
            return True
        return False

    return filter(is_image, listing.visible_files(folder))


def read_unlabelled(path: Path, data: DataConfig) -> Iterator[ImageRow]:
    """An image, or all those in a folder, a table or shards."""
    if source := listed_inputs(path, _pillows_suffixes()):
        for entry in read_entries(source, IMAGE_COLUMNS, IMAGE_SUFFIXES, data):
            yield ImageRow(entry.id, entry.file, problem=entry.problem, part=entry.part)
        return
    if not (files := list(_images_in(path)) if path.is_dir() else [str(path)]):
        raise InputError(f"{path} holds no images. Check the path.")
    yield from (ImageRow(file, file) for file in files)


def read_class_folders(root: Path, data: DataConfig) -> Iterator[ImageRow]:
    is_empty = True
    for folder in sorted(p for p in root.iterdir() if listing.is_visible(p.name)):
        for file in _images_in(folder):
            name, is_empty = folder.name + file[len(str(folder)) :].replace(os.sep, "/"), False
            yield ImageRow(name, file, (folder.name,), listing.group_of(name, "", data))
    if is_empty:
        raise InputError(f"{root} has no images in class folders. Lay it out as CLASS/IMAGE.jpg.")


def read_image_table(source: Source, data: DataConfig, multilabel: bool) -> Iterator[ImageRow]:
    """With `multilabel`, a row may have any number of labels. So may an image have rows."""
    rows = _rows(source, data, multilabel)
    if isinstance(source, Listed):
        rows = iter(sorted(rows, key=attrgetter("id")))
    elif data.whole or not multilabel:
        yield from rows
        return
    for _, same in itertools.groupby(rows, attrgetter("id")):
        first, *others = same
        labels = tuple(dict.fromkeys(name for row in (first, *others) for name in row.labels))
        if len(labels) > 1 and not multilabel:
            yield first._replace(labels=(), problem=f"it has {len(labels)} labels, and needs one")
        else:
            yield first if first.problem else first._replace(labels=labels)


def _rows(source: Source, data: DataConfig, multilabel: bool) -> Iterator[ImageRow]:
    labelled, seen = False, set()
    entries = read_entries(source, IMAGE_COLUMNS, IMAGE_SUFFIXES, data)
    top = list(itertools.islice(entries, listing.PROBED_ROWS))
    reader = LabelReader(top, data, multilabel)
    for record, name, file, group, where, problem, _, part, _ in itertools.chain(top, entries):
        try:
            labels, label_problem = reader.read(record)
        except LeftOut:
            # For the error below, if no row is kept.
            problem = "data.unsure and data.blank leave out every row"
            continue
        labelled |= not (label_problem or problem)
        if not multilabel and len(labels) != 1:
            label_problem = label_problem or f"the row has {len(labels)} labels, and needs one"
        problem = problem or label_problem
        group = "" if problem else listing.group_of(name, group, data)
        if multilabel and not problem:
            seen.add(labels[:2])
        yield ImageRow(name, file, () if problem else labels, group, where, problem, part)
    if not labelled:
        raise Unlabelled(*record.error(f"{problem}. {reader.advice()}").args)
    if not data.label_separator and (example := _spaced_labels(seen)):
        raise InputError(
            f"{source}: {example!r} may be one label or several. Set data.label_separator=' ' if "
            "spaces part the labels, and data.label_separator=';' if they do not."
        )


def _spaced_labels(rows: set[tuple[str, ...]]) -> str | None:
    """A label that shares a word with another, in a table where no row has two labels."""
    if any(len(labels) > 1 for labels in rows):
        return None
    names = sorted({name for labels in rows for name in labels})
    words = Counter(word for name in names for word in set(name.split()))
    return next((n for n in names if " " in n and any(words[w] > 1 for w in n.split())), None)
