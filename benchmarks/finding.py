"""What the search for a program's state costs, beside data sets of growing size in a list."""

import tempfile
import time
import tracemalloc

import torch
import torch.nn.functional as F
from torch import Tensor

import harness
from benchmarks.jobs import Result, print_table, run_jobs
from harness.state.found.program import Program

ROWS = (100, 100_000, 10_000_000)
STEPS = 1000
TIMED = "take_over", "begin", "hand_back", "state_dict"  # All that a healthy run asks of it.


def job(count: int) -> Result:
    rows = [{"label": number % 10} for number in range(count)]
    seconds = dict.fromkeys(TIMED, 0.0)
    for name in TIMED:
        _time(name, seconds)
    _train(rows, steps=1)  # For the imports.
    seconds.update(dict.fromkeys(TIMED, 0.0))
    _train(rows, STEPS)
    step_ms = 1000 * sum(seconds.values()) / STEPS
    tracemalloc.start()
    _train(rows, steps=100)
    return {"step_ms": step_ms, "peak_mb": tracemalloc.get_traced_memory()[1] / 2**20}


def _train(rows: list[dict[str, int]], steps: int) -> None:
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(8 * 6 * 6, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def train_step(images: Tensor, indices: Tensor) -> Tensor:
        labels = torch.tensor([rows[index]["label"] for index in indices.tolist()])
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    with (
        tempfile.TemporaryDirectory() as folder,
        harness.protect(train_step, run_dir=folder, quiet=True) as step,
    ):
        for _ in range(steps):
            step(torch.randn(32, 1, 8, 8), torch.randint(len(rows), (32,)))


def _time(name: str, seconds: dict[str, float]) -> None:
    method = getattr(Program, name)

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        result = method(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    setattr(Program, name, timed)


def main() -> None:
    results = run_jobs("finding", job, [(count,) for count in ROWS], timed=True)
    print_table(
        ["Rows", "Time in each step, in ms", "Python's peak memory for the whole run, in MB"],
        (
            [f"{n:,}", f"{results[n,]['step_ms']:.2f}", f"{results[n,]['peak_mb']:.1f}"]
            for n in ROWS
        ),
    )


if __name__ == "__main__":
    main()
