"""Where blocks lie in an array, and where their entries lie among the scales."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast._ir import memory
from narrowcast._ir.types import U32, Type
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.tiles import Step, Tile, Tiling
from narrowcast._spec.numbers import is_power_of_two
from narrowcast._spec.schemes import Scheme

WHOLE = -1
"""A side of a block that spans its axis."""
SHORT_ROW = 128
"""A block of one row and up to so many columns may share a step with its neighbours."""


class BlockShape(NamedTuple):
    rows: int
    columns: int

    @property
    def is_short_row(self) -> bool:
        return self.rows == 1 and 0 < self.columns <= SHORT_ROW

    def per_step(self, lanes: int) -> int:
        """How many blocks a step crosses."""
        if self.columns != WHOLE and lanes % self.columns == 0:
            return lanes // self.columns
        return 1


def data_buffer(scheme: Scheme) -> Buffer:
    return Buffer("data", scheme.element.bits, "lsb")


def arrange(scheme: Scheme, shape: tuple[int, ...]) -> tuple[Matrices, BlockShape]:
    """The simplest matrices and block that have the same scales and bytes. Fewer shapes then need a kernel each."""
    matrices = Matrices.of(shape)
    is_padded = data_buffer(scheme).has_padding(matrices.columns)
    if scheme.block is None:
        if is_padded and matrices.all_rows != 1:
            return Matrices(1, matrices.all_rows, matrices.columns), BlockShape(WHOLE, WHOLE)
        return matrices.flat, BlockShape(1, WHOLE)
    rows, columns = scheme.block
    if matrices.rows == 1:
        rows = 1
    elif rows >= matrices.rows:
        rows = WHOLE
    if columns == WHOLE and not is_padded and matrices.columns <= SHORT_ROW and is_power_of_two(matrices.columns):
        columns = matrices.columns
    elif columns > max(matrices.columns, SHORT_ROW):
        columns = WHOLE
    if rows == 1 and columns != WHOLE and matrices.columns % columns == 0:
        matrices = matrices.flat
    return matrices, BlockShape(rows, columns)


class _AxisPosition(NamedTuple):
    block: Value
    block_count: Value
    within_block: Value


def _along(position: Value, length: Value, side: int) -> _AxisPosition:
    if side == WHOLE:
        return _AxisPosition(position.like(0), position.like(1), position)
    return _AxisPosition(position // side, length.ceiling_divide(side), position % side)


@dataclass(frozen=True)
class BlockSpan:
    """The neighbouring blocks that a step or a tile crosses, as entries of a buffer that has one for each block."""

    first: Value
    count: Value
    lanes: int
    """The most that `count` can be."""
    is_origin: Value
    """Whether the step or tile holds its first block's first element."""
    regular: bool

    @staticmethod
    def of_tile(block: BlockShape, tile: Tile) -> "BlockSpan":
        return _span(block, tile.tiling, tile.row, tile.column)

    @staticmethod
    def of_step(block: BlockShape, step: Step) -> "BlockSpan":
        span = _span(block, step.tiling, step.row, step.column)
        return replace(span, count=select(step.count > 0, span.count, 0))

    def load(self, buffer: str, type: Type) -> Value:
        size = type.bits // 8
        return memory.load(buffer, type, self.lanes, self.first * size, self.count * size, self.regular)

    def store(self, buffer: str, value: Value, wanted: Value) -> Value:
        size = value.type.bits // 8
        return memory.store(buffer, value, self.first * size, select(wanted, self.count * size, 0), self.regular)


def _span(block: BlockShape, tiling: Tiling, row: Value, column: Value) -> BlockSpan:
    across = _along(column, memory.number("columns", tiling.index), block.columns)
    block_row, row_within = row, row.like(0)
    if block.rows != 1:
        # `row` counts through all the matrices, and blocks start afresh in each.
        rows = memory.number("rows", tiling.index)
        down = _along(row % rows, rows, block.rows)
        block_row, row_within = row // rows * down.block_count + down.block, down.within_block
    lanes = block.per_step(tiling.lanes)
    if tiling.regular or lanes == 1:
        count = constant(lanes, U32)
    else:
        count = (across.block_count - across.block).minimum(lanes).convert(U32)
    is_origin = (row_within | across.within_block).equals(0)
    return BlockSpan(block_row * across.block_count + across.block, count, lanes, is_origin, tiling.regular)
