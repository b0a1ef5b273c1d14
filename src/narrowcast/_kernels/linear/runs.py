"""Loading a run of columns: from a row of x, or from a row of the weight."""

import math
from typing import NamedTuple

from narrowcast._codecs.blocks import BlockScales
from narrowcast._ir import memory
from narrowcast._ir.types import U8, U32, U64, Type, unsigned
from narrowcast._ir.values import Value, concatenate, constant
from narrowcast._kernels.blocks.grid import WHOLE, blocks_along, part_block, position_along
from narrowcast._kernels.blocks.swizzling import swizzled_index
from narrowcast._kernels.linear.product import Product
from narrowcast._spec.parts import SWIZZLE_COLUMNS, Part


def length_of(axis: str) -> Value:
    """One of the first three `Sizes`."""
    return memory.number(axis, U32)


def long(value: Value) -> Value:
    return value.convert(U64)


class Run(NamedTuple):
    product: Product
    row: Value
    column: Value
    """A multiple of `length`."""
    length: int
    """Its codes fill whole bytes."""
    is_ragged: bool
    """Whether it may reach past the end of its row. What is missing reads as zero bits."""

    @property
    def present(self) -> Value:
        """How many of its columns exist."""
        if not self.is_ragged:
            return constant(self.length, U32)
        return length_of("columns").saturating_subtract(self.column).minimum(self.length)

    def _load(self, buffer: str, type: Type, lanes: int, offset: Value, covered: range) -> Value:
        """Lanes that stand, in equal shares, for the `covered` columns of the run."""
        columns = self.present.saturating_subtract(covered.start).minimum(len(covered))
        size = (columns * lanes).ceiling_divide(len(covered)) * (type.bits // 8)
        return memory.load(buffer, type, lanes, offset, size)

    def x(self) -> Value:
        type = unsigned(self.product.x.bits)
        offset = (long(self.row) * long(length_of("columns")) + long(self.column)) * (type.bits // 8)
        return self._load("x", type, self.length, offset, range(self.length))

    def packed(self) -> Value:
        bits = self.product.scheme.element.bits
        offset = long(self.row) * memory.number("data_pitch") + long(self.column // 8 * bits)
        return self._load("data", U8, self.length * bits // 8, offset, range(self.length))

    def blocks(self) -> BlockScales:
        """It lacks the tensor scale."""
        return BlockScales(
            self.product.scheme, {part.name: self.block_codes(part) for part in self.product.block_parts}
        )

    def block_codes(self, part: Part) -> Value:
        """A lane for each `Product.shared_columns` of the run."""
        return concatenate(self.block_loads(part))

    def block_loads(self, part: Part) -> list[Value]:
        product, type = self.product, unsigned(part.format.bits)
        shared = product.shared_columns(self.length, part)
        lanes = self.length // shared
        together = lanes if shared == part_block(part, product.block).columns else 1
        if product.swizzled and part.is_swizzled:
            together = math.gcd(together, SWIZZLE_COLUMNS)
        span, pieces = together * shared, []
        for start in range(0, self.length, span):
            offset = block_offset(product, part, self.row, self.column + start)
            pieces.append(self._load(part.name, type, together, offset, range(start, start + span)))
        return pieces


def block_offset(product: Product, part: Part, row: Value, column: Value) -> Value:
    """Where a part has its entry for the block that holds a weight, in bytes."""
    block, itemsize = part_block(part, product.block), part.itemsize
    block_row, block_column = position_along(row, block.rows)[0], position_along(column, block.columns)[0]
    if not (product.swizzled and part.is_swizzled):
        start = constant(0, U64) if block.rows == WHOLE else long(block_row) * memory.number(f"{part.name}_pitch")
        return start + long(block_column * itemsize)
    rows, columns = blocks_along(length_of("outputs"), block.rows), blocks_along(length_of("columns"), block.columns)
    return swizzled_index(constant(0, U64), long(block_row), long(block_column), long(rows), long(columns)) * itemsize
