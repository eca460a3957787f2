"""sizes.npy: the samples' sizes when the run began, from which its batches follow."""

import io
import logging
import zlib
from pathlib import Path

import numpy as np

from harness.state import files

log = logging.getLogger(__name__)

MARK = b"crc:"  # With four bytes more, after the array. NumPy ignores them. Release 1 wrote none.


def write_sizes(path: Path, sizes: np.ndarray) -> None:
    np.save(buffer := io.BytesIO(), sizes)
    with files.replacing(path) as file:
        file.write(buffer.getbuffer())
        file.write(MARK + zlib.crc32(buffer.getbuffer()).to_bytes(4))


def read_sizes(path: Path) -> np.ndarray | None:
    """None if the file is missing or damaged."""
    try:
        content = path.read_bytes()
        if content[-8:-4] == MARK and content[-4:] != zlib.crc32(content[:-8]).to_bytes(4):
            raise ValueError("the checksum does not match")
        return np.load(io.BytesIO(content), allow_pickle=False)
    except FileNotFoundError:
        return None
    except Exception:  # What a torn file raises depends on where it was cut.
        log.warning("%s is damaged, so the sizes are measured anew.", path)
        return None
