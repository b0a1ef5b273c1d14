"""Scales and seeds, each of which is a number or a 0-d array."""

import numbers
from typing import Any

import numpy as np

from narrowcast._api.arguments import same_library
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.library import Array, Library
from narrowcast._kernels.operands import Scalar
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import FLOAT32, FORMATS
from narrowcast._spec.numbers import float32_bits
from narrowcast._spec.rounding import Stochastic, is_array


class Scalars:
    """Gathers a call's scales and seed in the kernel's order, and hands back what its description says of each."""

    __slots__ = ("arrays", "library", "numbers")

    def __init__(self, library: Library) -> None:
        self.library = library
        self.arrays: list[Array] = []
        self.numbers: list[int] = []

    def _array(self, name: str, value: Array, dtype: str) -> Scalar:
        library, array = adopt(value)
        if array.shape != () or dtype_name(array.dtype) != dtype:
            found = f"one of shape {tuple(array.shape)} and dtype {dtype_name(array.dtype)}"
            raise (ValueError if array.shape else TypeError)(
                f"{name} must be a number or a 0-d {dtype} array, not {found}"
            )
        on_host = library.holds_values and library.cuda_device is None and self.library.cuda_device is None
        if library is not self.library and on_host:
            array = self.library.from_host(np.frombuffer(library.read(array, 0, array.nbytes), dtype).reshape(()))
        else:
            array = same_library(name, value, self.library, "the input")
        self.arrays.append(array)
        return Scalar(name, in_memory=True)

    def scale(self, name: str, value: Any, least: int = 1, most: int = float32_bits(FLOAT32.max)) -> Scalar | None:
        """`least` and `most` are the bits of a number's limits."""
        if value is None:
            return None
        if type(value) is float:
            bits = float32_bits(value)
        elif is_array(value):
            return self._array(name, value, "float32")
        else:
            bits = _number_bits(name, value)
        if not least <= bits <= most:
            limits = "positive and finite as a float32" if least == 1 else "from 2^-117 to 2^117"
            raise ValueError(f"{name} must be {limits}, not {value!r}")
        self.numbers.append(bits)
        return Scalar(name, False)

    def rounding(self, rounding: Any) -> Any:
        """The argument with any seed taken out of it, so that one plan serves every seed."""
        if type(rounding) is not Stochastic:
            return rounding
        if is_array(rounding.seed):
            seed = self._array("seed", rounding.seed, "int64")
        else:
            seed = Scalar("seed", False)
            self.numbers.append(int(rounding.seed) % 2**64)
        self.numbers.append(int(rounding.offset))
        return seed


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
