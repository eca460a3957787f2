"""Find samples that are resized or re-encoded copies of samples in another split.

Each sample has a sketch: a short unit vector whose direction barely changes under such edits.
"""

from collections.abc import Iterator

import numpy as np

SIMILAR, CERTAIN = 0.93, 0.997  # Cosines of two sketches.
# A match that is only SIMILAR must be this many times closer than the second nearest sample. That
# rejects sets of look-alikes, such as trousers on white, where many samples are about as near.
CLOSER = 5.0
# Up to LEAF sketches are compared exhaustively. A larger set is split into leaves of that size by
# each of TREES random projection trees.
LEAF, TREES = 4096, 6


def sketch_of(values: np.ndarray) -> np.ndarray | None:
    """None for a blank sample, which is like no other."""
    centred = values.ravel() - values.mean()
    norm = np.linalg.norm(centred)
    return (centred / norm).astype(np.float16) if norm > 0 else None


def near_duplicates(known: np.ndarray, new: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs of a row of `new` and the row of `known` that it is a copy of."""
    random = np.random.default_rng(0)
    candidates: list[dict[int, float]] = [{} for _ in new]  # Their similarity, by row.
    for _ in range(TREES if len(known) > LEAF else 1):
        for own, others in _groups(known, new, np.arange(len(known)), np.arange(len(new)), random):
            similarity = new[others].astype(np.float32) @ known[own].astype(np.float32).T
            nearest = np.argpartition(-similarity, min(1, len(own) - 1), axis=1)[:, :2]
            for row, columns, values in zip(others, nearest, similarity, strict=True):
                candidates[row].update(zip(own[columns].tolist(), values[columns], strict=True))
    for row, found in enumerate(candidates):
        best, second, *_ = [*sorted(found.values(), reverse=True), 0.0, 0.0]
        if best > CERTAIN or (best > SIMILAR and 1 - second > CLOSER * (1 - best)):
            yield row, max(found, key=found.__getitem__)


def _groups(
    known: np.ndarray,
    new: np.ndarray,
    own: np.ndarray,
    others: np.ndarray,
    random: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The leaves of a random projection tree, as rows of both."""
    if len(own) <= LEAF:
        yield from ((own, others[start : start + LEAF]) for start in range(0, len(others), LEAF))
    elif len(others):
        direction = random.standard_normal(known.shape[1], np.float32)
        order = np.argsort(known[own] @ direction)
        lower, upper = np.array_split(own[order], 2)
        is_upper = new[others] @ direction >= known[upper[0]] @ direction
        yield from _groups(known, new, lower, others[~is_upper], random)
        yield from _groups(known, new, upper, others[is_upper], random)
