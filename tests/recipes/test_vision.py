from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness.recipes.vision import MultilabelRecipe, VisionRecipe
from harness.recipes.vision.images import ImageConfig, as_displayed
from harness.recipes.vision.multilabel import MultilabelTask, average_precision
from PIL import Image

from harness import InputError
from harness.config import DataConfig
from tests.helpers import TINY_VISION, log_of, train

IMAGES = ImageConfig(8, 0, False)


def class_folders(root, count=10):
    for colour in ("red", "blue"):
        Path(root, colour).mkdir(parents=True)
        for n in range(count):
            Image.new("RGB", (10 + n, 12), colour).save(f"{root}/{colour}/{n}.JPG")


def test_class_folders_with_stray_and_broken_files():
    class_folders("photos/train")
    class_folders("photos/val", 2)
    for stray in ("red/Thumbs.db", "red/._0.JPG", "notes.txt"):
        Path("photos/train", stray).write_text("x")
    broken = Path("photos/train/blue/3.JPG")
    broken.write_bytes(torn := broken.read_bytes()[:-40])
    run = train("recipe=vision", *TINY_VISION, "data.train=photos", "trainer.max_steps=60")
    assert [row["id"] for row in log_of("run", "quarantine")] == ["blue/3.JPG"]
    assert run["metrics"]["accuracy"] == 1
    assert broken.read_bytes() == torn


def test_validation_uses_the_class_list_of_training():
    class_folders("a")
    class_folders("b")
    Path("b/blue").rename("b/.blue")
    corpus = VisionRecipe(IMAGES, 0).read(DataConfig("a", "b"))
    assert corpus.labels["classes"][corpus.valid.load(0, False)[1]] == "red"
    Path("b/.blue").rename("b/Blue")
    with pytest.raises(InputError, match="training lacks: Blue"):
        VisionRecipe(IMAGES, 0).read(DataConfig("a", "b"))


def test_an_image_is_read_as_a_viewer_shows_it():
    deep = Image.fromarray(np.full((2, 2), 32896, np.uint16))
    assert as_displayed(deep).getpixel((0, 0)) == (128, 128, 128)
    assert as_displayed(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    exif = Image.Exif()
    exif[0x0112] = 6  # Turned by a quarter.
    Image.new("RGB", (4, 2)).save("turned.jpg", exif=exif)
    assert as_displayed(Image.open("turned.jpg")).size == (2, 4)


@pytest.mark.parametrize(
    "table",
    [
        'path,labels\nred/0.JPG,"day, big dog"\nblue\\0.JPG,night\n',
        "File;night;big dog;day\nred/0.JPG;0;1,0;TRUE\nblue/0.JPG;1;;0\n",
    ],
)
def test_both_layouts_of_a_multilabel_table(table):
    class_folders("photos", 1)
    Path("photos/t.csv").write_text(table)
    data = DataConfig("photos/t.csv", "photos/t.csv")
    corpus = MultilabelRecipe(IMAGES, ["night", "day"]).read(data)
    assert corpus.labels["classes"] == ["night", "day", "big dog"]
    assert [corpus.train.load(i, False)[1].tolist() for i in (0, 1)] == [[0, 1, 1], [1, 0, 0]]
    with pytest.raises(InputError, match=r"line 2: .* exactly one of"):
        MultilabelRecipe(IMAGES, ["big dog", "day"]).read(data)


def test_the_mixed_head_is_a_softmax_beside_sigmoids_and_takes_extreme_logits():
    logits, targets = torch.tensor([[1.0, 2, 0, 3], [1e4, -1e4, 1e4, 0]]), torch.eye(4)[[1, 1]]
    losses = MultilabelTask(torch.nn.Identity(), 2).loss([logits, targets])
    group = F.cross_entropy(logits[0, :2], torch.tensor(1))
    assert losses[0].item() == pytest.approx((group + F.softplus(logits[0, 2:]).sum()).item() / 3)
    assert losses.isfinite().all()


def test_average_precision():
    targets = torch.tensor([1.0, 0, 1, 0])
    assert average_precision(torch.tensor([4.0, 3, 2, 1]), targets) == pytest.approx(5 / 6)
    assert average_precision(torch.zeros(4), targets) == 0.5


@pytest.mark.parametrize(
    ("recipe", "metric", "at_least"),
    [("vision", "accuracy", 0.5), ("vision_multilabel", "map", 0.7)],
)
def test_the_recipe_learns(recipe, metric, at_least):
    small = "model.widths=[16,16,16]", "data.batch_size=32", "optim.lr=0.02"
    assert train(f"recipe={recipe}", *small, "trainer.max_steps=200")["metrics"][metric] > at_least


def test_a_torchvision_model_by_name():
    options = "model=torchvision", "model.name=squeezenet1_1", "trainer.max_steps=2"
    assert train("recipe=vision", *options, "data.batch_size=8")["status"] == "completed"
    assert "classifier.1.weight" in torch.load("run/checkpoints/best.pt")["weights"]
