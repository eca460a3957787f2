"""A sweep's jobs, each in a fresh process: no state leaks, and no crash ends the others."""

import json
import math
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from harness.cli.compose import typed
from harness.cli.report import write_pages
from harness.cli.request import LAUNCHER_SIGNALS, Request
from harness.config import RunConfig
from harness.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, InputError
from harness.process.interrupts import handling
from harness.process.output import printable, say, say_error
from harness.process.secrets import command_without_secrets
from harness.reporting.results import Job, print_results, read_results, write_results
from harness.reporting.summary import read_summary
from harness.state.run_folder import RunFolder
from harness.tasks.metric_names import minimises

# Settings that may differ when a sweep is rerun. Any other change makes it a different job.
MAY_CHANGE = ("trainer.", "heal.", "data.worker", "data.cache", "launcher")


class Watcher(Callback):
    """Records the sweep's folder, which Hydra passes only to callbacks."""

    folder: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        Watcher.folder = Path(config.hydra.sweep.dir).absolute()


def run_member(request: Request, number: int) -> float:
    """Returns the job's objective: the worst possible if it failed, so that a search goes on."""
    print(printable(f"\nJob {number}: {' '.join(request.overrides)}"), flush=True)
    folder, job = RunFolder(Path(request.folder)), Job(command_without_secrets(request.overrides))
    earlier = Job.read(folder) if folder.is_used() else None
    request.swept = job.settings
    stopped: list[int] = []
    try:
        config = typed(RunConfig, request.config)
        if folder.config_to_resume(config.resume and "auto") and earlier:
            _require_same_settings(earlier, job, folder)
        job.write(folder)
        exit_code, stopped = _run_in_subprocess(request, config)
        job = Job.read(folder) or job
        if job.exit_code is None:  # The process died before it recorded its result.
            job.exit_code = EXIT_INTERRUPTED if stopped else EXIT_FAILED
            job.error = None if stopped else f"The process {_describe_exit(exit_code)}."
    except InputError as error:
        job = Job((earlier or job).overrides, EXIT_BAD_INPUT, str(error))
    job.write(folder)
    if job.error:
        say_error(job.error)
    for number in stopped:  # The run is saved, so now the launcher may requeue its job.
        if signal.Signals(number).name in LAUNCHER_SIGNALS and callable(signal.getsignal(number)):
            signal.raise_signal(number)
    if stopped:
        raise KeyboardInterrupt  # The rest of the sweep does not start.
    return _objective(request.config["trainer"], folder if job.exit_code == 0 else None)


def conclude(folder: Path) -> int:
    """Print and write the table, and return the sweep's exit code."""
    if not any(folder.glob("*/job.json")):
        return 0
    results = read_results(folder)
    write_results(folder / "sweep.csv", results)
    print_results(results)
    say(f"Table: {folder / 'sweep.csv'}")
    write_pages(folder, results, only_missing=True)
    return max(EXIT_FAILED if r.job.exit_code is None else r.job.exit_code for r in results)


def _require_same_settings(earlier: Job, job: Job, folder: RunFolder) -> None:
    was, now = earlier.settings, job.settings
    for key in was | now:
        if was.get(key) != now.get(key) and not key.startswith(MAY_CHANGE):
            raise InputError(
                f"{folder.path} holds the job with {key}={was.get(key)}, not {now.get(key)}. "
                "Give the values in their first order, or choose another hydra.sweep.dir."
            )


def _run_in_subprocess(request: Request, config: RunConfig) -> tuple[int, list[int]]:
    """The process's exit code, and the signals that told the sweep to stop meanwhile."""
    command = [sys.executable, "-P", "-m", "harness.cli.request", json.dumps(asdict(request))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    received: list[int] = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, bufsize=0) as process:

        def forward_signal(number: int, frame: Any) -> None:
            received.append(number)
            process.terminate()

        with handling([*config.trainer.stop_signals, *LAUNCHER_SIGNALS], forward_signal):
            return process.wait(), received


def _describe_exit(exit_code: int) -> str:
    if exit_code < 0:
        return f"was ended by {signal.Signals(-exit_code).name}"
    return f"exited with code {exit_code}"


def _objective(trainer: dict[str, Any], folder: RunFolder | None) -> float:
    value = None
    if folder and (summary := read_summary(folder.path)):
        value = summary.metrics.get(folder.read_config()["trainer"]["best_metric"])
    worst = math.inf if minimises(trainer["best_metric"], trainer["best_mode"]) else -math.inf
    return worst if value is None else value
