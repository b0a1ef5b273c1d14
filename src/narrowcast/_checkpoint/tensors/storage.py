"""How one array lies in a file, plain or scaled. Layouts fill in this record, and it reads and writes any window."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from narrowcast._api.blocks import dequantize
from narrowcast._api.elements import cast, decode, pack, unpack
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._api.swizzle import TILE_ROWS, swizzled_shape, unswizzle_scales
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_bytes, read_items
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.windows import Grid, Window, block_sides, grid_of
from narrowcast._spec.formats import FLOAT32, Format, FormatLike, is_standard_float
from narrowcast._spec.schemes import AsymmetricScheme, Scheme, format_names


def shared_scheme(
    element: Format, block: tuple[int, int] | None, scale: FormatLike, *, two_level: bool = False
) -> Scheme:
    """Makes a Scheme once for all the tensors that have it."""
    return _cached_scheme(element, block, scale, two_level, format_names((element, scale)))


@functools.lru_cache(256)
def _cached_scheme(
    element: Format, block: tuple[int, int] | None, scale: FormatLike, two_level: bool, names: tuple[str, ...]
) -> Scheme:
    """`names` is only a part of the key: formats that differ in nothing but their names are equal."""
    return Scheme(element, block, scale, two_level=two_level)


class Blocks(NamedTuple):
    """A window's codes, packed "lsb", and the scales of the blocks that it touches."""

    data: Array
    scales: Array
    tensor_scale: np.float32 | None = None
    """As the file holds it: a divisor if the storage `divides`."""


