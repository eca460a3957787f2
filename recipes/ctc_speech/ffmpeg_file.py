"""M4A and other audio that libsndfile does not know, through PyAV."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Self

import numpy as np

from harness.errors import BadSample, InputError, import_extra

# The first bytes of each container, and FFmpeg's name for it. Left to probe, FFmpeg would also
# take a playlist, and open the files and addresses in that.
SIGNATURES = {
    (4, b"ftyp"): "mov",
    (0, b"\x1aE\xdf\xa3"): "matroska",
    (0, b"0&\xb2u"): "asf",
    (0, b"#!AMR"): "amr",
    (0, b"\xff\xf1"): "aac",
    (0, b"\xff\xf9"): "aac",
    (0, b"\x0bw"): "ac3",
    (0, b"wvpk"): "wv",
    (0, b"MAC "): "ape",
    (0, b"caff"): "caf",
    (0, b"NIST_1A"): "nistsphere",  # With Shorten compression.
}
PRE_ROLL_S = 1  # A decoder needs some earlier packets before its output is right.
MIN_SHARE = 0.95  # Of the length that the header gives. With less, the file is truncated.


def container_of(start: bytes) -> str | None:
    found = (name for (at, mark), name in SIGNATURES.items() if start[at:].startswith(mark))
    return next(found, None)


class FfmpegFile:
    """It has what audio.py uses of a `soundfile.SoundFile`."""

    extra_info = ""

    def __init__(self, file: IO[bytes], container: str) -> None:
        self._file, self._start = file, 0
        try:
            self._av = import_extra("av", "audio")
        except InputError as error:
            raise BadSample(f"soundfile cannot read this kind of audio. {error}") from None
        with self._as_unreadable():
            stream = self._open(container)
            self.samplerate, self.channels = stream.rate, stream.channels
            if not (self.samplerate and self.channels):
                raise IndexError
            if stream.duration and container != "aac":  # That has only an estimate.
                self.frames = round(stream.duration * stream.time_base * self.samplerate)
            elif container == "matroska" and self._container.duration:
                self.frames = self._container.duration * self.samplerate // self._av.time_base
            else:
                self.frames = sum(frame.samples for frame in self._container.decode(stream))
                self._container.close()
                self._open(container)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._container.close()
        self._file.close()

    def seek(self, frame: int) -> None:
        self._start = frame

    def read(self, frames: int, dtype: str, always_2d: bool) -> np.ndarray:
        """[frames, channels]"""
        pieces, wanted = [np.zeros((self.channels, 0), dtype)], frames
        with self._as_unreadable():
            for position, samples in self._decoded():
                pieces.append(samples[:, max(0, self._start - position) :][:, :wanted])
                if (wanted := wanted - pieces[-1].shape[1]) <= 0:
                    break
        if frames - wanted < MIN_SHARE * frames - self.samplerate / 10:
            raise BadSample("the file is truncated")
        return np.concatenate(pieces, 1).T.copy()

    def _open(self, container: str) -> Any:
        self._file.seek(0)
        self._container = self._av.open(self._file, "r", container, metadata_errors="ignore")
        self._stream = self._container.streams.audio[0]
        if self._stream.codec_context is None:
            raise BadSample("FFmpeg does not know the file's codec")
        return self._stream

    def _decoded(self) -> Iterator[tuple[int, np.ndarray]]:
        """From a little before the start: each piece's position, and its [channels, frames]."""
        stream, rate, position = self._stream, self.samplerate, 0
        first = stream.start_time or 0
        if seeks := self._start > 2 * PRE_ROLL_S * rate:
            target = (self._start / rate - PRE_ROLL_S) / stream.time_base
            self._container.seek(first + int(target), stream=stream)
        converter: Any = self._av.AudioResampler("fltp", stream.layout, rate)
        for frame in itertools.chain(self._container.decode(stream), [None]):
            if seeks and frame is not None:
                position, seeks = round((frame.pts - first) * stream.time_base * rate), False
            for piece in converter.resample(frame):
                yield position, piece.to_ndarray()
                position += piece.samples

    @contextmanager
    def _as_unreadable(self) -> Iterator[None]:
        try:
            yield
        except IndexError:
            raise BadSample("the file has no audio") from None
        except self._av.FFmpegError as error:
            raise OSError(f"unreadable: damaged or truncated ({error.strerror})") from None
