"""A long recording as overlapping windows, which meet in its pauses."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from . import audio
from .clip import Clip

LONGEST_S = 8.0  # Of a window without its overlap. A recording up to this length stays whole.
SHORTEST_S = 1.0
OVERLAP_S = 0.25  # At each end.
PAUSE_S = 0.4  # Loudness is averaged over this long, so that a pause beats a stop consonant.
LEVELS_PER_S = 50
READ_AT_ONCE_S = 60


class Window(NamedTuple):
    clip: Clip
    start_s: float = 0.0  # In the recording.
    # What lies outside these bounds belongs to a neighbour.
    own_from_s: float = -math.inf
    own_until_s: float = math.inf


def windows_of(clip: Clip, seconds: float) -> list[Window]:
    if seconds <= LONGEST_S:
        return [Window(clip)]
    cuts = [-math.inf, *_pauses(_levels(clip, seconds)), math.inf]
    windows = []
    for own_from, own_until in pairwise(cuts):
        start, end = max(0.0, own_from - OVERLAP_S), min(seconds, own_until + OVERLAP_S)
        windows.append(Window(_part(clip, start, end), start, own_from, own_until))
    return windows


def _part(clip: Clip, start_s: float, end_s: float) -> Clip:
    return clip._replace(offset_s=(clip.offset_s or 0.0) + start_s, duration_s=end_s - start_s)


def _levels(clip: Clip, seconds: float) -> np.ndarray:
    """The logarithm of the power, LEVELS_PER_S times a second."""
    levels = []
    for start in range(0, int(seconds), READ_AT_ONCE_S):
        end = min(seconds, start + READ_AT_ONCE_S)
        channels, _ = audio.read_channels(_part(clip, start, end), math.inf)
        stretches = np.array_split(channels, round((end - start) * LEVELS_PER_S))
        levels += [stretch.var(0).sum() if len(stretch) else 0.0 for stretch in stretches]
    return np.log(np.array(levels) + 1e-12)


def _pauses(levels: np.ndarray) -> Iterator[float]:
    """Each is the quietest moment at which the window since the last one could end."""
    width, shortest, longest = (round(s * LEVELS_PER_S) for s in (PAUSE_S, SHORTEST_S, LONGEST_S))
    loudness, at = np.convolve(levels, np.hanning(2 * width), "same"), 0
    while len(levels) - at > longest:
        choices = loudness[at + shortest : min(at + longest, len(levels) - shortest)]
        at += shortest + len(choices) - 1 - int(choices[::-1].argmin())
        yield at / LEVELS_PER_S
