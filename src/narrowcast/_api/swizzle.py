"""The layout in which Blackwell's matrix instructions read block scales: tiles of 128 rows by 4 columns."""

import math
from collections.abc import Sequence
from typing import Any

from narrowcast._api.dispatch import dispatched
from narrowcast._api.quantized import checked_shape
from narrowcast._arrays.adoption import adopt_codes
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._kernels.planning import Matrices
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import FORMATS

# Exchanging a tile's quarter of rows with its place along the columns goes both ways.
_EXCHANGE = (0, 1, 4, 3, 2, 5)


def _tiles(shape: Shape) -> tuple[Matrices, int, int]:
    matrices = Matrices.of(shape)
    return matrices, -(-matrices.rows // 128), -(-matrices.columns // 4)


def _integers(name: str, library: Library, array: Array) -> Any:
    """The dtype in which to move the scales, since not every library can copy their own."""
    if (held := dtype_name(array.dtype)) not in FORMATS and not held.startswith(("int", "uint")):
        raise TypeError(f"{name} must hold codes or real floats of up to 64 bits, not {held}")
    return library.dtype(f"int{8 * array.itemsize}")


@dispatched()
def swizzle_scales(scales: Array) -> Array:
    """A matrix of scales, padded with zeros to whole tiles, as a flat array. A batch's matrices follow each other."""
    library, array = adopt_codes(scales)
    integers = _integers("scales", library, array)
    if not array.shape:
        raise ValueError("scales must have at least one axis: a single scale has no tiles")
    (batch, rows, columns), down, across = _tiles(tuple(array.shape))
    if not library.holds_values:
        return library.allocator((batch * down * across * 512,), array.dtype)()
    padded = library.padded(array.view(integers).reshape(batch, rows, columns), (batch, down * 128, across * 4))
    tiles = library.permute(padded.reshape(batch, down, 4, 32, across, 4), _EXCHANGE)
    return library.deliver(tiles.reshape(-1).view(array.dtype))


@dispatched()
def unswizzle_scales(flat: Array, shape: Sequence[int]) -> Array:
    """The reverse of `swizzle_scales`, for scales of `shape`."""
    library, array = adopt_codes(flat)
    integers, shape = _integers("flat", library, array), checked_shape(shape)
    (batch, rows, columns), down, across = _tiles(shape)
    if math.prod(array.shape) != batch * down * across * 512:
        raise ValueError(
            f"flat must hold {batch * down * across * 512} scales for shape {shape}, not {math.prod(array.shape)}"
        )
    if not library.holds_values:
        return library.allocator(shape, array.dtype)()
    tiles = library.permute(array.view(integers).reshape(batch, down, across, 32, 4, 4), _EXCHANGE)
    scales = library.copy(tiles.reshape(batch, down * 128, across * 4)[:, :rows, :columns])
    return library.deliver(scales.reshape(shape).view(array.dtype))
