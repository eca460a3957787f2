"""`harness train`. Hydra ends here: below this module there are only typed dataclasses."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from harness.cli import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, compose
from harness.config import RunConfig
from harness.errors import InputError, TrainingFailed


def train(arguments: list[str]) -> int:
    compose.register()
    resume = [a.removeprefix("resume=") for a in arguments if a.startswith("resume=")]
    if resume and resume[-1] not in ("", "null"):
        arguments = compose.prepare_resume(Path(resume[-1].strip("'\"")), arguments)
    arguments = compose.quote_paths(arguments)
    exit_codes: list[int] = []

    @hydra.main(config_path="pkg://harness.conf", config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        # After an interrupt, the rest of a sweep does not start.
        if EXIT_INTERRUPTED not in exit_codes:
            exit_codes.append(_run_job(config))

    with _hydra_errors_in_short(arguments):
        job()
    return max(exit_codes, default=0)


def _run_job(config: DictConfig) -> int:
    """One job. It never raises, so that a sweep goes on after it."""
    hydra_config = HydraConfig.get()
    runtime = hydra_config.runtime
    if hydra_config.mode == RunMode.MULTIRUN:
        print(f"\nJob {hydra_config.job.num}: {' '.join(hydra_config.overrides.task)}", flush=True)
    folder = Path(runtime.output_dir)
    choices = {group: runtime.choices.get(group) for group in compose.GROUPS}
    try:
        settings = compose.typed(RunConfig, config)
        from harness.cli.job import run_job  # Only now is torch worth its seconds.

        summary = run_job(settings, folder, choices)
        return EXIT_INTERRUPTED if summary.status == "interrupted" else 0
    except TrainingFailed:  # The console has shown the verdict.
        return EXIT_FAILED
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        with suppress(OSError):
            folder.rmdir()  # Hydra made it. This fails if it holds anything.
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception:
        traceback.print_exc()
        return EXIT_FAILED


@contextmanager
def _hydra_errors_in_short(arguments: list[str]) -> Iterator[None]:
    """Hand Hydra its arguments, and turn its complaints about them into InputError."""
    argv, sys.argv = sys.argv, ["harness train", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Raise them, instead of printing them and exiting.
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if unknown := re.match(r"Could not override '([^'=]+)'", str(error)):
            raise InputError(compose.unknown_key_message(unknown[1])) from None
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        text = re.split(r"Config search path|See https:|\n\s+full_key", str(error))[0]
        raise InputError(" ".join(text.split()) + cause) from None
    except OSError as error:
        raise InputError(
            f"Cannot use {error.filename}: {error.strerror}. Check the path."
        ) from None
    finally:
        sys.argv = argv
