"""The array that a call returns: a new one, or the caller's `out`."""

from typing import Any

from narrowcast._api.arguments import adopt_beside, result_dtype
from narrowcast._arrays.library import Array, Library, QuickClaim, Shape, decline
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import Format
from narrowcast._spec.rounding import is_array


def check_fit(out: Array, shape: Shape, dtype: Any) -> None:
    if out.dtype != dtype or tuple(out.shape) != shape:
        found = f"{tuple(out.shape)} and {out.dtype}"
        raise ValueError(f"out must have the result's shape and dtype, {shape} and {dtype_name(dtype)}, not {found}")


class Result:
    def __init__(self, library: Library, shape: Shape, dtype: Any) -> None:
        self.library, self.shape, self.dtype = library, tuple(shape), dtype
        self.allocate, self.deliver = library.allocator(self.shape, dtype), library.deliver
        self._quick_claim: QuickClaim = decline

    def check(self, out: Array, inputs: list[Any], in_place: bool = False) -> None:
        """`inputs` are as the caller gave them. With `in_place`, the first may be `out` itself."""
        if self._quick_claim((out,), inputs[1:] if in_place and out is inputs[0] else inputs):
            return
        library = self.library
        if not is_array(out):
            raise TypeError(f"out must be a {library!r}, not {type(out).__name__}")
        adopt_beside("out", out, library, "the input")
        check_fit(out, self.shape, self.dtype)
        library.claim(out)
        for position, given in enumerate(inputs):
            if not is_array(given) or not library.overlaps(out, given):
                continue
            if not (in_place and position == 0 and self._is_same(out, given)):
                raise ValueError("out must not overlap an input" + (", unless it is x itself" if in_place else ""))
        self._quick_claim = library.quick_claim([out])

    def _is_same(self, out: Array, given: Array) -> bool:
        address, strides = self.library.address, self.library.byte_strides
        return bool(address(out) == address(given) and out.shape == given.shape and strides(out) == strides(given))


def result_of(library: Library, shape: Shape, format: Format) -> Result:
    return Result(library, shape, result_dtype(library, format))
