"""The base class of the speech and image samples: a list of rows, and their caches."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from harness.config import DataConfig
from harness.data.cache import DiskCache, MemoryCache
from harness.data.packed import Rows
from harness.data.samples import Samples
from harness.process.output import plural

from .deleted import entry_of
from .listing import first_few
from .shards import parts


class ManifestSamples(Samples):
    """A row is a named tuple with `id`, `file` (which may be empty), `part` and `where`."""

    def __init__(self, rows: Rows[Any], data: DataConfig) -> None:
        self.rows = rows
        self._memory, self._disk = MemoryCache(), DiskCache(data)
        if any(parts.is_in_a_shard(piece[0].part) for piece in rows.pieces()):
            self.blocks, window = rows.derived("blocks", lambda: parts.blocks_of(rows))
            self.window = int(window)

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, index: int, augment: bool) -> Any:
        return self.load_in_epoch(index, 0 if augment else None)

    @abstractmethod
    def load_in_epoch(self, index: int, epoch: int | None) -> Any: ...

    def id(self, index: int) -> str:
        return self.rows[index].id

    def file(self, index: int) -> Path | None:
        row = self.rows[index]
        return Path(row.file) if row.file and not row.part else None

    def where(self, index: int) -> str:
        return self.rows[index].where

    def entry(self, index: int) -> dict[str, Any]:
        return entry_of(self.rows, index)

    def torn_shards(self, problems: dict[int, str]) -> str | None:
        """A line for the console, since any number of lost samples count as one."""
        rows = (self.rows[index] for index, why in problems.items() if parts.TORN in why)
        if not (names := [Path(file).name for file in dict.fromkeys(row.file for row in rows)]):
            return None
        return f"Samples are lost in {plural(len(names), 'damaged shard')}: {first_few(names)}."

    def digests(self) -> list[str]:
        compute = super().digests
        return self.rows.derived("digests", lambda: (np.array(compute()),))[0].tolist()
