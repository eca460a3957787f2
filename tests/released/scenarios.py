"""What the release and today's code both do: write_v1.py runs this, and so do the tests.

It uses the public interface only and shares no code with the other tests, because the stored runs
fit these very models, data and commands. Each function works in the current folder.
"""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import harness
from harness.cli import main

V1 = Path(__file__).absolute().parent / "v1"

IMAGES = ["model.widths=[4,8]", "model.depths=[0,1]", "recipe.images.size=12"]
TINY = {
    recipe: [f"recipe={recipe}", *model, "data.batch_size=16", "trainer.device=cpu"]
    for recipe, model in {
        "ctc_speech": ["model.width=8", "model.layers=1", "model.channels=4"],
        "vision": IMAGES,
        "vision_multilabel": IMAGES,
    }.items()
}
# Each finished run lies in a folder with its recipe's name.
FINISHED = {
    "ctc_speech": [*TINY["ctc_speech"], "optim.lr=3e-2"],
    "vision": [*TINY["vision"], "trainer.average_decay=0.8"],
    "vision_multilabel": [*TINY["vision_multilabel"], "data.train=photos/labels.csv"],
}
# At the vision recipes' own LR, a rounding error grows within 20 steps to 1% of the loss, which is
# nearly what a real change makes. At a tenth of that LR it stays small.
CALM = ["optim.lr=2e-3", "data.batch_size=64"]
CURVES = {recipe: TINY[recipe] + (CALM if "vision" in recipe else []) for recipe in TINY}
SWEEP = [
    *("--multirun", *TINY["vision"], "optimizer=sgd", "optim.lr=0.03,0.1", "trainer.max_steps=30"),
    *("hydra.sweep.dir=sweep", "resume=auto"),
]


def run(*arguments, code=0):
    assert main(list(arguments)) == code


def copy(name):
    return Path(shutil.copytree(V1 / name, name))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_log(folder, name):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def pick(row, *keys):
    return {key: row[key] for key in keys}


def outcome(folder):
    """How a run went, without its timings, paths, checksums and wording."""
    summary, rows = read_json(Path(folder, "summary.json")), read_log(folder, "metrics")
    return {
        **pick(summary, "status", "steps", "extra_steps", "lr_scale", "lr", "metrics", "best"),
        "train": [
            pick(row, "step", "tick", "loss", "lr", "grad_norm")
            for row in rows
            if row["split"] == "train"
        ],
        "valid": [pick(row, "step", "loss") for row in rows if row["split"] == "valid"],
        "incidents": [
            pick(row, "step", "cause") | {"rolled_back_to": row["evidence"].get("rolled_back_to")}
            for row in read_log(folder, "incidents")
        ],
        "quarantine": [pick(row, "id", "step") for row in read_log(folder, "quarantine")],
        "false_alarms": [alarm["step"] for alarm in summary["false_alarms"]],
    }


def write_photos():
    """A user's own data: a table of 40 images, and a row that names no file."""
    Path("photos").mkdir()
    rng, rows = random.Random(0), ["path,labels", ",red"]
    for number in range(40):
        lit = [bool((number % 7 + 1) & bit) for bit in (1, 2, 4)]
        pixels = bytes(int(100 * rng.random()) + 120 * on for _ in range(12 * 12) for on in lit)
        Image.frombytes("RGB", (12, 12), pixels).save(f"photos/{number}.png")
        labels = [name for name, on in zip(("red", "green", "blue"), lit, strict=True) if on]
        rows.append(f"{number}.png,{';'.join(labels)}")
    Path("photos/labels.csv").write_text("\n".join(rows) + "\n")


