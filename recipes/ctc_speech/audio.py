"""Audio files: their headers, and their samples."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO

import numpy as np
import soundfile
import torch
import torchaudio
from torch import Tensor

from harness.data.cache import DiskCache
from harness.data.near_duplicates import sketch_of
from harness.data.packed import Rows
from harness.errors import BadSample

from ..shards import parts
from .clip import Clip
from .ffmpeg_file import FfmpegFile, container_of

SKETCH_SHAPE = 13, 24  # Bands, and stretches of time.
SILENCE = 0.01  # Of the power of a clip's loud parts.
HEADER = np.dtype([("seconds", "f8"), ("rate", "i4"), ("channels", "i4")])
SCAN_THREADS = 8  # Reading headers is I/O-bound.
SEGMENT_SLACK_S = 0.5  # How far a segment may reach past the end of its file.
UNKNOWN_WAV_SIZE = 0x7FFF0000  # Sizes from here up are placeholders in streamed WAV files.
METADATA_CHUNKS = b"LIST", b"id3 ", b"ID3 ", b"cue ", b"PEAK", b"JUNK", b"_PMX"
CANCELLED = 0.1  # Of the power that the mean of unrelated channels would have.


def scan(clips: Rows[Clip], cache: DiskCache) -> np.ndarray:
    """Each clip's real length, rate and channels. Zeros where the file does not open."""

    def read(chunk: Sequence[Clip]) -> np.ndarray:
        with ThreadPoolExecutor(SCAN_THREADS) as threads:
            return np.array(list(threads.map(header, chunk)), HEADER)

    def read_all() -> tuple[np.ndarray]:
        keyed = ((("headers 2", list(map(identity, chunk))), chunk) for chunk in clips.chunks())
        each = [cache.get(key, partial(read, chunk)) for key, chunk in keyed]
        return (np.concatenate([np.zeros(0, HEADER), *each]),)

    # Cache the headers with the rows only if all clips are in shards, whose fingerprints are part
    # of the rows' cache key. A loose file can change without changing that key.
    in_shards = all(parts.is_in_a_shard(piece[0].part) for piece in clips.pieces() if piece)
    (headers,) = clips.derived("headers", read_all) if in_shards else read_all()
    # Retry cached failures: the cause may have been a storage fault, or a missing optional package.
    failed = headers["seconds"] == 0
    if failed.any():
        headers[failed] = np.concatenate(list(map(read, clips.select(failed).chunks())))
    return headers


def identity(clip: Clip) -> object:
    """A cache key for a clip's audio."""
    span = clip.offset_s, clip.offset_s is not None and clip.duration_s
    return parts.identity(clip.file, clip.part), *span, *[clip.channel] * (clip.channel is not None)


def read_header(clip: Clip) -> tuple[float, int, int]:
    """Its length in seconds, its rate and its channels."""
    with _open(clip, ahead=False) as audio:
        channels = audio.channels if clip.channel is None else 1
        return _span(clip, audio)[1] / audio.samplerate, audio.samplerate, channels


def header(clip: Clip) -> tuple[float, int, int]:
    try:
        return read_header(clip)
    except (BadSample, OSError):  # Loading the clip reports the error later.
        return 0.0, 0, 0


def _open(clip: Clip, ahead: bool = True) -> soundfile.SoundFile | FfmpegFile:
    content = parts.read(clip.file, clip.part, ahead) if clip.part else None

    def opened() -> IO[bytes]:
        return open(clip.file, "rb") if content is None else io.BytesIO(content)

    try:  # libsndfile would not tell a fault of the storage from a damaged file.
        with opened() as file:
            start = file.read(16)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        raise FileNotFoundError(f"{clip.file} is not there") from None
    name = os.fsencode(clip.file) if os.name == "posix" else clip.file
    try:
        audio = soundfile.SoundFile(name if content is None else opened())
    except (soundfile.LibsndfileError, TypeError):
        if not start:
            raise BadSample("the file is empty") from None
        if container := container_of(start):
            return FfmpegFile(opened(), container)
        raise OSError("unreadable: not audio of a known kind, or damaged") from None
    if not audio.frames and audio.format.startswith("WAV") and (sized := _with_its_size(opened())):
        audio.close()
        return soundfile.SoundFile(sized)
    return audio


