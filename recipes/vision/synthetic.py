"""The built-in sample: synthetic shapes, drawn when they are needed."""

import math
import random

from PIL import Image, ImageDraw

from .manifest import ImageRow, InMemoryImages

# Each outline as its corners' distances from the centre, evenly spaced around it.
SHAPES = {"circle": [1.0] * 24, "square": [1.0] * 4, "triangle": [1.0] * 3, "cross": [1, 0.35] * 4}
TRAITS = ("hollow", "large", "red")
COUNTS = {"train": 2000, "valid": 400}
SIDE = 64


def shapes(split: str, with_traits: bool) -> InMemoryImages:
    names = (f"synthetic/{split}/{number}" for number in range(COUNTS[split]))
    rows = (ImageRow(name, "", _labels(name)[: None if with_traits else 1]) for name in names)
    return InMemoryImages(rows, _draw)


def _labels(name: str) -> tuple[str, ...]:
    rng = random.Random(name)
    return rng.choice(list(SHAPES)), *(trait for trait in TRAITS if rng.random() < 0.4)


def _draw(name: str) -> Image.Image:
    labels, rng = _labels(name), random.Random(f"{name} drawing")
    image = Image.frombytes("RGB", (SIDE, SIDE), rng.randbytes(3 * SIDE * SIDE))
    image = image.point(lambda value: value // 2)
    radius = rng.uniform(19, 24) if "large" in labels else rng.uniform(12, 16)
    x, y = (rng.uniform(radius, SIDE - radius) for _ in range(2))
    bright, dim, any_level = rng.randint(170, 255), rng.randint(0, 110), rng.randint(60, 255)
    colour = (bright, dim, dim) if "red" in labels else (dim, bright, any_level)
    corners, turn = SHAPES[labels[0]], rng.uniform(0, math.tau)
    angles = [turn + math.tau * i / len(corners) for i in range(len(corners))]
    points = [
        (x + radius * reach * math.cos(angle), y + radius * reach * math.sin(angle))
        for reach, angle in zip(corners, angles, strict=True)
    ]
    ImageDraw.Draw(image).polygon(points, None if "hollow" in labels else colour, colour, 3)
    return image
