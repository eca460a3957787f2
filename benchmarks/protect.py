"""`harness.protect` on the example programs: what it heals, and what it adds to a step."""

import io
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from inspect import signature
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import nn

import harness
from benchmarks.jobs import Job, Result, print_table, run_jobs
from benchmarks.setups import PatchTransformer, cnn
from benchmarks.turns import take_turns, with_error
from examples import char_lstm, char_transformer, gan

EXAMPLES: dict[str, Any] = {"Transformer": char_transformer, "LSTM": char_lstm, "GAN": gan}
SEEDS = range(8)
TIMED: dict[str, Callable[[], nn.Module]] = {"CNN": cnn, "Transformer": PatchTransformer}
STEP_MS = (20, 100)
BLOCK_STEPS, BLOCKS, WARM_UP_STEPS = 50, 10, 250  # From then on, old records are dropped.


@contextmanager
def unprotected(function: Callable[..., Any], *objects: Any, **options: Any) -> Iterator[Any]:
    """Takes the place of `harness.protect`, and leaves a plain loop."""
    step: Any = partial(function)
    step.steps = 0
    yield step


@contextmanager
def least(function: Callable[..., Any], model: nn.Module, *objects: Any, **options: Any) -> Any:
    """No healing: it only copies what a redo needs, and checks the loss and the gradients."""

    def step(*arguments: torch.Tensor) -> Any:
        kept = [tensor.clone() for tensor in (*arguments, *model.buffers())], torch.get_rng_state()
        loss = function(*arguments)
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        return kept, math.isfinite(loss.item() + norm.item())

    yield step


def train(name: str, times: int, protected: bool, seed: int) -> Result:
    example = EXAMPLES[name]
    lr = times * signature(example.main).parameters["lr"].default
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        mock.patch.object(harness, "protect", harness.protect if protected else unprotected),
    ):
        model = example.main(lr=lr, seed=seed, run_dir=folder)
        summary = json.loads(Path(folder, "summary.json").read_text()) if protected else {}
    weights = [tensor.double().sum().item() for tensor in model.state_dict().values()]
    loss = example.held_out_loss(model) if name != "GAN" else None
    return summary | {"loss": loss, "weights": weights}


def _batch_size_for(model: nn.Module, images: torch.Tensor, step_ms: int) -> int:
    """With which a plain step takes about that long on this machine."""
    optimizer, size = torch.optim.AdamW(model.parameters(), 1e-4), 16
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(10):
            optimizer.zero_grad()
            model(images[:size]).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        size = min(
            len(images), max(2, round(size * step_ms / (100 * (time.perf_counter() - start))))
        )
    return size


def time_steps(name: str, step_ms: int) -> Result:
    """The loops take turns in one process, on synthetic images."""
    torch.manual_seed(0)
    images, labels = torch.randn(4096, 1, 28, 28), torch.randint(10, (4096,))
    batch_size = _batch_size_for(TIMED[name](), images, step_ms)

    def loop(protect: Any, on_step: Callable[[], object]) -> None:
        model = TIMED[name]()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)

        def train_step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            return loss

        with (
            tempfile.TemporaryDirectory() as folder,
            protect(train_step, model, optimizer, scheduler, run_dir=folder, quiet=True) as step,
        ):
            for _ in range(WARM_UP_STEPS + BLOCKS * BLOCK_STEPS + 1):
                rows = torch.randint(len(images), (batch_size,))
                step(images[rows], labels[rows])
                on_step()

    loops = {"protected": harness.protect, "plain": unprotected, "least": least}
    seconds = take_turns({key: partial(loop, protect) for key, protect in loops.items()})
    starts = range(WARM_UP_STEPS, WARM_UP_STEPS + BLOCKS * BLOCK_STEPS, BLOCK_STEPS)
    blocks = {
        key: [sum(each[i : i + BLOCK_STEPS]) for i in starts] for key, each in seconds.items()
    }
    return blocks | {"batch_size": batch_size}


def job(kind: str, *arguments: Any) -> Result:
    return time_steps(*arguments) if kind == "time" else train(*arguments)


def _healing_row(results: dict[Job, Result], name: str) -> list[object]:
    def runs(times: int, protected: bool) -> list[Result]:
        return [results["train", name, times, protected, seed] for seed in SEEDS]

    tuned, healthy = runs(1, False), runs(1, True)
    same = sum(a["weights"] == b["weights"] for a, b in zip(tuned, healthy, strict=True))
    row = [name, f"{same}/{len(SEEDS)}", max(run["extra_steps"] for run in healthy)]
    if name == "GAN":
        return [*row, "-", "-", "-", "-"]
    healed = runs(100, True)
    gaps = [a["loss"] / b["loss"] - 1 for a, b in zip(healed, tuned, strict=True)]
    losses = (f"{fmean(run['loss'] for run in each):.3f}" for each in (tuned, healed))
    return [
        *row,
        *losses,
        ", ".join(f"{gap:+.1%}" for gap in gaps),
        max(r["extra_steps"] for r in healed),
    ]


def _timing_row(name: str, run: Result) -> list[object]:
    def ratio(loop: str) -> str:
        return with_error([own / plain for own, plain in zip(run[loop], run["plain"], strict=True)])

    step_ms = f"{1000 * fmean(run['plain']) / BLOCK_STEPS:.0f}"
    return [name, run["batch_size"], step_ms, ratio("protected"), ratio("least")]


def main() -> None:
    jobs: list[Job] = [("time", name, ms) for ms in STEP_MS for name in TIMED]
    jobs += [("train", n, 1, on, seed) for n in EXAMPLES for on in (False, True) for seed in SEEDS]
    jobs += [("train", name, 100, True, seed) for name in ("Transformer", "LSTM") for seed in SEEDS]
    results = run_jobs("protect", job, jobs, timed=True)
    header = [
        "Same weights",
        "Most extra steps",
        "Tuned loss",
        "At x100",
        "By seed",
        "Most extra steps",
    ]
    print_table(["", *header], (_healing_row(results, name) for name in EXAMPLES))
    rows = (_timing_row(name, results["time", name, ms]) for ms in STEP_MS for name in TIMED)
    print_table(
        ["", "Batch", "Plain step, in ms", "With `protect`", "Copies and checks alone"], rows
    )


if __name__ == "__main__":
    main()