def _with_its_size(file: IO[bytes]) -> io.BytesIO | None:
    """A copy of a WAV file with its data size repaired, or None if it has no samples.

    A recorder that is interrupted leaves a size of zero in the header, although samples follow.
    """
    with file:
        header, marker, rest = file.read().partition(b"data\0\0\0\0")
    if not (marker and rest) or rest.startswith(METADATA_CHUNKS):
        return None
    size = min(len(rest), UNKNOWN_WAV_SIZE).to_bytes(4, "little")
    return io.BytesIO(header + b"data" + size + rest)


def _span(clip: Clip, audio: soundfile.SoundFile | FfmpegFile) -> tuple[int, int]:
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
    channels, rate = read_channels(clip, max_seconds)
    mono = _mixed_down(channels)
    if not np.ptp(mono):
        return torch.zeros(-(-len(mono) * sample_rate // rate))
    return _resample(torch.from_numpy(mono), rate, sample_rate)


def read_blocks(clip: Clip, seconds: int) -> Iterator[np.ndarray]:
    """Mono, at its own rate. The file is opened once."""
    with _open(clip) as audio:
        (start, frames), size = _span(clip, audio), seconds * audio.samplerate
        for done in range(0, frames, size):
            yield _mixed_down(_read(clip, audio, start + done, min(size, frames - done)))


def _mixed_down(channels: np.ndarray) -> np.ndarray:
    loudest = channels.var(0).argmax() if channels_cancel(channels) else None
    return channels.mean(1) if loudest is None else channels[:, loudest].copy()


def channels_cancel(channels: np.ndarray) -> bool:
    """Whether their mean loses the sound, as it does when one is wired the wrong way round."""
    count = channels.shape[1]
    return count > 1 and bool(channels.mean(1).var() < CANCELLED * channels.var(0).mean() / count)


def read_channels(clip: Clip, max_seconds: float) -> tuple[np.ndarray, int]:
    """[frames, channels], and their rate."""
    with _open(clip) as audio:
        rate, (start, frames) = audio.samplerate, _span(clip, audio)
        if frames > max_seconds * rate:
            raise BadSample(
                f"the clip is {frames / rate:.0f} s long. Cut it with offset and duration, "
                f"or raise recipe.max_seconds={max_seconds:g}"
            )
        return _read(clip, audio, start, frames), rate


def _read(
    clip: Clip, audio: soundfile.SoundFile | FfmpegFile, start: int, frames: int
) -> np.ndarray:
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
    if clip.channel is not None:
        if clip.channel >= channels.shape[1]:
            raise BadSample(f"the file has no channel {clip.channel}")
        channels = channels[:, [clip.channel]]
    if not len(channels):
        raise BadSample("the audio is empty")
    if not np.isfinite(channels).all():
        raise BadSample("the audio holds NaN or infinity")
    return channels


def _resample(waveform: Tensor, rate: int, wanted: int) -> Tensor:
    """torchaudio's kernel takes gigabytes for rates with no common factor, such as 44,101 Hz.
    Rounding such a rate changes the speed by under 0.5%."""
    if rate * wanted // np.gcd(rate, wanted) ** 2 > 10**6:
        rate = max(50, round(rate / 50) * 50)
    return torchaudio.functional.resample(waveform, rate, wanted)


def sketch(waveform: Tensor, rate: int) -> np.ndarray | None:
    """How the energy moves in the bands that every codec keeps, without the silence at the ends."""
    size = rate // 32  # So each bin is 32 Hz wide.
    if len(waveform) < 8 * size or not waveform.any():
        return None
    window = torch.hann_window(size)
    spectrum = torch.stft(waveform, size, size // 8, window=window, return_complex=True)
    power = spectrum[4:108].abs().square()
    level = power.sum(0)
    loudness = (level / level.quantile(0.95) / SILENCE).log().clamp(min=0).nan_to_num().cumsum(0)
    start, end = torch.searchsorted(loudness, loudness[-1] * torch.tensor([0.03, 0.97])).tolist()
    power = power[:, start : end + 1] + SILENCE**2 * level.max() / len(power)
    coarse = torch.nn.functional.adaptive_avg_pool2d(power[None], SKETCH_SHAPE)[0].log()
    # The harmonics tell apart two voices that say the same words at the same pace.
    both = coarse.diff(dim=1).flatten(), power.mean(1).log().diff(n=2)
    return sketch_of(torch.cat([torch.nn.functional.normalize(p, dim=0) for p in both]).numpy())
