"""A run's peak memory beyond a plain loop's, in training states. Each job is a new process."""

import resource
from dataclasses import replace
from typing import Any

from benchmarks.jobs import Result, print_table, run_jobs
from benchmarks.subjects import Subject, perceptron
from benchmarks.trainers import plain, silence
from harness import nest
from harness.config import DataConfig, OptimConfig, RunConfig

LENGTHS = (200, 2000)
KEPT = (1, 3)


def job(kept: int, steps: int) -> Result:
    """With none kept, it is the plain loop."""
    config = RunConfig(data=DataConfig(batch_size=8), optim=OptimConfig(lr=1e-5))
    config.trainer = replace(config.trainer, max_steps=steps, device="cpu")
    config.heal.keep_snapshots = kept
    subject: Any = Subject(*perceptron(width=1024, layers=4), config)
    held = 0
    if kept:
        with silence(), subject.run(heal=True) as run:
            run.train(resume=False)
        held = nest.bytes_in(run.healer.snapshots.held)
    else:
        plain(subject)
    state = nest.bytes_in([subject.model.state_dict(), subject.optimizer.state_dict()])
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"held": held / state, "peak": peak / state}


def main() -> None:
    jobs = [(0, LENGTHS[0]), *((kept, steps) for kept in KEPT for steps in LENGTHS)]
    results = run_jobs("memory", job, jobs, apart=True)
    base = results[jobs[0]]["peak"]
    print_table(
        ["`heal.keep_snapshots`", "Steps", "Held", "Peak beyond a plain loop"],
        (
            [*key, f"{results[key]['held']:.1f}", f"{results[key]['peak'] - base:.1f}"]
            for key in jobs[1:]
        ),
    )


if __name__ == "__main__":
    main()
