"""The settings that a command takes from a stored run: those that it does not name itself.

Presets change between releases, and users edit their own. What a run began with stays as it was.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.cli.arguments import key_of
from harness.cli.compose import GROUPS, typed
from harness.config import RunConfig, flatten
from harness.state.checkpoints import find_trained
from harness.state.tensor_files import peek

OF_ONE_ATTEMPT = ("resume", "readmit", "trainer.max_time")
SECTION_OF = {"recipe": "recipe", "model": "model", "optimizer": "optim", "drill": "drill"}
# With other values of these, the same weights would not fit or would compute something else.
OF_THE_WEIGHTS = (
    *("model.channels", "model.width", "model.widths", "model.depths", "model.layers"),
    *("model.conv_layers", "model.heads", "model.kernel_size", "model.stride", "model.activation"),
    *("recipe.features", "recipe.images.size", "recipe.images.max_zoom", "recipe.images.fit"),
    *("recipe.images.range", "recipe.images.flip"),
)


def continued(
    stored: dict[str, Any],
    composed: RunConfig,
    overrides: Iterable[str],
    choices: dict[str, str | None],
) -> RunConfig:
    """The stored run's config, overridden by the settings that the command names explicitly."""
    values, own = copy.deepcopy(stored), asdict(composed)
    stored_choices = values.pop("choices", {})
    named = list(OF_ONE_ATTEMPT)
    for key in map(key_of, overrides):
        if key == "schedule":
            named.append("schedule.name")
        elif key not in GROUPS:
            named.append(key)
        elif choices.get(key) != stored_choices.get(key):  # An experiment may set anything.
            named += [SECTION_OF[key]] if key in SECTION_OF else own.keys() - {"processes"}
    for key in named:
        _copy_setting(key, own, values)
    return typed(RunConfig, values)


def differences(kept: RunConfig, composed: RunConfig) -> list[str]:
    """The settings of `kept` that a new run of the same command would not have, as overrides."""
    fresh = dict(flatten(asdict(composed)))
    settled_at_the_start = "processes", "trainer.best_metric"
    return [
        f"{key}={value}"
        for key, value in flatten(asdict(kept))
        if fresh.get(key) not in (value, "auto") and key not in settled_at_the_start
    ]


def fitted_to_init_from(config: RunConfig, overrides: Iterable[str]) -> RunConfig:
    """Copy the model's shape and input settings from the `init_from` run, so its weights fit.

    Settings that the command names explicitly are kept.
    """
    if not config.init_from:
        return config
    stored, values = peek(find_trained(Path(config.init_from)))["config"], asdict(config)
    if stored.get("model", {}).get("_target_") != config.model.get("_target_"):
        return config
    named, own = set(map(key_of, overrides)), dict(flatten(values))
    for key, _ in flatten(stored):
        if (
            key in own
            and _is_within(key, OF_THE_WEIGHTS)
            and not _is_within(key, named - {*GROUPS})
        ):
            _copy_setting(key, stored, values)
    return typed(RunConfig, values)


def _is_within(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _copy_setting(key: str, source: dict[str, Any], target: dict[str, Any]) -> None:
    """A setting or a whole section. One that `source` lacks, as after `~key`, is removed."""
    first, _, rest = key.partition(".")
    if rest and all(isinstance(each.get(first), dict) for each in (source, target)):
        _copy_setting(rest, source[first], target[first])
    elif first in source:
        target[first] = source[first]
    else:
        target.pop(first, None)
