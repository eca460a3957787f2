"""A sample in a shard, in the form of a table's row. So the same columns and settings apply."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.config import DataConfig
from harness.data.tables import Header, Record

from ..listing import GROUP_COLUMNS, Entry, column_names
from . import parts


@lru_cache(256)
def _header(names: tuple[str, ...]) -> Header:
    return Header(names, unit="sample")


def entry_of(
    shard: Path,
    name: str,
    number: int,
    key: str,
    values: dict[str, Any],
    part: parts.Part,
    problem: str,
    data: DataConfig,
) -> Entry:
    record = Record(shard, number, _header(tuple(values)), values, problem)
    group = record.text(column_names(data.columns.group, GROUP_COLUMNS)) or ""
    where = f"{name}, sample {number}"
    return Entry(record, f"{name}/{key}", str(shard), group, where, problem, None, part, True)


def lost_samples(shard: Path, name: str, damage: str) -> Entry:
    """One unusable sample stands for those of which a torn shard has left no trace."""
    record = Record(shard, 1, _header(()), {}, damage)
    return Entry(record, name, str(shard), "", name, damage, None, parts.in_tar(0, 0), True)
