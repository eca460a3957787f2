"""What a step costs under `harness run`, against `protect`. The processes take turns."""

import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.turns import TURN_STEPS, with_error

SCRIPT = "benchmarks.timed_script"
COMMANDS = {
    "python": ["-m", SCRIPT],
    "protect": ["-c", f"import harness, {SCRIPT}; {SCRIPT}.in_a_function(harness.protect)"],
    "harness run": ["-m", "harness", "run", "-m", SCRIPT],
}
ROUNDS = 5  # Each starts new processes, whose speeds differ a little.
WARM_UP_TURNS, TURNS = 125, 250
# Freed memory stays with each process, as with `harness.cli.allocator`. The script cannot call
# that, since `harness run` leaves a file alone that imports the harness.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def take_a_turn(process: subprocess.Popen[bytes]) -> float:
    assert process.stdin and process.stdout
    process.stdin.write(b".")
    return float(process.stdout.readline())


def time_steps(seed: int) -> Result:
    """The mean step of each command, in seconds."""
    rng, pipe = random.Random(seed), subprocess.PIPE
    environment = os.environ | ALLOCATOR | {"PYTHONPATH": str(Path(__file__).parents[1])}
    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, *command],
                    bufsize=0,
                    stdin=pipe,
                    stdout=pipe,
                    cwd=folder,
                    env=environment,
                )
            )
            for name, command in COMMANDS.items()
        }
        for _ in range(WARM_UP_TURNS + TURNS):
            for name in rng.sample(list(processes), len(processes)):
                seconds[name].append(take_a_turn(processes[name]))
        for process in processes.values():
            process.communicate()
    return {name: fmean(each[WARM_UP_TURNS:]) / TURN_STEPS for name, each in seconds.items()}


def main() -> None:
    jobs = [(seed,) for seed in range(ROUNDS)]
    rounds = run_jobs("script_cost", time_steps, jobs, timed=True).values()
    rows = (
        [
            name,
            f"{1000 * fmean(each[name] for each in rounds):.1f}",
            with_error([each[name] / each["protect"] for each in rounds]),
        ]
        for name in COMMANDS
    )
    print_table(["Command", "Step, in ms", "Against `protect`"], rows)


if __name__ == "__main__":
    main()
