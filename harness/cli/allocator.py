"""Tune memory management for the command. `fit` leaves the user's process as it is.

`mallopt` is called directly: glibc reads its tunables from the environment only at process start.
"""

import atexit
import ctypes
import functools
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@functools.cache
def import_torch() -> None:
    """Freeze torch's objects, or the garbage collector spends seconds scanning them in vain."""
    gc.disable()
    try:
        from harness.devices.private_names import find

        find("torch._dynamo")  # Building any optimizer imports this anyway.
        gc.freeze()
        # Frozen objects are never freed, and Triton would report its own as leaks at the exit.
        atexit.register(gc.unfreeze)
    finally:
        gc.enable()


def keep_freed_memory() -> None:
    """Keep freed blocks: if glibc returns them to the OS, every step page-faults them back in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # Smaller blocks use the heap. glibc's maximum.
        mallopt(M_TRIM_THRESHOLD, -1)  # Never shrink the heap.
