"""The operator calls and the waits of a healthy step, on the simulated device. Both are exact."""

import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import harness
from benchmarks.jobs import print_table
from benchmarks.trainers import silence
from harness.cli.build import build_for_training
from harness.cli.hydra_app import config_of
from harness.numerics.optimizers import make_optimizer
from tests.device import simulated

BATCH_SIZE = 4
# These steps come after the checks for mistakes, and between two snapshots.
STEPS, COUNTED = 81, slice(70, 80)


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()
        self.marks: list[tuple[Counter[str], int]] = []  # The totals so far, once in each step.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.nll_loss_forward.default:
            self.marks.append((self.names.copy(), simulated.sim.reads))
        self.names[str(op)] += 1
        return op(*args, **(kwargs or {}))


@dataclass
class Program:
    model: nn.Module

    def __post_init__(self) -> None:
        self.model.to("sim")
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-6, foreach=False)
        rows = STEPS * BATCH_SIZE
        self.data = TensorDataset(torch.randn(rows, 3, 33, 33), torch.randint(4, (rows,)))
        self.loader = DataLoader(self.data, BATCH_SIZE)


def loss_of(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def own_loop(program: Program, folder: str | None, has_a_scaler: bool = False) -> None:
    scaler = torch.amp.GradScaler("sim", init_scale=2.0, enabled=has_a_scaler)

    model, optimizer = program.model, program.optimizer

    def train_step(batch: list[Tensor]) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    block: AbstractContextManager[Any] = nullcontext(train_step)
    with harness.protect(train_step, run_dir=folder, quiet=True) if folder else block as step:
        for batch in program.loader:
            step([each.to("sim", non_blocking=True) for each in batch])


def with_a_scaler(program: Program, folder: str | None) -> None:
    program.optimizer = torch.optim.SGD(program.model.parameters(), 1e-6, fused=True)
    with mock.patch.object(simulated.sim, "has_float64", True):
        own_loop(program, folder, has_a_scaler=True)


def guarded(program: Program, folder: str | None) -> None:
    if folder is None:
        return own_loop(program, None)
    parts = program.model, program.optimizer, loss_of, program.loader
    with harness.Guard(*parts, clip=None, run_dir=folder, quiet=True) as guard:
        list(guard)


def fitted(program: Program, folder: str | None) -> None:
    if folder is None:
        return own_loop(program, None)
    parts = program.model, program.optimizer, loss_of, program.data
    options: dict[str, Any] = {"clip": None, "device": "sim", "workers": 0, "quiet": True}
    harness.fit(*parts, batch_size=BATCH_SIZE, max_epochs=1, run_dir=folder, **options)


def in_transformers(program: Program, folder: str | None) -> None:
    import transformers

    from harness.integrations.transformers import Trainer

    class Model(nn.Module):
        def __init__(self, model: nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
            return {"loss": loss_of(self.model, [images, labels])}

    rows = [dict(zip(("images", "labels"), row, strict=True)) for row in program.data]  # type: ignore[attr-defined]
    with (
        tempfile.TemporaryDirectory() as output,
        mock.patch.object(torch.accelerator, "empty_cache"),
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="sim:0"),
    ):
        args = transformers.TrainingArguments(
            output,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            save_strategy="no",
            max_grad_norm=0,
            logging_nan_inf_filter=False,
            dataloader_pin_memory=False,
            accelerator_config={"non_blocking": True},
        )
        vars(args)["_setup_devices"] = torch.device("sim:0")
        kind = Trainer if folder else transformers.Trainer
        kind(
            Model(program.model), args, train_dataset=rows, optimizers=(program.optimizer, None)
        ).train()


def in_lightning(program: Program, folder: str | None) -> None:
    import lightning.pytorch as pl

    from harness.integrations.lightning import Trainer

    class Module(pl.LightningModule):
        def __init__(self, model: nn.Module) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], index: int) -> Tensor:
            return loss_of(self.model, batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 1e-6, foreach=False)

    class Simulated(pl.accelerators.CPUAccelerator):
        def setup_device(self, device: torch.device) -> None:
            return

    strategy = pl.strategies.SingleDeviceStrategy("sim:0", Simulated())
    options: dict[str, Any] = {"strategy": strategy, "max_epochs": 1, "barebones": True}
    trainer = Trainer(run_dir=folder, **options) if folder else pl.Trainer(**options)
    trainer.fit(Module(program.model), program.loader)


WAYS: dict[str, Callable[[Program, str | None], None]] = {
    "`fit`": fitted,
    "`Guard`": guarded,
    "`protect`": own_loop,
    "`protect` with a `GradScaler`": with_a_scaler,
    "Lightning": in_lightning,
    "Transformers": in_transformers,
}


@dataclass
class Counts:
    """Of each counted step."""

    calls: list[Counter[str]]
    waits: list[int]

    @property
    def mean_calls(self) -> float:
        return statistics.fmean(each.total() for each in self.calls)


def count(way: str, model: nn.Module, is_healed: bool) -> Counts:
    program = Program(model)
    with tempfile.TemporaryDirectory() as folder, silence(), Calls() as calls:
        WAYS[way](program, folder if is_healed else None)
    pairs = list(pairwise(calls.marks))[COUNTED]
    return Counts([b[0] - a[0] for a, b in pairs], [b[1] - a[1] for a, b in pairs])


def muon_calls(recipe: str) -> int:
    config = config_of([f"recipe={recipe}"])
    assert config is not None
    task = build_for_training(config)[1]
    optimizer = make_optimizer(config.optim, task.model.to("sim"), len(task.outputs()))
    for param in task.model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    with Calls() as calls:
        optimizer.step()
    return calls.names.total()


def main() -> None:
    from torchvision.models import resnet50

    def row(way: str) -> list[object]:
        plain, ours = (count(way, resnet50(num_classes=4), on) for on in (False, True))
        added = ours.mean_calls - plain.mean_calls
        return [way, f"{plain.mean_calls:,.0f}", f"{added:.1f}", max(plain.waits), max(ours.waits)]

    simulated.register()
    header = ["ResNet-50", "The plain loop's calls", "Added", "Its waits", "With the harness"]
    print_table(header, map(row, WAYS))
    print_table(["", "Muon's calls"], ([r, muon_calls(r)] for r in ("ctc_speech", "vision")))


if __name__ == "__main__":
    main()
