"""Real data sets, and `harness train` in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.jobs import Result

ROOT = Path(__file__).parent.parent


def data_folder(variable: str, holding: str) -> Path:
    if variable not in os.environ:
        raise SystemExit(f"Set ${variable} to the folder with {holding}.")
    return Path(os.environ[variable]).absolute()


def an4() -> Path:
    return data_folder("AN4", "AN4's train.jsonl and test.jsonl")


def cifar() -> Path:
    return data_folder("CIFAR10", "the CIFAR-10 subset's train/ and test/ class folders")


def train(folder: Path, *overrides: str, threads: int) -> Result:
    """The summary, with the process's whole time and its peak memory. The cache starts empty."""
    command = [sys.executable, str(ROOT / "train.py"), *overrides, "trainer.device=cpu"]
    command += [f"hydra.run.dir={folder / 'run'}", f"data.cache_dir={folder}"]
    cost = measured(command, threads)
    return json.loads((folder / "run" / "summary.json").read_text()) | cost


def measured(command: list[str], threads: int = 2) -> Result:
    start, environment = time.monotonic(), os.environ | {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        usage = os.wait4(process.pid, 0)[2]
    return {"minutes": (time.monotonic() - start) / 60, "gb": usage.ru_maxrss / 1e6}
