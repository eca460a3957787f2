"""Writes that a crash cannot tear, and JSON that any parser reads."""

import json
import math
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from harness.errors import InputError, describe


class Damaged(InputError):
    """A stored file is torn, altered, or not ours."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write aside, sync, then rename over `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a NaN or an infinity becomes null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent, ensure_ascii=False, default=str) + "\n"


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(map(to_json, rows)))


def append_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write("".join(map(to_json, rows)))


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save(_without_numpy(content), file)


def _without_numpy(value: Any) -> Any:
    """NumPy's numbers get in through hyperparameters, and cannot be loaded safely."""
    if type(value) is dict:
        return {key: _without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def load_tensors(path: Path) -> dict[str, Any]:
    """Load without running code, after checking the checksums that torch.load ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Damaged(f"{path} holds more than plain data, so it was not loaded.") from None
    except Exception as error:  # What a torn file raises depends on where it was cut.
        raise Damaged(f"{path} is damaged ({describe(error)}).") from None
    if not isinstance(content, dict):
        raise Damaged(f"{path} was not written by this program.")
    return content


def check_format(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int):
        raise Damaged(f"{path} has no format version, so this program did not write it.")
    if found > supported:
        raise InputError(
            f"{path} has format {found}, and this release reads up to {supported}. Upgrade it."
        )
