"""CuPy."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from narrowcast._arrays import numpy
from narrowcast._arrays.library import Adopted, Adopter, Array, Library, Shape, Strip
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

    def multiply(self, x: Array, strips: Iterable[Strip], bias: Array | None, out: Array) -> None:
        with self._current():
            for rows, values, _ in strips:
                out[:, rows] = x @ values.T
            if bias is not None:
                out += bias

    def read(self, array: Array, start: int, size: int) -> bytes:
        with self._current():
            return bytes(array.reshape(-1).view(cupy.uint8)[start : start + size].get().tobytes())

    def to_host(self, array: Array) -> Array:
        contiguous = array if array.flags.c_contiguous else self.copy(array)
        with self._current():
            return contiguous.get()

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


def find_device(device: Any) -> Any:
    """A `cupy.cuda.Device`, or "cpu"."""
    if isinstance(device, cupy.cuda.Device) or device == "cpu":
        return device
    if device == "cuda":
        return cupy.cuda.Device()
    if not (found := re.fullmatch(r"(?:cuda:)?(\d+)", str(device))):
        raise ValueError(f"device must be a cupy.cuda.Device, its index, 'cuda', 'cuda:N' or 'cpu', not {device!r}")
    if (ordinal := int(found[1])) >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise ValueError(f"device must be one of the {count} that CuPy finds, not {device!r}")
    return cupy.cuda.Device(ordinal)


def move(array: Array, device: Any) -> Array:
    library = _library(array.device.id)
    if isinstance(device, str):
        return library.to_host(array)
    if device.id == array.device.id:
        return array
    # Only a contiguous array can be copied between devices.
    array = array if array.flags.c_contiguous else library.copy(array)
    with device:
        return array.view(f"u{array.itemsize}").copy().view(array.dtype)


def from_numpy(array: Array, device: Any) -> Array:
    if isinstance(device, str):
        raise ValueError("CuPy has no arrays on 'cpu': use library='numpy'")
    array, device = numpy.from_numpy(array), device or cupy.cuda.Device()
    if _library(device.id).dtype(array.dtype.name) is None:
        raise TypeError(f"CuPy has no usable dtype for {array.dtype}")
    with device:
        return cupy.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)
