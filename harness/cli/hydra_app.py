"""Run a function under Hydra, and turn Hydra's errors into one-line messages."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from harness.cli import compose, trust
from harness.cli.arguments import flags_first, key_of, quote_paths, unquoted_patterns
from harness.cli.resume import prepare_resume
from harness.config import RunConfig
from harness.errors import InputError
from harness.state.run_folder import RunFolder

EXTRAS = ("optuna", "joblib", "submitit")
CONFIG_FOLDER_FLAGS = ("--config-dir", "-cd")


def run_hydra(function: Callable[[DictConfig], Any], arguments: list[str], *last: str) -> None:
    """The overrides in `last` take precedence over all others, a resumed run's included."""
    compose.register()
    is_trusted = trust.FLAG in arguments
    arguments = [argument for argument in arguments if argument != trust.FLAG]
    for key in unquoted_patterns(arguments):
        print(f"warning: Only the last {key} counts. Put a pattern in quotes.", file=sys.stderr)
    resume = [a.removeprefix("resume=").strip("'\"") for a in arguments if a.startswith("resume=")]
    if resume and resume[-1] not in ("", "null", "auto"):
        run = RunFolder(Path(resume[-1]))
        stored = run.read_config()
        if not is_trusted and trust.foreign_code(stored):
            trust.require_trust(stored, run.path, False, _commanded(stored, arguments))
        arguments = prepare_resume(run, stored, arguments)
    argv = sys.argv
    sys.argv = ["harness", *flags_first(quote_paths([*arguments, *last]))]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of exiting.
    try:
        hydra.main("pkg://harness.conf", "config", version_base="1.3")(function)()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(_one_line_message(error)) from None
    except OSError as error:
        raise InputError(
            f"Cannot use {error.filename}: {error.strerror}. Check the path."
        ) from None
    finally:
        sys.argv = argv


def config_of(arguments: list[str]) -> RunConfig | None:
    """The config of a training command. None if a flag such as --cfg made Hydra only print."""
    found: list[Any] = []
    with tempfile.TemporaryDirectory() as scratch:  # Hydra insists on a run folder.
        no_sweep = "hydra.mode=RUN", f"hydra.run.dir={scratch}"
        run_hydra(lambda config: found.append(compose.plain(config)), arguments, *no_sweep)
    return compose.typed(RunConfig, found[0]) if found else None


def _commanded(stored: dict[str, Any], arguments: list[str]) -> list[tuple[str, Any]]:
    """The settings that need no --trust, because the user's own command chooses them.

    These are the stored settings that the command overrides, and everything that its config groups
    (such as `model=...`) set.
    """
    keys = set(map(key_of, arguments))
    commanded = [(key, value) for key, value in compose.flatten(stored) if key in keys]
    choosing = [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if key_of(argument) in (*compose.GROUPS, *CONFIG_FOLDER_FLAGS)
        or before in CONFIG_FOLDER_FLAGS
    ]
    if keys & set(compose.GROUPS) and (config := config_of(choosing)):
        commanded += compose.flatten(asdict(config))
    return commanded


def _one_line_message(error: Exception) -> str:
    if unknown := re.match(r"Could not override '([^'=]+)'", str(error)):
        return compose.unknown_key_message(unknown[1])
    if plugin := re.search(rf"Could not find 'hydra/\w+/({'|'.join(EXTRAS)})", str(error)):
        return f"This needs Hydra's {plugin[1]} plugin: pip install 'healing-harness[{plugin[1]}]'"
    if isinstance(error.__cause__ or error, GrammarParseError) and "${" in os.getcwd():
        return (
            f"Hydra cannot start in {os.getcwd()}, because of its `${{`. Start in another folder."
        )
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    text = re.split(r"Config search path|See https:|\n\s+full_key", str(error))[0]
    return " ".join(text.split()) + cause
