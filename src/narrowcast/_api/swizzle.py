"""The layout in which Blackwell's matrix instructions read block scales: tiles of 128 rows by 4 columns."""

import math
from collections.abc import Sequence
from typing import Any

from narrowcast._api.arguments import ArrayLike
from narrowcast._api.dispatch import dispatched
from narrowcast._api.quantized import Quantized, arrays_of, checked_shape
from narrowcast._arrays.adoption import adopt, adopt_codes
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._kernels.buffers import Matrices
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import FORMATS
from narrowcast._spec.parts import SWIZZLE_COLUMNS, SWIZZLE_ROWS, blocks_shape, swizzled_shape

_QUARTER_ROWS = SWIZZLE_ROWS // 4

# A padded matrix has the axes (batch, tile down, quarter, row in the quarter, tile across, column). Swizzling swaps
# "quarter" with "tile across", so the same permutation also undoes it.
_SWAP = (0, 1, 4, 3, 2, 5)


def _padded(shape: Shape) -> Matrices:
    batch, rows, columns = Matrices.of(shape)
    return Matrices(batch, *swizzled_shape(rows, columns))


def _integers(name: str, library: Library, array: Array) -> Any:
    """The dtype in which to move the scales, since not every library can copy their own."""
    if (held := dtype_name(array.dtype)) not in FORMATS and not held.startswith(("int", "uint")):
        raise TypeError(f"{name} must hold codes or real floats of up to 64 bits, not {held}")
    return library.dtype(f"int{8 * array.itemsize}")


@dispatched
def swizzle_scales(scales: ArrayLike) -> Array:
    """A matrix of scales, padded with zeros to whole tiles, as a flat array. A batch's matrices follow each other."""
    library, array, _ = adopt_codes(scales)
    integers = _integers("scales", library, array)
    if not array.shape:
        raise ValueError("scales must have at least one axis: a single scale has no tiles")
    batch, rows, columns = _padded(tuple(array.shape))
    if not library.holds_values:
        return library.allocator((batch * rows * columns,), array.dtype)()
    matrices = array.view(integers).reshape(*Matrices.of(tuple(array.shape)))
    padded = library.padded(matrices, (batch, rows, columns))
    tiles = padded.reshape(batch, rows // SWIZZLE_ROWS, 4, _QUARTER_ROWS, columns // SWIZZLE_COLUMNS, SWIZZLE_COLUMNS)
    return library.deliver(library.permute(tiles, _SWAP).reshape(-1).view(array.dtype))


@dispatched
def unswizzle_scales(flat: ArrayLike, shape: Sequence[int]) -> Array:
    """The reverse of `swizzle_scales`, for scales of `shape`."""
    library, array = adopt(flat, adopt_codes)
    integers, shape = _integers("flat", library, array), checked_shape(shape)
    batch, rows, columns = _padded(shape)
    if math.prod(array.shape) != batch * rows * columns:
        raise ValueError(
            f"flat must hold {batch * rows * columns} scales for shape {shape}, not {math.prod(array.shape)}"
        )
    if not library.holds_values:
        return library.allocator(shape, array.dtype)()
    tiles = array.view(integers).reshape(
        batch, rows // SWIZZLE_ROWS, columns // SWIZZLE_COLUMNS, _QUARTER_ROWS, 4, SWIZZLE_COLUMNS
    )
    padded = library.permute(tiles, _SWAP).reshape(batch, rows, columns)
    wanted = Matrices.of(shape)
    scales = library.copy(padded[:, : wanted.rows, : wanted.columns])
    return library.deliver(scales.reshape(shape).view(array.dtype))


def unswizzled_arrays(q: Quantized) -> dict[str, Array]:
    """As `arrays_of`, but with the scales in their plain order."""
    arrays = arrays_of(q)
    if q.swizzled:
        arrays["scales"] = unswizzle_scales(q.scales, blocks_shape(q.scheme, q.shape))
    return arrays
