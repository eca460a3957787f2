"""The order of one epoch's samples: drawn by weight, and close together where they are stored."""

import numpy as np


def with_whole_counts(expected: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Round each bucket's expected draws up, so that it is as large in every epoch."""
    totals = np.bincount(buckets, expected)
    return expected * (np.ceil(totals - 1e-6) / np.where(totals > 0, totals, 1))[buckets]


def draw_by_weight(
    indices: np.ndarray, expected: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Systematic sampling: each sample gets its expected count, rounded up or down.

    Returns the draws in a random order, and for each how often its sample was drawn before.
    """
    picks = np.arange(count) + rng.random()
    places = np.cumsum(expected[indices]).searchsorted(picks).clip(max=len(indices) - 1)
    repeats = np.arange(count) - places.searchsorted(places)
    mixed = rng.permutation(count)
    return indices[places][mixed], repeats[mixed]


def by_windows(blocks: np.ndarray, window: int, rng: np.random.Generator) -> np.ndarray:
    """An order for shuffled draws in which only a few storage blocks are in use at a time.

    `blocks` gives each draw's block. The blocks are lined up in random order, and that sequence is
    cut into windows of `window` draws. Within a window the draws stay shuffled.
    """
    ranks = rng.permutation(int(blocks.max()) + 1).astype(np.int32)
    windows = np.empty(len(blocks), np.int32)
    windows[np.argsort(ranks[blocks], kind="stable")] = np.arange(len(blocks)) // window
    return np.argsort(windows, kind="stable")


def dealt_to_processes(order: np.ndarray, processes: int) -> np.ndarray:
    """Interleave `order` so that each process reads one contiguous stretch of it.

    A process takes every nth sample of a batch. Without this, all of them would read every block.
    """
    dealt = np.empty_like(order)
    for process, stretch in enumerate(np.array_split(order, processes)):
        dealt[process::processes] = stretch
    return dealt
