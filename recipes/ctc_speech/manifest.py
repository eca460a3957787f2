"""JSONL manifests, and the audio that they point to."""

import math
from dataclasses import dataclass
from pathlib import Path

import soundfile
import torch
import torchaudio
from torch import Tensor

from harness.data.tables import Record, read_jsonl
from harness.errors import BadSample, InputError

from .text import normalise

AUDIO_KEYS = ("audio_filepath", "audio", "path", "file")
TEXT_KEYS = ("text", "sentence", "transcript")


@dataclass(slots=True)
class Clip:
    id: str  # The path as the manifest has it, with the offset if there is one.
    file: Path
    text: str
    duration_s: float  # Zero if unknown.
    offset_s: float | None  # With an offset, the clip is `duration_s` of a longer file.
    speaker: str | None


def read_manifest(path: Path) -> list[Clip]:
    clips = [_clip(record) for record in read_jsonl(path)]
    if not clips:
        raise InputError(f"{path} is empty. Give it a line of JSON for each clip.")
    if not any(clip.file.exists() for clip in clips):
        raise InputError(
            f"None of the audio in {path} exists, such as {clips[0].file}. "
            "Relative paths start at the manifest's folder."
        )
    return clips


def _clip(record: Record) -> Clip:
    name, speaker = record.need(AUDIO_KEYS), record.get(("speaker", "speaker_id"))
    file, offset_s = record.file(name), _seconds(record, "offset")
    duration_s = _seconds(record, "duration")
    if not duration_s:
        try:
            duration_s = max(0.0, soundfile.info(file).duration - (offset_s or 0))
        except (RuntimeError, OSError, TypeError):  # Training will meet it, and say why.
            duration_s = 0.0
    name += f"@{offset_s:.10g}" if offset_s else ""
    text = normalise(record.need(TEXT_KEYS))
    return Clip(name, file, text, duration_s, offset_s, None if speaker is None else str(speaker))


def _seconds(record: Record, key: str) -> float | None:
    value = record.get([key])
    if value is None or value == "":
        return None
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise record.error(f"{key} is {value!r}. Give it in seconds, such as 2.5.")


def read_audio(clip: Clip, sample_rate: int) -> Tensor:
    """Mono, at `sample_rate`."""
    if not clip.file.is_file():
        raise BadSample(f"{clip.file} does not exist")
    with soundfile.SoundFile(clip.file) as audio:
        rate, frames = audio.samplerate, -1
        if clip.offset_s is not None:
            audio.seek(round(clip.offset_s * rate))
            frames = round(clip.duration_s * rate)
        channels = torch.from_numpy(audio.read(frames, dtype="float32", always_2d=True))
    if not len(channels):
        raise BadSample("the audio is empty")
    if not channels.isfinite().all():
        raise BadSample("the audio holds NaN or infinity")
    return torchaudio.functional.resample(channels.mean(1), rate, sample_rate)
