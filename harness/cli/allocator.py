"""Keep freed memory in the process. Only the command does this: `fit` runs in the user's own."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Else glibc returns old activations and snapshots, and new ones fault their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.
        mallopt(M_TRIM_THRESHOLD, -1)  # Never.
