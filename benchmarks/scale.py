"""Time and memory to the first steps with a very large manifest. Linux only."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.commands import ROOT
from benchmarks.jobs import print_table

CASES = [(300_000, 0), (300_000, 4), (3_000_000, 0), (3_000_000, 4)]
RECORDINGS, RECORDING_S = 20, 600
WORDS = ["the", "of", "and", "little", "would", "there", "people", "between", "morning", "quickly"]


def write_corpus(folder: Path, rows: int) -> Path:
    """Synthetic: segments of a few long recordings of noise, with random words."""
    rng = random.Random(0)
    for number in range(RECORDINGS):
        noise = np.random.default_rng(number).normal(0, 0.1, 16000 * RECORDING_S)
        soundfile.write(folder / f"recording-{number}.wav", noise, 16000)
    with (folder / "train.jsonl").open("w") as file:
        for number in range(rows):
            seconds = round(rng.uniform(2, 10), 2)
            row = {
                "audio_filepath": f"recording-{number % RECORDINGS}.wav",
                "offset": round(rng.uniform(0, RECORDING_S - 10), 4),
                "duration": seconds,
                "text": " ".join(rng.choices(WORDS, k=round(2 * seconds))),
                "speaker": f"speaker-{number // 150}",
            }
            print(json.dumps(row), file=file)
    return folder / "train.jsonl"


def _gigabytes(pid: int) -> float:
    """Of a process and its children, with pages that they share counted once."""
    total = 0.0
    with suppress(OSError, IndexError):
        total += (
            int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1e6
        )
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        total += sum(_gigabytes(int(child)) for child in children)
    return total


def measure(manifest: Path, workers: int) -> tuple[float, float, float]:
    """Seconds until the first step is done, the peak until then, and the peak until the 20th."""
    with tempfile.TemporaryDirectory() as name:
        options = [f"data.train={manifest}", f"data.workers={workers}", f"data.cache_dir={name}"]
        options += [f"hydra.run.dir={name}/run", "trainer.log_every_steps=1", "trainer.device=cpu"]
        log, start = Path(name, "run/metrics.jsonl"), time.monotonic()
        peak, first = 0.0, None
        with subprocess.Popen(
            [sys.executable, ROOT / "train.py", *options], stdout=sys.stderr
        ) as run:
            while (
                run.poll() is None and (steps := log.exists() and log.read_text().count("\n")) < 20
            ):
                peak = max(peak, _gigabytes(run.pid))
                first = first or (steps and (time.monotonic() - start, peak))
                time.sleep(0.2)
            run.kill()
    if not first:
        raise SystemExit("The run ended before its first step.")
    return *first, peak


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "2"
    table = []
    for rows in dict(CASES):
        with tempfile.TemporaryDirectory() as folder:
            manifest = write_corpus(Path(folder), rows)
            for workers in (w for r, w in CASES if r == rows):
                seconds, early, late = measure(manifest, workers)
                table.append(
                    [f"{rows:,}", workers, f"{seconds:.1f}", f"{early:.2f}", f"{late:.2f}"]
                )
    print_table(
        ["Rows", "Workers", "Seconds to step 1", "GB until then", "GB until step 20"], table
    )


if __name__ == "__main__":
    main()
