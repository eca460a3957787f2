"""Images are mirrored unless that changes their labels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from tests.helpers import TINY_VISION, built, train, write_manifest

SHAPES = {
    "left": [(3, 12), (20, 4), (20, 20)],
    "right": [(20, 12), (3, 4), (3, 20)],
    "up": [(12, 3), (4, 20), (20, 20)],
    "down": [(12, 20), (4, 3), (20, 3)],
}


def arrows(*names):
    rng, rows = np.random.default_rng(0), []
    Path("arrows").mkdir()
    for number in range(120):
        name, image = names[number % len(names)], Image.new("L", (24, 24))
        corners = np.array(SHAPES[name]) + rng.integers(-2, 3, (3, 2))
        ImageDraw.Draw(image).polygon(corners.flatten().tolist(), int(rng.integers(120, 255)))
        image.save(f"arrows/{number}.png")
        rows.append({"path": f"arrows/{number}.png", "labels": name})
    write_manifest("arrows.jsonl", rows)
    return "data.train=arrows.jsonl", "data.valid_share=0.3", *TINY_VISION


@pytest.mark.parametrize("recipe", ["vision", "vision_multilabel"])
@pytest.mark.parametrize(("names", "flips"), [(SHAPES, False), (("up", "down"), True)])
def test_the_training_images_decide(recipe, names, flips):
    corpus, task = built(f"recipe={recipe}", *arrows(*names))
    assert task.images.flip is corpus.train.config.flip is flips
    assert ("not mirrored" in corpus.description) != flips


def test_left_and_right_are_learned_by_default_and_a_setting_overrides_that():
    options = "recipe=vision", *arrows("left", "right"), "data.batch_size=16"
    assert train(*options, "trainer.max_steps=30")["metrics"]["accuracy"] == 1
    assert train(*options, "trainer.max_steps=35", "resume=auto")["metrics"]["accuracy"] == 1
    assert built(*options, "recipe.images.flip=true")[1].images.flip


def test_letters_are_not_mirrored_wherever_they_stand():
    rng, rows, font = np.random.default_rng(0), [], ImageFont.load_default(22)
    Path("letters").mkdir()
    for number in range(400):
        letter, image = "abde"[number % 4], Image.new("RGB", (48, 48))
        image.paste(tuple(rng.integers(160, 255, 3)), (0, 0, 48, 48))
        ImageDraw.Draw(image).text(
            tuple(rng.uniform(8, 20, 2)), letter.replace("d", "b"), "black", font
        )
        (ImageOps.mirror(image) if letter == "d" else image).save(f"letters/{number}.png")
        rows.append({"path": f"letters/{number}.png", "labels": letter})
    write_manifest("letters.jsonl", rows)
    assert built("recipe=vision", "data.train=letters.jsonl", *TINY_VISION)[1].images.flip is False
