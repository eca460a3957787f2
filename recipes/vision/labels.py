"""An image's labels in a table: names in one column, or a column of 0 and 1 for each label."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from harness.config import DataConfig
from harness.data.numbers import to_number
from harness.data.tables import Record, canonical
from harness.errors import InputError

from .. import listing

IMAGE_COLUMNS = ("image", "image_path", "image_file", "image_name", "img", "img_path")
LABEL_COLUMNS = (
    "labels",
    "label",
    "tags",
    "class",
    "classes",
    "class_name",
    "category",
    "cls",
    "class_id",
)
FLAGS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0}
UNSURE = -1
NOT_LABELS = ("id", "index", "unnamed0", "note", "notes", "remarks", "comment", "comments")


class Unlabelled(InputError):
    """No row of a table, of shards or of a folder has labels that can be read."""


class LeftOut(Exception):
    """The settings leave this row out of the data set."""


class LabelReader:
    def __init__(self, top: list[listing.Entry], data: DataConfig, multilabel: bool) -> None:
        """`top` has the table's first rows."""
        self.data, self.multilabel, self.top = data, multilabel, [e.record for e in top]
        self.column = data.columns.label
        own = filter(None, (top[0].path_column, data.columns.path, data.columns.group))
        usual = *IMAGE_COLUMNS, *listing.PATH_COLUMNS, *listing.GROUP_COLUMNS, *NOT_LABELS
        self._others = set(map(canonical, (*own, *usual)))
        for name in data.columns.labels:
            listing.require_column(self.top, (name,), "labels")
        if self.top[0].header.is_numbered and not (self.column or data.columns.labels):
            rest = listing.other_columns(top)
            self.column = listing.only_column(self.top, rest, "label")

    def read(self, record: Record) -> tuple[tuple[str, ...], str]:
        """A row's labels and its problem, if any."""
        column = record.column(listing.column_names(self.column, LABEL_COLUMNS))
        if (column or self.column) and not self.data.columns.labels:
            return self._names(record, column)
        return self._flags(record)

    def advice(self) -> str:
        """For a table of which no row can be read."""
        header = self.top[0].header.names
        cells = {n: {_flag(record.values.get(n)) for record in self.top} for n in header}
        found = [n for n, own in cells.items() if 1 in own and own <= {0, 1, UNSURE, ""}]
        found = [name for name in found if canonical(name) not in self._others]
        if not found or self.column or self.data.columns.labels:
            return "Name the labels' column in data.columns.label."
        listed = ",".join(name if name.isidentifier() else f'"{name}"' for name in found)
        advice = f"If these columns are the labels, set 'data.columns.labels=[{listed}]'."
        if any(UNSURE in cells[name] for name in found) and not self.data.unsure:
            advice += " Say what -1 means with data.unsure, and a blank with data.blank."
        return advice

    def _names(self, record: Record, column: str | None) -> tuple[tuple[str, ...], str]:
        listed = record.values.get(column or "")
        if listed is None and not (self.multilabel and column):
            return (), f"the row has nothing under {column or self.column}"
        if not isinstance(listed, list):
            text = "" if listed is None else str(listed)
            separator = re.escape(self.data.label_separator or "") or "[;,|]"
            listed = re.split(separator, text.strip("[]")) if self.multilabel else [text]
            if self.multilabel and text.startswith("["):  # A Python list, as pandas saves one.
                listed = [name.strip().strip("'\"") for name in listed]
        names = list(filter(None, (str(name).strip() for name in listed)))
        if len(names) > 2 and all(re.fullmatch(r"[01](\.0*)?", name) for name in names):
            return (), "the labels are a list of 0 and 1. Give names, or a column for each label"
        return tuple(dict.fromkeys(names)), ""

    def _flags(self, record: Record) -> tuple[tuple[str, ...], str]:
        data, labels = self.data, []
        cells = {name: record.get((name,)) for name in data.columns.labels} or {
            name: v for name, v in record.values.items() if canonical(name) not in self._others
        }
        meanings = {0: "negative", 1: "positive", UNSURE: data.unsure, "": data.blank or "negative"}
        for name, value in cells.items():
            meaning = meanings.get(flag := _flag(value))
            if meaning == "leave_out":
                raise LeftOut
            if flag == UNSURE and not meaning:
                return (
                    (),
                    f"column {name} holds -1. Set data.unsure=positive, negative or leave_out",
                )
            if not meaning:
                return (), f"column {name} holds {value!r}, and not 0 or 1"
            labels += [name.strip()] * (meaning == "positive")
        return tuple(labels), "" if cells else "the row has no labels"


def _flag(value: Any) -> Any:
    return "" if value in (None, "") else FLAGS.get(str(value).lower(), to_number(value))


def look_alikes(counts: Counter[str]) -> dict[str, str]:
    """Each label that differs from a commoner one only in case, width or a final full stop."""
    groups = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        groups[unicodedata.normalize("NFKC", name).casefold().rstrip(".。")].append(name)
    return {name: names[0] for names in groups.values() for name in names[1:]}
