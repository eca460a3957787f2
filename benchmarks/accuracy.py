"""What the recipes reach from scratch on 2 cores, and how long the whole command takes."""

import tempfile
from pathlib import Path

from benchmarks.commands import an4, cifar, train
from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.setups import FASHION

JOBS = [("AN4", 0), ("AN4", 1), ("AN4", 2), ("CIFAR-10", 0), ("Fashion-MNIST", 0)]


def job(name: str, seed: int) -> Result:
    if name == "AN4":
        overrides = [f"data.train={an4()}"]
    elif name == "CIFAR-10":
        overrides = ["recipe=vision", f"data.train={cifar()}"]
    else:
        overrides = ["recipe=vision", "experiment=fashion_mnist", f"data.train={FASHION}"]
    with tempfile.TemporaryDirectory() as folder:
        return train(Path(folder), *overrides, f"seed={seed}", threads=2)


def main() -> None:
    results = run_jobs("accuracy", job, JOBS, timed=True)
    print_table(
        ["Data", "Seed", "Result", "Minutes", "GB", "Extra steps"],
        (
            [
                *key,
                next(f"{name} {value:.1%}" for name, value in run["metrics"].items()),
                f"{run['minutes']:.1f}",
                f"{run['gb']:.1f}",
                run["extra_steps"],
            ]
            for key, run in sorted(results.items())
        ),
    )


if __name__ == "__main__":
    main()
