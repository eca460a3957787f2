"""What the harness adds to a step, against itself unhealed, a bare loop and its peers."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.reads import DeviceReads
from benchmarks.subjects import LARGE, Subject, problem
from benchmarks.trainers import PEERS, silence
from benchmarks.turns import take_turns
from harness.cli.allocator import keep_freed_memory
from harness.trainer.run import Run

BLOCK_STEPS = 50  # Each holds one snapshot.
WARM_UP_STEPS = 100  # From then on, a snapshot takes the place of an older one.
BLOCKS = {"ctc_speech": 6, "vision": 6, "vision_multilabel": 4, LARGE: 3}
ON, OFF, BARE = "healing on", "healing off", "plain loop"
RIVALS = ("Lightning", "SpeechBrain", "arc-training")


class Stopwatch:
    """Times parts of a run by wrapping them."""

    def __init__(self) -> None:
        self.seconds: Any = Counter()
        self.laps: list[Any] = []  # The totals at each step.

    def attach(self, run: Run) -> None:
        self._wrap("data", run.source, "load")
        self._wrap("healing", run.healer.monitor, "observe", "check_state")
        self._wrap("healing", run.module.savepoint, "take")
        self._wrap("healing", run.module.stats, "weight_norms", "variance_norms")
        self._wrap("healing", run.healer, "snapshot")
        self._wrap("logging", run.loop.reporter, "observe")

    def _wrap(self, account: str, owner: Any, *methods: str) -> None:
        def timed(inner: Any, *arguments: Any, **options: Any) -> Any:
            before, start = self.seconds.total(), time.perf_counter()
            result = inner(*arguments, **options)
            nested = self.seconds.total() - before
            self.seconds[account] += time.perf_counter() - start - nested
            return result

        for method in methods:
            setattr(owner, method, partial(timed, getattr(owner, method)))


def job(name: str) -> Result:
    torch.set_num_threads(2)
    keep_freed_memory()  # For all the trainers alike.
    last = WARM_UP_STEPS + BLOCKS[name] * BLOCK_STEPS
    parts, watch = problem(name, last + 1), Stopwatch()

    def healed(on_step: Callable[[], object]) -> None:
        def lap() -> None:
            watch.laps.append(watch.seconds.copy())
            on_step()

        with Subject(*parts, lap).run(heal=True) as run:
            watch.attach(run)
            run.train(resume=False)

    def unhealed(on_step: Callable[[], object]) -> None:
        with Subject(*parts, on_step).run(heal=False) as run:
            run.train(resume=False)

    def peer(trainer: Any, on_step: Callable[[], object]) -> None:
        trainer(Subject(*parts, on_step))

    peers = BARE, *(RIVALS if name in ("ctc_speech", "vision") else ())
    with silence():
        seconds = take_turns(
            {ON: healed, OFF: unhealed} | {p: partial(peer, PEERS[p]) for p in peers}
        )
        probes = _probe(Subject(*parts))
    starts = range(WARM_UP_STEPS + 1, last, BLOCK_STEPS)
    blocks = {t: [sum(s[i : i + BLOCK_STEPS]) for i in starts] for t, s in seconds.items()}
    spent = watch.laps[last] - watch.laps[WARM_UP_STEPS]
    shares = {account: spent[account] / sum(blocks[ON]) for account in spent}
    return {"blocks": blocks, "shares": shares} | probes


def _probe(subject: Subject) -> Result:
    """The device reads of a step, and the wait for a checkpoint against the copy in it."""
    reads, counts, waits = DeviceReads(), [], []
    subject.config = replace(subject.config, trainer=replace(subject.config.trainer, max_steps=4))
    subject.on_step = lambda: counts.append(reads.count)
    with subject.run(heal=True) as run:
        with reads.watching(subject.model):
            run.train(resume=False)
        for _ in range(3):
            start = time.perf_counter()
            state = run.module.state.snapshot()
            copied = time.perf_counter()
            run.checkpointer.save(state)
            waits.append((time.perf_counter() - start) / (copied - start))
            run.checkpointer.store.wait()
    return {"reads": counts[3] - counts[2], "save": statistics.median(waits)}


def _ratio(other: str, run: Result) -> str:
    blocks = run["blocks"]
    if other not in blocks:
        return "-"
    ratios = [ours / theirs for ours, theirs in zip(blocks[ON], blocks[other], strict=True)]
    return f"{statistics.fmean(ratios):.3f} ± {statistics.stdev(ratios):.3f}"


def main() -> None:
    results = run_jobs("overhead", job, [(name,) for name in BLOCKS], timed=True)
    runs = [results[name,] for name in BLOCKS]
    rows: dict[str, Callable[[Result], object]] = {
        "Step, in ms": lambda run: round(1000 * statistics.fmean(run["blocks"][ON]) / BLOCK_STEPS),
        **{f"Against {other}": partial(_ratio, other) for other in (OFF, BARE, *RIVALS)},
        "Detectors and snapshots, of the step": lambda run: f"{run['shares']['healing']:.1%}",
        "Logging, of the step": lambda run: f"{run['shares']['logging']:.1%}",
        "Waiting for data, of the step": lambda run: f"{run['shares']['data']:.1%}",
        "Device reads in a step": lambda run: run["reads"],
        "Wait for a checkpoint, in copies": lambda run: f"{run['save']:.1f}",
    }
    print_table(["", *BLOCKS], ([title, *map(cell, runs)] for title, cell in rows.items()))


if __name__ == "__main__":
    main()
