"""NumPy, with ml_dtypes."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from narrowcast._arrays.library import Adopted, Array, Library, QuickClaim, Shape, Strip
from narrowcast._spec.dtypes import dtype_name, numpy_dtype

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


class NumpyLibrary(Library):
    name = "NumPy"

    def address(self, array: Array) -> int:
        # The data pointer follows the object's header. Every compiled extension reads it there, so it cannot move, and
        # `array.ctypes.data` takes as long as converting a few thousand values.
        return _pointer_at(id(array) + _DATA_FIELD).value

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        return functools.partial(np.empty, shape, dtype)

    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        return np.full(shape, value, dtype)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.transpose(axes)

    def multiply(self, x: Array, strips: Iterable[Strip], bias: Array | None, out: Array) -> None:
        with np.errstate(all="ignore"):
            for rows, values, _ in strips:
                np.matmul(x, values.T, out=out[:, rows])
            if bias is not None:
                out += bias

    def read(self, array: Array, start: int, size: int) -> bytes:
        return ctypes.string_at(self.address(array) + start, size)

    def claim(self, out: Array) -> None:
        if not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError("out must be contiguous and writable")
        if not out.dtype.isnative:
            raise ValueError("out must be in this machine's byte order")

    def quick_claim(self, models: Sequence[Array]) -> QuickClaim:
        types = [(model.dtype, model.shape) for model in models]

        def claim(outs: Sequence[Any], inputs: Sequence[Any]) -> bool:
            others = [given for given in inputs if isinstance(given, np.ndarray)]
            for position, out in enumerate(outs):
                # `carray` is contiguous, aligned and writable.
                if type(out) is not np.ndarray or (out.dtype, out.shape) != types[position] or not out.flags.carray:
                    return False
                for other in others:
                    if np.may_share_memory(out, other):
                        return False
                others.append(out)
            return True

        return claim

    def byte_strides(self, array: Array) -> Shape:
        return tuple(array.strides)

    def overlaps(self, out: Array, array: Array) -> bool:
        return bool(np.shares_memory(out, array))


NUMPY = NumpyLibrary()


def adopt(array: Array) -> Adopted:
    if array.dtype.isnative:
        return NUMPY, array, None if array.flags.c_contiguous else array.strides
    if array.dtype.type.__module__ == "numpy":
        return NUMPY, np.array(array, array.dtype.newbyteorder("="), order="C"), None
    # `astype` would leave ml_dtypes' bytes as they are.
    words = np.dtype(f"u{array.itemsize}")
    return NUMPY, array.view(words.newbyteorder()).astype(words, order="C").view(array.dtype.newbyteorder()), None


def find_device(device: Any) -> str:
    if str(device) != "cpu":
        raise ValueError(f"device must be 'cpu' for NumPy arrays, not {device!r}: for another, use torch, CuPy or JAX")
    return "cpu"


def move(array: Array, device: str) -> Array:
    return array


def from_numpy(array: Array, device: str | None = None) -> Array:
    return array.view(numpy_dtype(dtype_name(array.dtype)))