def write_input(recipe):
    """A file for `harness predict`, and the same as a tensor for the exported model."""
    if recipe == "ctc_speech":
        seconds = np.arange(4000) / 16000
        noise = np.random.RandomState(0).normal(0, 0.02, len(seconds))
        soundfile.write("input.wav", 0.3 * np.sin(2e4 * seconds**2) + noise, 16000)
        return "input.wav", torch.from_numpy(soundfile.read("input.wav", dtype="float32")[0])
    pixels = np.full((12, 12, 3), 40, np.uint8)
    pixels[3:9, 2:10] = 220, 60, 30
    Image.fromarray(pixels).save("input.png")
    return "input.png", torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        # The step number, for faults that come at one step. A rollback restores a buffer.
        self.register_buffer("step", torch.tensor(-1))

    def forward(self, inputs):
        if self.training:
            self.step += 1
            inputs = inputs + 0.2 * torch.rand_like(inputs)
        return self.layers(inputs)


def new_model(seed=0):
    torch.manual_seed(seed)
    return Net()


def points(count, seed):
    """Samples of three classes, each as its input, its label and its index."""
    rng, centres = np.random.RandomState(seed), 2 * np.eye(4)
    return [(np.float32(rng.randn(4) + centres[i % 3]), i % 3, i) for i in range(count)]


def plain_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def troubled_loss(model, batch):
    """A NaN gradient for some samples at step 12, and a loss spike that passes by itself."""
    losses = plain_loss(model, batch)
    if model.training and model.step == 12:
        losses = losses + 0 * (losses * (batch[2] % 16 != 0)).sqrt()
    return losses + 5 * (model.training and 40 <= model.step < 44)


def broken_loss(model, batch):
    """The logarithm of a negative number, from step 5 on."""
    return plain_loss(model, batch) + 0 * (4.5 - model.step).log()


def fit(model, **options):
    data = points(160, seed=0)
    data[7][0][2] = np.nan
    return harness.fit(
        model,
        torch.optim.AdamW(model.parameters(), 1e-2),
        troubled_loss,
        data,
        valid=points(60, seed=1),
        metrics_fn=lambda model, batch: {"accuracy": model(batch[0]).argmax(1) == batch[1]},
        batch_size=16,
        max_steps=150,
        schedule="cosine",
        clip="adaptive",
        average_decay=0.95,
        validate_every_steps=50,
        device="cpu",
        quiet=True,
        run_dir="fit",
        **options,
    )


def resume():
    run("train", f"resume={copy('interrupted')}")
    return outcome("interrupted")


def resume_into_a_rollback():
    """A weight turns NaN a few steps after the resume, before any snapshot can be trusted."""
    drill = "drill.faults=[nan_weight,nan_sample]", "drill.at=0.82"
    run("train", f"resume={copy('interrupted')}", *drill)
    return outcome("interrupted")


def resume_fit(model):
    copy("fit")
    fit(model, resume=True)
    suspects = [pick(row, "id", "score") for row in read_table("fit/suspects.csv")[:5]]
    return outcome("fit") | {
        "suspects": [row | {"score": float(row["score"])} for row in suspects],
        "last_layer": model.layers[-1].weight.tolist(),
    }


def extend(recipe):
    write_photos()
    moved = [argument for argument in FINISHED[recipe] if argument.startswith("data.train=")]
    run("train", f"resume={copy(recipe)}", "trainer.max_steps=30", *moved)
    return outcome(recipe)


def start_from(recipe, *overrides):
    write_photos()
    options = f"init_from={copy(recipe)}", "trainer.max_steps=2", "trainer.log_every_steps=1"
    run("train", *FINISHED[recipe], *options, *overrides, "hydra.run.dir=next")
    return outcome("next")


def predict(recipe):
    file, _ = write_input(recipe)
    run("predict", str(copy(recipe)), file, "--log-probs", "out", "--device", "cpu")
    index = read_json("out/index.json")
    log_probs = np.load(Path("out", index["files"][file]))
    return {"outputs": index["outputs"], "log_probs": log_probs.tolist()}


def continue_sweep():
    copy("sweep")
    run("train", *SWEEP)
    return [outcome(f"sweep/{job}") for job in (0, 1)]


def loss_curve(recipe, *overrides):
    options = "trainer.max_steps=20", "trainer.log_every_steps=1", "hydra.run.dir=curve"
    run("train", *CURVES[recipe], *options, *overrides)
    ended = outcome("curve")
    return {"train": [row["loss"] for row in ended["train"]], "valid": ended["metrics"]["loss"]}
