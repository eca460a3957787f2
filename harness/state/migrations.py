"""Bring what an earlier release stored up to today's schemas. Every reader calls `upgrade`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.state.files import Damaged
from harness.state.schemas import FORMATS

Content = dict[str, Any]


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


def _bundle_1_to_2(content: Content) -> None:
    content["entry"] = "train" if content["code"] else "fit"
    content |= {"cause": None, "advice": "", "loss": None}


# (format, version): the function that turns that version into the next one, in place.
MIGRATIONS: dict[tuple[str, int], Callable[[Content], None]] = {
    ("checkpoint", 1): _checkpoint_1_to_2,
    ("bundle", 1): _bundle_1_to_2,
}
