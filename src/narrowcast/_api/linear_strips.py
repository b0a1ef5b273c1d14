"""A product with many rows. Strips of the weight are decoded in turn, and the array library multiplies by each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from narrowcast._api import elements  # noqa: F401 - importing a module of calls adds them to CALLS
from narrowcast._api.blocks import dequantize_lifted
from narrowcast._api.dispatch import CALLS
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._api.strips import strips_of
from narrowcast._arrays.library import Array, Library, Shape, Strip
from narrowcast._backends.base import Operands, Run
from narrowcast._kernels.linear.product import Product
from narrowcast._spec.formats import BFLOAT16, FLOAT16, Format
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import parts_of

_STRIP_BYTES = {"cpu": 2**25, "cuda": 2**27}
"""By the kind of device. A GPU's product is slower in smaller pieces, which leave part of it idle."""
_ROW_MULTIPLE = 128
"""The libraries' products work in tiles of up to so many rows."""
_LIFTS: dict[Format, float] = {FLOAT16: 2.0**10, BFLOAT16: 2.0**24}


@dataclass(frozen=True)
class StripProduct:
    library: Library
    product: Product
    shape: Shape
    """Of the weight."""
    format: Format
    """The one that the library multiplies in: that of x, or float32."""
    repair: Run | None = None
    """It works out again each result that is not finite.

    Weights can then be *lifted*: decoded larger by a power of two, which the product takes out again. Small ones keep
    their precision, and the rare large one overflows and is repaired.
    """

    def __call__(self, operands: Operands) -> Array | None:
        library, product, (outputs, columns) = self.library, self.product, self.shape
        x, bias, result = operands["x"], operands.get("bias"), operands["result"]
        sums = result
        if self.format != product.x:
            x = _cast(x, self.format)
            sums = library.allocator(result.shape, x.dtype)()
        if product.bias not in (None, self.format):
            bias = _cast(bias, self.format)
        rows = math.prod(x.shape[:-1])
        arrays = {part.name: operands[part.name] for part in parts_of(product.scheme)}
        strips = self._decoded(unchecked_quantized(product.scheme, self.shape, arrays, product.swizzled))
        made = library.multiply(x.reshape(rows, columns), strips, bias, sums.reshape(rows, outputs))
        if made is not None:
            return _cast(made.reshape(result.shape), product.x)
        if sums is not result:
            _cast(sums, product.x, out=result)
        if self.repair:
            self.repair(operands)
        return None

    def _decoded(self, weight: Quantized) -> Iterator[Strip]:
        """Each takes the place of the last."""
        library, height, lift = self.library, self._height, _LIFTS[self.format] if self.repair else 1
        allocate = library.allocator((height, self.shape[1]), library.dtype(self.format.name))
        buffer = allocate() if library.has_slices else None
        for start, strip in strips_of(weight, height):
            out = buffer if buffer is None or strip.shape[0] == height else buffer[: strip.shape[0]]
            yield Strip(slice(start, start + strip.shape[0]), dequantize_lifted(strip, self.format, out, lift), lift)

    @property
    def _height(self) -> int:
        """Strips are about equal."""
        outputs, columns = self.shape
        most = max(_STRIP_BYTES[self.library.device.kind] * 8 // (self.format.bits * max(columns, 1)), 1)
        multiple = min(most, _ROW_MULTIPLE)
        count = ceiling_divide(outputs, most // multiple * multiple)
        return min(round_up(ceiling_divide(outputs, count), multiple), outputs)


def _cast(array: Array, format: Format, out: Array = None) -> Array:
    """By our own kernels: the libraries' casts are slow, or warn of an overflow, or flush subnormals."""
    return CALLS["cast"].direct(array, (format,), {"out": out})
