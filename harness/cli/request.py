"""One run as plain data, and its exit code. A sweep hands each to a process of its own."""

import json
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.cli.compose import typed
from harness.cli.importing import import_torch
from harness.config import RunConfig
from harness.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    InputError,
    NeedsNewProcess,
    ProcessLost,
    TrainingFailed,
    describe,
)
from harness.process.output import forgiving_output, printable
from harness.process.restart import restart, restarted_run
from harness.reporting.results import Job
from harness.state.run_folder import RunFolder

# submitit's warning of the time limit, upon which it requeues the job.
LAUNCHER_SIGNALS = {"SIGUSR2"} & set(signal.Signals.__members__)


@dataclass
class Request:
    config: dict[str, Any]
    folder: str
    choices: dict[str, str | None]  # Of the config groups.
    overrides: list[str]  # Of the command line.
    trust: bool  # Whether a run that it continues may name code of its own.
    command: list[str]  # As it was typed, for the run's record.
    swept: dict[str, str] = field(default_factory=dict)  # A sweep's overrides.


def carry_out(request: Request) -> tuple[int, str | None]:
    """The exit code, and an error that has not been shown yet. Raises NeedsNewProcess."""
    try:
        config = typed(RunConfig, request.config)
        if restarted := restarted_run():
            config.resume = "auto"
        import_torch()  # It takes seconds, so only once the config is valid.
        from harness.cli.job import run_job

        folder = Path(restarted or request.folder)
        summary = run_job(config, folder, request)
        return (EXIT_INTERRUPTED if summary.status == "interrupted" else 0), None
    except NeedsNewProcess:
        raise
    except ProcessLost as error:
        return EXIT_INTERRUPTED, str(error)
    except TrainingFailed:  # The console has shown the verdict.
        return EXIT_FAILED, None
    except InputError as error:
        return EXIT_BAD_INPUT, str(error)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED, None
    except Exception as error:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        return EXIT_FAILED, describe(error)


def _serve_a_sweep() -> int:
    """Run one job of a sweep, in the subprocess that the sweep has started for it.

    The sweep holds our standard input open. If that pipe closes, the sweep has died, and the job
    stops itself with SIGTERM.
    """
    request = Request(**json.loads(sys.argv[1]))
    for name in LAUNCHER_SIGNALS:  # Slurm sends them to every process of the job.
        signal.signal(getattr(signal, name), lambda *_: signal.raise_signal(signal.SIGTERM))

    def stop_with_the_sweep() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    try:
        exit_code, error = carry_out(request)
    except NeedsNewProcess as lost:
        restart(lost)
    folder = RunFolder(Path(request.folder))
    Job((Job.read(folder) or Job()).overrides, exit_code, error).write(folder)
    return exit_code


if __name__ == "__main__":
    with forgiving_output():
        sys.exit(_serve_a_sweep())
