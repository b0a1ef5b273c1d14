"""CuPy."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from narrowcast._arrays.library import Adopted, Adopter, Array, Library, Shape
from narrowcast._backends.device import Device
from narrowcast._backends.selection import DEVICE_KINDS
from narrowcast._errors import BackendError
from narrowcast._spec.dtypes import numpy_dtype
from narrowcast._spec.numbers import float32_bits


class CupyLibrary(Library):
    name = "CuPy"

    def __init__(self, device: Device) -> None:
        self.device = device

    def _current(self) -> Any:
        return cupy.cuda.Device(self.device.ordinal)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.device.ordinal).ptr)

    def dtype(self, name: str) -> Any:
        try:
            return self.allocator((0,), numpy_dtype(name))().dtype
        except (TypeError, ValueError):
            return None

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        def allocate() -> Array:
            if cupy.cuda.runtime.getDevice() == self.device.ordinal:
                return cupy.empty(shape, dtype)
            with self._current():
                return cupy.empty(shape, dtype)

        return allocate

    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        with self._current():
            if dtype != np.float32:
                return cupy.full(shape, value, dtype)
            # By its bits, because CuPy compiles its kernels to flush subnormals.
            return cupy.full(shape, float32_bits(value), np.uint32).view(dtype)

    def copy(self, array: Array) -> Array:
        # As integers, because CuPy has no copying kernel for most of ml_dtypes' types.
        with self._current():
            return array.view(f"u{array.itemsize}").copy().view(array.dtype)

    def padded(self, array: Array, shape: Shape) -> Array:
        with self._current():
            return super().padded(array, shape)

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.transpose(axes)

    def read(self, array: Array, start: int, size: int) -> bytes:
        with self._current():
            return bytes(array.reshape(-1).view(cupy.uint8)[start : start + size].get().tobytes())

    def to_host(self, array: Array) -> Array:
        with self._current():
            return array.get()

    def claim(self, out: Array) -> None:
        if not out.flags.c_contiguous:
            raise ValueError("out must be contiguous")

    def byte_strides(self, array: Array) -> Shape:
        return tuple(array.strides)


@functools.cache
def _library(ordinal: int) -> CupyLibrary:
    device = Device("rocm" if cupy.cuda.runtime.is_hip else "cuda", ordinal)
    if device.kind not in DEVICE_KINDS:
        raise BackendError("ROCm arrays have no back end: call .get(), or build on `narrowcast emit hip`")
    return CupyLibrary(device)


def adopt(array: Array) -> Adopted:
    return _library(array.device.id), array, None if array.flags.c_contiguous else array.strides


def adopter(kind: type) -> Adopter:
    return adopt
