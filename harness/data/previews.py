"""A sample as a person would take it in: a small picture, or a clip to play."""

import base64
import io
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from harness.tensors import nest

SIDE = 160
LOSSLESS_SIDE = 48  # JPEG would blur a picture this small.
MAX_SECONDS = 20
MAX_FILE_BYTES = 50 * 2**20
MP3_RATES = 8000, 11025, 12000, 16000, 22050, 24000  # Those that are enough for speech.


class Sound(NamedTuple):
    waveform: np.ndarray  # Mono.
    rate: int


class Preview(NamedTuple):
    content: Image.Image | Sound | None = None
    label: str = ""  # If the samples have no `label` of their own.


def data_url(content: Image.Image | Sound) -> str:
    """In a format that every browser knows."""
    file = io.BytesIO()
    if isinstance(content, Sound):
        kind, rate = "audio/mpeg", content.rate if content.rate in MP3_RATES else 16000
        start = np.nan_to_num(content.waveform[: MAX_SECONDS * content.rate], posinf=0, neginf=0)
        times = np.arange(len(start) * rate // content.rate) * content.rate / rate
        heard = np.interp(times, np.arange(len(start)), start)
        soundfile.write(file, 0.8 * heard / (np.abs(heard).max() or 1), rate, format="MP3")
    else:
        content.thumbnail((SIDE, SIDE))
        kind = "image/png" if max(content.size) <= LOSSLESS_SIDE else "image/jpeg"
        content.convert("RGB").save(file, kind.removeprefix("image/"), quality=80)
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def of_file(path: Path | None) -> Image.Image | Sound | None:
    """Raises if it is neither an image nor audio."""
    if not path or path.stat().st_size > MAX_FILE_BYTES:
        return None
    with suppress(UnidentifiedImageError), Image.open(path) as image:
        image.thumbnail((SIDE, SIDE))
        return ImageOps.exif_transpose(image)
    with soundfile.SoundFile(path) as audio:
        channels = audio.read(MAX_SECONDS * audio.samplerate, always_2d=True)
        return Sound(channels.mean(1), audio.samplerate)


def of_item(item: Any) -> Preview:
    """Of what a data set gives: its first image, and its whole numbers, which are its labels."""
    tensors = [tensor for _, tensor in nest.tensors(nest.as_tensors(item))]
    image = next(filter(None, (picture_of(each) for each in tensors if each.ndim == 3)), None)
    labels = [str(each.item()) for each in tensors if not (each.ndim or each.is_floating_point())]
    return Preview(image, ", ".join(labels))


def picture_of(tensor: Tensor) -> Image.Image | None:
    """An image or a spectrogram, with NaN and infinity in red."""
    x = tensor.detach().cpu().float()
    x = x.T[None] if x.ndim == 2 else x
    if x.ndim != 3 or len(x) not in (1, 3) or not x.numel():
        return None
    bad, x = ~x.isfinite().all(0), x.nan_to_num(0, 0, 0)
    x = ((x - x.min()) / (x.max() - x.min()).clamp(min=1e-30) * 255).expand(3, -1, -1)
    pixels = x.permute(1, 2, 0).byte().numpy().copy()
    pixels[bad.numpy()] = 255, 0, 0
    return Image.fromarray(pixels)
