"""Scales and seeds, each of which is a number or a 0-d array.

One plan serves every value of them. So binding one puts its value among the launch's operands, and returns a `Scalar`,
which tells the plan only its name and whether it is in memory.
"""

import functools
import numbers
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from narrowcast._api.arguments import check_library
from narrowcast._arrays.adoption import adopt_view, array_adopters
from narrowcast._arrays.library import Array, Library
from narrowcast._backends.device import HOST, META
from narrowcast._codecs.scales import LARGEST_TENSOR_SCALE, LEAST_TENSOR_SCALE
from narrowcast._kernels.operands import Scalar
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import FLOAT32, FORMATS
from narrowcast._spec.numbers import float32_bits, float32_value
from narrowcast._spec.rounding import Stochastic, is_array


class ScaleRange(NamedTuple):
    least_bits: int
    most_bits: int
    in_words: str

    def __repr__(self) -> str:
        return repr(self.in_words)


ANY_SCALE = ScaleRange(1, float32_bits(FLOAT32.max), "positive and finite as a float32")
TENSOR_SCALE = ScaleRange(float32_bits(LEAST_TENSOR_SCALE), float32_bits(LARGEST_TENSOR_SCALE), "from 2^-117 to 2^117")

ScaleLike: TypeAlias = Annotated[Any, ANY_SCALE]
TensorScaleLike: TypeAlias = Annotated[Any, TENSOR_SCALE]
SCALE_RANGES: dict[Any, ScaleRange] = {ScaleLike: ANY_SCALE, TensorScaleLike: TENSOR_SCALE}
"""By the annotation of a call's parameter."""


_LEAST_NORMAL = 2.0**-126
_pack_float32, _unpack_bits = struct.Struct("f").pack, struct.Struct("I").unpack
_name_of = functools.cache(dtype_name)


def scale_binder(name: str, limits: ScaleRange) -> Callable[[Any, Library, dict[str, Any]], Scalar]:
    """A function that binds a value of the argument `name`, for a call on arrays of a library."""
    number, array = Scalar(name, in_memory=False), Scalar(name, in_memory=True)
    # Between these, a float needs none of the care that `scale_bits` takes.
    least, most = max(float32_value(limits.least_bits), _LEAST_NORMAL), float32_value(limits.most_bits)

    def bind(value: Any, library: Library, operands: dict[str, Any]) -> Scalar:
        kind = type(value)
        if kind is float and least <= value <= most:
            (operands[name],) = _unpack_bits(_pack_float32(value))
            return number
        if kind in array_adopters or is_array(value):
            operands[name] = _checked_array(name, value, "float32", library)
            return array
        operands[name] = scale_bits(name, value, limits)
        return number

    return bind


def bind_seed(rounding: Stochastic, library: Library, operands: dict[str, Any]) -> Scalar:
    seed, in_memory = rounding.seed, is_array(rounding.seed)
    operands["seed"] = _checked_array("seed", seed, "int64", library) if in_memory else int(seed) % 2**64
    operands["offset"] = int(rounding.offset)
    return Scalar("seed", in_memory)


def scale_bits(name: str, number: Any, limits: ScaleRange) -> int:
    """The bits of a number as a float32, if that is within the limits."""
    bits = float32_bits(number) if type(number) is float else _number_bits(name, number)
    if not limits.least_bits <= bits <= limits.most_bits:
        raise ValueError(f"{name} must be {limits.in_words}, not {number!r}")
    return bits


def _checked_array(name: str, value: Array, dtype: str, library: Library) -> Array:
    own_library, array, _ = array_adopters.get(type(value), adopt_view)(value)
    if array.ndim or _name_of(array.dtype) != dtype:
        error = ValueError if array.shape else TypeError
        found = f"one of shape {tuple(array.shape)} and dtype {dtype_name(array.dtype)}"
        raise error(f"{name} must be a number or a 0-d {dtype} array, not {found}")
    if own_library is library:
        return array
    if own_library.device == HOST and library.device in (HOST, META):
        return library.from_host(np.frombuffer(own_library.read(array, 0, array.nbytes), dtype).reshape(()))
    check_library(name, own_library, library, "the input")
    return array


def _number_bits(name: str, value: Any) -> int:
    if type(value) is np.float32:
        # NumPy would flush a subnormal on its way to a float, if this thread does.
        return int(value.view(np.uint32))
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype.name in FORMATS)
    ):
        raise TypeError(f"{name} must be a number or a 0-d float32 array, not {value!r}")
    try:
        return float32_bits(float(value))
    except OverflowError:
        return float32_bits(np.inf)
