from pathlib import Path

import numpy as np
import pytest
import torch
from harness.recipes.vision.augment import cutmix_mask
from PIL import Image

from harness.data.fetching import Fetcher
from harness.data.samples import Draw, load_batch, load_sample
from tests.helpers import TINY_VISION, built, class_folders, train

STILL = "recipe.images.shift=0", "recipe.images.jitter=0"


def corpus_of(pixels, *overrides):
    for name in "ab":
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number in range(10):
            Image.fromarray(pixels).convert("RGB").save(f"photos/{name}/{number}.png")
    return built("recipe=vision", "data.train=photos", "data.valid=photos", *overrides)[0]


def test_each_image_is_mirrored_in_every_other_epoch_and_not_all_in_the_same():
    samples = corpus_of(np.tile(np.arange(32, dtype=np.uint8), (32, 1)), *STILL).train
    images = [[load_sample(samples, 0, Draw(i, e))[0] for e in range(4)] for i in range(20)]
    mirrored = [[bool(image[0, 0, 0] > image[0, 0, -1]) for image in each] for each in images]
    assert set(map(tuple, mirrored)) == {(True, False) * 2, (False, True) * 2}


@pytest.mark.parametrize(("fit", "seen"), [("squash", True), ("crop", False)])
def test_the_edges_of_an_oblong_photograph_reach_the_model(fit, seen):
    pixels = np.zeros((60, 180), np.uint8)
    pixels[:, :30] = 255
    corpus = corpus_of(pixels, *[f"recipe.images.fit={fit}"] * (fit == "crop"))
    assert corpus.valid.pixels(0).any() == seen


def test_random_crops_are_cut_from_more_detail_than_the_model_sees():
    stripes = np.tile(np.arange(128) // 2 % 2 * 255, (128, 1)).astype(np.uint8)  # Grey at 32.
    corpus = corpus_of(stripes, *STILL, "recipe.images.min_area=0.1")
    crops = torch.stack([load_sample(corpus.train, 0, Draw(0, e))[0] for e in range(20)])
    assert crops.shape[1:] == (3, 32, 32)
    assert crops.std((1, 2, 3)).max() > 0.8 > 0.2 > corpus.train.load(0, False)[0].std()


@pytest.mark.parametrize("option", ["policy=trivial", "policy=rand", "erase=1", "min_area=0.5"])
def test_an_augmentation_follows_the_seed_and_leaves_validation_alone(option):
    pixels = np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8)
    corpus = corpus_of(pixels, *STILL, "recipe.images.flip=false", f"recipe.images.{option}")
    first, again = (
        torch.stack([load_sample(corpus.train, 0, Draw(i, 0))[0] for i in range(9)]) for _ in "12"
    )
    plain = torch.from_numpy((pixels / 255 - 0.5) / 0.25).float().expand(3, 32, 32)
    assert torch.equal(first, again)
    assert sum(not torch.allclose(image, plain, atol=1e-4) for image in first) > 4
    torch.testing.assert_close(corpus.valid.load(0, False)[0], plain)


@pytest.mark.parametrize(
    "option",
    [
        *(f"recipe.images.{each}" for each in ("erase=0.5", "min_area=0.5", "policy=rand")),
        "recipe=vision_multilabel",
    ],
)
def test_a_batch_is_the_stack_of_its_images_loaded_singly(option):
    samples = built("recipe=vision", *TINY_VISION, option)[0].train
    layout = [[Draw(index, epoch) for index in range(9)] for epoch in (None, 0, 1)]
    ours, singly = Fetcher(samples, 3)(layout), load_batch(samples, 3, layout)
    torch.testing.assert_close(ours.parts, singly.parts, rtol=0, atol=0, check_stride=True)


def test_cutmix_leaves_each_image_the_larger_part_and_weighs_the_labels_by_area():
    _, task = built("recipe=vision", *TINY_VISION, "recipe.cutmix=1", "recipe.label_smoothing=0")
    images, seen = torch.arange(2.0)[:, None, None, None].repeat(1, 3, 12, 12), []
    logits = torch.tensor([[2.0, 0, 0, 0]] * 2)
    task.model.forward = lambda mixed: seen.append(mixed) or logits
    for seed in range(20):
        torch.manual_seed(seed)
        loss = task.loss([images, torch.tensor([0, 1])])[0]
        foreign = float(seen[-1][0].mean())
        assert foreign <= 0.5
        assert float(loss) == pytest.approx(float(logits[0].logsumexp(0)) - 2 * (1 - foreign))
    assert len({float(cutmix_mask(images, 1.0).mean()) for _ in range(20)}) > 5


@pytest.mark.further
def test_the_preset_for_photographs_learns():
    class_folders("photos")
    data = "data.train=photos", "data.valid=photos", "trainer.max_steps=60"
    run = train("recipe=vision", "experiment=photos", *TINY_VISION, *data)
    assert (run["status"], run["metrics"]["accuracy"]) == ("completed", 1)
