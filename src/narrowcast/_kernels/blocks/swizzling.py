"""Scales in the order of `swizzle_scales`: where each lies, and the zeros that pad them to whole tiles.

A swizzled tile has 128 rows of 4 entries. It is stored as 32 *lines* of 16 entries, and line i holds the rows i,
i + 32, i + 64 and i + 96.
"""

from collections.abc import Callable
from typing import NamedTuple

from narrowcast._ir import memory
from narrowcast._ir.control import repeat, when
from narrowcast._ir.types import U32, Type
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.blocks.grid import WHOLE, BlockShape, blocks_along
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.tiles import Tile
from narrowcast._spec.numbers import ceiling_divide
from narrowcast._spec.parts import SWIZZLE_COLUMNS, SWIZZLE_ROWS, swizzled_shape
from narrowcast._spec.schemes import Scheme

_LINES = 32
_TILE_ENTRIES = SWIZZLE_ROWS * SWIZZLE_COLUMNS
_LINE_ENTRIES = _TILE_ENTRIES // _LINES


class Padding(NamedTuple):
    """Which sides of the matrix of scales stop short of a whole tile."""

    rows: bool = False
    columns: bool = False


def _grid(block: BlockShape, shape: Matrices) -> tuple[int, int]:
    rows = 1 if block.rows == WHOLE else ceiling_divide(shape.rows, block.rows)
    return rows, 1 if block.columns == WHOLE else ceiling_divide(shape.columns, block.columns)


def padding_of(block: BlockShape, shape: Matrices) -> Padding:
    rows, columns = _grid(block, shape)
    return Padding(rows % SWIZZLE_ROWS != 0, columns % SWIZZLE_COLUMNS != 0)


def swizzled_bytes(scheme: Scheme, block: BlockShape, shape: Matrices) -> int:
    rows, columns = swizzled_shape(*_grid(block, shape))
    return shape.batch * rows * columns * scheme.scale.bits // 8


def swizzled_index(matrix: Value, row: Value, column: Value, rows: Value, columns: Value, further: int = 0) -> Value:
    """The place of an entry among matrices of `rows` x `columns`, or of the one `further` whole tiles' columns on."""
    tile_row = matrix * rows.ceiling_divide(SWIZZLE_ROWS) + row // SWIZZLE_ROWS
    tile = tile_row * columns.ceiling_divide(SWIZZLE_COLUMNS) + column // SWIZZLE_COLUMNS
    within_line = row % SWIZZLE_ROWS // _LINES * SWIZZLE_COLUMNS + column % SWIZZLE_COLUMNS
    return tile * _TILE_ENTRIES + row % _LINES * _LINE_ENTRIES + within_line + further * SWIZZLE_ROWS


def zero_padding(tile: Tile, buffer: str, type: Type, block: BlockShape, padding: Padding) -> list[Value]:
    """This thread's share of the padding. It has nothing to do with the thread's own blocks."""
    index, size = tile.tiling.index, type.bits // 8
    batch = memory.number("batch", index)
    rows = blocks_along(memory.number("rows", index), block.rows)
    columns = blocks_along(memory.number("columns", index), block.columns)

    def zero(entry: Value, count: Value, most: int) -> Value:
        return memory.store(buffer, constant(0, type, most), entry * size, count.convert(U32) * size)

    def end_row(position: Value) -> Value:
        entry = swizzled_index(position // rows, position % rows, columns, rows, columns)
        return zero(entry, SWIZZLE_COLUMNS - columns % SWIZZLE_COLUMNS, SWIZZLE_COLUMNS)

    lines_across = columns.ceiling_divide(SWIZZLE_COLUMNS) * _LINES

    def end_line(position: Value) -> Value:
        """In the last row of tiles, the rows that do not exist are the end of each line."""
        matrix, line = position // lines_across, position % lines_across
        first_line = ((matrix + 1) * rows.ceiling_divide(SWIZZLE_ROWS) - 1) * lines_across
        used = (rows % SWIZZLE_ROWS).saturating_subtract(line % _LINES).ceiling_divide(_LINES) * SWIZZLE_COLUMNS
        return zero((first_line + line) * _LINE_ENTRIES + used, _LINE_ENTRIES - used, _LINE_ENTRIES)

    effects = []
    if padding.columns:
        effects.append(_shared_out(tile, batch * rows, end_row))
    if padding.rows:
        effects.append(_shared_out(tile, batch * lines_across, end_line))
    return effects


def _shared_out(tile: Tile, count: Value, effect: Callable[[Value], Value]) -> Value:
    """`effect(position)` for each position below `count`, dealt in turn to all the threads of the launch."""
    thread, threads = tile.launch_thread, tile.launch_threads
    has_any = thread < count
    turns = select(has_any, count - thread, 0).ceiling_divide(threads).convert(U32)
    return when(has_any, [repeat(turns, lambda turn: [effect(thread + turn.convert(thread.type) * threads)])])
