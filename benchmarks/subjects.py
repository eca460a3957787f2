"""The problems on which steps are timed. Every trainer gets the same model and batches."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.commands import an4, cifar
from benchmarks.setups import cnn, fashion, image_loss
from harness.cli.build import build_for_training
from harness.cli.hydra_app import config_of
from harness.config import RunConfig
from harness.data.sampler import BatchSampler
from harness.data.samples import DatasetSamples, Draw, Samples, flatten
from harness.data.workers import default_count
from harness.distributed import DistContext
from harness.numerics.optimizers import make_optimizer
from harness.state.run_folder import RunFolder, RunInfo
from harness.tasks.recipe import FunctionTask, Task, total_loss
from harness.trainer.opening import module_and_source
from harness.trainer.run import Run

SMALL, LARGE = "Small CNN", "50M parameters"
CPU = torch.device("cpu")


class OwnDataset(TensorDataset):
    """A user's class may draw random numbers, so the harness loads its samples one by one."""


def problem(name: str, steps: int) -> tuple[Task, Samples, RunConfig]:
    """A default recipe or a user's model, at a constant rate that raises no alarm."""
    own = {
        "ctc_speech": lambda: [f"data.train={an4()}", "optim.lr=1e-3"],
        "vision": lambda: ["recipe=vision", f"data.train={cifar()}", "optim.lr=3e-3"],
        "vision_multilabel": lambda: ["recipe=vision_multilabel", "optim.lr=3e-3"],
        SMALL: lambda: ["data.batch_size=64", "optim.name=adamw", "optim.lr=1e-3"],
        LARGE: lambda: ["data.batch_size=64", "optim.name=adamw", "optim.lr=1e-5"],
    }[name]()
    common = ["schedule=constant", "schedule.warmup_share=0", "trainer.device=cpu"]
    config = config_of([f"trainer.max_steps={steps}", *common, *own])
    assert config is not None
    if name == SMALL:
        torch.manual_seed(0)
        tensors = map(torch.stack, zip(*fashion("train"), strict=True))
        return FunctionTask(cnn(), image_loss), DatasetSamples(OwnDataset(*tensors), None), config
    if name == LARGE:
        return *perceptron(width=2048, layers=12), config
    corpus, task = build_for_training(config)
    for index in range(len(corpus.train)):  # As after the first epoch.
        corpus.train.load(index, augment=False)
    return task, corpus.train, config


def perceptron(width: int, layers: int) -> tuple[Task, Samples]:
    """With synthetic data."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
    model, inputs = nn.Sequential(*blocks, nn.Linear(width, 10)), torch.randn(6400, width)
    task = FunctionTask(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    return task, DatasetSamples(list(zip(inputs, inputs[:, :10].argmax(1), strict=True)), None)


@dataclass
class Drawn:
    """A recipe's samples in the harness's order. The epoch of a draw affects a clip's length."""

    samples: Samples
    draws: list[Draw]

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, place: int) -> Any:
        return self.samples.load_in_epoch(*self.draws[place])


@dataclass
class Subject:
    """One trainer's copy of a problem, in the shape that `trainers.PEERS` takes."""

    task: Task
    samples: Samples
    config: RunConfig
    on_step: Callable[[], object] = lambda: None
    logs: bool = True

    def __post_init__(self) -> None:
        self.task = copy.deepcopy(self.task)
        self.model, self.own_loss = self.task.model, self.task.loss
        self.optimizer = make_optimizer(self.config.optim, self.model, len(self.task.outputs()))
        self.steps, self.clip = self.config.trainer.max_steps or 0, self.config.clip.limit

    def loss(self, model: nn.Module, batch: Any) -> Any:
        self.on_step()
        loss = total_loss(self.own_loss(batch))
        return loss.mean() if loss.ndim else loss

    def loader(self, device: torch.device = CPU) -> Any:
        order = BatchSampler(self.samples, self.config.data.batch_size, 1, self.config.seed)
        steps = [order.layout(step)[0] for step in range(self.steps)]
        if isinstance(self.samples, DatasetSamples):  # A user's loader would index it directly.
            data, batches = self.samples.dataset, [[d.sample for d in draws] for draws in steps]
        else:
            data, places = Drawn(self.samples, flatten(steps)), itertools.count()
            batches = [[next(places) for _ in draws] for draws in steps]
        return torch.utils.data.DataLoader(
            data,
            batch_sampler=batches,
            collate_fn=self.samples.collate,
            num_workers=default_count(device),
            pin_memory=device.type == "cuda",
        )

    def scheduler(self) -> None:
        return None

    @contextmanager
    def run(self) -> Iterator[Run]:
        """The harness, ready to train."""

        def loss(batch: Any) -> Any:
            if torch.is_grad_enabled():
                self.on_step()
            return self.own_loss(batch)

        self.task.loss = loss  # type: ignore[method-assign]
        config, dist = self.config, DistContext()
        module, source = module_and_source(self.task, self.optimizer, self.samples, config, dist)
        with tempfile.TemporaryDirectory() as folder:
            run = Run(module, source, config, RunFolder(Path(folder)), RunInfo("fit", {}), dist)
            yield run
        if run.finalizer.summary.extra_steps:
            raise RuntimeError("An alarm took extra steps, so this was not a healthy run.")
