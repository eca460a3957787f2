"""The rows of a recorded batch: if its tensors share their first axis, each row is a sample."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.state.stash import is_array
from harness.tensors import nest


def count_rows(batch: Any) -> int:
    """The length of the first axis, if all tensors and arrays agree on it. Otherwise 0."""
    lengths = {len(column) for column in columns_of(batch) if is_array(column)}
    return lengths.pop() if len(lengths) == 1 else 0


def columns_of(batch: Any) -> list[Any]:
    return nest.leaves(batch, _is_column)


def with_rows(batch: Any, rows: Sequence[tuple[list[Any], int]]) -> Any:
    """The batch with other rows, each given as some batch's columns and its place in those."""
    size, numbers = count_rows(batch), itertools.count()

    def stack(own: Any) -> Any:
        number = next(numbers)
        if len(own) != size:  # A list of names that is not by sample.
            return own
        items = [columns[number][place] for columns, place in rows]
        if torch.is_tensor(own):
            return torch.stack(items)
        return np.stack(items) if is_array(own) else type(own)(items)

    return nest.map_leaves(stack, batch, _is_column)


def row_shapes(batch: Any) -> list[Any]:
    """The rows of two batches can be mixed if this is the same for both."""
    size = count_rows(batch)
    columns = columns_of(batch)
    return [(c.shape[1:], str(c.dtype)) if is_array(c) else len(c) == size for c in columns]


def _is_column(value: Any) -> bool:
    """A tensor or an array with a first axis, or a list of texts as `default_collate` makes."""
    if is_array(value):
        return value.ndim > 0
    return type(value) in (list, tuple) and bool(value) and all(type(v) is str for v in value)
