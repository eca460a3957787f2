"""The presets change between releases. What a stored run was trained with must not."""

import copy
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from harness.cli.compose import GROUPS, flatten, typed
from harness.config import OptimConfig, RunConfig

# The settings that a resumed run keeps, and those that its weights need in a new run.
OF_THE_PRESETS = (
    *("recipe.", "model.", "optim.", "schedule.", "data.batch_"),
    *("trainer.max_epochs", "trainer.validate_every_epochs", "trainer.best_"),
)
OF_THE_WEIGHTS = ("model.", "recipe.features.")


def with_its_settings(
    config: RunConfig, stored: dict[str, Any], prefixes: tuple[str, ...], given: Collection[str]
) -> RunConfig:
    """If an earlier release wrote `stored`: `config`, with that one's settings under `prefixes`.

    `given` are the command line's overrides, and those still count.
    """
    overrides = dict(text.lstrip("+~").partition("=")[::2] for text in given)
    chosen, values = stored.get("choices", {}), asdict(config)
    if (
        "recipe" not in stored
        or stored["optim"].keys() >= asdict(OptimConfig()).keys()  # It has today's keys.
        or any(
            stored[part].get("_target_") != values[part].get("_target_")
            for part in ("recipe", "model")
        )
        or (
            prefixes is OF_THE_PRESETS
            and any(overrides.get(g, str(chosen.get(g))) != str(chosen.get(g)) for g in GROUPS)
        )
    ):
        return config
    theirs = dict(flatten(copy.deepcopy(stored)))
    for key in dict(flatten(values)) | theirs:
        if key.startswith(prefixes) and not any(
            f"{key}.".startswith(f"{o}.") for o in overrides if o not in GROUPS
        ):
            *path, last = key.split(".")
            section = values
            for name in path:
                section = section.setdefault(name, {})
            if key in theirs:
                section[last] = theirs[key]
            else:
                del section[last]  # The default in the code is what that release did.
    return typed(RunConfig, values)
