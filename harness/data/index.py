"""A file cache for results that need a pass over a whole corpus. It never changes a result."""

import hashlib
import logging
import os
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from harness import __version__
from harness.config import DataConfig
from harness.data.cache import cache_folder

log = logging.getLogger(__name__)

Arrays = tuple[np.ndarray, ...]


class IndexCache:
    """A folder that any number of jobs share. A damaged file counts as a cache miss."""

    def __init__(self, config: DataConfig) -> None:
        self.folder = cache_folder(config) / "index-2"
        self.limit = int(config.cache_gb * 2**30)

    def path(self, key: object, suffix: str) -> Path:
        """`key` names all that it depends on: files by their fingerprint, and settings."""
        text = ascii((__version__, sys.version_info[:2], key))
        return self.folder / (hashlib.blake2b(text.encode(), digest_size=16).hexdigest() + suffix)

    def arrays(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        if (found := self.load(key)) is None:
            self.store(key, found := compute())
        return found

    def load(self, key: object) -> Arrays | None:
        damage = OSError, ValueError, EOFError, zipfile.BadZipFile  # A zip file has checksums.
        with suppress(*damage):
            if self.limit:
                with open(path := self.path(key, ".npz"), "rb") as file, np.load(file) as stored:
                    self.mark_as_used(path)
                    return tuple(stored.values())
        return None

    def store(self, key: object, arrays: Arrays) -> None:
        self.write(self.path(key, ".npz"), lambda file: np.savez(file, *arrays))

    def write(self, path: Path, fill: Callable[[IO[bytes]], object]) -> None:
        """The file appears whole or not at all. If writing fails, the cache turns itself off."""
        if not self.limit:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as aside:
                with open(partial := Path(aside, path.name), "wb") as file:
                    fill(file)
                partial.replace(path)
        except OSError as error:
            log.warning("No index in %s: %s. See data.cache_dir.", self.folder, error.strerror)
            self.limit = 0

    def mark_as_used(self, path: Path) -> None:
        with suppress(OSError):
            os.utime(path)

    def prune(self) -> None:
        """Down to the limit, the least recently used first. What a job has just used stays."""
        with suppress(OSError):
            files = [(path.stat(), path) for path in self.folder.rglob("*.*")]
            excess = sum(status.st_size for status, _ in files) - self.limit
            for status, path in sorted(files, key=lambda pair: pair[0].st_mtime):
                if excess > 0 and time.time() - status.st_mtime > 3600:
                    path.unlink()
                    excess -= status.st_size
