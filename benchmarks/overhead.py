"""What the harness adds to a step, against itself unhealed, a bare loop and its peers.

The trainers run as threads that take turns, a few steps at a time, so that the machine's drift
meets all alike. They share a model's shape, its optimizer's settings and its batches.
"""

import contextlib
import copy
import io
import logging
import statistics
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.commands import an4, cifar
from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.reads import DeviceReads
from benchmarks.trainers import PEERS
from harness import nest
from harness.cli.build import build_for_training
from harness.cli.compose import plain, typed
from harness.cli.hydra_app import run_hydra
from harness.config import HealConfig, RunConfig
from harness.data.order import Order
from harness.data.samples import DatasetSamples, Samples
from harness.engine.step import Engine
from harness.numerics.optimizers import make_optimizer
from harness.recipe import FunctionTask, Task, total_loss
from harness.storage.run_folder import RunFolder
from harness.trainer.archive import Provenance
from harness.trainer.run import Run

BLOCK_STEPS = 50  # Each holds one snapshot. The first one warms up, and is not counted.
TURN_STEPS = 2
ON, OFF, BARE = "healing on", "healing off", "plain loop"
RIVALS = ("Lightning", "SpeechBrain", "arc-training")
BLOCKS = {"ctc_speech": 4, "vision": 4, "vision_multilabel": 4, "50M parameters": 2}


class Turns:
    """Lets one thread run at a time, and keeps each one's clock for its own turns."""

    def __init__(self, names: list[str]) -> None:
        self.queue = list(names)
        self.changed = threading.Condition()
        self.seconds: dict[str, list[float]] = {name: [] for name in names}  # From step to step.
        self.since = 0.0

    def wait(self, name: str) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.queue[0] == name)
        self.since = time.perf_counter()

    def step(self, name: str) -> None:
        self.seconds[name].append(time.perf_counter() - self.since)
        if len(self.seconds[name]) % TURN_STEPS == 0:
            self.leave(name, returning=True)
        self.wait(name)

    def leave(self, name: str, returning: bool = False) -> None:
        with self.changed:
            self.queue = self.queue[1:] + [name] * returning
            self.changed.notify_all()


@dataclass
class Subject:
    """One trainer's copy of a problem, in the shape that `trainers.PEERS` takes."""

    task: Task
    samples: Samples
    config: RunConfig
    on_step: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.task = copy.deepcopy(self.task)
        self.model, self.own_loss = self.task.model, self.task.loss
        self.optimizer = make_optimizer(self.config.optim, self.model, len(self.task.outputs()))
        self.steps, self.clip = self.config.trainer.max_steps or 0, self.config.clip.limit

    def loss(self, model: nn.Module, batch: Any) -> Any:
        self.on_step()
        return total_loss(self.own_loss(batch)).mean()

    def loader(self) -> Any:
        order = Order(self.samples, self.config.data.batch_size, 1, self.config.seed)
        draws = [order.layout(step)[0] for step in range(self.steps)]
        return torch.utils.data.DataLoader(
            _Plain(self.samples),
            batch_sampler=[[draw.sample for draw in batch] for batch in draws],
            collate_fn=self.samples.collate,
        )

    def scheduler(self) -> None:
        return None

    def harness(self, heal: bool, instrument: Callable[[Run], None] = lambda run: None) -> None:
        def loss(batch: Any) -> Any:
            if torch.is_grad_enabled():
                self.on_step()
            return self.own_loss(batch)

        self.task.loss = loss  # type: ignore[method-assign]
        config = replace(self.config, heal=HealConfig(enabled=heal))
        engine = Engine(self.task, self.optimizer, self.samples, config)
        with tempfile.TemporaryDirectory() as folder:
            run = Run(engine, None, config, RunFolder(Path(folder)), Provenance({}), quiet=True)
            instrument(run)
            if run.train(False).extra_steps:
                raise SystemExit(
                    "An alarm took extra steps, so these timings are not a healthy run's."
                )


@dataclass
class _Plain(torch.utils.data.Dataset[Any]):
    samples: Samples

    def __getitem__(self, index: int) -> Any:
        return self.samples.load(index, augment=True)


def problem(name: str) -> tuple[Task, Samples, RunConfig]:
    steps = (BLOCKS[name] + 1) * BLOCK_STEPS + 1
    overrides = [f"trainer.max_steps={steps}", "schedule=constant", "schedule.warmup_share=0"]
    overrides += {
        "ctc_speech": lambda: [f"data.train={an4()}", "optim.lr=1e-3"],
        "vision": lambda: ["recipe=vision", f"data.train={cifar()}", "optim.lr=3e-3"],
        "vision_multilabel": lambda: ["recipe=vision_multilabel", "optim.lr=3e-3"],
        "50M parameters": lambda: ["data.batch_size=64", "optim.lr=1e-5"],
    }[name]()
    found: list[Any] = []
    run_hydra(lambda config: found.append(plain(config)), [*overrides, "hydra.run.dir=."])
    config = typed(RunConfig, found[0])
    config.trainer.device = "cpu"
    if name != "50M parameters":
        corpus, task = build_for_training(config)
        for index in range(len(corpus.train)):  # As after the first epoch.
            corpus.train.load(index, augment=False)
        return task, corpus.train, config
    torch.manual_seed(0)
    layers = [layer for _ in range(12) for layer in (nn.Linear(2048, 2048), nn.LayerNorm(2048))]
    inputs = torch.randn(6400, 2048)
    data = DatasetSamples(list(zip(inputs, inputs[:, :10].argmax(1), strict=True)), None)
    model = nn.Sequential(*layers, nn.Linear(2048, 10))
    return (
        FunctionTask(model, lambda m, batch: F.cross_entropy(m(batch[0]), batch[1])),
        data,
        config,
    )


