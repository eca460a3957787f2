"""Whether a mirror changes the labels, as it does those of letters, digits and arrows.

Mirrored training images would then teach the model wrong labels. The experiment needs no model:
each thumbnail takes the labels of its nearest neighbour, once among the others as they are, and
once with their mirrors added. It is made on whole images, and on what stands out from their
backgrounds. It sees what thumbnails show, and so no small print in a photograph.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F

from ..listing import evenly_spaced
from .config import InputSpec
from .images import ImageSamples

THUMBNAIL = InputSpec(size=48, interpolation="bilinear", fit="squash")
SIDE = 16  # Of what is compared.
IMAGES = 1000
PLACES_IN_SHARDS = 20  # A single image there can cost the reading of a whole block.
SIGNIFICANCE = 0.001


def harm_of_mirrors(samples: ImageSamples) -> str | None:
    """The evidence in words, if mirrors do harm."""
    loaded = list(_thumbnails(samples))
    if len(loaded) < 2:
        return None
    pixels, targets = (torch.from_numpy(np.stack(column)) for column in zip(*loaded, strict=True))
    whole = F.adaptive_avg_pool2d(pixels.float(), SIDE)
    figures = torch.stack(list(map(_figure, pixels.float())))
    return _harm(whole, targets) or _harm(figures, targets)


def _figure(image: torch.Tensor) -> torch.Tensor:
    """What differs from the colour of the border, wherever it stands and whatever its size."""
    border = torch.cat([image[:, [0, -1]].flatten(1), image[:, :, [0, -1]].flatten(1)], 1)
    ink = (image - border.median(1).values[:, None, None]).abs().sum(0)
    rows, columns = (ink >= ink.max() / 3).nonzero().T
    box = ink[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return F.interpolate(box[None, None], SIDE, mode="bilinear", antialias=True)[0]


def _harm(pixels: torch.Tensor, targets: torch.Tensor) -> str | None:
    plain, mirrored = (_similarities(pixels, others) for others in (pixels, pixels.flip(-1)))

    def errors(similarities: torch.Tensor) -> torch.Tensor:
        neighbours = similarities.argmax(1) % len(targets)
        return (targets[neighbours] != targets).reshape(len(targets), -1).sum(1)

    change = errors(torch.cat([plain, mirrored], 1)) - errors(plain)
    worse, better = int((change > 0).sum()), int((change < 0).sum())
    # The sign test: how often chance alone would make so many of the changes go one way.
    as_bad = sum(math.comb(worse + better, count) for count in range(better + 1))
    if as_bad / 2 ** (worse + better) > SIGNIFICANCE:
        return None
    return (
        f"with mirrors, {worse} of {len(targets):,} get a wrong neighbour and {better} a right one"
    )


def _thumbnails(samples: ImageSamples) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    chosen = set(evenly_spaced(len(samples), IMAGES))
    if samples.blocks is not None:
        starts, length = evenly_spaced(len(samples), PLACES_IN_SHARDS), IMAGES // PLACES_IN_SHARDS
        chosen = {i for start in starts for i in range(start, min(start + length, len(samples)))}
    for index in sorted(chosen):
        with suppress(Exception):  # Training reports an image that does not load.
            if not (row := samples.rows[index]).problem:
                yield samples.decode(index, THUMBNAIL), samples.target(row)


def _similarities(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """The correlation of each pair. An image and its own mirror are no pair."""

    def standardised(pixels: torch.Tensor) -> torch.Tensor:
        values = pixels.flatten(1).double()
        return F.normalize(values - values.mean(1, keepdim=True))

    return (standardised(images) @ standardised(others).T).fill_diagonal_(-math.inf)
