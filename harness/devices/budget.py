"""The one budget for all that the harness keeps in host memory.

Snapshots, recorded batches, a trial's copies and caches may together take half of the memory that
the program leaves free. A large copy beyond that lies in a file without a name, which is mapped
into memory. It is used like any other, and the system can drop its pages when it needs the room.
"""

import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.devices.limits import ADDRESSES, DATA, Limit, Limits, in_words

LOOK_EVERY_BYTES = 64 * 2**20  # Asking the system costs as much as copying a few megabytes.
MIN_COUNTED_BYTES = 2**12
MIN_MAPPED_BYTES = 8 * 2**20  # Each map keeps a file open.
IN_MEMORY = ("tmpfs", "ramfs")


class Budget:
    def __init__(self) -> None:
        self.held = 0  # Bytes in memory.
        self.mapped = 0  # Bytes in files.
        self.size = float("inf")  # At the last look.
        self.shortage: str | None = None  # Why copies have gone to the disk, once they have.
        self._folder: Callable[[], Path] | None = None
        self._granted = 0  # The bytes that may be taken before the next look.

    @contextmanager
    def in_force(self, folder: Callable[[], Path]) -> Iterator[None]:
        """For one run. Its `folder` may move."""
        outer = self._folder
        self._folder = folder
        self._limits = Limits()
        self.shortage = None
        self._look()
        try:
            yield
        finally:
            self._folder = outer

    def admits(self, size: int) -> bool:
        """Whether memory has room for these bytes. If they are taken, `count` them."""
        if self._folder and size > self._granted:
            self._look()
            return size <= self.size - self.held
        return True

    def count(self, owner: object, size: int) -> None:
        """These bytes are held for as long as `owner` lives."""
        if size >= MIN_COUNTED_BYTES:
            self._granted -= size
            self._add(owner, "held", size)

    def copies_that_fit(self, size: int, freed: int) -> int:
        """How many copies of `size` bytes fit in memory and on disk, after freeing `freed`."""
        limit = self._look()
        from_disk = min(freed, self.mapped)
        in_memory = self.size - self.held + freed - from_disk
        return int(max(in_memory, 0) // size + (self._room_on_disk(limit) + from_disk) // size)

    def for_records(self, wanted: int) -> float:
        """The bytes that recorded batches may take: no more than half of the budget."""
        return min(wanted, max(self.size / 2, MIN_MAPPED_BYTES))

    def map_if_short(self, size: int) -> mmap.mmap | None:
        """The place for a copy that memory has no room for, if the disk has."""
        if size < MIN_MAPPED_BYTES or self.admits(size):
            return None
        assert self._folder is not None
        if size > self._room_on_disk(limit := self._look()):
            return None
        with suppress(OSError), tempfile.TemporaryFile(dir=self._folder()) as file:
            file.truncate(size)
            # Reserve the space now. Writing to a sparse map on a full disk kills the process
            # (SIGBUS).
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = mmap.mmap(file.fileno(), size)
            self._add(mapped, "mapped", size)
            self.shortage = self.shortage or self.describe(limit)
            return mapped
        return None

    def describe(self, limit: Limit | None = None) -> str:
        free, _, name = limit or self._look()
        return f"Host memory is short: the run leaves {in_words(free + self.held)} of {name}."

    def _look(self) -> Limit:
        limit = self._limits.tightest()
        self.size = (limit.free + self.held) / 2
        self._granted = int(min((self.size - self.held) / 4, LOOK_EVERY_BYTES))
        return limit

    def _room_on_disk(self, limit: Limit) -> int:
        """The bytes that mapped files may still take: half of the free disk space.

        Zero if mapping a file would not relieve the limit, as under `ulimit -v` or on a RAM disk.
        """
        assert self._folder is not None
        folder = self._folder().resolve()
        with suppress(OSError):
            if limit.name == DATA or (limit.name != ADDRESSES and not _is_in_memory(folder)):
                return max(shutil.disk_usage(folder).free - self.mapped, 0) // 2
        return 0

    def _add(self, owner: object, account: str, size: int) -> None:
        self._change(account, size)
        weakref.finalize(owner, self._change, account, -size).atexit = False

    def _change(self, account: str, size: int) -> None:
        vars(self)[account] += size


def _is_in_memory(folder: Path) -> bool:
    mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    own = (mounts[str(each)] for each in (folder, *folder.parents) if str(each) in mounts)
    return next(own, None) in IN_MEMORY


budget = Budget()
