"""The CUDA driver, in the primary context that torch, CuPy and JAX share."""

import ctypes
import functools
import math
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from narrowcast._backends.base import Memory
from narrowcast._errors import BackendError

_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MOST_SHARED_BYTES = 16, 75, 76, 97
_MOST_DYNAMIC_SHARED_BYTES = 8
_CLUSTER_DIMENSIONS, _PROGRAMMATIC_SERIALIZATION = 4, 6
_OVERLAPS_IN_GRAPHS = 12030
"""The first driver that can capture a launch which overlaps the last."""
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


class Grid(NamedTuple):
    thread_blocks: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    """How many thread blocks, along the first axis, can reach each other's shared memory."""
    overlaps: bool = False
    """Whether the kernel may start early, as it waits by itself for the one before it."""


@functools.cache
def _attributes(cluster: int, overlaps: bool) -> ctypes.Array[ctypes.c_char]:
    """An array of CUlaunchAttribute. The cache keeps it alive."""
    packed = b""
    if cluster > 1:
        packed += struct.pack("I4x3I52x", _CLUSTER_DIMENSIONS, cluster, 1, 1)
    if overlaps and _query("cuDriverGetVersion", ctypes.c_int) >= _OVERLAPS_IN_GRAPHS:
        packed += struct.pack("I4xI60x", _PROGRAMMATIC_SERIALIZATION, 1)
    return ctypes.create_string_buffer(packed, len(packed))


class Gpu:
    def __init__(self, ordinal: int) -> None:
        _check(_driver().cuInit(0), "start")
        device = _query("cuDeviceGet", ctypes.c_int, ordinal)
        major, minor, self.multiprocessors, self.shared_bytes = (
            _query("cuDeviceGetAttribute", ctypes.c_int, key, device)
            for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSORS, _MOST_SHARED_BYTES)
        )
        self.capability: int = 10 * major + minor
        self._context = _query("cuDevicePrimaryCtxRetain", _Pointer, device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _check(_driver().cuCtxPushCurrent_v2(_Pointer(self._context)), "switch to the array's device")
        try:
            yield
        finally:
            _query("cuCtxPopCurrent_v2", _Pointer)

    def load(self, image: bytes, name: str, shared_bytes: int = 0) -> int:
        """The handle of a kernel."""
        with self._current():
            module = _query("cuModuleLoadData", _Pointer, image)
            kernel = int(_query("cuModuleGetFunction", _Pointer, _Pointer(module), name.encode()))
            if shared_bytes:
                status = _driver().cuFuncSetAttribute(_Pointer(kernel), _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
                _check(status, "give a kernel its shared memory")
        return kernel

    def launcher(
        self, kernel_for: Callable[[bool], int], grid: Grid, memory: Memory
    ) -> Callable[[list[int], bytes], None]:
        """A function of the arrays' addresses, and of the kernel's packed arguments.

        `kernel_for` is asked once for arrays that are all aligned to 16 bytes, and once for others.
        """
        stream, context = memory.stream, self._context
        start, current_context = _driver().cuLaunchKernelEx, _driver().cuCtxGetCurrent
        attributes = _attributes(grid.cluster, grid.overlaps)
        listed = (ctypes.addressof(attributes), len(attributes) // 72) if len(attributes) else (0, 0)
        sizes = (*grid.thread_blocks, grid.threads, 1, 1, grid.shared_bytes)
        # CUlaunchConfig, for each stream.
        configuration = functools.cache(lambda handle: struct.pack("7IPPI4x", *sizes, handle or 0, *listed))
        function = functools.cache(lambda alignment: _Pointer(kernel_for(alignment == 16)))
        # These are local names because a small call would notice each attribute lookup.
        byref, text, gcd = ctypes.byref, ctypes.c_char_p, math.gcd

        def launch(addresses: list[int], arguments: bytes) -> None:
            kernel, parameters = function(gcd(16, *addresses)), byref(text(arguments))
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

        return launch
