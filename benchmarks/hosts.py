"""What healing adds to a step of Lightning and of the Transformers Trainer."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.overhead import BLOCK_STEPS, WARM_UP_STEPS
from benchmarks.setups import SETUPS
from benchmarks.subjects import LARGE, Subject, problem
from benchmarks.trainers import HOSTS, Problem, silence
from benchmarks.turns import take_turns
from harness.cli.allocator import keep_freed_memory

SMALL = "Small CNN"
BLOCKS = {"ctc_speech": 5, "vision": 5, LARGE: 3, SMALL: 12}


def _small(steps: int, on_step: Callable[[], object]) -> Problem:
    setup = SETUPS["cnn"]

    def loss(model: Any, batch: Any) -> Any:
        on_step()
        return setup.loss(model, batch)

    return Problem(setup, *setup.start(0), loss, setup.data(), 0, steps, logs=True)


def job(name: str, host: str) -> Result:
    torch.set_num_threads(2)
    keep_freed_memory()  # For both alike.
    last = WARM_UP_STEPS + BLOCKS[name] * BLOCK_STEPS
    make: Any = partial(_small, last + 1)
    if name != SMALL:
        make = partial(Subject, *problem(name, last + 1))

    def train(healed: bool, on_step: Callable[[], object]) -> None:
        summary = HOSTS[host](make(on_step), healed)
        if summary and summary.extra_steps:
            raise RuntimeError("An alarm took extra steps, so this was not a healthy run.")

    with silence():
        seconds = take_turns({"healed": partial(train, True), "stock": partial(train, False)})
    starts = range(WARM_UP_STEPS + 1, last, BLOCK_STEPS)
    return {kind: [sum(s[i : i + BLOCK_STEPS]) for i in starts] for kind, s in seconds.items()}


def _cell(run: Result) -> str:
    ratios = [ours / theirs for ours, theirs in zip(run["healed"], run["stock"], strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    step_ms = 1000 * statistics.fmean(run["stock"]) / BLOCK_STEPS
    return f"{statistics.fmean(ratios):.3f} ± {error:.3f} of {step_ms:.0f} ms"


def main() -> None:
    results = run_jobs("hosts", job, [(n, host) for n in BLOCKS for host in HOSTS], timed=True)
    print_table(["", *HOSTS], ([n, *(_cell(results[n, host]) for host in HOSTS)] for n in BLOCKS))


if __name__ == "__main__":
    main()
