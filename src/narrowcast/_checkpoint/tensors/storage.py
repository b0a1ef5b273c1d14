"""How one array lies in a file, plain or scaled. Layouts fill in this record, and it reads and writes any window."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from narrowcast._api.blocks import dequantize
from narrowcast._api.elements import cast, decode, pack, unpack
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._api.swizzle import unswizzle_scales
from narrowcast._arrays.tagged import tagged_dtype
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_bytes, read_items
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.windows import Grid, Window, block_sides, count_blocks, grid_of, part_sides
from narrowcast._spec.formats import FLOAT32, Format, is_narrow
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import SWIZZLE_ROWS, Part, parts_of, swizzled_shape
from narrowcast._spec.schemes import Scheme

PartArrays: TypeAlias = dict[str, Array]
"""A window's share of each part of a scheme, by the part's name.

A part that is per value is packed "lsb". One that is per block is a matrix, for the blocks that the window touches. One
that is per array is a single number for the window's matrix: so a tensor scale is a divisor if the storage `divides`.
"""


@dataclass(frozen=True, slots=True)
class Storage:
    name: str
    """The name that the array has when it is not quantized."""
    shape: tuple[int, ...]
    format: Format | None
    """The format of the elements. None for integers and the like, which are only ever copied."""
    scheme: Scheme | None
    parts: Mapping[str, Entry]
    """The entry of each part of the scheme, in the order of `parts_of`. With no scheme there is only "data".

    A part that is per array may have one value for each matrix of a stack.
    """
    shape_entry: Entry | None = None
    """An entry that states `shape`, where the packed codes do not show it."""
    divides: bool = False
    """Whether block scales are divided by the tensor scale."""
    biased: bool = False
    """Whether integers are stored with half their range added, in place of two's complement."""
    high_nibble_first: bool = False
    """Whether the first of two 4-bit codes is in the high half of their byte. Such storage is only read."""
    swizzled: bool = False
    """Whether the scales of the one matrix lie as `swizzle_scales` leaves them. Such storage is only read."""
    data: Entry = field(init=False, repr=False)
    grid: Grid = field(init=False, repr=False)
    sides: tuple[int, int] = field(init=False, repr=False)
    """The rows and columns of a block, or of a super block where scales are nested."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", self.parts["data"])
        object.__setattr__(self, "grid", grid_of(self.shape))
        object.__setattr__(self, "sides", block_sides(self.scheme, self.grid))

    @property
    def entries(self) -> list[Entry]:
        entries = list(self.parts.values())
        if self.shape_entry:
            entries.append(self.shape_entry)
        return entries

    @property
    def block_grid(self) -> Grid:
        """How many blocks lie along each axis of `grid`."""
        return count_blocks(self.grid, self.sides)

    @property
    def has_foreign_parts(self) -> bool:
        """Whether some part is stored in a way that is only decoded, as other tools' zero points are."""
        assert self.scheme
        per_block = [part for part in parts_of(self.scheme) if part.per == "block"]
        return any(self.parts[part.name].dtype not in part.accepted_dtypes for part in per_block)

    @property
    def is_rearranged(self) -> bool:
        """Whether the codes or the scales lie otherwise than in a Quantized."""
        return self.biased or self.high_nibble_first or self.swizzled

    @property
    def _bits(self) -> int:
        return self.format.bits if self.format else self.data.bits

    def values(self, window: Window) -> Array:
        """The window's values: as stored if they are standard floats or not floats, else decoded to float32."""
        matrix, rows, columns = window
        if self.data.bits < 8 and self.grid.columns * self.data.bits % 8:
            return self._values_row_by_row(window)
        if columns.start * self._bits % 8:
            # The window starts inside a byte. Every eighth value starts on one.
            extra = columns.start % 8
            wider = Window(matrix, rows, range(columns.start - extra, columns.stop))
            return self.values(wider)[:, extra:]
        if self.scheme:
            return self._dequantized(window)
        data = self._read_rows(self.data, self._bits, window)
        if self.format and is_narrow(self.format):
            return np.asarray(decode(data, self.format, packing="lsb", count=len(columns)))
        return data.view(self.data.tagged_dtype)

    def _values_row_by_row(self, window: Window) -> Array:
        """FP4 and FP6 entries are packed over the flattened tensor, so a row may start inside a byte."""
        flat = unscaled_storage(self.name, (self.data.size,), self.data, self.format)
        rows = []
        for row in self._entry_rows(window):
            start = row * self.grid.columns + window.columns.start
            rows.append(flat.values(Window(0, range(1), range(start, start + len(window.columns)))))
        return np.concatenate(rows)

    def _dequantized(self, window: Window) -> Array:
        # `dequantize` takes the first block to be whole, so a window that starts inside one is cut where it ends.
        matrix, rows, columns = window
        rows_left = round_up(rows.start, self.sides[0]) - rows.start
        if 0 < rows_left < len(rows):
            above, below = Window(matrix, rows[:rows_left], columns), Window(matrix, rows[rows_left:], columns)
            return np.concatenate([self.values(above), self.values(below)], axis=0)
        columns_left = round_up(columns.start, self.sides[1]) - columns.start
        if 0 < columns_left < len(columns):
            left, right = Window(matrix, rows, columns[:columns_left]), Window(matrix, rows, columns[columns_left:])
            return np.concatenate([self.values(left), self.values(right)], axis=1)
        return np.asarray(dequantize(self.as_quantized(window, self.read_parts(window))))

    def as_quantized(self, window: Window, arrays: PartArrays) -> Quantized:
        """A Quantized that decodes to the window's values by this storage's own arithmetic."""
        assert self.scheme
        scheme, arrays = self.scheme, dict(arrays)
        if scheme.two_level:
            # A Quantized cannot divide by its tensor scale, so that is folded into the block scales.
            scales = decode(arrays["scales"], scheme.scale)
            fold = np.divide if self.divides else np.multiply
            with np.errstate(over="ignore"):  # An overflow shows as infinite weights.
                arrays["scales"] = fold(scales, arrays.pop("tensor_scale"), out=scales)
            scheme = _single_level(scheme)
        if not scheme.block:
            for part in parts_of(scheme):
                arrays[part.name] = arrays[part.name].reshape(part.shape(scheme, window.shape))
        return unchecked_quantized(scheme, window.shape, arrays)

    def read_parts(self, window: Window) -> PartArrays:
        assert self.scheme
        return {part.name: self.read_part(part, window) for part in parts_of(self.scheme)}

    def read_part(self, part: Part, window: Window) -> Array:
        if part.per == "value":
            return self._read_codes(part, window)
        if part.per == "block":
            return self._read_per_block(part, window)
        if part.name == "tensor_scale":
            return np.asarray(self.read_tensor_scale(window.matrix))
        return in_format(_read_one(self.parts[part.name], window.matrix), part.format).reshape(())

    def read_tensor_scale(self, matrix: int) -> np.float32:
        entry = self.parts["tensor_scale"]
        value = np.float32(in_format(_read_one(entry, matrix), FLOAT32)[0, 0])
        if not 0 < value < np.inf:
            raise entry.fault(f"is {value}, and a tensor scale must be positive and finite")
        return value

    def _read_codes(self, part: Part, window: Window) -> Array:
        codes = self._read_rows(self.parts[part.name], part.format.bits, window)
        if self.biased:
            codes = _flip_sign_bits(codes, part.format.bits, len(window.columns))
        if self.high_nibble_first:
            codes = (codes << 4) | (codes >> 4)
        return codes

    def _read_rows(self, entry: Entry, bits: int, window: Window) -> Array:
        """The window's bytes, of an entry that has `bits` for each value."""
        byte_columns = range(window.columns.start * bits // 8, ceiling_divide(window.columns.stop * bits, 8))
        return read_bytes(entry, self._row_bytes(entry), self._entry_rows(window), byte_columns)

    def _row_bytes(self, entry: Entry) -> int:
        return entry.nbytes // (self.grid.matrices * self.grid.rows)

    def _entry_rows(self, window: Window) -> range:
        """The window's rows, counted through all matrices."""
        above = window.matrix * self.grid.rows
        return range(above + window.rows.start, above + window.rows.stop)

    def _sides_of(self, part: Part) -> tuple[int, int]:
        assert self.scheme
        return part_sides(part, self.scheme, self.grid)

    def _read_per_block(self, part: Part, window: Window) -> Array:
        entry = self.parts[part.name]
        sides = self._sides_of(part)
        rows, columns = _blocks_touched(window.rows, sides[0]), _blocks_touched(window.columns, sides[1])
        if self.swizzled:
            return self._read_swizzled(entry, rows, columns)
        if entry.dtype == "int32":
            return in_format(self._read_packed_down(entry, window.matrix, rows, columns), part.format)
        _, height, width = count_blocks(self.grid, sides)
        # A single value serves every matrix of a stack.
        above = window.matrix * height if entry.size > 1 else 0
        items = read_items(entry, width, range(above + rows.start, above + rows.stop), columns)
        return in_format(items, part.format)

    def _read_swizzled(self, entry: Entry, rows: range, columns: range) -> Array:
        """Reads each whole band of tiles that the rows touch, and cuts the scales out of them."""
        _, height, width = self.block_grid
        _, padded_width = swizzled_shape(height, width)
        band_bytes = SWIZZLE_ROWS * padded_width
        bands = range(rows.start // SWIZZLE_ROWS, ceiling_divide(rows.stop, SWIZZLE_ROWS))
        tiles = read_bytes(entry, band_bytes, bands, range(band_bytes))
        scales = unswizzle_scales(tiles, (len(bands) * SWIZZLE_ROWS, width))
        top = rows.start % SWIZZLE_ROWS
        return np.ascontiguousarray(scales[top : top + len(rows), columns.start : columns.stop])

    def _read_packed_down(self, entry: Entry, matrix: int, rows: range, columns: range) -> Array:
        """Integers that are packed into 32-bit words and biased as the codes are, but down the columns."""
        bits = self._bits
        # Every 32nd row starts on a word, so the read starts at the last such row.
        extra = rows.start % 32
        above = matrix * entry.shape[-2]
        word_rows = range(above + (rows.start - extra) * bits // 32, above + ceiling_divide(rows.stop * bits, 32))
        words = read_items(entry, self.block_grid.columns, word_rows, columns)
        integers = unpack(np.ascontiguousarray(words.T), bits, count=extra + len(rows))
        return np.ascontiguousarray(integers[:, extra:].T, np.float32) - np.float32(2 ** (bits - 1))

    def write_data(self, writer: Writer, window: Window, data: Array) -> None:
        """Write a window of an array that has no scheme."""
        self._write_rows(writer, self.data, self._bits, window, data)

    def write_parts(self, writer: Writer, window: Window, arrays: PartArrays) -> None:
        """Write a window. What several windows share is written by the one that holds its first value."""
        assert self.scheme
        starts_matrix = window.rows.start == 0 and window.columns.start == 0
        for part in parts_of(self.scheme):
            entry, array = self.parts[part.name], arrays[part.name]
            if part.per == "value":
                if self.biased:
                    array = _flip_sign_bits(array, part.format.bits, len(window.columns))
                self._write_rows(writer, entry, part.format.bits, window, array)
            elif part.per == "block":
                self._write_per_block(writer, part, window, array)
            elif starts_matrix:
                writer.write(entry, array, window.matrix * array.nbytes)
        if self.shape_entry and starts_matrix and window.matrix == 0:
            writer.write(self.shape_entry, np.array(self.shape, self.shape_entry.dtype))

    def _write_rows(self, writer: Writer, entry: Entry, bits: int, window: Window, array: Array) -> None:
        first_row, first_byte = self._entry_rows(window).start, window.columns.start * bits // 8
        writer.write_rows(entry, array, self._row_bytes(entry), first_row, first_byte)

    def _write_per_block(self, writer: Writer, part: Part, window: Window, array: Array) -> None:
        entry, sides = self.parts[part.name], self._sides_of(part)
        row, rows_into_block = divmod(window.rows.start, sides[0])
        column, columns_into_block = divmod(window.columns.start, sides[1])
        if rows_into_block == 0 and columns_into_block == 0:
            _, height, width = count_blocks(self.grid, sides)
            first_row = window.matrix * height + row
            writer.write_rows(entry, array, width * array.itemsize, first_row, column * array.itemsize)


def unscaled_storage(name: str, shape: tuple[int, ...], data: Entry, format: Format | None) -> Storage:
    return Storage(name, shape, format, None, {"data": data})


def scaled_storage(name: str, shape: tuple[int, ...], scheme: Scheme, parts: Mapping[str, Entry]) -> Storage:
    return Storage(name, shape, scheme.element, scheme, parts)


def plain(entry: Entry) -> Storage:
    """An entry taken as it is."""
    return unscaled_storage(entry.name, entry.shape, entry, entry.float_format)


def to_float32(array: Array, format: Format) -> Array:
    """The values of a part that is per block. One of a narrow format is held as codes."""
    return np.asarray(decode(array, format) if is_narrow(format) else cast(array, FLOAT32))


def in_format(items: Array, format: Format) -> Array:
    """An entry's items as a Quantized would hold a part of this format."""
    if is_narrow(format):
        return items.view(np.uint8)
    if items.dtype == tagged_dtype(format.name):
        return items
    return np.asarray(cast(items, format))


@functools.lru_cache(256)
def _single_level(scheme: Scheme) -> Scheme:
    return scheme_with(scheme, scale=FLOAT32, two_level=False)


def _read_one(entry: Entry, matrix: int) -> Array:
    """One matrix's value of a part that is per array. A single value serves every matrix."""
    index = matrix if entry.size > 1 else 0
    return read_items(entry, 1, range(index, index + 1), range(1))


def _blocks_touched(span: range, side: int) -> range:
    return range(span.start // side, ceiling_divide(span.stop, side))


def _flip_sign_bits(codes: Array, bits: int, count: int) -> Array:
    """Turns rows of `count` packed integers from two's complement to biased, or back."""
    return np.asarray(codes ^ _sign_bits(bits, count))


@functools.lru_cache(4)
def _sign_bits(bits: int, count: int) -> Array:
    return np.asarray(pack(np.full(count, 1 << (bits - 1), np.uint8), bits))
