"""Files of tensors, which are verified on load and never run code."""

import errno
import io
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.devices.transfers import place_for_loading
from harness.errors import InputError, describe
from harness.state.files import Damaged, replacing
from harness.state.migrations import upgrade
from harness.tensors import nest

ARRAY = "__ndarray__"  # The only key of a dict that stands for a NumPy array.
PEEKED = "labels", "identity", "set_aside", "frozen"
# These errors come from the system, not from the file. If they counted as damage, a good checkpoint
# would be skipped and then pruned.
SYSTEM_ERRORS = (errno.EIO, errno.EACCES, errno.ESTALE, errno.EMFILE, errno.ENOMEM, errno.ETIMEDOUT)


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save(encode(content), file)


def is_storable(value: Any) -> bool:
    """Whether `value` would load again without running code."""
    buffer = io.BytesIO()
    try:
        torch.save(encode(value), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def encode(content: Any) -> Any:
    """Replace NumPy's numbers and arrays, which a `weights_only` load refuses."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else {ARRAY: torch.tensor(value)}

    return nest.map_leaves(plain, content, lambda v: isinstance(v, np.generic | np.ndarray))


def decode(content: Any) -> Any:
    def is_array(value: Any) -> bool:
        return isinstance(value, dict) and ARRAY in value

    return nest.map_leaves(lambda leaf: leaf[ARRAY].cpu().numpy(), content, is_array)


def load_tensors(path: Path) -> dict[str, Any]:
    """Load without running code, after checking the checksums that torch.load ignores."""
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        content = torch.load(path, place_for_loading(path.stat().st_size), weights_only=True)
    if not isinstance(content, dict):
        raise Damaged(f"{path} was not written by this program.")
    return decode(content)


def peek(path: Path) -> dict[str, Any]:
    """What a checkpoint says of its run, in a time that does not depend on its tensors."""
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith("/data.pkl"):
                    archive.read(name)  # This verifies it.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        content = upgrade("checkpoint", path, content)
        return {"config": content["config"]} | {
            key: content[key] for key in PEEKED if key in content
        }


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """An error in this block is one of the file, or else of the system."""
    try:
        yield
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise Damaged(f"{path} holds more than plain data, so it was not loaded.") from None
    except Exception as error:  # What a torn file raises depends on where it was cut.
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in SYSTEM_ERRORS:
            raise InputError(f"Cannot read {path} now ({describe(error)}). Try again.") from None
        raise Damaged(f"{path} is damaged ({describe(error)}).") from None
