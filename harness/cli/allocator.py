"""Tune memory management for the command. `fit` leaves the user's process as it is.

`mallopt` is called directly: glibc reads its tunables from the environment only at process start.
"""

import ctypes
import functools
import gc
import platform
from importlib import import_module

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@functools.cache
def import_torch() -> None:
    """Its objects live for good, and the garbage collector would spend seconds on walking them."""
    gc.disable()
    try:
        import_module("torch._dynamo")  # Every optimizer imports this half too.
        gc.freeze()
    finally:
        gc.enable()


def keep_freed_memory() -> None:
    """Else glibc returns old activations and snapshots, and new ones fault their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.
        mallopt(M_TRIM_THRESHOLD, -1)  # Never.
