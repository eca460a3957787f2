"""Image files, opened and shown as a viewer would."""

import io
import os
from collections.abc import Sequence

import numpy as np
import PIL
from PIL import Image, ImageOps

from harness.errors import BadSample

from ..shards import parts
from .manifest import ImageRow

Image.MAX_IMAGE_PIXELS = None  # Pillow refuses 200-megapixel photos. `max_megapixels` applies.
DARK_SHARE = 0.125  # Floats that stay below this share of white are on some other scale.


def usual_range(mode: str, values: np.ndarray) -> tuple[float, float] | None:
    """None for floats that would be clipped or come out dark in any of the usual ranges."""
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    low, high = values.min(), values.max()
    white = next((white for white in whites if high <= 1.01 * white), 2**31 - 1)
    is_dark = white > 1 and high < DARK_SHARE * white
    return None if mode == "F" and (low < -0.01 * white or is_dark) else (0, white)


def as_displayed(image: Image.Image, given_range: Sequence[float] | None = None) -> Image.Image:
    """What a viewer shows: upright, in 8-bit RGB, with white behind what is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these.
        values = np.asarray(image, dtype=np.float32)
        if not np.isfinite(values).all():
            raise BadSample("the image holds NaN or infinity")
        black, white = (
            given_range or usual_range(image.mode, values) or (values.min(), values.max())
        )
        scaled = (values - black) * (255 / ((white - black) or 1))
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(row: ImageRow, ahead: bool = True) -> Image.Image:
    content = parts.read(row.file, row.part, ahead) if row.part else None
    if not (os.path.getsize(row.file) if content is None else content):
        raise BadSample("the file is empty")
    try:
        return Image.open(row.file if content is None else io.BytesIO(content))
    except PIL.UnidentifiedImageError:  # Its message would hold a buffer's address.
        raise BadSample("unreadable: not an image of a known kind, or damaged") from None
