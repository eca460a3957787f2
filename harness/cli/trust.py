"""A stored config must not choose what code runs, unless the user says that it may."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from harness.config import DataConfig, flatten
from harness.data.cache import cache_folder
from harness.errors import InputError

FLAG = "--trust"
RUN_CODE_IF_SET = ("callback", "data.allow_commands")
# Transformers takes these from `model.*`. They let it unpickle a file, or fetch a kernel's code.
RUN_CODE_IF_PRESENT = ("model.weights_only", "model.allow_all_kernels")


def foreign_code(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that run code other than that of the built-in recipes and models."""
    own = _own_targets()
    return {
        key: value
        for key, value in flatten(config)
        if (key.endswith("_target_") and str(value) not in own)
        or (key in RUN_CODE_IF_SET and value)
        or key in RUN_CODE_IF_PRESENT
    }


def require_trust(
    stored: dict[str, Any],
    source: Path,
    trust: bool,
    commanded: Collection[tuple[str, Any]] = (),
) -> None:
    """`commanded` has the keys and values that the command gives by itself. They need no trust."""
    foreign = [pair for pair in foreign_code(stored).items() if pair not in commanded]
    if foreign and not trust:
        named = ", ".join(f"{key}={value}" for key, value in foreign)
        raise InputError(
            f"This has to run code that the stored run names: {named}. "
            f"If you trust that code and {source}, add {FLAG}."
        )


def note_own_export(file: Path) -> None:
    # Without the mark, loading this export needs --trust, like an export from elsewhere.
    with suppress(OSError):
        (mark := _mark_of(file)).parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def require_own_export(file: Path) -> None:
    """torch unpickles parts of an exported program, so only one that this user wrote is safe."""
    if not _mark_of(file).exists():
        raise InputError(
            f"Loading {file} can run code, and it was not exported here. If you trust it, add "
            f"{FLAG}. An ONNX export needs no trust."
        )


def _mark_of(file: Path) -> Path:
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    return cache_folder(DataConfig()) / "exports" / digest


def _own_targets() -> set[str]:
    """The targets in the shipped configs. A prefix test would admit what our modules import."""
    conf = resources.files("harness.conf")
    files = [file for group in ("recipe", "model") for file in (conf / group).iterdir()]
    settings = (pair for file in files for pair in flatten(yaml.safe_load(file.read_bytes())))
    return {value for key, value in settings if key.endswith("_target_")}
