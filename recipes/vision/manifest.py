"""Lists of labelled images: class folders and tables."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from harness.config import DataConfig
from harness.data.packed import Packed
from harness.data.tables import Record, canonical, to_number
from harness.errors import InputError

from .. import listing

IMAGE_COLUMNS = ("image", "image_path", "image_file", "image_name", "img", "img_path")
LABEL_COLUMNS = ("labels", "label", "tags", "class", "classes", "class_name", "category")
FLAGS = {"true": True, "yes": True, "x": True, "false": False, "no": False}
NOT_LABELS = ("id", "index", "unnamed0", "note", "notes", "remarks", "comment", "comments")
# Pillow claims these suffixes, but in a data set they are other data.
NOT_IMAGES = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".bufr", ".grib", ".wmf", ".emf"}


class ImageRow(NamedTuple):
    id: str
    file: str  # Empty in `InMemoryImages`.
    labels: tuple[str, ...] = ()
    group: str = ""
    where: str = ""
    problem: str = ""  # Why its row cannot be used.


class InMemoryImages(Packed[ImageRow]):
    """Rows whose images are not files. `image` returns the one with a given id."""

    def __init__(self, rows: Iterable[ImageRow], image: Callable[[str], Image.Image]) -> None:
        super().__init__(ImageRow, rows)
        self.image = image


def find_split_folders(root: Path) -> tuple[Path, Path | None]:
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
    for name, folder in folders.items():
        if "train" in re.split(r"[\W_]|ing", name) and sum(1 for _ in folder.glob("[!.]*/")) > 1:
            raise InputError(
                f"{folder} looks like a split, not a class. Give it as data.train, and another "
                "as data.valid."
            )
    return root, None


def read_class_folders(root: Path, data: DataConfig) -> Packed[ImageRow]:
    """Hidden files, and files that are not images, are passed over."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    suffixes -= NOT_IMAGES

    def read() -> Iterator[ImageRow]:
        for folder in sorted(p for p in root.iterdir() if listing.is_visible(p.name)):
            for file in listing.visible_files(folder):
                if os.path.splitext(file)[1].lower() in suffixes:
                    name = folder.name + file[len(str(folder)) :].replace(os.sep, "/")
                    yield ImageRow(name, file, (folder.name,), listing.group_of(name, "", data))

    rows = Packed(ImageRow, read())
    if not rows:
        raise InputError(f"{root} has no images in class folders. Lay it out as CLASS/IMAGE.jpg.")
    return rows


def read_image_table(path: Path, data: DataConfig, multilabel: bool) -> Packed[ImageRow]:
    """With `multilabel`, a row may have any number of labels."""

    def read() -> Iterator[ImageRow]:
        labelled = False
        entries = listing.read_entries(path, IMAGE_COLUMNS, data)
        for record, name, file, group, where, problem in entries:
            labels, label_problem = _labels(record, data, multilabel)
            labelled |= not (label_problem or problem)
            if not multilabel and len(labels) != 1:
                label_problem = label_problem or f"the row has {len(labels)} labels, and needs one"
            problem = problem or label_problem
            group = "" if problem else listing.group_of(name, group, data)
            yield ImageRow(name, file, () if problem else labels, group, where, problem)
        if not labelled:
            raise record.error(f"{problem}. Name the labels' column in data.columns.label.")

    rows = Packed(ImageRow, read())
    if multilabel and not data.label_separator and (example := _spaced_labels(rows)):
        raise InputError(
            f"{path}: {example!r} may be one label or several. Set data.label_separator=' ' if "
            "spaces part the labels, and data.label_separator=';' if they do not."
        )
    return rows


def _spaced_labels(rows: Packed[ImageRow]) -> str | None:
    """A label that shares a word with another, in a table where no row has two labels."""
    if any(len(row.labels) > 1 for row in rows):
        return None
    names = sorted({name for row in rows for name in row.labels})
    words = Counter(word for name in names for word in set(name.split()))
    return next((n for n in names if " " in n and any(words[w] > 1 for w in n.split())), None)


def _labels(record: Record, data: DataConfig, multilabel: bool) -> tuple[tuple[str, ...], str]:
    """A row's labels and its problem, if any. They are in one column, or in a 0/1 column each."""
    column = record.column(listing.column_names(data.columns.label, LABEL_COLUMNS))
    if column or data.columns.label:
        listed = record.values.get(column or "")
        if listed is None and not (multilabel and column):
            return (), f"the row has nothing under {column or data.columns.label}"
        if not isinstance(listed, list):
            text = "" if listed is None else str(listed)
            separator = re.escape(data.label_separator or "") or "[;,|]"
            listed = re.split(separator, text.strip("[]")) if multilabel else [text]
            if multilabel and text.startswith("["):  # A Python list, as pandas saves one.
                listed = [name.strip().strip("'\"") for name in listed]
        names = list(filter(None, (str(name).strip() for name in listed)))
        if len(names) > 2 and all(re.fullmatch(r"[01](\.0*)?", name) for name in names):
            return (), "the labels are a list of 0 and 1. Give names, or a column for each label"
        return tuple(dict.fromkeys(names)), ""
    own = filter(None, (data.columns.path, data.columns.group))
    others = {
        *map(canonical, (*own, *IMAGE_COLUMNS, *listing.PATH_COLUMNS, *listing.GROUP_COLUMNS))
    }
    flags = {n: v for n, v in record.values.items() if canonical(n) not in {*others, *NOT_LABELS}}
    labels = []
    for name, value in flags.items():
        flag = FLAGS.get(str(value).lower(), to_number(value or 0))
        if flag not in (0, 1):
            return (), f"column {name} holds {value!r}, and not 0 or 1"
        labels += [name.strip()] * bool(flag)
    return tuple(labels), "" if flags else "the row has no labels"