@dataclass(frozen=True, slots=True)
class Storage:
    name: str
    """The name that the array has when it is wide."""
    shape: tuple[int, ...]
    data: Entry
    format: Format | None
    """The format of the elements. None for integers and the like, which are only ever copied."""
    scheme: Scheme | None = None
    scales: Entry | None = None
    tensor_scale: Entry | None = None
    """One value, or one for each matrix."""
    divides: bool = False
    """Whether block scales are divided by the tensor scale."""
    biased: bool = False
    """Whether integers are stored with half their range added, in place of two's complement."""
    zero_points: Entry | None = None
    stored_shape: Entry | None = None
    high_nibble_first: bool = False
    """Whether the first of two 4-bit codes is in the high half of their byte. Such storage is only read."""
    swizzled: bool = False
    """Whether the scales of the one matrix lie as `swizzle_scales` leaves them. Such storage is only read."""
    grid: Grid = field(init=False, repr=False)
    sides: tuple[int, int] = field(init=False, repr=False)
    """The rows and columns of a block."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", grid_of(self.shape))
        object.__setattr__(self, "sides", block_sides(self.scheme, self.grid))

    @property
    def entries(self) -> list[Entry]:
        parts = (self.data, self.scales, self.tensor_scale, self.zero_points, self.stored_shape)
        return [part for part in parts if part]

    @property
    def scale_grid(self) -> Grid:
        (matrices, rows, columns), (block_rows, block_columns) = self.grid, self.sides
        return Grid(matrices, -(-rows // block_rows), -(-columns // block_columns))

    @property
    def _bits(self) -> int:
        return self.format.bits if self.format else self.data.bits

    @property
    def _row_bytes(self) -> int:
        matrices, rows, _ = self.grid
        return self.data.nbytes // (matrices * rows)

    def values(self, window: Window) -> Array:
        """The window's values: as stored if they are wide or not floats, else decoded to float32."""
        matrix, rows, columns = window
        if self.data.bits < 8 and self.grid.columns * self.data.bits % 8:
            return self._unaligned_values(window)
        if columns.start * self._bits % 8:
            spare = columns.start % 8
            return self.values(Window(matrix, rows, range(columns.start - spare, columns.stop)))[:, spare:]
        if self.scheme:
            # Decoding takes the first block to be whole, so a window that starts inside one is read in two.
            for axis, (span, side) in enumerate(zip((rows, columns), self.sides, strict=True)):
                if 0 < (rest := -span.start % side) < len(span):
                    parts = (span[:rest], span[rest:])
                    halves = [Window(matrix, rows, part) if axis else Window(matrix, part, columns) for part in parts]
                    return np.concatenate([self.values(half) for half in halves], axis)
            return self.decoded(window, self.blocks(window))
        data = self._data(window)
        if self.format is None or is_standard_float(self.format):
            return data.view(self.data.tagged_dtype)
        return np.asarray(decode(data, self.format, packing="lsb", count=len(columns)))

    def _unaligned_values(self, window: Window) -> Array:
        """FP4 and FP6 entries are packed over the flattened tensor, so a row may start inside a byte."""
        _, height, width = self.grid
        flat = Storage(self.name, (self.data.size,), self.data, self.format)
        starts = ((window.matrix * height + row) * width + window.columns.start for row in window.rows)
        return np.concatenate([flat.values(Window(0, range(1), range(at, at + window.shape[1]))) for at in starts])

    def _data(self, window: Window) -> Array:
        first = window.matrix * self.grid.rows + window.rows.start
        columns = range(window.columns.start * self._bits // 8, -(-window.columns.stop * self._bits // 8))
        return read_bytes(self.data, self._row_bytes, range(first, first + len(window.rows)), columns)

    def _touched(self, window: Window) -> tuple[range, range]:
        """The rows and columns of a matrix's scales that the window uses."""
        rows, columns = (
            range(span.start // side, -(-span.stop // side)) for span, side in zip(window[1:], self.sides, strict=True)
        )
        return rows, columns

    def _per_block(self, entry: Entry, window: Window) -> Array:
        rows, columns = self._touched(window)
        _, height, width = self.scale_grid
        first = (window.matrix * height if entry.size > 1 else 0) + rows.start
        return read_items(entry, width, range(first, first + len(rows)), columns)

    def _toggle_bias(self, data: Array, count: int) -> Array:
        sign_bits = np.full(count, 1 << (self._bits - 1), np.uint8)
        return np.asarray(data ^ pack(sign_bits, self._bits))

    def blocks(self, window: Window) -> Blocks:
        data = self._data(window)
        if self.biased:
            data = self._toggle_bias(data, len(window.columns))
        if self.high_nibble_first:
            data = (data << 4) | (data >> 4)
        return Blocks(data, self.block_scales(window), self.read_tensor_scale(window.matrix))

    def block_scales(self, window: Window) -> Array:
        assert self.scheme and self.scales
        if self.swizzled:
            return self._unswizzled_scales(window)
        scales = self._per_block(self.scales, window)
        return scales if is_standard_float(self.scheme.scale) else scales.view(np.uint8)

    def _unswizzled_scales(self, window: Window) -> Array:
        """Reads each whole band of tiles that the window touches, and cuts its scales out of them."""
        assert self.scales
        rows, columns = self._touched(window)
        bands = range(rows.start // TILE_ROWS, math.ceil(rows.stop / TILE_ROWS))
        band_bytes = TILE_ROWS * swizzled_shape(*self.scale_grid[1:])[1]
        tiles = read_bytes(self.scales, band_bytes, bands, range(band_bytes))
        scales = unswizzle_scales(tiles, (len(bands) * TILE_ROWS, self.scale_grid.columns))
        top = rows.start % TILE_ROWS
        return np.ascontiguousarray(scales[top : top + len(rows), columns.start : columns.stop])

    def read_tensor_scale(self, matrix: int) -> np.float32 | None:
        if not self.tensor_scale:
            return None
        index = matrix if self.tensor_scale.size > 1 else 0
        stored = read_items(self.tensor_scale, 1, range(index, index + 1), range(1))
        value = np.float32((stored if stored.dtype == np.float32 else cast(stored, FLOAT32))[0, 0])
        if not 0 < value < np.inf:
            raise self.tensor_scale.fault(f"is {value}, and a tensor scale must be positive and finite")
        return value

    def decoded(self, window: Window, blocks: Blocks) -> Array:
        """The float32 values of a window's blocks, by this storage's own arithmetic."""
        return np.asarray(dequantize(self.meaning(window, blocks)))

    def meaning(self, window: Window, blocks: Blocks) -> Quantized:
        """As `decoded`, but left as a Quantized."""
        assert self.scheme
        scheme, scales = self.scheme, blocks.scales
        if blocks.tensor_scale is not None:
            scales = decode(scales, scheme.scale)
            # A product that overflows shows as infinite weights.
            with np.errstate(over="ignore"):
                (np.divide if self.divides else np.multiply)(scales, blocks.tensor_scale, out=scales)
            scheme = shared_scheme(scheme.element, scheme.block, FLOAT32)
        per_block = {"scales": scales}
        if self.zero_points:
            scheme = AsymmetricScheme(scheme.element, scheme.block, scheme.scale, zero_point=FLOAT32)
            per_block["zero_points"] = cast(self._zero_points(window), FLOAT32)
        if not scheme.block:
            per_block = {name: array.reshape(()) for name, array in per_block.items()}
        return unchecked_quantized(scheme, window.shape, {"data": blocks.data, **per_block})

    def _zero_points(self, window: Window) -> Array:
        assert self.zero_points
        if self.zero_points.dtype != "int32":
            return self._per_block(self.zero_points, window)
        # Packed and biased as the codes are, but down the columns. Every 32 rows start on a word.
        rows, columns = self._touched(window)
        groups_above, spare = divmod(rows.start, 32)
        base = window.matrix * self.zero_points.shape[-2]
        word_rows = range(base + groups_above * self._bits, base + math.ceil(rows.stop * self._bits / 32))
        words = read_items(self.zero_points, self.scale_grid.columns, word_rows, columns)
        points = unpack(np.ascontiguousarray(words.T), self._bits, count=spare + len(rows))
        return np.asarray(points[:, spare:].T.astype(np.float32) - 2 ** (self._bits - 1))

    def write_data(self, writer: Writer, window: Window, data: Array) -> None:
        first_row = window.matrix * self.grid.rows + window.rows.start
        writer.write_rows(self.data, data, self._row_bytes, first_row, window.columns.start * self._bits // 8)

    def write_blocks(self, writer: Writer, window: Window, blocks: Blocks) -> None:
        """Write a window. What several windows share is written by the one that holds its first value."""
        assert self.scales
        matrix, rows, columns = window
        self.write_data(writer, window, self._toggle_bias(blocks.data, len(columns)) if self.biased else blocks.data)
        (top, below), (left, beside) = divmod(rows.start, self.sides[0]), divmod(columns.start, self.sides[1])
        if not below and not beside:
            _, height, width = self.scale_grid
            size = blocks.scales.itemsize
            writer.write_rows(self.scales, blocks.scales, width * size, matrix * height + top, left * size)
        if not rows.start and not columns.start:
            if self.tensor_scale:
                writer.write(self.tensor_scale, np.array(blocks.tensor_scale, np.float32), 4 * matrix)
            if self.stored_shape and not matrix:
                writer.write(self.stored_shape, np.array(self.shape, np.int64))


def plain(entry: Entry) -> Storage:
    return Storage(entry.name, entry.shape, entry, entry.float_format)


def float32_scales(scales: Array, format: Format) -> Array:
    return np.asarray(cast(scales, FLOAT32) if is_standard_float(format) else decode(scales, format))
