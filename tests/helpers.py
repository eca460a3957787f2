"""A tiny real problem, and ways to break it."""

import csv
import itertools
import json
import multiprocessing
import random
import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import harness
from harness.cli import main
from harness.cli.build import build_for_training
from harness.cli.hydra_app import config_of

ROOT = Path(__file__).parent.parent
HANG_S = 1800  # Only to end a test that hangs. A busy machine must never come near it.
NARROW_SPEECH = ["model.width=16", "model.layers=1", "model.channels=4", "data.batch_size=8"]
TINY_SPEECH = [*NARROW_SPEECH, "model.conv_layers=0"]  # For the default model alone.
TINY_VISION = ["model.widths=[4,8]", "model.depths=[0,1]", "recipe.images.size=12"]


class Blobs:
    """Four classes, augmented from all three global generators. `spoil` maps index to a fault."""

    def __init__(self, size=320, spoil=None, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.y = torch.arange(size) % 4
        self.x = torch.randn(size, 8, generator=generator) + 2 * F.one_hot(self.y, 8)
        self.spoil = spoil or {}

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        noise = 0.1 * (torch.randn(8) + random.random() + np.random.rand())
        item = self.x[index] + noise, self.y[index]
        return self.spoil[index](*item) if index in self.spoil else item


def nan_input(x, y):
    return x.index_fill(0, torch.tensor(3), float("nan")), y


def bad_label(x, y):
    return x, y + 100


def outlier(x, y):
    return x.index_fill(0, torch.tensor(3), 1e6), y


def wrong_shape(x, y):
    return x[:5], y


def unreadable(x, y):
    raise OSError("image file is truncated")


def make_model():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4)
    return nn.Sequential(*layers)


def plain_mlp(seed=0):
    """Without normalisation or dropout."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def accuracy(model, batch):
    return {"accuracy": model(batch[0]).argmax(1) == batch[1]}


def unseen(value):
    """A function that gives this value, which healing neither finds nor puts back.

    No rollback rewinds a faulty device, or a test's record of what was computed.
    """
    box = Future()
    box.set_result(value)
    return box.result


def on_calls(calls, fault, clean=loss_fn):
    """A loss function that is `fault(model, batch)` on the given calls, counted from 0."""
    numbers = unseen(itertools.count())

    def loss(model, batch):
        return (fault if next(numbers()) in calls else clean)(model, batch)

    return loss


def nan_loss(model, batch):
    return loss_fn(model, batch) * float("nan")


def nan_gradient(model, batch):
    loss = loss_fn(model, batch)
    loss.register_hook(lambda grad: grad * float("nan"))
    return loss


def nan_weight(model, batch):
    model[0].weight.data[0, 0] = float("nan")
    return loss_fn(model, batch)


def raising(error):
    def fault(model, batch):
        loss_fn(model, batch)  # BatchNorm has seen the batch by now.
        raise error

    return fault


def fit(loss=loss_fn, data=None, model=None, optimizer=None, lr=1e-2, **options):
    model = model or make_model()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr)
    defaults = {"batch_size": 16, "max_steps": 120, "device": "cpu", "quiet": True}
    if "run_dir" not in options and not isinstance(options.get("resume"), str | Path):
        defaults["run_dir"] = tempfile.mkdtemp(dir=".")
    data = Blobs() if data is None else data
    return harness.fit(model, optimizer, loss, data, **defaults | options)


def in_a_process(function, *arguments, **options):
    """Returns the exit code."""
    context = multiprocessing.get_context("fork")
    process = context.Process(target=function, args=arguments, kwargs=options)
    process.start()
    process.join(HANG_S)
    return process.exitcode


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"bare {constant} in JSON")

    return json.loads(text, parse_constant=refuse)


def table_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_manifest(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def clip(name, text="ab", seconds=0.5, rate=16000, **more):
    """A manifest's row, with noise of its own for audio."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(name.encode())).normal(0, 0.1, int(rate * seconds))
    soundfile.write(name, noise, rate)
    return {"audio_filepath": name, "text": text, **more}


def class_folders(root, count=10):
    for colour in ("red", "blue"):
        Path(root, colour).mkdir(parents=True)
        for n in range(count):
            image = Image.new("RGB", (10 + n, 12), colour)
            image.paste((9 * n, len(str(root)) * 9, 0), (3, 3, 7, 7))
            image.save(f"{root}/{colour}/{n}.JPG")


def own_recipe():
    """Lays out a user's folder here, and returns the arguments that train its recipe."""
    shutil.copy(ROOT / "tests/cli/own_recipe.py", "mine.py")
    Path("my_conf/recipe").mkdir(parents=True)
    Path("my_conf/recipe/mine.yaml").write_text(
        "# @package _global_\n"
        "recipe: {_target_: mine.Own, mode: fine}\n"
        "model: {_target_: torch.nn.Linear, in_features: 2, out_features: 1}\n"
        "optim: {lr: 0.03}\n"
        "trainer: {max_steps: 40, device: cpu}\n"
    )
    return ["--config-dir", "my_conf", "recipe=mine"]


def built(*overrides):
    """The corpus and the task of a training command."""
    return build_for_training(config_of(list(overrides)))


def log_of(run, name):
    folder = Path(getattr(run, "run_dir", run))
    return [strict_json(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def failure_of(*arguments, **options):
    """The report and the manifest of a run that has to fail, in the folder `failed`."""
    with pytest.raises(harness.TrainingFailed) as caught:
        fit(*arguments, run_dir="failed", **options)
    folder = caught.value.postmortem
    return (folder / "report.md").read_text(), strict_json((folder / "bundle.json").read_text())


def summary_of(folder):
    return strict_json((Path(folder) / "summary.json").read_text())


def train(*overrides, folder="run", code=0, device="cpu"):
    """`harness train` in this process. Returns summary.json, if the run wrote one."""
    place = f"hydra.run.dir={folder}", f"trainer.device={device}"
    assert main(["train", *overrides, *place]) == code
    return summary_of(folder) if (Path(folder) / "summary.json").exists() else None
