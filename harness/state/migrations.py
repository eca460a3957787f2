"""Bring what an earlier release stored up to today's schemas. Every reader calls `upgrade`."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.state.files import Damaged
from harness.state.schemas import FORMATS
from harness.state.stored_config import OPTIONAL

Content = dict[str, Any]

# By `_target_`: the settings that a config of version 1 may lack, and what its run then had.
_TEXT: Content = {"form": "NFC", "lowercase": True, "punctuation": True, "tags": True}
_SPEECH: Content = {
    "consistency": 0.0,
    "text": {"subwords": None},
    "features": {"normalise": "clip"},
    "augment": {"silence_s": 0.0, "by_length": False, "noise": None, "reverb": None}
    | {"share": 0.5, "snr_db": [5, 20]},
}
_IMAGES: Content = {
    "cutmix": 0.0,
    "images": {"max_zoom": None, "fit": "crop", "range": None, "alternate_flip": False}
    | {"min_area": 1.0, "policy": None, "erase": 0.0},
}
_UNSTATED: dict[str, Content] = {
    "harness.recipes.ctc_speech.SpeechRecipe": _SPEECH,
    "harness.recipes.ctc_speech.models.ConvBiLSTM": {"conv_layers": 0},
    "harness.recipes.vision.VisionRecipe": _IMAGES,
    "harness.recipes.vision.MultilabelRecipe": _IMAGES,
    "harness.recipes.vision.models.SmallResNet": {"activation": "relu"},
}


def upgrade(name: str, path: Path, content: Content) -> Content:
    """`content`, which was read from `path`, in the current version of the format `name`."""
    found, current = content.get("format"), FORMATS[name]
    if not isinstance(found, int):
        raise Damaged(f"{path} has no format version, so this program did not write it.")
    if found > current:
        raise InputError(
            f"{path} has format {found}, and this release reads up to {current}. Upgrade it."
        )
    try:
        for version in range(found, current):
            MIGRATIONS[name, version](content)
    except KeyError as missing:
        raise Damaged(f"{path} is not a whole {name}: it lacks {missing}.") from None
    return content | {"format": current}


def _config_1_to_2(config: Content) -> None:
    for node in (config.get("recipe"), config.get("model")):
        if isinstance(node, dict):
            _fill(node, _UNSTATED.get(str(node.get("_target_")), {}))
    recipe = config.get("recipe")
    if recipe and isinstance(config.get("data"), dict):
        config["data"].setdefault("whole", True)
    if isinstance(recipe, dict) and _UNSTATED.get(str(recipe.get("_target_"))) is _SPEECH:
        # Its scores were on the text that it was trained on.
        text = recipe["text"] = _TEXT | recipe.get("text", {})
        recipe.setdefault("scoring", {key: text[key] for key in _TEXT} | {"spaces": True})
    # A user's class in the place of a default model got these two only if it took them.
    model = config.get("model")
    if isinstance(model, dict) and not str(model.get("_target_")).startswith("harness."):
        optional = [name for name in ("conv_layers", "activation") if name in model]
        model |= {OPTIONAL: optional} if optional else {}


def _fill(section: Content, values: Content) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(section.get(key), dict):
            _fill(section[key], value)
        elif not isinstance(value, dict):
            section.setdefault(key, copy.copy(value))


def _checkpoint_1_to_2(content: Content) -> None:
    if "state" not in content:  # best.pt is unchanged.
        return
    overrides = content.pop("plan")
    overrides |= {"reference_kernels_from": overrides.pop("native_ctc_from"), "refill_from": None}
    overrides |= {"skipped_steps": set(), "absences": {}}
    content["state"]["size_detector"]["fastest"] = 0.0, 0, 0, 0.0
    content["healing"] = {
        "overrides": overrides,
        "log": content.pop("ledger"),
        "extra_steps": content.pop("extra_steps"),
    }
    content |= {"validation_identity": content.pop("scoring"), "user_loop": None, "mistakes": {}}
    # Only a guard left `processes` unset. It stored too little of its loop to be resumed.
    guarded = content["config"]["processes"] is None
    loop = "a guard that stored no record of its loop" if guarded else "the trainer's"
    content["identity"] |= {"the loop": loop, "shuffling": True}


def _checkpoint_2_to_3(content: Content) -> None:
    _config_1_to_2(content["config"])
    if "state" in content:
        _healing_state_1_to_2(content)
    for own in (content, *content.get("ranks", ())) if "state" in content else ():
        # A guard stored other modules by their number, so only the ends of their names are known.
        others = own["state"].pop("other_modules", {"written": ()})
        tensors = {f".{name}": others["tensors"][name] for name in sorted(others["written"])}
        own["state"]["found"] = {"roots": [], "places": {}, "tensors": tensors}
        if own["user_loop"]:
            own["user_loop"]["settings"]["epoch_steps"] = None


def _healing_state_1_to_2(content: Content) -> None:
    content["healing"]["overrides"]["weighing"] = None


def _bundle_1_to_2(content: Content) -> None:
    content["entry"] = "train" if content["code"] else "fit"
    content |= {"cause": None, "advice": "", "loss": None}


def _bundle_2_to_3(content: Content) -> None:
    _config_1_to_2(content["config"])
    _config_1_to_2(content["code"] or {})


# (format, version): the function that turns that version into the next one, in place.
MIGRATIONS: dict[tuple[str, int], Callable[[Content], None]] = {
    ("config", 1): _config_1_to_2,
    ("checkpoint", 1): _checkpoint_1_to_2,
    ("checkpoint", 2): _checkpoint_2_to_3,
    ("healing state", 1): _healing_state_1_to_2,
    ("bundle", 1): _bundle_1_to_2,
    ("bundle", 2): _bundle_2_to_3,
}
