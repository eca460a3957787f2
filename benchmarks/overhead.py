"""A step of the harness, against a bare loop's and its peers' with the same model and batches."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import harness
from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.subjects import LARGE, Subject, problem
from benchmarks.trainers import LIBRARIES, PEERS, silence
from benchmarks.turns import OnStep, take_turns, timed_seconds, with_error
from harness.devices.allocator import keep_freed_memory

ROUNDS = range(3)  # Each is a new process: where its tensors happen to lie affects a trainer.
TIMED_STEPS = 150
# By step 70 the first checks for mistakes are over. By 155, snapshots reuse older ones' memory.
WARM_UP_STEPS = {"ctc_speech": 70, "vision": 70, LARGE: 155}
OURS, BARE = "harness", "plain loop"
RIVALS = ("Lightning", "SpeechBrain", "arc-training")


def as_a_recipe(subject: Subject) -> None:
    with subject.run() as run:
        run.train(resume=False)


def with_fit(subject: Subject) -> None:
    data: Any = subject.samples
    with tempfile.TemporaryDirectory() as folder:
        summary = harness.fit(
            *(subject.model, subject.optimizer, subject.loss, data.dataset),
            batch_size=subject.config.data.batch_size,
            max_steps=subject.steps,
            clip=subject.clip,
            run_dir=folder,
            device="cpu",
        )
    if summary.extra_steps:
        raise RuntimeError("An alarm took extra steps, so this was not a healthy run.")


def trainers_for(name: str) -> dict[str, Callable[[Any], object]]:
    healed = {f"healed {name}": partial(train, healed=True) for name, train in LIBRARIES.items()}
    own = {OURS: with_fit if name == LARGE else as_a_recipe}
    peers = {peer: PEERS[peer] for peer in (BARE, *(() if name == LARGE else RIVALS))}
    return own | peers | LIBRARIES | healed


def job(name: str, round: int) -> Result:
    torch.set_num_threads(2)
    keep_freed_memory()  # For all the trainers alike.
    parts = problem(name, WARM_UP_STEPS[name] + TIMED_STEPS + 1)

    def train(trainer: Callable[[Any], object], on_step: OnStep) -> None:
        if getattr(trainer(Subject(*parts, on_step)), "extra_steps", 0):
            raise RuntimeError("An alarm took extra steps, so this was not a healthy run.")

    with silence():
        trainers = {key: partial(train, each) for key, each in trainers_for(name).items()}
        seconds = take_turns(trainers, seed=round)
        probes = _probe(Subject(*parts))
    return {"seconds_of": timed_seconds(seconds, WARM_UP_STEPS[name], TIMED_STEPS)} | probes


def _probe(subject: Subject) -> Result:
    """The wait for a checkpoint, against the copy in it."""
    waits = []
    subject.config = replace(subject.config, trainer=replace(subject.config.trainer, max_steps=4))
    with subject.run() as run:
        run.train(resume=False)
        for _ in range(3):
            start = time.perf_counter()
            state = run.module.state.snapshot()
            copied = time.perf_counter()
            run.checkpointer.save(state)
            waits.append((time.perf_counter() - start) / (copied - start))
            run.checkpointer.store.wait()
    return {"save": statistics.median(waits)}


def _column(name: str, rounds: list[Result]) -> dict[str, object]:
    seconds = [each["seconds_of"] for each in rounds]
    step_ms = 1000 * statistics.fmean(each[BARE] for each in seconds) / TIMED_STEPS
    column: dict[str, object] = {"The plain loop's step, in ms": f"{step_ms:.3g}"}
    for other in (BARE, *RIVALS):
        ratios = [each[OURS] / each[other] for each in seconds if other in each]
        column[f"Against {other}"] = with_error(ratios) if ratios else "-"
    for other in LIBRARIES:
        ratios = [each[f"healed {other}"] / each[other] for each in seconds]
        column[f"Inside {other}, against the stock trainer"] = with_error(ratios)
    wait = statistics.median(each["save"] for each in rounds)
    return column | {
        "Wait for a checkpoint, in copies of the state": f"{wait:.1f}",
    }


def main() -> None:
    jobs = [(name, round) for round in ROUNDS for name in WARM_UP_STEPS]
    results = run_jobs("overhead", job, jobs, timed=True)
    columns = [_column(name, [results[name, round] for round in ROUNDS]) for name in WARM_UP_STEPS]
    print_table(["", *WARM_UP_STEPS], ([row, *(c[row] for c in columns)] for row in columns[0]))


if __name__ == "__main__":
    main()
