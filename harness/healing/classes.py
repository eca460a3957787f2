"""Read samples' class labels, so that a rare or new class is not mistaken for bad data."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from statistics import median

from harness.data.samples import Draw
from harness.data.source import BatchSource
from harness.tensors import nest

RARE_SHARE = 0.25  # Of a usual class's samples.

Classes = dict[str, int]  # Each single whole number in a sample, by its path.


def classes_of(source: BatchSource, step: int, draws: Iterable[Draw]) -> list[Classes]:
    """The class labels of each draw. A sample that fails to load gets an empty dict."""
    found: list[Classes] = []
    for draw in draws:
        found.append({})
        with suppress(Exception):
            tensors = nest.tensors(nest.as_tensors(source.sample(step, draw)))
            single = ((path, t) for path, t in tensors if t.numel() == 1)
            found[-1] = {path: int(t) for path, t in single if not nest.is_fractional(t)}
    return found


def is_rare(own: Classes, others: list[Classes]) -> bool:
    """Whether the sample belongs to a class that has far fewer of the `others` than is usual."""
    for path, value in own.items():
        values = [each[path] for each in others if path in each]
        counts = Counter(values)
        if values and counts[value] + 1 <= RARE_SHARE * median(counts[each] for each in values):
            return True
    return False
