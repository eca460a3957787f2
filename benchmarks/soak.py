"""Kill small runs with SIGKILL again and again. Each must end with the unbroken run's weights."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.processes import free_port
from harness.cli import main as harness_command

COMMON = ["trainer.max_steps=110", "trainer.checkpoint_every_steps=7", "trainer.device=cpu"]
# Aimed kills can meet the same step three times, which would rightly count as a crash loop.
COMMON += ["heal.max_crashes=100"]
VISION = ["model.widths=[4,8]", "model.depths=[0,1]", "recipe.images.size=12", "data.batch_size=16"]
SPEECH = ["model.width=16", "model.layers=1", "model.channels=4", "data.batch_size=4"]
RUNS = [
    ["recipe=vision", *VISION, "drill.faults=[nan_sample,nan_weight,nan_gradient]"],
    ["recipe=vision_multilabel", *VISION, "drill=unstable", "trainer.average_decay=0.9"],
    ["recipe=vision", *VISION, "optim.lr=5", "data.workers=1", "recipe.balance=sampling"],
    [*SPEECH, "drill.faults=[unreadable,blown_layer]", "trainer.validate_every_steps=40"],
]
MOMENTS = ("at a random time", "while saving", "while healing")
KILLS_PER_RUN = 13
GRACE_S = 3
ENGINES = {"alone": (1, []), "ddp": (2, []), "fsdp": (2, ["trainer.shard=true"])}


def _attempt(overrides: list[str], folder: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    sys.exit(
        harness_command(["train", *COMMON, *overrides, f"hydra.run.dir={folder}", "resume=auto"])
    )


def _start(overrides: list[str], folder: Path, ranks: int) -> list[Any]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.cli.job", "harness.recipes.vision", "torch._dynamo"])
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    processes = [
        context.Process(target=_attempt, args=(overrides, folder, shared | {"RANK": str(rank)}))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def _kill(processes: list[Any], victim: Any) -> bool:
    """Whether it was still running. The others get a moment to save, as under torchrun."""
    victim.kill()
    victim.join()
    was_running = victim.exitcode == -signal.SIGKILL
    for process in processes:
        process.join(GRACE_S if was_running else None)
        process.kill()
        process.join()
    return was_running


def _trigger(moment: str, folder: Path, rng: random.Random) -> Callable[[], bool]:
    """Whether the moment has come, judged from outside, by the run folder."""
    start = time.monotonic()
    seen: list[int] = []
    wait_s, wait_steps = rng.uniform(0, 2), rng.randint(2, 12)

    def has_come() -> bool:
        if moment == MOMENTS[0]:
            return time.monotonic() - start > wait_s
        try:
            step = int((folder / ".running").read_text()[:12])
        except (OSError, ValueError):
            return False
        if step >= 0 and step not in seen[-1:]:
            seen.append(step)
        if moment == MOMENTS[1]:
            return len(seen) > wait_steps and _is_saving(folder / "checkpoints")
        return len(seen) > wait_steps and seen[-1] < max(seen[1:])  # It has gone back.

    return has_come


def _is_saving(folder: Path) -> bool:
    try:
        unfinished = (each for each in folder.glob("*.shards") if not (each / ".metadata").exists())
        return any(folder.glob(".*.partial")) or any(unfinished)
    except OSError:
        return False


def _outcome(folder: Path) -> str:
    """The weights of a finished run whose logs are in order."""
    summary = json.loads((folder / "summary.json").read_text())
    ticks = [json.loads(line)["tick"] for line in (folder / "metrics.jsonl").open()]
    incidents = [json.loads(line) for line in (folder / "incidents.jsonl").open()]
    in_order = ticks == sorted(ticks) and len(incidents) == sum(summary["incidents"].values())
    return summary["weights_sha256"] if in_order and summary["weights_sha256"] else str(summary)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=ENGINES, default="alone", help="the others: two ranks")
    arguments = parser.parse_args()
    ranks, more = ENGINES[arguments.engine]
    os.environ["OMP_NUM_THREADS"] = "1"
    rng, kills, same = random.Random(arguments.seed), Counter[str](), []
    with tempfile.TemporaryDirectory() as scratch:
        for number in itertools.count():
            overrides, folder = RUNS[number % len(RUNS)] + more, Path(scratch, str(number))
            unbroken = Path(scratch, f"unbroken-{number % len(RUNS)}")
            if not unbroken.exists():
                for process in _start(overrides, unbroken, ranks):
                    process.join()
            limit = min(arguments.kills, kills.total() + KILLS_PER_RUN)
            while True:
                processes, moment = _start(overrides, folder, ranks), rng.choice(MOMENTS)
                process, has_come = rng.choice(processes), _trigger(moment, folder, rng)
                while process.is_alive() and not (kills.total() < limit and has_come()):
                    time.sleep(0.002)
                if not _kill(processes, process):
                    break
                kills[moment] += 1
            same.append(_outcome(folder) == _outcome(unbroken))
            if not same[-1]:
                print(overrides, Path(f"{folder}.log").read_text(), _outcome(folder), sep="\n")
            if kills.total() >= arguments.kills:
                break
    print(f"{kills.total()} kills: " + ", ".join(f"{kills[m]} {m}" for m in MOMENTS) + ".")
    print(f"{sum(same)} of {len(same)} runs ended with the unbroken run's weights.")
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main())
