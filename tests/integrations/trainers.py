"""One problem under Lightning and under the Transformers Trainer, each stock or healed."""

import itertools
import json
import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, default_collate

from harness.integrations.lightning import Trainer as HealedLightning
from harness.integrations.transformers import Trainer as HealedTransformers
from harness.state.parts import weights_sha256
from tests.helpers import Blobs, loss_fn, make_model, unseen

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Module(pl.LightningModule):
    def __init__(self, model=None, loss=loss_fn, lr=1e-2):
        super().__init__()
        self.model, self.loss, self.lr = model or make_model(), loss, lr

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.model, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.98)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Gan(pl.LightningModule):
    """The backward passes with these numbers get a NaN."""

    def __init__(self, faults=()):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = nn.Linear(4, 8), nn.Linear(8, 1)
        self.automatic_optimization = False
        self.faults, self.passes = faults, unseen(itertools.count())

    def training_step(self, batch, batch_idx):
        real, noise = batch[0], torch.randn(len(batch[0]), 4, device=self.device)
        for name, optimizer in zip(("critic", "generator"), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            fake = self.critic(self.generator(noise))
            loss = F.softplus(-fake).mean()
            if name == "critic":
                loss = F.softplus(fake).mean() + F.softplus(-self.critic(real)).mean()
            loss = loss * (math.nan if next(self.passes()) in self.faults else 1)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(name, loss)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        both = [torch.optim.Adam(m.parameters(), 1e-2) for m in (self.critic, self.generator)]
        return both, [torch.optim.lr_scheduler.ExponentialLR(both[0], 0.99)]


class Wrapped(nn.Module):
    """A model as the Transformers Trainer calls it."""

    def __init__(self, model=None, loss=loss_fn):
        super().__init__()
        self.model, self.loss = model or make_model(), loss

    def forward(self, x, labels):
        return {"loss": self.loss(self.model, (x, labels))}


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics, step=step))

    def log_hyperparams(self, params):
        pass


def collate(items):
    return dict(zip(("x", "labels"), default_collate(items), strict=True))


def lightning_trainer(healed=True, **options):
    defaults = {"logger": Rows(), "enable_checkpointing": False, "log_every_n_steps": 1}
    return (HealedLightning if healed else pl.Trainer)(**QUIET | defaults | options)


def arguments(**options):
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 16,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return transformers.TrainingArguments(**defaults | options)


@dataclass
class Job:
    library: str
    loss: Any = loss_fn
    data: Any = field(default_factory=Blobs)
    model: Any = field(default_factory=make_model)
    lr: float = 1e-2
    steps: int = 70
    accumulate: int = 1
    batch_size: int = 16
    workers: int = 0
    bf16: bool = False
    clip: float = 1.0
    healed: bool = True
    callbacks: list = field(default_factory=list)
    save_every: int | None = None
    resume: str | None = None
    ranks: int = 1
    folder: str = ""
    options: dict = field(default_factory=dict)  # For the trainer itself.

    def run(self):
        self.folder = self.folder or tempfile.mkdtemp(dir=".")
        pl.seed_everything(0, verbose=False)
        getattr(self, f"_{self.library}")()
        return self

    @property
    def summary(self):
        return self.trainer.summary

    @property
    def sha(self):
        return weights_sha256(self.model)

    @property
    def rows(self):
        """What the library's own logger was given."""
        trainer = self.trainer
        return trainer.logger.rows if self.library == "lightning" else trainer.state.log_history

    @property
    def logged_losses(self):
        key = "loss_step" if self.library == "lightning" else "loss"
        return [row[key] for row in self.rows if key in row]

    @property
    def global_step(self):
        return (self.trainer if self.library == "lightning" else self.trainer.state).global_step

    @property
    def quarantined(self):
        lines = Path(self.summary.run_dir, "quarantine.jsonl").read_text().splitlines()
        return {json.loads(line)["id"] for line in lines}

    def checkpoint(self, step):
        name = f"step={step}.ckpt" if self.library == "lightning" else f"checkpoint-{step}"
        return f"{self.folder}/{name}"

    def accuracy(self):
        data = Blobs(seed=1)
        return float((self.model.eval()(data.x).argmax(1) == data.y).float().mean())

    def _lightning(self):
        callbacks = list(self.callbacks)
        if self.save_every:
            options = {"save_top_k": -1, "every_n_train_steps": self.save_every}
            callbacks.append(pl.callbacks.ModelCheckpoint(self.folder, "{step}", **options))
        self.trainer = lightning_trainer(
            self.healed,
            max_steps=self.steps,
            accumulate_grad_batches=self.accumulate,
            gradient_clip_val=self.clip or None,
            precision="bf16-mixed" if self.bf16 else None,
            callbacks=callbacks,
            enable_checkpointing=bool(self.save_every),
            devices=self.ranks,
            **self.options,
        )
        shuffle = hasattr(self.data, "__len__")
        loader = DataLoader(self.data, self.batch_size, shuffle, num_workers=self.workers)
        self.trainer.fit(Module(self.model, self.loss, self.lr), loader, ckpt_path=self.resume)

    def _transformers(self):
        saving = {"save_strategy": "steps", "save_steps": self.save_every}
        args = arguments(
            output_dir=self.folder,
            max_steps=self.steps,
            learning_rate=self.lr,
            gradient_accumulation_steps=self.accumulate,
            per_device_train_batch_size=self.batch_size,
            dataloader_num_workers=self.workers,
            bf16=self.bf16,
            max_grad_norm=self.clip,
            **{"ddp_backend": "gloo"} if self.ranks > 1 else {},
            **saving if self.save_every else {},
        )
        kind = HealedTransformers if self.healed else transformers.Trainer
        model = Wrapped(self.model, self.loss)
        self.trainer = kind(
            model, args, collate, self.data, callbacks=self.callbacks, **self.options
        )
        self.trainer.train(self.resume)


def callback(library, **hooks):
    """Each hook is given the library's step count. Their names are Lightning's."""
    if library == "lightning":
        methods = {
            name: lambda self, trainer, *args, hook=hook: hook(trainer.global_step)
            for name, hook in hooks.items()
        }
        return type("Hooks", (pl.Callback,), methods)()
    names = {
        "on_train_batch_end": "on_step_end",
        "on_before_optimizer_step": "on_pre_optimizer_step",
    }
    methods = {
        names[name]: lambda self, args, state, control, hook=hook, **_: hook(state.global_step)
        for name, hook in hooks.items()
    }
    return type("Hooks", (transformers.TrainerCallback,), methods)()


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


class Sentences:
    """Of different lengths. Some may have an `unknown` token, or targets that are all `ignored`."""

    def __init__(self, unknown=(), ignored=()):
        self.unknown, self.ignored = unknown, ignored

    def __len__(self):
        return 48

    def __getitem__(self, index):
        tokens = [1 + (index + place) % 19 for place in range(4 + index % 9)]
        tokens[1] += 100 * (index in self.unknown)
        labels = [-100] * len(tokens) if index in self.ignored else tokens
        return {"input_ids": tokens, "labels": labels}


def pad(items):
    def padded(key, value):
        rows = [torch.tensor(item[key]) for item in items]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    tokens = padded("input_ids", 0)
    batch = {"input_ids": tokens, "attention_mask": tokens > 0, "labels": padded("labels", -100)}
    return transformers.BatchEncoding(batch)
