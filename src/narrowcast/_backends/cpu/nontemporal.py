"""When to use nontemporal stores. They go around the cache, which spares reading each line of the result first."""

import ctypes
import mmap
import sys

from narrowcast._backends.cpu.target import Processor
from narrowcast._kernels.work import Launch

LEAST_ELEMENTS = 2**25
_SLOWER_WITH_THEM = ("skylake-avx512", "cascadelake", "cooperlake")


def may_pay(launch: Launch, processor: Processor) -> bool:
    suits = sys.platform == "linux" and processor.is_x86 and processor.name not in _SLOWER_WITH_THEM
    return suits and launch.work.widens and launch.tiling.regular and launch.elements >= LEAST_ELEMENTS


def pays_for(address: int, size: int) -> bool:
    """Not into fresh pages: the system zeroes each just before it is written, which leaves it in the cache."""
    page = (address + size // 2) // mmap.PAGESIZE * mmap.PAGESIZE
    resident = ctypes.c_ubyte()
    ctypes.CDLL(None).mincore(ctypes.c_void_p(page), ctypes.c_size_t(1), ctypes.byref(resident))
    return address % 16 == 0 and bool(resident.value & 1)
