"""Where blocks lie in an array."""

from typing import NamedTuple

from narrowcast._ir.values import Value
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._spec.numbers import is_power_of_two
from narrowcast._spec.parts import Part
from narrowcast._spec.schemes import SUPER_BLOCK, Scheme, is_nested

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


ONE_BLOCK = BlockShape(1, WHOLE)
"""Of an array that is presented as one row."""


def part_block(part: Part, block: BlockShape) -> BlockShape:
    """What a part has one entry for, where the scheme's blocks are arranged as `block`."""
    return BlockShape(1, SUPER_BLOCK) if part.is_super else block


def data_buffer(scheme: Scheme, name: str = "data") -> Buffer:
    return Buffer(name, scheme.element.bits, "lsb")


def arrange(scheme: Scheme, shape: tuple[int, ...], keeps_rows: bool = False) -> tuple[Matrices, BlockShape]:
    """The simplest matrices and block that have the same scales and bytes. Fewer shapes then need a kernel each.

    `keeps_rows` is for views and for swizzled scales, whose rows do not follow each other in memory.
    """
    matrices = Matrices.of(shape)
    is_padded = data_buffer(scheme).has_padding(matrices.columns)
    if scheme.block is None:
        return as_one_block(matrices, keeps_rows or is_padded)
    rows, columns = scheme.block
    if matrices.rows == 1:
        rows = 1
    elif rows >= matrices.rows:
        rows = WHOLE
    if columns == WHOLE and not is_padded and matrices.columns <= SHORT_ROW and is_power_of_two(matrices.columns):
        columns = matrices.columns
    elif columns > max(matrices.columns, SHORT_ROW):
        columns = WHOLE
    outer_columns = SUPER_BLOCK if is_nested(scheme) else columns
    if rows == 1 and columns != WHOLE and matrices.columns % outer_columns == 0 and not keeps_rows:
        matrices = matrices.flat
    return matrices, BlockShape(rows, columns)


def as_one_block(matrices: Matrices, keeps_rows: bool) -> tuple[Matrices, BlockShape]:
    if keeps_rows and matrices.all_rows != 1:
        return Matrices(1, matrices.all_rows, matrices.columns), BlockShape(WHOLE, WHOLE)
    return matrices.flat, ONE_BLOCK


def blocks_along(length: Value, side: int) -> Value:
    return length.like(1) if side == WHOLE else length.ceiling_divide(side)


def position_along(position: Value, side: int) -> tuple[Value, Value]:
    """The block that holds a position of an axis, and the position within that block."""
    return (position.like(0), position) if side == WHOLE else (position // side, position % side)