class Stopwatch:
    """Times parts of a run by wrapping them."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def wrap(self, owner: Any, method: str, account: str) -> None:
        inner = getattr(owner, method)

        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            try:
                return inner(*arguments, **options)
            finally:
                self.seconds[account] += time.perf_counter() - start  # type: ignore[assignment]

        setattr(owner, method, timed)

    def instrument(self, run: Run) -> None:
        engine, monitor = run.engine, run.loop.monitor
        self.run = run
        self.wrap(engine.feed, "batch", "data")
        for owner, method in (
            *((monitor, "observe"), (monitor, "examine"), (engine.state, "snapshot")),
            *(
                (run.snapshots, "add"),
                (engine.gauges, "weight_norms"),
                (engine.gauges, "variance_norms"),
            ),
        ):
            self.wrap(owner, method, "healing")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    logging.disable(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield


def job(name: str) -> Result:
    torch.set_num_threads(2)
    parts, watch = problem(name), Stopwatch()
    turns = Turns([ON, OFF, BARE, *(RIVALS if name in ("ctc_speech", "vision") else ())])
    accounts: list[Counter[str]] = []

    def take_part(trainer: str) -> None:
        def on_step() -> None:
            if trainer == ON:
                accounts.append(watch.seconds.copy())
            turns.step(trainer)

        turns.wait(trainer)
        try:
            subject: Any = Subject(*parts, on_step)
            if trainer in (ON, OFF):
                subject.harness(
                    trainer == ON, watch.instrument if trainer == ON else lambda run: None
                )
            else:
                PEERS[trainer](subject)
        finally:
            turns.leave(trainer)

    threads = [threading.Thread(target=take_part, args=(trainer,)) for trainer in turns.queue]
    with _silence():
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    starts = range(BLOCK_STEPS + 1, (BLOCKS[name] + 1) * BLOCK_STEPS, BLOCK_STEPS)
    blocks = {t: [sum(s[i : i + BLOCK_STEPS]) for i in starts] for t, s in turns.seconds.items()}
    spent, state = accounts[-1] - accounts[BLOCK_STEPS], watch.run.engine.state
    return {
        "blocks": blocks,
        "shares": {account: seconds / sum(blocks[ON]) for account, seconds in spent.items()},
        "reads": _reads(Subject(*parts)),
        "snapshots": nest.bytes_in(watch.run.snapshots.held) / nest.bytes_in(state.snapshot()),
        "save": _save_against_a_copy(watch.run),
    }


def _reads(subject: Subject) -> int:
    reads, counts = DeviceReads(), []
    subject.config = replace(subject.config, trainer=replace(subject.config.trainer, max_steps=4))
    subject.on_step = lambda: counts.append(reads.count)
    with reads.watching(subject.model):
        subject.harness(heal=True)
    return counts[3] - counts[2]


def _save_against_a_copy(run: Run) -> float:
    """The loop's wait for a checkpoint, as a multiple of the copy in memory that it includes."""
    with tempfile.TemporaryDirectory() as folder:
        run.archive.checkpoints.folder, start = Path(folder), time.perf_counter()
        state = run.engine.state.snapshot()
        copied = time.perf_counter()
        run.archive.save(state)
        waited = time.perf_counter()
        run.archive.checkpoints.wait()
    return (waited - start) / (copied - start)


def _ratio(blocks: dict[str, list[float]], other: str) -> str:
    if other not in blocks:
        return "-"
    ratios = [ours / theirs for ours, theirs in zip(blocks[ON], blocks[other], strict=True)]
    return f"{statistics.fmean(ratios):.3f} ± {statistics.stdev(ratios):.3f}"


def main() -> None:
    results = run_jobs("overhead", job, [(name,) for name in BLOCKS], timed=True)
    runs = [results[name,] for name in BLOCKS]
    rows: dict[str, Callable[[Result], object]] = {
        "Step, in ms": lambda run: round(1000 * statistics.fmean(run["blocks"][ON]) / BLOCK_STEPS),
        **{
            f"Against {other}": lambda run, other=other: _ratio(run["blocks"], other)
            for other in (OFF, BARE, *RIVALS)
        },
        "Detectors and snapshots, of the step": lambda run: f"{run['shares']['healing']:.1%}",
        "Waiting for data, of the step": lambda run: f"{run['shares']['data']:.1%}",
        "Device reads in a step": lambda run: run["reads"],
        "Snapshots, in training states": lambda run: f"{run['snapshots']:.1f}",
        "Wait for a checkpoint, in copies": lambda run: f"{run['save']:.1f}",
    }
    print_table(["", *BLOCKS], ([title, *map(cell, runs)] for title, cell in rows.items()))


if __name__ == "__main__":
    main()
