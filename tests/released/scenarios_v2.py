"""What the release 74daf89 and today's code both do: write_v2.py runs this, and so do the tests.

As in scenarios.py, it uses the public interface only, and each function works in the current
folder. The programs pass no `clip`, so their stored runs were clipped by that release's default.
"""

import math
import shutil
from pathlib import Path

import lightning.pytorch as pl
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, default_collate

import harness
from harness.integrations.lightning import Trainer as LightningTrainer
from harness.integrations.transformers import Trainer as TransformersTrainer
from tests.released.scenarios import (
    CURVES,
    new_model,
    outcome,
    pick,
    plain_loss,
    points,
    read_log,
    run,
)

V2 = Path(__file__).absolute().parent / "v2"

FAULTS = "drill.faults=[nan_sample,nan_gradient]", "drill.at=0.2", "drill.share=0.02"
LENGTH = "trainer.max_steps=30", "trainer.validate_every_steps=10"
# Each interrupted run lies in a folder with its recipe's name.
COMMANDS = {recipe: [*CURVES[recipe], *FAULTS, *LENGTH] for recipe in CURVES}
SHARDED = [*CURVES["vision"], "data.batch_size=32", "trainer.shard=true", "trainer.max_steps=10"]
OWN_MODEL = [*CURVES["vision"], "model._target_=tests.released.scenarios_v2.Pixels"]
STOP_AT = 45  # The step at which the programs are interrupted, or their trainers save.


def copy(name):
    return Path(shutil.copytree(V2 / name, name))


class Pixels(nn.Sequential):
    """It stands in for the default image model, and does not take that one's `activation`."""

    def __init__(self, num_classes, widths, depths):
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))


def steep_loss(model, batch):
    """Its gradients exceed a norm of 1 in every step."""
    return 20 * plain_loss(model, batch).mean()


def spoilt_points():
    data = points(160, seed=0)
    data[7][0][2] = math.nan
    return data


def ending(model, summary):
    """What a program ends with."""
    return {
        **pick(vars(summary), "status", "steps", "incidents", "quarantined"),
        "quarantine": [pick(row, "id", "step") for row in read_log(summary.run_dir, "quarantine")],
        "last_layer": model.layers[-1].weight.tolist(),
    }


def resume_recipe(recipe):
    run("train", f"resume={copy(recipe)}")
    return outcome(recipe)


def extend(name, *overrides):
    run("train", f"resume={copy(name)}", "trainer.max_steps=35", *overrides)
    return outcome(name)


def fit(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    options = {"batch_size": 16, "max_steps": 60, "device": "cpu", "resume": "auto"} | options
    summary = harness.fit(model, optimizer, steep_loss, spoilt_points(), run_dir="fit", **options)
    return ending(model, summary)


def protect(model, stop_at=None):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.5)
    batches = list(DataLoader(spoilt_points(), 16))

    def train_step(inputs, labels):
        optimizer.zero_grad()
        loss = plain_loss(model, (inputs, labels)).mean()
        loss.backward()
        optimizer.step()
        return loss

    options = {"run_dir": "protect", "resume": "auto", "heal": {"snapshot_every_steps": 10}}
    with harness.protect(train_step, model, optimizer, scheduler, **options) as step:
        for number in range(step.steps, 60):
            if number == stop_at:
                raise KeyboardInterrupt
            step(*batches[number % len(batches)][:2])
            scheduler.step()
    return ending(model, step.summary)


def guard(model, stop_at=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = DataLoader(spoilt_points(), 16, shuffle=True)
    options = {"run_dir": "guard", "resume": "auto", "heal": {"snapshot_every_steps": 7}}
    with harness.Guard(model, optimizer, steep_loss, loader, **options) as guard:
        for _epoch in range(getattr(guard, "epoch", 0), 6):  # The release had no `epoch`.
            for _loss in guard:
                if guard.steps == stop_at:
                    raise KeyboardInterrupt
            scheduler.step()
    return ending(model, guard.summary)


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return plain_loss(self.model, batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def lightning(model, epochs=6, checkpoint=None):
    trainer = LightningTrainer(
        run_dir="lightning/run",
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(model), DataLoader(spoilt_points(), 16), ckpt_path=checkpoint)
    trainer.save_checkpoint("lightning/last.ckpt")
    return ending(model, trainer.summary)


class Scored(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, labels):
        return {"loss": plain_loss(self.model, (inputs, labels)).mean()}


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def transformers_trainer(model, stop_at=None, checkpoint=None):
    def collate(items):
        return dict(zip(("inputs", "labels"), default_collate(items), strict=False))

    arguments = transformers.TrainingArguments(
        "transformers",
        max_steps=60,
        learning_rate=1e-2,
        per_device_train_batch_size=16,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    options = {"callbacks": [Stop(stop_at)], "run_dir": "transformers/run"}
    trainer = TransformersTrainer(Scored(model), arguments, collate, spoilt_points(), **options)
    trainer.train(checkpoint)
    return ending(model, trainer.summary)


def resume_program(name):
    """From other weights than the run began with."""
    copy(name)
    model = new_model(seed=1)
    if name == "lightning":
        return lightning(model, checkpoint="lightning/last.ckpt")
    if name == "transformers":
        return transformers_trainer(model, checkpoint=f"transformers/checkpoint-{STOP_AT}")
    return {"fit": fit, "protect": protect, "guard": guard}[name](model)


PROGRAMS = ["fit", "protect", "guard", "lightning", "transformers"]
