"""The rows of a recorded batch: if its tensors share an axis, each row along it may be a sample.

That is the first axis, or the second for sequences with time first. A tensor with a single axis,
such as their lengths, has its rows on that one.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.state.stash import is_array
from harness.tensors import nest


def count_rows(batch: Any, axis: int = 0) -> int:
    """The length of that axis, if all tensors and arrays agree on it. Otherwise 0."""
    arrays = list(filter(is_array, nest.leaves(batch, _is_column)))
    lengths = {array.shape[_own_axis(array, axis)] for array in arrays}
    return lengths.pop() if len(lengths) == 1 and any(a.ndim > axis for a in arrays) else 0


def columns_of(batch: Any, axis: int) -> list[Any]:
    """Each with its rows first."""
    columns = nest.leaves(batch, _is_column)
    return [column.swapaxes(0, 1) if _own_axis(column, axis) else column for column in columns]


def with_rows(batch: Any, rows: Sequence[tuple[list[Any], int]], axis: int) -> Any:
    """The batch with other rows, each given as some batch's columns and its place in those."""
    size, numbers = count_rows(batch, axis), itertools.count()

    def stack(own: Any) -> Any:
        number = next(numbers)
        if not is_array(own) and len(own) != size:  # A list that is not by sample.
            return own
        items = [columns[number][place] for columns, place in rows]
        if torch.is_tensor(own):
            return torch.stack(items, _own_axis(own, axis))
        return np.stack(items, _own_axis(own, axis)) if is_array(own) else type(own)(items)

    return nest.map_leaves(stack, batch, _is_column)


def row_shapes(batch: Any, axis: int) -> list[Any]:
    """The rows of two batches can be mixed if this is the same for both."""
    size, columns = count_rows(batch, axis), columns_of(batch, axis)
    shapes = ((c.shape[1:], str(c.dtype)) if is_array(c) else len(c) == size for c in columns)
    return [axis, *shapes]


def _own_axis(column: Any, axis: int) -> int:
    return axis if is_array(column) and column.ndim > axis else 0


def _is_column(value: Any) -> bool:
    """A tensor or an array with an axis, or a list of texts or of numbers."""
    if is_array(value):
        return value.ndim > 0
    is_a_list = type(value) in (list, tuple) and bool(value)
    return is_a_list and all(type(item) in (str, int, float) for item in value)
