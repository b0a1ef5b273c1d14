"""Find the library of whatever the caller passed."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast._arrays import numpy
from narrowcast._arrays.library import Adopted, Adopter, Array, Library

_ADAPTERS = {
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jax", "Tracer"): "jax",
}
_NUMBERS = frozenset({bool, int, float})
_MOST_AXES = 64
"""NumPy refuses lists that are nested deeper."""
_adopters: dict[type, Adopter] = {np.ndarray: numpy.adopt}
array_adopters: dict[type, Adopter] = {np.ndarray: numpy.adopt}
"""For the libraries' own kinds of array that have been met. A hit spares a small call the test of what a value is."""

on_first_use: dict[str, Callable[[], None]] = {}
"""What to do, once, when a library's first array arrives."""


def adapter_name(kind: type) -> str | None:
    names = (_ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)) for base in kind.__mro__)
    return next(filter(None, names), None)


def register(kind: type, adopter: Adopter) -> None:
    """For the package's own kinds of array."""
    _adopters[kind] = adopter


def _check_unmasked(value: Any, depth: int = 0) -> None:
    """`np.asarray` drops masks, also those of arrays in a list, and what they hid would then set a block's scale."""
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ValueError("an array has masked elements, which a kernel cannot skip: pass its .filled(0)")
    if isinstance(value, list | tuple) and depth < _MOST_AXES and not _NUMBERS.issuperset(map(type, value)):
        for item in value:
            _check_unmasked(item, depth + 1)


def _as_numpy(value: Any) -> np.ndarray[Any, Any]:
    _check_unmasked(value)
    return np.asarray(value)


def _adopt_numbers(numbers: Any) -> Adopted:
    array = _as_numpy(numbers)
    if array.dtype.kind in "SUcmM" or (
        array.dtype.kind == "O" and not all(isinstance(item, int | float) for item in array.flat)
    ):
        raise TypeError(
            f"expected an array or real numbers, not a {type(numbers).__name__} that NumPy reads as {array.dtype}"
        )
    try:
        return numpy.adopt(array.astype(np.float64))
    except OverflowError:
        raise ValueError("Python's integers are read as float64, and one is beyond its range") from None


def _adopter(kind: type) -> Adopter:
    if issubclass(kind, np.ndarray | np.generic):
        return lambda array: numpy.adopt(_as_numpy(array))
    if issubclass(kind, list | tuple | range | int | float):
        return _adopt_numbers
    if name := adapter_name(kind):
        if announce := on_first_use.pop(name, None):
            announce()
        return array_adopters.setdefault(kind, importlib.import_module(f"narrowcast._arrays.{name}").adopter(kind))
    if kind.__module__.startswith(("scipy.sparse", "cupyx.scipy.sparse", "jax.experimental.sparse")):
        raise TypeError("sparse arrays are not supported: make the array dense, or convert its .data")
    raise TypeError(f"expected a NumPy, torch, CuPy or JAX array, a list or a number, not {kind.__name__}")


def adopter_of(kind: type) -> Adopter:
    return _adopters.get(kind) or _adopters.setdefault(kind, _adopter(kind))


def adopt_view(x: Any) -> Adopted:
    """It copies only what has no usable memory, such as a list, or an array in another machine's byte order."""
    return (_adopters.get(type(x)) or adopter_of(type(x)))(x)


def adopt(x: Any, adopter: Adopter = adopt_view) -> tuple[Library, Array]:
    """The library of `x`, and `x` itself if it is contiguous, else such a copy."""
    library, array, strides = adopter(x)
    return library, array if strides is None else library.copy(array)


def adopt_codes(codes: Any) -> Adopted:
    """As `adopt_view`, but Python's own lists and numbers are bytes."""
    if isinstance(codes, (bytes, bytearray)):
        codes = np.frombuffer(codes, np.uint8)
    elif isinstance(codes, (list, tuple, range, int)):
        numbers = _as_numpy(codes)
        if numbers.size and (numbers.dtype.kind not in "iub" or numbers.min() < 0 or numbers.max() > 255):
            raise ValueError("codes in a list must be integers from 0 to 255; pass 32-bit words as a uint32 array")
        codes = numbers.astype(np.uint8)
    return adopt_view(codes)
