"""How the command's process manages its memory. The library leaves that to the program that calls it."""

import ctypes
import gc
import platform

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

# The settings of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_memory() -> None:
    # A plan has many objects for each tensor, and all stay in use. By default, Python would search them over and over.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Each thread would have a heap of its own, which stays as large as the largest window that it has held.
        mallopt(_M_ARENA_MAX, 1)
        # The one heap keeps a window's pages for the next window, since fresh pages have to be zeroed.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
