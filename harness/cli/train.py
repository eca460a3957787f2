"""`harness train`: one run, or a sweep."""

import os
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from harness.cli import compose, sweep, trust
from harness.cli.arguments import is_sweep
from harness.cli.hydra_app import run_hydra
from harness.cli.request import Request, carry_out
from harness.errors import EXIT_INTERRUPTED, InputError
from harness.process.output import say_error


def train(arguments: list[str]) -> int:
    exit_codes: list[int] = []
    sweep.Watcher.folder = None

    def job(config: DictConfig) -> float | None:
        """A launcher may run this in another process. A search gets its objective from it."""
        hydra = HydraConfig.get()
        request = Request(
            compose.plain(config),
            # Left unresolved: the path includes the working folder, whose name may contain `${`.
            compose.as_written(hydra.runtime)["output_dir"],
            {group: hydra.runtime.choices.get(group) for group in compose.GROUPS},
            list(hydra.overrides.task),
            trust.FLAG in arguments,
            ["harness", "train", *arguments],
        )
        if hydra.mode == RunMode.MULTIRUN:
            return sweep.run_member(request, hydra.job.num)
        exit_code, error = carry_out(request)
        exit_codes.append(exit_code)
        if error:
            say_error(error)
        with suppress(OSError):
            Path(request.folder).rmdir()  # Hydra made it. This fails if it holds anything.
        return None

    if is_sweep(arguments) and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("A sweep cannot run under torchrun. Use launcher=parallel or =slurm.")
    try:
        run_hydra(job, arguments)
    except KeyboardInterrupt:
        exit_codes.append(EXIT_INTERRUPTED)
    if sweep.Watcher.folder:
        exit_codes.append(sweep.conclude(sweep.Watcher.folder))
    return max(exit_codes, default=0)
