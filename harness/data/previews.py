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
MP3_RATES = 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000


class Preview(NamedTuple):
    media: str = ""  # A data URL.
    label: str = ""  # If the samples have no `label` of their own.


def of_image(image: Image.Image) -> str:
    image.thumbnail((SIDE, SIDE))
    kind, content = "png" if max(image.size) <= LOSSLESS_SIDE else "jpeg", io.BytesIO()
    image.convert("RGB").save(content, kind, quality=80)
    return _url(f"image/{kind}", content)


def of_audio(waveform: np.ndarray, rate: int) -> str:
    """As MP3, which every browser plays. `waveform` is mono."""
    wanted = rate if rate in MP3_RATES else 16000
    start = np.nan_to_num(waveform[: MAX_SECONDS * rate], nan=0, posinf=0, neginf=0)
    times = np.arange(len(start) * wanted // rate) * rate / wanted
    heard, content = np.interp(times, np.arange(len(start)), start), io.BytesIO()
    soundfile.write(content, 0.8 * heard / (np.abs(heard).max() or 1), wanted, format="MP3")
    return _url("audio/mpeg", content)


def of_file(path: Path | None) -> str:
    """Raises if it is neither an image nor audio."""
    if not path or path.stat().st_size > MAX_FILE_BYTES:
        return ""
    with suppress(UnidentifiedImageError), Image.open(path) as image:
        image.draft(None, (SIDE, SIDE))
        return of_image(ImageOps.exif_transpose(image))
    with soundfile.SoundFile(path) as audio:
        channels = audio.read(MAX_SECONDS * audio.samplerate, always_2d=True)
        return of_audio(channels.mean(1), audio.samplerate)


def of_item(item: Any) -> Preview:
    """Of what a data set gives: its first image, and its whole numbers, which are its labels."""
    tensors = [tensor for _, tensor in nest.tensors(nest.as_tensors(item))]
    parts = (
        item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else ()
    )
    values = (part.item() if getattr(part, "shape", None) == () else part for part in parts)
    image = next(filter(None, (picture_of(each) for each in tensors if each.ndim == 3)), None)
    labels = [str(value) for value in values if type(value) is int]
    return Preview(of_image(image) if image else "", ", ".join(labels))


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


def _url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
