"""`harness.protect` on the example programs, at their tuned LR and at 100 times that."""

import io
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from inspect import signature
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import harness
from benchmarks.jobs import Job, Result, print_table, run_jobs
from examples import char_lstm, char_transformer, gan

EXAMPLES: dict[str, Any] = {"Transformer": char_transformer, "LSTM": char_lstm, "GAN": gan}
SEEDS = range(8)


@contextmanager
def unprotected(function: Callable[..., Any], *objects: Any, **options: Any) -> Iterator[Any]:
    """Takes the place of `harness.protect`, and leaves a plain loop."""
    step: Any = partial(function)
    step.steps = 0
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


def _healing_row(results: dict[Job, Result], name: str) -> list[object]:
    def runs(times: int, protected: bool) -> list[Result]:
        return [results[name, times, protected, seed] for seed in SEEDS]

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


def main() -> None:
    jobs: list[Job] = [(n, 1, on, seed) for n in EXAMPLES for on in (False, True) for seed in SEEDS]
    jobs += [(name, 100, True, seed) for name in ("Transformer", "LSTM") for seed in SEEDS]
    results = run_jobs("protect", train, jobs)
    header = [
        "Same weights",
        "Most extra steps",
        "Tuned loss",
        "At x100",
        "By seed",
        "Most extra steps",
    ]
    print_table(["", *header], (_healing_row(results, name) for name in EXAMPLES))


if __name__ == "__main__":
    main()
