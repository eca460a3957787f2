"""From Hydra's config to typed dataclasses, and a resumed run's config back from its folder."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from harness.config import DataConfig, RunConfig, minimises
from harness.errors import InputError
from harness.storage.run_folder import RunFolder

T = TypeVar("T")

GROUPS = ("recipe", "model", "optimizer", "schedule", "experiment", "drill")
FLAGS_WITH_A_VALUE = (
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-dir",
    "-cd",
    "--config-name",
    "-cn",
)
PATH_KEYS = (
    *("data.train", "data.valid", "data.exclude", "data.root", "data.cache_dir", "init_from"),
    *("hydra.run.dir", "hydra.sweep.dir", "model.name"),
)
TEXT_KEYS = (
    "data.group_pattern",
    "data.label_separator",
    "data.columns.",
    "recipe.text.characters",
)
RESUMED = "resumed_run"
# Any other change would make the checkpoint belong to a different run.
MAY_CHANGE_ON_RESUME = (
    *("optim.lr", "schedule.", "clip.", "trainer.", "heal.", "drill."),
    *("data.worker", "data.cache", "data.train", "data.valid", "data.exclude", "data.root"),
    *("recipe.ctc_backend", "callback", "init_from"),
)


def register() -> None:
    ConfigStore.instance().store("schema", RunConfig)

    # The built-in samples are small and meant for a first look, so they have their own length.
    def if_sample(then: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
        return then if _root_.data.train is None else otherwise

    OmegaConf.register_new_resolver("if_sample", if_sample, replace=True)

    def direction(metric: str, mode: str) -> str:
        return "minimize" if minimises(metric, mode) else "maximize"

    OmegaConf.register_new_resolver("direction", direction, replace=True)


def plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)


def typed(schema: type[T], values: Any, prefix: str = "") -> T:
    """Fill a dataclass. This also catches what `+key=` slips past Hydra."""
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), plain(OmegaConf.create(values)))
        return cast(T, OmegaConf.to_object(merged))
    except (ConfigKeyError, ConfigAttributeError) as error:
        raise InputError(f"There is no setting {prefix}{error.full_key}. Remove it.") from None
    except OmegaConfBaseException as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"{prefix}{error.full_key} is not valid: {problem}.") from None


def with_overrides(data: dict[str, Any], overrides: list[str]) -> DataConfig:
    """A run's data settings, for other data: a bare path, or any `data.KEY=VALUE`."""
    if "${" in str(data):
        raise InputError("The run's data settings hold an interpolation, so they were altered.")
    pairs = [o.split("=", 1) if re.match(r"[\w.]+=", o) else ["data.valid", o] for o in overrides]
    if any(key == "data.valid" for key, _ in pairs):  # These told of the training data's files.
        data = data | {"root": None, "group_pattern": None, "encoding": None}
        data["columns"] = data["columns"] | {"group": None}
    config = OmegaConf.create({"data": data})
    for key, value in pairs:
        if not key.startswith("data."):
            raise InputError(f"{key} cannot change here. Give the data, and data.* settings only.")
        text = os.path.expanduser(value) if key in PATH_KEYS else value
        OmegaConf.update(config, key, None if value == "null" else text)
    return typed(DataConfig, config.data, "data.")


def is_sweep(arguments: list[str]) -> bool:
    return "-m" in arguments or "--multirun" in arguments


def flags_first(arguments: list[str]) -> list[str]:
    """Hydra refuses overrides on both sides of a flag."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_flag = argument.startswith("-") or before in FLAGS_WITH_A_VALUE
        (flags if is_flag else overrides).append(argument)
    if {"-i", "--info", "-sc", "--shell-completion"} & set(flags):  # Their value is optional.
        return arguments
    return flags + overrides


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def unknown_key_message(key: str) -> str:
    known = dict(flatten(OmegaConf.to_container(OmegaConf.structured(RunConfig))))
    close = difflib.get_close_matches(key, [*known, *GROUPS], 1)
    hint = f"Did you mean {close[0]}?" if close else "`--cfg job` lists the settings."
    return f"There is no setting {key}. {hint}"


def quote_paths(arguments: list[str]) -> list[str]:
    """Hydra's grammar has no room for `~`, accents or brackets, and people's paths do."""
    sweep = is_sweep(arguments)
    quoted = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        literal = key in PATH_KEYS or key.startswith(TEXT_KEYS)
        if literal and value not in ("", "null") and value[0] not in "'\"":
            paths = map(
                os.path.expanduser, value.split(",") if sweep and key in PATH_KEYS else [value]
            )
            value = ",".join(QuotedString(path, Quote.single).with_quotes() for path in paths)
            argument = f"{key}={value}"
        quoted.append(argument)
    return quoted


def prepare_resume(folder: Path, arguments: list[str]) -> list[str]:
    """Arguments that make the run's own config the primary one, and its folder the run folder."""
    run = RunFolder(folder)
    stored = run.read_config()
    if "recipe" not in stored:
        raise InputError(f"{run.path} comes from harness.fit. Continue it there with resume=True.")
    if is_sweep(arguments):
        raise InputError("To continue a sweep, give its hydra.sweep.dir and resume=auto.")
    choices = stored.pop("choices", {})
    kept = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key == "schedule":
            kept.append(f"schedule.name={value}")
        elif key in GROUPS and value != str(choices.get(key)):
            raise InputError(
                f"{argument} differs from the run's {key}={choices.get(key)}. "
                "Leave it out to resume, or start a new run."
            )
        if key in ("--config-name", "-cn"):
            raise InputError(f"A resumed run has its own config. Leave out {key}.")
        if key == "hydra.run.dir" and Path(value).expanduser().resolve() != run.path.resolve():
            raise InputError(f"A resumed run goes on in its own folder. Leave out {argument}.")
        if key not in (*GROUPS, "hydra.run.dir", "resume"):
            kept.append(argument)
    folder_text = str(run.path).replace("${", r"\${")
    hydra = {"run": {"dir": folder_text}, "output_subdir": None, "job": {"chdir": False}}
    quiet = [{f"override hydra/{name}_logging": "none"} for name in ("job", "hydra")]
    primary = {"defaults": ["schema", "_self_", *quiet], "resume": folder_text, "hydra": hydra}
    ConfigStore.instance().store(RESUMED, stored | primary)
    return [f"--config-name={RESUMED}", *kept]


def changes_on_resume(stored: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """Each changed setting in words. Refuses those that cannot change."""
    before, changes = dict(flatten(stored)), []
    for key, value in flatten(config):
        if key.startswith("model.") and key not in before:
            before[key] = None
        if key in before and value != before[key]:
            if not key.startswith(MAY_CHANGE_ON_RESUME):
                raise InputError(
                    f"{key} cannot change on resume: it was {before[key]}, and is now {value}. "
                    "Leave it as it was, or start a new run."
                )
            changes.append(f"{key} was {before[key]} and is now {value}.")
    return changes
