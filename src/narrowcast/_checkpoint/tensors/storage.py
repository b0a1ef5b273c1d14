"""How one array lies in a file, plain or scaled. Layouts fill in this record, and it reads and writes any window.

Here each part lies as it does in a Quantized. A layout that stores one otherwise has a subclass, which overrides how
that part is read and written. Subclasses do without `slots=True`, which would break `super()`.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeAlias

import numpy as np

from narrowcast._api.blocks import dequantize
from narrowcast._api.elements import cast, decode
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._arrays.tagged import tagged_dtype
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_bytes, read_items
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.windows import Grid, Window, block_sides, count_blocks, grid_of, part_sides
from narrowcast._spec.formats import FLOAT32, Format, is_narrow
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import Part, parts_of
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
    extras: tuple[Entry, ...] = ()
    """Entries that belong to it and are no part of its scheme, such as one that states its shape."""
    divides: bool = False
    """Whether block scales are divided by the tensor scale."""
    data: Entry = field(init=False, repr=False)
    grid: Grid = field(init=False, repr=False)
    sides: tuple[int, int] = field(init=False, repr=False)
    """The rows and columns of a block, or of a super block where scales are nested."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", self.parts["data"])
        object.__setattr__(self, "grid", grid_of(self.shape))
        object.__setattr__(self, "sides", block_sides(self.scheme, self.grid))

    @classmethod
    def like(cls, storage: "Storage", **changes: Any) -> Self:
        """A storage of this class, with the fields of another."""
        return cls(**{name: getattr(storage, name) for name in _field_names(Storage)} | changes)

    def settings(self) -> tuple[Any, ...]:
        """All that tells it from another storage, as a tuple, which `repr` spells out faster than a dataclass."""
        kind: type = type(self)
        return kind.__name__, *[getattr(self, name) for name in _field_names(kind)]

    @property
    def entries(self) -> list[Entry]:
        return [*self.parts.values(), *self.extras]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def window_sides(self) -> tuple[int, int]:
        """A window that is written starts at multiples of these rows and columns."""
        return self.sides

    @property
    def lies_transposed(self) -> bool:
        """Whether a row of values is a column in the file, so that short windows are slow."""
        return False

    @property
    def is_only_decoded(self) -> bool:
        """Whether no Quantized can hold it. Then it has `values`, and its parts cannot be read."""
        return False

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
        return type(self) is not Storage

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
        return self._read_rows(self.parts[part.name], part.format.bits, window)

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

    def _blocks_of(self, part: Part, window: Window) -> tuple[range, range]:
        """The rows and columns of the blocks that a window touches."""
        rows, columns = self._sides_of(part)
        return _blocks_touched(window.rows, rows), _blocks_touched(window.columns, columns)

    def _read_per_block(self, part: Part, window: Window) -> Array:
        entry = self.parts[part.name]
        rows, columns = self._blocks_of(part, window)
        _, height, width = count_blocks(self.grid, self._sides_of(part))
        # A single value serves every matrix of a stack.
        above = window.matrix * height if entry.size > 1 else 0
        items = read_items(entry, width, range(above + rows.start, above + rows.stop), columns)
        return in_format(items, part.format)

    def write_data(self, writer: Writer, window: Window, data: Array) -> None:
        """Write a window of an array that has no scheme."""
        self._write_rows(writer, self.data, self._bits, window, data)

    def write_parts(self, writer: Writer, window: Window, arrays: PartArrays) -> None:
        """Write a window. What several windows share is written by the one that holds its first value."""
        assert self.scheme
        starts_matrix = window.rows.start == 0 and window.columns.start == 0
        for part in parts_of(self.scheme):
            array = arrays[part.name]
            if part.per == "value":
                self._write_codes(writer, part, window, array)
            elif part.per == "block":
                self._write_per_block(writer, part, window, array)
            elif starts_matrix:
                writer.write(self.parts[part.name], array, window.matrix * array.nbytes)
        if self.extras and starts_matrix and window.matrix == 0:
            for entry in self.extras:
                writer.write(entry, self._content_of(entry))

    def _content_of(self, extra: Entry) -> Array:
        """What to write into one of the `extras`."""
        raise NotImplementedError(f"{type(self).__name__} does not write {extra.name}")

    def _write_codes(self, writer: Writer, part: Part, window: Window, codes: Array) -> None:
        self._write_rows(writer, self.parts[part.name], part.format.bits, window, codes)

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


@functools.cache
def _field_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind) if each.init]
