"""Healthy runs that could fool a detector. Each must end with the weights of healing off."""

import contextlib
import io
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
from benchmarks import setups
from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.setups import SETUPS, cnn, digits, fashion, image_loss, speech_loss, speech_model
from harness.cli import main as harness_command

SMALL_RESNET = "model.widths=[16,32,32]"
RECIPES = {
    "ctc_speech recipe": ["trainer.max_steps=300"],
    "Conformer": ["model=conformer", "model.layers=2", "model.width=48", "trainer.max_steps=200"],
    "vision recipe": ["recipe=vision"],
    "vision recipe, SGD": ["recipe=vision", SMALL_RESNET, "optimizer=sgd", "trainer.max_epochs=5"],
    "vision_multilabel recipe": ["recipe=vision_multilabel"],
}


@dataclass
class Case:
    model: Callable[[], nn.Module] = cnn
    loss: Callable[[Any, Any], Tensor] = image_loss
    data: Callable[[], Any] = lambda: fashion("train")
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    lr: float = 3e-3
    options: dict[str, Any] = field(default_factory=dict)


def zeroed(*layers: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        model: Any = cnn()
        for layer in layers:
            nn.init.zeros_(model[layer].weight)
        return model

    return build


def with_clock(build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """A model that counts its steps in a buffer, so that the count rewinds with a replay."""

    def clocked() -> nn.Module:
        model = build()
        model.register_buffer("clock", torch.zeros((), dtype=torch.long))
        return model

    return clocked


def unfreezing(model: Any, batch: Any) -> Tensor:
    model.clock += 1
    for layer in list(model)[:-1]:
        layer.requires_grad_(bool(model.clock > 200))
    return image_loss(model, batch)


def sorted_by_length(model: Any, batch: Any) -> Tensor:
    """Short to long in every epoch, and summed, so that the loss saws up and down."""
    clips = sorted(digits("train"), key=lambda clip: len(clip[0]))
    first = 8 * int(model.clock) % len(clips)
    model.clock += 1
    padded = setups.pad_clips(clips[first : first + 8])
    return speech_loss(model, padded) * padded[3].float().mean()


def noisy_labels(share: float) -> Callable[[], Any]:
    def build() -> Any:
        data = fashion("train")
        wrong, labels = torch.rand(len(data)) < share, torch.randint(10, (len(data),))
        return [(x, labels[i] if wrong[i] else y) for i, (x, y) in enumerate(data)]

    return build


def regression() -> list[tuple[Tensor, Tensor]]:
    x = torch.randn(4000, 16)
    return list(zip(x, x[:, 0].sin() + x[:, 1] * x[:, 2] + 0.05 * torch.randn(4000), strict=True))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
    )


def gaussian_nll(model: nn.Module, batch: Any) -> Tensor:
    mean, log_std = model(batch[0]).unbind(1)
    return log_std + 0.5 * ((batch[1] - mean) / log_std.exp()) ** 2


def squared_error(scale: float) -> Callable[[Any, Any], Tensor]:
    return lambda model, batch: scale * F.mse_loss(model(batch[0])[:, 0], batch[1])


def speech(lr: float, **options: Any) -> Case:
    options |= {"collate_fn": setups.pad_clips, "batch_size": 8}
    return Case(speech_model, speech_loss, lambda: digits("train"), lr=lr, options=options)


def from_setup(name: str) -> Case:
    setup = SETUPS[name]
    if setup.speech:
        return speech(setup.lr, schedule=setup.schedule)
    optimizer: Any = torch.optim.AdamW
    if setup.sgd:
        optimizer = lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9)  # noqa: E731
    options = {"schedule": setup.schedule, "clip": setup.clip}
    return Case(setup.make_model, optimizer=optimizer, lr=setup.lr, options=options)


CASES = {setup.title: from_setup(name) for name, setup in SETUPS.items()} | {
    "zero-initialised head": Case(zeroed(-1)),
    "zero-initialised hidden layer": Case(zeroed(3)),
    "batch size 2": Case(lr=1e-3, options={"batch_size": 2, "max_steps": 1500}),
    "batch size 2, regression": Case(
        mlp, squared_error(1), regression, options={"batch_size": 2, "max_steps": 2000}
    ),
    "length-sorted batches": Case(with_clock(speech_model), sorted_by_length, lambda: range(3200)),
    "cyclic LR": Case(lr=1e-2, options={"schedule": lambda s: 1.02 - abs(s % 100 / 50 - 1)}),
    "warm restarts": Case(lr=6e-3, options={"schedule": lambda s: math.cos(s % 130 / 83) ** 2}),
    "unfreezing mid-run": Case(with_clock(cnn), unfreezing),
    "30% noisy labels": Case(data=noisy_labels(0.3)),
    "random labels": Case(data=noisy_labels(1.0)),
    "loss near zero": Case(data=lambda: fashion("train")[:256], options={"max_steps": 800}),
    "negative loss": Case(mlp, gaussian_nll, regression, options={"max_steps": 2000}),
    "loss of 1e6": Case(mlp, squared_error(1e6), regression, options={"max_steps": 1500}),
    "loss of 1e-6": Case(mlp, squared_error(1e-6), regression, options={"max_steps": 1500}),
    "long CTC plateau": speech(2e-4),
    "unnormalised pixels": Case(data=lambda: [(90 * x + 73, y) for x, y in fashion("t10k")]),
    "RMSprop": Case(optimizer=torch.optim.RMSprop, lr=1e-3),
    "adaptive clipping and averaging": Case(options={"clip": "adaptive", "average_decay": 0.99}),
    "accumulation": Case(options={"batch_size": 16, "accumulate": 4}),
    "5,000 steps": Case(options={"batch_size": 16, "max_steps": 5000}),
}


def _summary(name: str, heal: bool) -> Result:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if name in RECIPES:
            harness_command(
                ["train", *RECIPES[name], f"heal.enabled={heal}", f"hydra.run.dir={folder}"]
            )
            return json.loads(Path(folder, "summary.json").read_text())
        case = CASES[name]
        torch.manual_seed(0)
        model = case.model()
        options: dict[str, Any] = {"batch_size": 64, "max_steps": setups.STEPS} | case.options
        optimizer = case.optimizer(model.parameters(), case.lr)
        options |= {"run_dir": folder, "heal": heal, "device": "cpu"}
        return asdict(harness.fit(model, optimizer, case.loss, case.data(), **options))


def job(name: str) -> Result:
    on, off = _summary(name, True), _summary(name, False)
    return on | {"same": on["weights_sha256"] == off["weights_sha256"]}


def main() -> None:
    results = run_jobs("healthy", job, [(name,) for name in (*RECIPES, *CASES)])
    runs = results.values()
    print_table(
        ["Run", "Steps", "Same weights", "False alarms", "Extra steps"],
        (
            [name, run["steps"], run["same"], len(run["false_alarms"]), run["extra_steps"]]
            for (name,), run in results.items()
        ),
    )
    extra, steps = (sum(run[key] for run in runs) for key in ("extra_steps", "steps"))
    print(f"{sum(run['same'] for run in runs)} of {len(runs)} end with the same weights.")
    for (name,), run in results.items():
        for warning in run["warnings"]:
            print(f"{name}: {warning}")
    print(f"{extra} extra steps in {steps}: {extra / steps:.2%}.")


if __name__ == "__main__":
    main()
