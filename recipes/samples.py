"""The base class of the speech and image samples: a list of rows, and their caches."""

from pathlib import Path
from typing import Any

from harness.config import DataConfig
from harness.data.cache import DiskCache, MemoryCache
from harness.data.packed import Packed
from harness.data.samples import Samples


class ManifestSamples(Samples):
    """A row is a named tuple with an `id`, a `file` (which may be empty) and a `where`."""

    def __init__(self, rows: Packed[Any], data: DataConfig) -> None:
        self.rows = rows
        self._memory, self._disk = MemoryCache(), DiskCache(data)

    def __len__(self) -> int:
        return len(self.rows)

    def id(self, index: int) -> str:
        return self.rows[index].id

    def file(self, index: int) -> Path | None:
        return Path(file) if (file := self.rows[index].file) else None

    def where(self, index: int) -> str:
        return self.rows[index].where
