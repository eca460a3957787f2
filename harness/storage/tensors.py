"""Files of tensors, which are verified on load and never run code."""

import errno
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.errors import InputError, describe
from harness.storage.files import Damaged, replacing

# Taking these for damage would pass over a good checkpoint, and later prune it.
NOT_ITS_FAULT = (errno.EIO, errno.EACCES, errno.ESTALE, errno.EMFILE, errno.ENOMEM, errno.ETIMEDOUT)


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
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in NOT_ITS_FAULT:
            raise InputError(f"Cannot read {path} now ({describe(error)}). Try again.") from None
        raise Damaged(f"{path} is damaged ({describe(error)}).") from None
    if not isinstance(content, dict):
        raise Damaged(f"{path} was not written by this program.")
    return content
