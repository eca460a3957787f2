"""Audio files: their headers, and their samples."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import soundfile
import torch
import torchaudio
from torch import Tensor

from harness.data.cache import DiskCache, fingerprint
from harness.data.packed import Packed
from harness.errors import BadSample

from .manifest import Clip

HEADER = np.dtype([("seconds", "f8"), ("rate", "i4"), ("channels", "i4")])
SCAN_THREADS = 8  # Reading headers is I/O-bound.
SEGMENT_SLACK_S = 0.5  # How far a segment may reach past the end of its file.
UNKNOWN_WAV_SIZE = 0x7FFF0000  # Sizes from here up are placeholders in streamed WAV files.


def scan(clips: Packed[Clip], cache: DiskCache) -> np.ndarray:
    """Each clip's real length, rate and channels. Zeros where the file does not open."""

    def read(chunk: Sequence[Clip]) -> np.ndarray:
        with ThreadPoolExecutor(SCAN_THREADS) as threads:
            return np.array(list(threads.map(header, chunk)), HEADER)

    headers = [np.zeros(0, HEADER)]
    for chunk in clips.chunks():
        key = "headers", [identity(clip) for clip in chunk]
        headers.append(cache.get(key, partial(read, chunk)))
    return np.concatenate(headers)


def identity(clip: Clip) -> object:
    """A cache key for a clip's audio."""
    return fingerprint(clip.file), clip.offset_s, clip.offset_s is not None and clip.duration_s


def header(clip: Clip) -> tuple[float, int, int]:
    try:
        with _open(clip) as audio:
            return _span(clip, audio)[1] / audio.samplerate, audio.samplerate, audio.channels
    except (BadSample, OSError):  # Loading the clip reports the error later.
        return 0.0, 0, 0


def _open(clip: Clip) -> soundfile.SoundFile:
    try:  # libsndfile would not tell a fault of the storage from a damaged file.
        with open(clip.file, "rb") as file:
            is_empty = not file.read(1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        raise FileNotFoundError(f"{clip.file} is not there") from None
    try:
        return soundfile.SoundFile(os.fsencode(clip.file) if os.name == "posix" else clip.file)
    except (soundfile.LibsndfileError, TypeError):
        if is_empty:
            raise BadSample("the file is empty") from None
        raise OSError("unreadable: not WAV, FLAC, MP3 or Ogg audio, or damaged") from None


def _span(clip: Clip, audio: soundfile.SoundFile) -> tuple[int, int]:
    """The clip's first frame in its file, and its number of frames."""
    if clip.offset_s is None:
        return 0, audio.frames
    rate = audio.samplerate
    if clip.offset_s + max(0, clip.duration_s - SEGMENT_SLACK_S) > audio.frames / rate:
        raise BadSample(f"the segment reaches past the file's {audio.frames / rate:.1f} s")
    start = round(clip.offset_s * rate)
    return start, min(round(clip.duration_s * rate) or audio.frames, audio.frames - start)


def read_audio(clip: Clip, sample_rate: int, max_seconds: float = float("inf")) -> Tensor:
    """Mono, at `sample_rate`."""
    with _open(clip) as audio:
        rate, (start, frames) = audio.samplerate, _span(clip, audio)
        if frames > max_seconds * rate:
            raise BadSample(
                f"the clip is {frames / rate:.0f} s long. Cut it with offset and duration, "
                f"or raise recipe.max_seconds={max_seconds:g}"
            )
        # libsndfile reads what is left of a cut WAV file without complaint.
        sizes = re.search(r"data : (\d+) \(should be (\d+)\)", audio.extra_info)
        if sizes and 1.05 * int(sizes[2]) < int(sizes[1]) < UNKNOWN_WAV_SIZE:
            raise BadSample("the file is truncated")
        try:
            if start:
                audio.seek(start)
            channels = audio.read(frames, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise OSError(f"unreadable: damaged or truncated ({error.error_string})") from None
    if not len(channels):
        raise BadSample("the audio is empty")
    if not np.isfinite(channels).all():
        raise BadSample("the audio holds NaN or infinity")
    mono = channels.mean(1)
    if not np.ptp(mono) and np.ptp(channels, axis=0).any():  # Opposite phases have cancelled.
        mono = channels[:, np.ptp(channels, axis=0).argmax()].copy()
    if not np.ptp(mono):
        return torch.zeros(-(-len(mono) * sample_rate // rate))
    return _resample(torch.from_numpy(mono), rate, sample_rate)


def _resample(waveform: Tensor, rate: int, wanted: int) -> Tensor:
    """torchaudio's kernel takes gigabytes for rates with no common factor, such as 44,101 Hz.
    Rounding such a rate changes the speed by under 0.5%."""
    if rate * wanted // np.gcd(rate, wanted) ** 2 > 10**6:
        rate = max(50, round(rate / 50) * 50)
    return torchaudio.functional.resample(waveform, rate, wanted)
