"""The presets change between releases. What a stored run was trained with must not."""

from collections.abc import Collection
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

from harness.cli.compose import flatten, typed
from harness.config import RunConfig
from harness.state.checkpoints import find_trained
from harness.state.tensors import peek

# A key, its value in release 1, and today's. A run that lacks the key had the first of those.
Change = tuple[str, Any, Any]
OF_THE_MODEL: list[Change] = [
    ("recipe.features.normalise", "clip", "speech"),
    ("recipe.images.max_zoom", None, 4),
    ("model.conv_layers", 0, 3),
    ("model.layers", 3, 2),
    ("model.widths", [32, 64, 128], [32, 96, 192]),
    ("model.activation", "relu", "gelu"),
]
OF_THE_TRAINING: list[Change] = [
    # The speech recipe, and conv_bilstm
    ("recipe.consistency", 0.0, 0.2),
    ("recipe.augment.stretch", 0.15, 0.2),
    ("recipe.augment.warp", 0.08, 0.12),
    ("recipe.augment.time_masks_per_s", 1.0, 2.5),
    ("recipe.augment.silence_s", 0.0, 0.4),
    ("recipe.augment.by_length", False, True),
    ("trainer.max_epochs", 30, 15),
    ("trainer.max_epochs", 80, 50),
    ("model.dropout", 0.15, 0.1),
    ("optim.name", "adamw", "muon"),
    ("optim.lr", 6e-3, 1e-2),
    # The vision recipes
    ("recipe.images.fit", "crop", "squash"),
    ("recipe.images.alternate_flip", False, True),
    ("recipe.images.erase", 0.0, 0.4),
    ("optim.lr", 2e-2, 1.5e-2),
    # timm
    ("recipe.images.jitter", 0.15, 0.0),
    ("data.batch_size", 64, 32),
    ("optim.backbone_lr_factor", 0.2, None),
    ("optim.layer_decay", 1.0, 0.85),
    # timm, and conv_bilstm
    ("schedule.name", "cosine", "linear"),
]
GROUP_OF = {"schedule.name": "schedule", "optim.name": "optimizer"}


def as_it_began(config: RunConfig, stored: dict[str, Any], overrides: Collection[str]) -> RunConfig:
    """For a run that its first command continues, which now composes to other values."""
    return _undo([*OF_THE_MODEL, *OF_THE_TRAINING], config, stored, overrides)


def fitted_to_init_from(config: RunConfig, overrides: Collection[str]) -> RunConfig:
    """For a new run, whose model has to take the stored weights that it starts from."""
    if not config.init_from:
        return config
    stored = peek(find_trained(Path(config.init_from)))["config"]
    return _undo(OF_THE_MODEL, config, stored, overrides)


def _undo(
    changes: list[Change], config: RunConfig, stored: dict[str, Any], overrides: Collection[str]
) -> RunConfig:
    """What the command line gives still counts."""
    given = {text.lstrip("+~").partition("=")[0] for text in overrides}
    values, theirs = asdict(config), dict(flatten(stored))
    ours = dict(flatten(values))
    for key, former, today in changes:
        is_named = key in given or GROUP_OF.get(key) in given
        is_the_presets = key in ours and ours[key] == today and not is_named
        if is_the_presets and theirs.get(key, former) == former:
            *path, last = key.split(".")
            reduce(dict.__getitem__, path, values)[last] = former
    return typed(RunConfig, values)
