"""A product with many rows. Strips of the weight are decoded in turn, and the array library multiplies by each."""

import math
from collections.abc import Iterator

# Importing a module of calls adds them to CALLS.
from narrowcast._api import blocks, elements  # noqa: F401
from narrowcast._api.dispatch import CALLS
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._arrays.library import Array, Library, Shape, Strip
from narrowcast._backends.base import Operands
from narrowcast._kernels.linear.product import Product
from narrowcast._spec.formats import FLOAT32, Format
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import SWIZZLE_ROWS, parts_of

_STRIP_BYTES = {"cpu": 2**25, "cuda": 2**27}
"""By the kind of device. A GPU's product is slower in smaller pieces, which leave part of it idle."""
_ROW_MULTIPLE = 128
"""The libraries' products work in tiles of up to so many rows."""


def multiply_in_strips(library: Library, product: Product, shape: Shape, operands: Operands) -> Array | None:
    arrays = {part.name: operands[part.name] for part in parts_of(product.scheme)}
    weight = unchecked_quantized(product.scheme, shape, arrays, product.swizzled)
    x, bias, result = operands["x"], operands.get("bias"), operands["result"]
    format = product.x if library.multiplies_quickly(x.dtype) else FLOAT32
    if format != product.x:
        x = _cast(x, format)
    if product.bias not in (None, format):
        bias = _cast(bias, format)
    sums = result if format == product.x else library.allocator(result.shape, x.dtype)()
    rows = math.prod(x.shape[:-1])
    strips = _strips(library, weight, format)
    made = library.multiply(x.reshape(rows, shape[1]), strips, bias, sums.reshape(rows, shape[0]))
    if made is not None:
        return _cast(made.reshape(result.shape), product.x)
    if sums is not result:
        _cast(sums, product.x, out=result)
    return None


def _cast(array: Array, format: Format, out: Array = None) -> Array:
    """By our own kernels: the libraries' casts are slow, or warn of an overflow, or flush subnormals."""
    return CALLS["cast"].direct(array, (format,), {"out": out})


def _strips(library: Library, weight: Quantized, format: Format) -> Iterator[Strip]:
    """Each takes the place of the last."""
    outputs, columns = weight.shape
    height = _strip_height(weight, _STRIP_BYTES[library.device.kind] * 8 // format.bits)
    buffer = library.allocator((height, columns), library.dtype(format.name))() if library.has_slices else None
    for start in range(0, outputs, height):
        rows = slice(start, min(start + height, outputs))
        out = None if buffer is None else buffer[: rows.stop - start]
        strip = weight if height == outputs else weight[rows]
        yield Strip(rows, CALLS["dequantize"].direct(strip, (), {"dtype": format, "out": out}))


def _strip_height(weight: Quantized, most_values: int) -> int:
    """Strips are about equal. They are cut between blocks, and between the tiles of swizzled scales."""
    outputs, columns = weight.shape
    block_rows = max(weight.scheme.block[0], 1) if weight.scheme.block else 1
    multiple = block_rows * SWIZZLE_ROWS if weight.swizzled else block_rows
    most_rows = max(most_values // max(columns, 1), 1)
    if (tiled := math.lcm(multiple, _ROW_MULTIPLE)) <= most_rows:
        multiple = tiled
    count = ceiling_divide(outputs, max(most_rows // multiple, 1) * multiple)
    return min(round_up(ceiling_divide(outputs, count), multiple), outputs)
