"""A long recording as overlapping windows, which meet in its pauses.

A window is then much like a training clip: one stretch of speech, mostly by one speaker.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch
import torch.nn.functional as F

from . import audio
from .clip import Clip

WHOLE_S = 30.0  # Up to this length it is an utterance, and is taken as `evaluate` takes it.
LONGEST_S = 20.0  # Of a window without its overlap.
PAUSE_S = 0.35  # The shortest. Those within a word or a phrase are shorter.
OVERLAP_IN_A_PAUSE_S, OVERLAP_IN_SPEECH_S = 0.15, 1.5
READ_AT_ONCE_S = 60
# A level is the natural logarithm of the power.
LEVELS_PER_S = 50
AROUND_S = 2.0  # A moment is quiet if it is nearer to the lowest level around than to the highest.
WIDEST_RANGE = 10.0  # 43 dB. Beside digital silence, a quiet room still counts as quiet.
STEADY_RANGE = 1.4  # 6 dB. A window whose level varies less holds no speech.


class Window(NamedTuple):
    clip: Clip
    start_s: float = 0.0  # In the recording.
    # What lies outside these bounds belongs to a neighbour.
    own_from_s: float = -math.inf
    own_until_s: float = math.inf
    # Whether it holds only steady noise. Its words are dropped: normalised, noise passes for
    # speech.
    is_steady: bool = False


class Cut(NamedTuple):
    at_s: float
    overlap_s: float


def windows_of(clip: Clip, copy: Path) -> list[Window]:
    """Cut a recording into windows. A long one is first decoded into the file `copy`.

    The windows point into that copy, since some formats are decoded in full each time they open.
    """
    seconds, rate, _ = audio.read_header(clip)
    if seconds <= WHOLE_S:
        return [Window(clip)]
    powers = []
    with soundfile.SoundFile(copy, "w", rate, 1, "FLOAT", format="W64") as file:
        for block in audio.read_blocks(clip, READ_AT_ONCE_S):
            file.write(block)
            stretches = np.array_split(block, math.ceil(len(block) * LEVELS_PER_S / rate))
            powers.append([np.var(stretch) for stretch in stretches])
        seconds = file.frames / rate
    raw = torch.from_numpy(np.log(np.concatenate(powers) + 1e-12))
    levels = F.avg_pool1d(raw[None], 3, 1, 1, count_include_pad=False)[0].numpy()
    windows = []
    for first, last in pairwise([Cut(-math.inf, 0), *_cuts(levels), Cut(math.inf, 0)]):
        start, end = (
            max(0.0, first.at_s - first.overlap_s),
            min(seconds, last.at_s + last.overlap_s),
        )
        part = Clip(clip.id, str(copy), duration_s=end - start, offset_s=start)
        own = levels[round(start * LEVELS_PER_S) : round(end * LEVELS_PER_S)]
        is_steady = np.ptp(own) < STEADY_RANGE and _is_steady_in_every_band(copy, start, end, rate)
        windows.append(Window(part, start, first.at_s, last.at_s, is_steady))
    return windows


def _is_steady_in_every_band(copy: Path, start_s: float, end_s: float, rate: int) -> bool:
    """A hum or an engine can drown the changes in loudness, but not those at other frequencies."""
    samples, _ = soundfile.read(copy, start=round(start_s * rate), stop=round(end_s * rate))
    size = rate // LEVELS_PER_S
    stretches = samples[: len(samples) // size * size].reshape(-1, size) * np.hanning(size)
    power = np.abs(np.fft.rfft(stretches)) ** 2 + 1e-12
    whitened = (power / np.median(power, 0)).mean(1)
    return bool(np.ptp(np.convolve(np.log(whitened), np.ones(3) / 3, "valid")) < STEADY_RANGE)


def _cuts(levels: np.ndarray) -> Iterator[Cut]:
    """In each pause. Where there is none for too long, at the quietest moment."""
    at, longest = 0, round(LONGEST_S * LEVELS_PER_S)
    for pause in [*_pauses(levels), len(levels)]:
        while pause - at > longest:
            earliest, latest = at + longest // 2, min(at + longest, pause - longest // 4)
            at = earliest + int(levels[earliest:latest].argmin())
            yield Cut(at / LEVELS_PER_S, OVERLAP_IN_SPEECH_S)
        if (at := pause) < len(levels):
            yield Cut(at / LEVELS_PER_S, OVERLAP_IN_A_PAUSE_S)


def _pauses(levels: np.ndarray) -> list[int]:
    """The middle of each that has sound before and after it."""
    reach, both = round(AROUND_S * LEVELS_PER_S), torch.from_numpy(np.stack([levels, -levels]))
    highest, depth = F.max_pool1d(both, 2 * reach + 1, 1, reach).numpy()
    lowest = np.maximum(-depth, highest - WIDEST_RANGE)
    is_quiet = levels < (lowest + highest) / 2
    starts, ends = np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2).T
    counts = (ends - starts >= PAUSE_S * LEVELS_PER_S) & (starts > 0) & (ends < len(levels))
    return ((starts + ends)[counts] // 2).tolist()
