"""Parquet as on the Hugging Face hub: files in a struct column, class names in the metadata."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config import DataConfig
from harness.data.tables import Header
from harness.errors import InputError, describe, import_extra

from .. import listing
from . import parts
from .records import entry_of, lost_samples


def entries(
    shards: dict[Path, str], columns: tuple[str, ...], data: DataConfig
) -> Iterator[listing.Entry]:
    """`shards` has each one's name, and `columns` the usual names of the one with the files."""
    arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    for shard, name in shards.items():
        try:
            with parquet.ParquetFile(shard) as file:
                yield from _Shard(file, shard, name, columns, data).entries()
        except (arrow.ArrowException, OSError) as error:
            yield lost_samples(shard, name, _damage(shard, error))


class _Shard:
    def __init__(
        self, file: Any, path: Path, name: str, columns: tuple[str, ...], data: DataConfig
    ) -> None:
        self.file, self.path, self.name, self.data = file, path, name, data
        schema = file.schema_arrow
        self.media = _media_column(schema, path, columns, data)
        is_struct = schema.field(self.media).type.num_fields
        leaves = [leaf.path for leaf in file.schema]
        wanted = f"{self.media}.bytes" if is_struct else self.media
        self.leaf = leaves.index(wanted)
        self.read_columns = [field.name for field in schema if _is_plain(field.type)]
        self.read_columns += [leaf for leaf in leaves if leaf == f"{self.media}.path"]
        self.class_names = _class_names(schema)

    def entries(self) -> Iterator[listing.Entry]:
        import pyarrow

        first = 0
        for group in range(self.file.num_row_groups):
            about, problem = self.file.metadata.row_group(group), ""
            try:
                rows = self.file.read_row_group(group, self.read_columns).to_pylist()
            except (pyarrow.ArrowException, OSError, UnicodeError) as error:
                rows, problem = [{} for _ in range(about.num_rows)], _damage(self.path, error)
            media = about.column(self.leaf)
            files = [(row.pop(self.media, None) or {}).get("path") or "" for row in rows]
            # A set that was saved without embedding its files has only their paths.
            is_bare = media.statistics is not None and media.statistics.null_count == len(rows)
            locator = (
                any(files) and is_bare and listing.require_files(self.path, files, (), self.data)
            )
            for place, (values, file) in enumerate(zip(rows, files, strict=True)):
                for column, names in self.class_names.items():
                    values[column] = _named(values.get(column), names)
                key = f"{first + place}:{Path(file).name}" if file else str(first + place)
                part = parts.in_parquet(self.media, group, place, media.total_uncompressed_size)
                entry = entry_of(
                    self.path, self.name, first + place + 1, key, values, part, problem, self.data
                )
                yield entry._replace(file=locator.file(file), part=()) if locator else entry
            first += len(rows)


def _media_column(schema: Any, path: Path, columns: tuple[str, ...], data: DataConfig) -> str:
    def holds_files(kind: Any) -> bool:
        is_struct = str(kind).startswith("struct")
        return kind.get_field_index("bytes") >= 0 if is_struct else _is_binary(kind)

    found = tuple(field.name for field in schema if holds_files(field.type))
    chosen = Header(found)[listing.column_names(data.columns.path, columns)]
    if chosen or (len(found) == 1 and not data.columns.path):
        return chosen or found[0]
    if found:
        raise InputError(f"{path}: choose one of {', '.join(found)} with data.columns.path.")
    raise InputError(
        f"{path} has no column with the files' bytes, only {', '.join(schema.names[:12])}. "
        "If it lists files, save it as JSONL or CSV."
    )


def _is_binary(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _is_plain(kind: Any) -> bool:
    """Texts, numbers, and lists of names or class numbers. Not other files or embeddings."""
    from pyarrow import types

    inner = getattr(kind, "value_type", kind)
    is_name = types.is_string(inner) or types.is_large_string(inner) or types.is_integer(inner)
    return is_name or types.is_floating(kind) or types.is_boolean(kind)


def _class_names(schema: Any) -> dict[str, list[str]]:
    found = {}
    with suppress(TypeError, ValueError, LookupError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                found[column] = inner["names"]
    return found


def _named(number: Any, names: list[str]) -> Any:
    """An unlabelled sample has -1."""
    if isinstance(number, list):
        return [name for each in number if (name := _named(each, names))]
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else None


def _damage(path: Path, error: Exception) -> str:
    if getattr(error, "errno", None):  # The disk's fault, so keep it out of the index.
        raise InputError(f"Cannot read {path} ({describe(error)}). Check the disk.") from None
    return f"{parts.TORN} ({describe(error)})"
