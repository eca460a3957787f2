"""A long recording as overlapping windows, which meet in its pauses."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from . import audio
from .clip import Clip

WHOLE_S = 30.0  # Up to this length it is an utterance, and is taken as `evaluate` takes it.
LONGEST_S = 8.0  # Of a window without its overlap.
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


def windows_of(clip: Clip, copy: Path) -> list[Window]:
    """They are parts of a `copy` that this writes: some formats are decoded whole to be opened."""
    seconds, rate, _ = audio.read_header(clip)
    if seconds <= WHOLE_S:
        return [Window(clip)]
    levels = []
    with soundfile.SoundFile(copy, "w", rate, 1, "FLOAT", format="W64") as file:
        for block in audio.read_blocks(clip, READ_AT_ONCE_S):
            file.write(block)
            stretches = np.array_split(block, math.ceil(len(block) * LEVELS_PER_S / rate))
            levels.append(np.log([np.var(stretch) + 1e-12 for stretch in stretches]))
        seconds = file.frames / rate
    windows = []
    for own_from, own_until in pairwise([-math.inf, *_pauses(np.concatenate(levels)), math.inf]):
        start, end = max(0.0, own_from - OVERLAP_S), min(seconds, own_until + OVERLAP_S)
        part = Clip(clip.id, str(copy), duration_s=end - start, offset_s=start)
        windows.append(Window(part, start, own_from, own_until))
    return windows


def _pauses(levels: np.ndarray) -> Iterator[float]:
    """Each is the quietest moment at which the window since the last one could end.

    `levels` are logarithms of power.
    """
    width, shortest, longest = (round(s * LEVELS_PER_S) for s in (PAUSE_S, SHORTEST_S, LONGEST_S))
    loudness, at = np.convolve(levels, np.hanning(2 * width), "same"), 0
    while len(levels) - at > longest:
        choices = loudness[at + shortest : min(at + longest, len(levels) - shortest)]
        at += shortest + len(choices) - 1 - int(choices[::-1].argmin())
        yield at / LEVELS_PER_S
