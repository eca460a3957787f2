"""What each way in adds to a step of 10 or 20 ms, against the plain loop or the stock trainer."""

import atexit
import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn

import harness
from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.overhead import with_fit
from benchmarks.subjects import SMALL, Subject, problem
from benchmarks.trainers import LIBRARIES, plain, silence
from benchmarks.turns import OnStep, take_turns, with_error
from harness.devices.allocator import keep_freed_memory

STEP_MS = (10, 20)
WARM_UP_STEPS = 250  # From then on, old records are dropped.
BLOCK_STEPS, BLOCKS = 50, 15  # Each block holds one snapshot.


@contextmanager
def least(function: Callable[..., Any], model: nn.Module, **options: Any) -> Iterator[Any]:
    """No healing: it only copies what a redo needs, and checks the loss and the gradients."""

    def step(batch: list[torch.Tensor]) -> Any:
        kept = [tensor.clone() for tensor in (*batch, *model.buffers())], torch.get_rng_state()
        loss = function(batch)
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        return kept, math.isfinite(loss.item() + norm.item())

    yield step


def own_loop(subject: Subject, protect: Any) -> None:
    model, optimizer, loss_of, clip = (
        subject.model,
        subject.optimizer,
        subject.own_loss,
        subject.clip,
    )

    def train_step(batch: Any) -> Any:
        optimizer.zero_grad()
        loss: Any = loss_of(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        return loss

    with (
        tempfile.TemporaryDirectory() as folder,
        protect(train_step, model, run_dir=folder, quiet=True) as step,
    ):
        for batch in subject.loader():
            step(batch)
            subject.on_step()


def guarded(subject: Subject) -> None:
    parts = subject.model, subject.optimizer, subject.loss, subject.loader()
    with (
        tempfile.TemporaryDirectory() as folder,
        harness.Guard(*parts, clip=subject.clip, run_dir=folder, quiet=True) as guard,
    ):
        list(guard)


# Ours, and what it is compared with.
WAYS: dict[str, tuple[Any, Any]] = {
    "`fit`": (with_fit, plain),
    "`Guard`": (guarded, plain),
    "`protect`": (partial(own_loop, protect=harness.protect), plain),
    **{name: (partial(train, healed=True), train) for name, train in LIBRARIES.items()},
    "Copies and checks alone": (partial(own_loop, protect=least), plain),
}


def batch_size_for(trainer: Callable[[Subject], object], step_ms: int) -> int:
    """With which that trainer's step takes about that long on this machine."""
    parts, size = problem(SMALL, 40), 64
    for _ in range(5):
        times: list[float] = []
        parts[2].data.batch_size = size
        trainer(Subject(*parts, partial(lambda own: own.append(time.perf_counter()), times)))
        size = max(2, round(size * step_ms * 30 / (1000 * (times[-1] - times[-31]))))
    return size


def job(way: str, step_ms: int) -> Result:
    torch.set_num_threads(2)
    keep_freed_memory()  # For both alike.
    (ours, theirs), last = WAYS[way], WARM_UP_STEPS + BLOCKS * BLOCK_STEPS
    parts = problem(SMALL, last + 1)

    def train(trainer: Callable[[Subject], object], on_step: OnStep) -> None:
        trainer(Subject(*parts, on_step))

    with silence():
        parts[2].data.batch_size = batch_size_for(theirs, step_ms)
        gc.freeze()  # A full collection would add 0.3 s to whichever trainer happens to set it off.
        atexit.register(gc.unfreeze)
        seconds = take_turns({"ours": partial(train, ours), "theirs": partial(train, theirs)})
    starts = range(WARM_UP_STEPS + 1, last, BLOCK_STEPS)
    return {kind: [sum(s[i : i + BLOCK_STEPS]) for i in starts] for kind, s in seconds.items()}


def _cell(run: Result) -> str:
    ratios = [ours / theirs for ours, theirs in zip(run["ours"], run["theirs"], strict=True)]
    return f"{with_error(ratios)} of {1000 * fmean(run['theirs']) / BLOCK_STEPS:.1f} ms"


def main() -> None:
    results = run_jobs("short_steps", job, [(w, ms) for w in WAYS for ms in STEP_MS], timed=True)
    rows = ([way, *(_cell(results[way, ms]) for ms in STEP_MS)] for way in WAYS)
    print_table(["", *(f"About {ms} ms" for ms in STEP_MS)], rows)


if __name__ == "__main__":
    main()
