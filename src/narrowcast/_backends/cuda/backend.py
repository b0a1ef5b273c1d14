"""Loading and launching kernels through the CUDA driver, in the primary context that torch, CuPy and JAX share."""

import ctypes
import functools
import math
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from narrowcast._backends.base import Backend, Memory, Operands, Run, as_words, picker
from narrowcast._backends.cuda.compiler import architecture_for, compile_source, kernel_source
from narrowcast._backends.cuda.schedule import CudaSchedule
from narrowcast._backends.cuda.target import cuda_target
from narrowcast._errors import BackendError
from narrowcast._ir.memory import Kernel
from narrowcast._kernels.linear.product import Product
from narrowcast._kernels.work import Launch
from narrowcast._spec.numbers import ceiling_divide

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_LARGEST_GRID = 2**31 - 1
_Pointer = ctypes.c_void_p
_PointerSlot = _Pointer * 1
"""Passed to a function as it is, which is quicker than `byref`."""


@functools.cache
def _driver() -> ctypes.CDLL:
    """Called directly, since a launch through the bindings' wrappers costs several microseconds more.

    No function has `argtypes`, so a handle must be passed as a `_Pointer`: a bare int would lose its upper half.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise BackendError(f"the CUDA back end needs NVIDIA's driver: install it ({error})") from error
    return driver


def _check(status: int, action: str) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise BackendError(f"CUDA could not {action}: {(text.value or b'unknown error').decode()} (error {status})")


def _query(function: str, kind: Any, *arguments: Any) -> Any:
    """Call a driver function whose first parameter receives the answer."""
    answer = kind()
    _check(getattr(_driver(), function)(ctypes.byref(answer), *arguments), f"answer {function}")
    return answer.value


class CudaBackend(Backend[int]):
    def __init__(self, ordinal: int, native: bool) -> None:
        _check(_driver().cuInit(0), "start")
        device = _query("cuDeviceGet", ctypes.c_int, ordinal)
        major, minor = (
            _query("cuDeviceGetAttribute", ctypes.c_int, key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        self._context = _query("cuDevicePrimaryCtxRetain", _Pointer, device)
        self.architecture = architecture_for(10 * major + minor)
        super().__init__(CudaSchedule(cuda_target(self.architecture.replace("compute_", "sm_"), native)))

    @contextmanager
    def _current(self) -> Iterator[None]:
        _check(_driver().cuCtxPushCurrent_v2(_Pointer(self._context)), "switch to the array's device")
        try:
            yield
        finally:
            _query("cuCtxPopCurrent_v2", _Pointer)

    def source(self, kernel: Kernel) -> str:
        return kernel_source(kernel)

    def compile(self, kernel: Kernel) -> int:
        image = compile_source(self.source(kernel), self.architecture)
        with self._current():
            module = _query("cuModuleLoadData", _Pointer, image)
            return int(_query("cuModuleGetFunction", _Pointer, _Pointer(module), kernel.name.encode()))

    def fuses_product(self, product: Product, rows: int, library_is_quick: bool) -> bool:
        return False

    def prepare(self, launch: Launch, memory: Memory) -> Run:
        work, tiling, items, geometry = launch.work, launch.tiling, launch.items, as_words(launch.geometry)
        threads = tiling.thread_block
        thread_blocks = ceiling_divide(items * tiling.thread_group, threads)
        if thread_blocks > _LARGEST_GRID:
            raise BackendError(
                f"{launch.elements} values in this shape exceed one CUDA grid: convert the array in parts"
            )
        address, stream, context = memory.address, memory.stream, self._context
        start, current_context = _driver().cuLaunchKernelEx, _driver().cuCtxGetCurrent
        # CUlaunchConfig: the grid, the thread block, no shared memory, the stream, no attributes.
        configuration = functools.cache(
            lambda handle: struct.pack("7IPPI4x", thread_blocks, 1, 1, threads, 1, 1, 0, handle or 0, 0, 0)
        )
        # By the bytes to which all the arrays are aligned, up to 16.
        function = functools.cache(
            lambda alignment: _Pointer(self.program(work, replace(tiling, regular=tiling.regular and alignment == 16)))
        )
        pack = struct.Struct(f"{1 + len(work.buffers)}Q{len(geometry)}s{len(work.numbers)}Q").pack
        arrays, numbers = picker(work.buffers), picker(work.numbers)
        # These are local names because a small call would notice each attribute lookup.
        byref, text, gcd = ctypes.byref, ctypes.c_char_p, math.gcd

        def run(operands: Operands) -> None:
            addresses = [*map(address, arrays(operands))]
            kernel = function(gcd(16, *addresses))
            parameters = byref(text(pack(items, *addresses, geometry, *numbers(operands))))
            handle, current = stream(), _PointerSlot()
            current_context(current)
            if current[0] == context and handle is not None:
                if status := start(configuration(handle), kernel, parameters, None):
                    _check(status, "launch a kernel")
                return
            with self._current():
                _check(start(configuration(handle), kernel, parameters, None), "launch a kernel")
                if handle is None:
                    _check(_driver().cuStreamSynchronize(None), "finish a kernel")

        return run


@functools.cache
def cuda_backend(ordinal: int, native: bool) -> CudaBackend:
    return CudaBackend(ordinal, native)
