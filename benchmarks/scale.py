"""Time and memory to the first steps with a very large manifest, or shards. Linux only."""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from benchmarks.commands import ROOT
from benchmarks.jobs import Result, print_table, run_jobs

CASES = [("manifest", 3_000_000), ("images", 10**6), ("images", 10**7), ("speech", 10**6)]
CASES += [("speech", 10**7)]
SHARD_SAMPLES = 10_000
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


def write_shards(folder: Path, kind: str, rows: int) -> Path:
    """Synthetic. All are links to one shard, so they take little room, and are quick to index."""
    rng = np.random.default_rng(0)
    with tarfile.open(first := folder / "part-00000.tar", "w") as archive:
        for number in range(SHARD_SAMPLES):
            media = io.BytesIO()
            if kind == "images":
                Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(media, "JPEG")
                files = {"jpg": media.getvalue(), "cls": b"%d" % (number % 100)}
            else:
                seconds = round(rng.uniform(1, 2), 2)
                soundfile.write(media, rng.normal(0, 0.1, int(8000 * seconds)), 8000, format="FLAC")
                about = {"text": " ".join(rng.choice(WORDS, 2)), "duration": seconds}
                files = {"flac": media.getvalue(), "json": json.dumps(about).encode()}
            for ending, content in files.items():
                info = tarfile.TarInfo(f"{number:08}.{ending}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    for number in range(1, rows // SHARD_SAMPLES):
        (folder / f"part-{number:05}.tar").hardlink_to(first)
    return folder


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


def measure(options: list[str]) -> tuple[float, float, float]:
    """Seconds until the first step is done, the peak until then, and the peak until the 20th."""
    with tempfile.TemporaryDirectory() as name:
        options = [
            *options,
            f"hydra.run.dir={name}/run",
            "trainer.log_every_steps=1",
            "trainer.device=cpu",
        ]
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


def job(kind: str, rows: int) -> Result:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "corpus")).mkdir()
        path = (
            write_corpus(folder, rows) if kind == "manifest" else write_shards(folder, kind, rows)
        )
        options = [f"data.train={path}", f"data.cache_dir={name}/cache"]
        options += ["recipe=vision"] * (kind == "images")
        first, cached = measure(options), measure(options)
        return {"first": first, "cached": cached, "workers": measure([*options, "data.workers=4"])}


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "2"
    results = run_jobs("scale", job, CASES, timed=True)
    print_table(
        ["Corpus", "First start", "With its index", "GB until step 20 with 4 workers"],
        (
            [
                f"{kind}, {rows:,}",
                *(
                    "{:.1f} s, {:.2f} GB".format(*results[kind, rows][k])
                    for k in ("first", "cached")
                ),
                f"{results[kind, rows]['workers'][2]:.2f}",
            ]
            for kind, rows in CASES
        ),
    )


if __name__ == "__main__":
    main()
