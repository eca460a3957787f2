from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness.recipes.vision.config import ImageConfig
from harness.recipes.vision.multilabel import MultilabelTask, average_precision

from harness.data.sampler import BatchSampler
from tests.helpers import TINY_VISION, built, class_folders, log_of, train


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


def test_the_mixed_head_is_a_softmax_beside_sigmoids_and_takes_extreme_logits():
    logits, targets = torch.tensor([[1.0, 2, 0, 3], [1e4, -1e4, 1e4, 0]]), torch.eye(4)[[1, 1]]
    images = ImageConfig(None, "squash", 0, False, False, 0, 0)
    losses = MultilabelTask(torch.nn.Identity(), {}, images, 0, 0, 2).loss([logits, targets])
    group = F.cross_entropy(logits[0, :2], torch.tensor(1))
    assert losses[0].item() == pytest.approx((group + F.softplus(logits[0, 2:]).sum()).item() / 3)
    assert losses.isfinite().all()


def test_average_precision():
    targets = torch.tensor([1.0, 0, 1, 0])
    assert average_precision(torch.tensor([4.0, 3, 2, 1]), targets) == pytest.approx(5 / 6)
    assert average_precision(torch.zeros(4), targets) == 0.5


@pytest.mark.further
@pytest.mark.parametrize(
    ("recipe", "metric", "at_least"),
    [("vision", "accuracy", 0.5), ("vision_multilabel", "map", 0.7)],
)
def test_the_recipe_learns(recipe, metric, at_least):
    small = "model.widths=[16,16,16]", "data.batch_size=32", "optim.lr=0.02"
    assert train(f"recipe={recipe}", *small, "trainer.max_steps=200")["metrics"][metric] > at_least


@pytest.mark.further
def test_a_torchvision_model_by_name():
    options = "model=torchvision", "model.name=squeezenet1_1", "trainer.max_steps=2"
    assert train("recipe=vision", *options, "data.batch_size=8")["status"] == "completed"
    assert "classifier.1.weight" in torch.load("run/checkpoints/best.pt")["weights"]


def test_macro_f1_and_recall_count_an_unusable_image_as_a_miss():
    pairs = ["aa", "aa", "ab", "bb", "cb"]
    rows = [{"label": a, "prediction": b, "loss": 1.0} for a, b in pairs] + [{"label": "b"}]
    metrics = built("recipe=vision")[1].metrics(rows)
    assert metrics["accuracy"] == 0.5
    assert metrics["macro_f1"] == pytest.approx((4 / 5 + 2 / 5 + 0) / 3)
    assert [metrics[f"recall/{name}"] for name in "abc"] == [2 / 3, 1 / 2, 0]


def uneven_classes():
    class_folders("photos", 18)
    for n in range(2, 18):
        Path(f"photos/red/{n}.JPG").unlink()
    return "recipe=vision", *TINY_VISION, "data.train=photos", "data.valid=photos"


def test_class_weights_give_each_class_the_same_total():
    _, task = built(*uneven_classes(), "recipe.balance=weights")
    losses = task.losses(torch.zeros(20, 2), torch.tensor([0] * 18 + [1] * 2), training=True)
    assert losses[:18].sum().item() == pytest.approx(losses[18:].sum().item())
    assert losses.mean().item() == pytest.approx(0.6931, abs=1e-3)


@pytest.mark.further
def test_balanced_sampling_evens_the_classes_and_resumes_exactly():
    options = *uneven_classes(), "recipe.balance=sampling", "data.batch_size=5", "schedule=constant"
    samples = built(*options)[0].train
    draws = [d for step in range(4) for d in BatchSampler(samples, 5, 1, 0).layout(step)[0]]
    assert 9 <= sum(samples.label(draw.sample) == "red" for draw in draws) <= 11
    assert len(set(draws)) == 20  # A repeat is augmented anew.
    options += ("schedule.warmup_steps=2",)
    train(*options, "trainer.max_steps=6")
    resumed = train(*options, "trainer.max_steps=15", "resume=auto")
    whole = train(*options, "trainer.max_steps=15", folder="whole")
    assert resumed["weights_sha256"] == whole["weights_sha256"]


def test_mixup_weighs_both_labels_as_it_mixes_the_images():
    _, task = built("recipe=vision", "recipe.mixup=1", "recipe.label_smoothing=0")
    task.model = torch.nn.Identity()
    np.random.seed(0)
    share = 0.5 + abs(np.random.beta(1, 1) - 0.5)
    np.random.seed(0)
    mixed = torch.tensor([[share, 1 - share], [1 - share, share]]).float()
    losses = task.loss([torch.eye(2), torch.arange(2)])
    torch.testing.assert_close(losses, F.cross_entropy(mixed, mixed, reduction="none"))


@pytest.mark.parametrize(
    ("settings", "second"),
    [("flip=false", [0, 1, 2]), ("shift=0", [2, 1, 0]), ("shift=0.1", [4, 3, 4])],
)
def test_scoring_takes_a_second_view_only_of_the_kinds_that_training_saw(settings, second):
    task = built("recipe=vision", f"recipe.images.{settings}")[1]
    task.model = lambda images: images[:, 0, 0]
    image = torch.arange(9.0).view(1, 1, 3, 3)
    assert task.logits(image)[0].tolist() == [(a + b) / 2 for a, b in enumerate(second)]


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 0.6])
def test_the_lowest_loss_is_what_the_best_logits_reach(smoothing):
    _, task = built("recipe=vision", *TINY_VISION, f"recipe.label_smoothing={smoothing}")
    logits, targets = torch.zeros(4, 4, requires_grad=True), torch.arange(4)
    optimizer = torch.optim.Rprop([logits], lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss = task.losses(logits, targets, True).mean()
        loss.backward()
        optimizer.step()
    assert task.lowest_loss() == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.further
def test_the_preset_solves_its_sample_without_a_warning_though_its_labels_are_smoothed():
    summary = train("recipe=vision")
    assert summary["metrics"]["accuracy"] > 0.99
    assert summary["warnings"] == []
