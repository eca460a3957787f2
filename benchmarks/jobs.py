"""Run benchmark jobs in parallel, keep each result as it arrives, and print tables."""

import argparse
import json
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"
SEEDS = (0, 1, 2)

Job = tuple[Any, ...]
Result = dict[str, Any]


def run_jobs(
    name: str,
    function: Callable[..., Result],
    jobs: Sequence[Job],
    timed: bool = False,
    apart: bool = False,
) -> dict[Job, Result]:
    """Results that an earlier call left in results/NAME.jsonl are not computed again.

    Jobs that are `timed` run one at a time. Those, and jobs `apart`, each get a new process.
    """
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}")
    parser.add_argument("--fresh", action="store_true", help="forget earlier results")
    parser.add_argument(
        "--processes", type=int, default=1 if timed else min(4, os.cpu_count() or 1)
    )
    parser.add_argument("--only", help="run the jobs that match this pattern, and print no table")
    arguments = parser.parse_args()
    jobs = [job for job in jobs if re.search(arguments.only or "", " ".join(map(str, job)))]
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.jsonl"
    if arguments.fresh or not path.exists():
        path.write_text("")
    done = {tuple(row["job"]): row for row in map(json.loads, path.read_text().splitlines())}
    context = multiprocessing.get_context("spawn")
    each = 1 if timed or apart else None
    pool = ProcessPoolExecutor(arguments.processes, context, max_tasks_per_child=each)
    with pool, path.open("a") as file:
        futures = [pool.submit(_timed, function, job) for job in jobs if job not in done]
        for future in as_completed(futures):
            if not future.exception():
                row = future.result()
                done[tuple(row["job"])] = row
                print(json.dumps(row), file=file, flush=True)
    for future in futures:
        future.result()  # A job's error is raised only once the other results are kept.
    if arguments.only:
        raise SystemExit
    return done


def _timed(function: Callable[..., Result], job: Job) -> Result:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Dying runs would otherwise crawl.
    start = time.monotonic()
    return {"job": job} | function(*job) | {"seconds": round(time.monotonic() - start, 1)}


def mean_score(results: Iterable[Result], spread: bool = False) -> str:
    """The mean over seeds. A run that raised has no score."""
    scores = [result["score"] for result in results]
    finished = [score for score in scores if score is not None]
    if not finished:
        return "stops"
    text = f"{fmean(finished):.1f}"
    if spread and len(finished) > 1:
        text += f" ± {stdev(finished):.1f}"
    return text + f" ({len(scores) - len(finished)} stop)" * (len(finished) < len(scores))


def compare_causes(results: dict[Job, Result], exact: str, cells: Sequence[Job]) -> None:
    """The first seed's causes with noise in the gradients, against those of the trainer `exact`."""
    differing = 0
    for cell in cells:
        plain, noisy = ({*results[t, *cell, SEEDS[0]]["incidents"]} for t in (exact, "noisy"))
        if plain != noisy:
            differing += 1
            print(f"{cell}: {sorted(plain)}, and with noise {sorted(noisy)}")
    print(f"With noise, {len(cells) - differing} of {len(cells)} have the same causes.")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()
