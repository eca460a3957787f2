"""Several corpora as one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from harness.config import DataConfig
from harness.data.names import short_names
from harness.data.packed import Joined, Rows

T = TypeVar("T", bound=tuple)


def read_splits(
    data: DataConfig,
    read: Callable[[DataConfig, Sequence[Any]], tuple[Rows[T], Rows[T]]],
    set_aside: Sequence[Any] = (),
) -> tuple[Rows[T], Rows[T]]:
    """`read` gives a corpus's training and validation rows, from its settings and `set_aside`."""
    if not isinstance(data.train, list):
        return read(data, set_aside)
    splits = {}
    for number, (name, path) in enumerate(zip(short_names(data.train), data.train, strict=True)):
        own = [entry for entry in set_aside if entry["corpus"] == number]
        splits[name] = read(replace(data, train=path, weights=None), own)
    train, valid = (Joined({name: own[i] for name, own in splits.items()}) for i in (0, 1))
    return train, valid.pieces()[0] if data.valid else valid


def in_shares(rows: Rows[T], data: DataConfig, own: np.ndarray | None = None) -> np.ndarray | None:
    """Each sample's weight, so that each corpus gets its share. `own` are weights within them."""
    if not (data.weights and isinstance(rows, Joined)):
        return own
    ends = np.cumsum([len(piece) for piece in rows.pieces()])
    each = np.split(np.ones(len(rows)) if own is None else own, ends[:-1])
    pairs = zip(each, data.weights, strict=True)
    return np.concatenate([weights * (share / (weights.sum() or 1)) for weights, share in pairs])


def describe_data(rows: Rows[T], data: DataConfig) -> str | None:
    if not isinstance(rows, Joined):
        return data.train
    shares = np.array(data.weights or [len(piece) for piece in rows.pieces()], float)
    named = zip(data.train, shares / shares.sum(), strict=True)
    return ", ".join(f"{path} ({share:.0%})" for path, share in named)
