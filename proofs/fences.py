"""No kernel touches a byte outside its arrays: guard pages on the CPU, and compute-sanitizer on CUDA."""

import contextlib
import ctypes
import faulthandler
import math
import mmap
import sys

import numpy as np
import pytest

from narrowcast import _settings
from narrowcast._arrays.numpy import NUMPY
from proofs import workload
from proofs.commands import run

_PAGE = mmap.PAGESIZE
_LENGTHS = (*range(2, 66), *(2**power + step for power in (7, 8, 9) for step in (-1, 0, 1)))
SHAPES = (*workload.SHAPES, *((length,) for length in _LENGTHS), *((3, length) for length in range(1, 18)))


def fenced(shape, dtype, at_end):
    """An array that ends, or starts, where a page that cannot be touched does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = -(-size // _PAGE) * _PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
    for fence in (memory, memory[-_PAGE:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(_PAGE), 0) == 0
    return memory[_PAGE + (room - size) * at_end :][:size].view(dtype).reshape(shape)


@contextlib.contextmanager
def fencing(backend, at_end):
    """Fence each input, and all that the library allocates: results, scales and scratch arrays."""

    def full(shape, value, dtype):
        array = fenced(shape, dtype, at_end)
        array[...] = value
        return array

    def scratch(size):
        array = fenced((size,), np.uint8, at_end)
        return array, array.ctypes.data

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("narrowcast._backends.cpu.backend._scratch", scratch)
        patch.setattr(backend, "upload", lambda raw: full(raw.shape, raw, raw.dtype))
        patch.setattr(NUMPY, "full", full)
        patch.setattr(NUMPY, "allocator", lambda shape, dtype: lambda: fenced(shape, dtype, at_end))
        # Plans keep their allocators.
        _settings.reload()
        yield
    _settings.reload()


def prove(backend, shapes=SHAPES):
    """No access outside an array: guard pages before and after CPU buffers, and compute-sanitizer on CUDA."""
    if backend.name.startswith("cuda"):
        sanitizer = "compute-sanitizer", "--error-exitcode=1", "--padding=256"
        # torch's allocator would hide a stray access inside one of its large blocks.
        command = *sanitizer, sys.executable, "-m", "proofs", "workload", backend.name
        run(*command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        return
    faulthandler.enable()
    for at_end in (True, False):
        with fencing(backend, at_end):
            print(f"With a guard page {'after' if at_end else 'before'} each buffer, ", end="")
            workload.prove(backend, shapes)
