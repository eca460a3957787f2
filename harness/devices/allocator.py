"""glibc's allocator trades memory for speed: it keeps freed blocks, so that no page faults recur.

`mallopt` is called directly, since glibc reads its tunables only at the start of a process.
"""

import ctypes
import platform
import sys
from functools import cache
from typing import Any

import psutil

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make glibc keep freed blocks for reuse, which saves page faults in every step.

    Memory use then stays near its peak. So only `harness train` calls this, and `fit` leaves the
    user's process as it is.
    """
    if glibc := _glibc():
        # Blocks below this size come from the heap. 32 MB is the highest value that glibc accepts.
        glibc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        glibc.mallopt(M_TRIM_THRESHOLD, -1)  # Never shrink the heap.


def return_freed_memory() -> None:
    """Restore glibc's defaults and give freed memory back to the system, when memory is short.

    In a heap that never shrinks, a small long-lived block can prevent the reuse of a large gap.
    """
    if glibc := _glibc():
        glibc.mallopt(M_MMAP_THRESHOLD, 2**17)  # These two are what glibc begins with.
        glibc.mallopt(M_TRIM_THRESHOLD, 2**17)
        glibc.malloc_trim(0)


def all_in_use() -> int:
    """The heap, and an estimate for Python's small objects, which do not lie on it."""
    return heap_in_use() + 64 * sys.getallocatedblocks()


def heap_in_use() -> int:
    """Without what the allocator keeps for reuse, where it tells that."""
    if hasattr(psutil, "heap_info"):
        return sum(psutil.heap_info()[:2])
    return psutil.Process().memory_info().rss
