"""From Hydra's config to typed dataclasses."""

import difflib
import re
from typing import Any, TypeVar, cast

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from harness.cli.arguments import literal, read_value
from harness.config import DataConfig, RunConfig, as_list, flatten
from harness.errors import InputError
from harness.tasks.metric_names import minimises

T = TypeVar("T")

GROUPS = ("recipe", "model", "optimizer", "schedule", "experiment", "drill")


def register() -> None:
    ConfigStore.instance().store("schema", RunConfig)

    # Lets a config choose another value, such as fewer epochs, for the built-in sample data.
    def if_sample(then: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
        return then if _root_.data.train is None else otherwise

    OmegaConf.register_new_resolver("if_sample", if_sample, replace=True)

    def direction(metric: str, mode: str) -> str:
        return "minimize" if minimises(metric, mode) else "maximize"

    OmegaConf.register_new_resolver("direction", direction, replace=True)


def plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)


def as_written(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False)


def typed(schema: type[T], values: Any, prefix: str = "", advice: str = "Remove it.") -> T:
    """Fill a dataclass. Text stays text. This also catches what `+key=` slips past Hydra."""
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), literal(values))
        return cast(T, OmegaConf.to_object(merged))
    except (ConfigKeyError, ConfigAttributeError) as error:
        raise InputError(f"There is no setting {prefix}{error.full_key}. {advice}") from None
    except OmegaConfBaseException as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"{prefix}{error.full_key} is not valid: {problem}.") from None


def with_overrides(data: dict[str, Any], overrides: list[str]) -> DataConfig:
    """A run's data settings, for other data: bare paths, or any `data.KEY=VALUE`."""
    data = data | {"allow_commands": False}  # A stored run must not choose what code runs.
    given = [o.split("=", 1) if re.match(r"[\w.]+=", o) else ["", o] for o in overrides]
    pairs = [(key, read_value(key, text)) for key, text in given if key]
    if paths := [as_list(read_value("data.valid", text)) for key, text in given if not key]:
        pairs.append(("data.valid", [path for each in paths for path in each]))
    if any(key == "data.valid" for key, _ in pairs):
        data = _without_the_files(data)
    config = OmegaConf.create({"data": literal(data)})
    for key, value in pairs:
        if not key.startswith("data."):
            raise InputError(
                f"{key} cannot change here. Give the data, and data.* settings only. "
                "`evaluate` also takes recipe.scoring.*."
            )
        OmegaConf.update(config, key, None if value == "null" else literal(value))
    return typed(DataConfig, plain(config.data), "data.")


def scoring_overrides(overrides: list[str]) -> tuple[dict[str, str], list[str]]:
    """The settings under `recipe.scoring` by their last name, and the other overrides."""
    matches = {text: re.fullmatch(r"recipe\.scoring\.(\w+)=(.*)", text) for text in overrides}
    rules = {match[1]: match[2] for match in matches.values() if match}
    return rules, [text for text in overrides if not matches[text]]


def for_other_data(data: dict[str, Any], overrides: list[str]) -> DataConfig:
    return with_overrides(_without_the_files(data), overrides)


def _without_the_files(data: dict[str, Any]) -> dict[str, Any]:
    """Reset the settings that belong to the run's own files."""
    columns = data["columns"] | {"group": None}
    return data | {
        "root": None,
        "label_files": None,
        "group_pattern": None,
        "encoding": None,
        "columns": columns,
    }


def unknown_key_message(key: str) -> str:
    known = dict(flatten(OmegaConf.to_container(OmegaConf.structured(RunConfig))))
    close = difflib.get_close_matches(key, [*known, *GROUPS], 1)
    hint = f"Did you mean {close[0]}?" if close else "`--cfg job` lists the settings."
    return f"There is no setting {key}. {hint}"
