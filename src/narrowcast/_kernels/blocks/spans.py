"""The blocks that a step crosses, as entries of a buffer that has one for each block."""

from collections.abc import Iterator
from typing import NamedTuple

from narrowcast._ir import memory
from narrowcast._ir.control import together
from narrowcast._ir.types import U32, Type
from narrowcast._ir.values import Value, concatenate, constant, select
from narrowcast._kernels.blocks.grid import BlockShape, blocks_along, position_along
from narrowcast._kernels.blocks.swizzling import swizzled_index
from narrowcast._kernels.steps import Step
from narrowcast._spec.parts import SWIZZLE_COLUMNS


class _Stretch(NamedTuple):
    """Entries that lie side by side in memory."""

    first_lane: int
    lanes: int
    offset: Value
    size: Value


class RowSpan:
    """The neighbouring blocks that one row of a step crosses."""

    def __init__(self, block: BlockShape, step: Step) -> None:
        self._tiling = tiling = step.tiling
        rows, columns = (memory.number(name, tiling.index) for name in ("rows", "columns"))
        self._blocks_down, self._blocks_across = blocks_along(rows, block.rows), blocks_along(columns, block.columns)
        # `step.row` counts through all the matrices, and blocks start afresh in each.
        self._matrix, row = (step.row.like(0), step.row) if tiling.one_matrix else (step.row // rows, step.row % rows)
        self._down, row_within = position_along(row, block.rows)
        self._across, column_within = position_along(step.column, block.columns)
        self._block_row = step.row if block.rows == 1 else self._matrix * self._blocks_down + self._down
        self.is_origin = (row_within | column_within).equals(0)
        """Whether the row holds its first block's first element."""
        self.lanes = block.per_step(tiling.lanes)
        """The most that `count` can be."""
        count = constant(self.lanes, U32)
        if not tiling.regular and self.lanes > 1:
            count = (self._blocks_across - self._across).minimum(self.lanes).convert(U32)
        self.count = select(step.count > 0, count, 0)

    @property
    def first(self) -> Value:
        """The first block's index, where the entries are dense."""
        return self._block_row * self._blocks_across + self._across

    def _stretches(self, buffer: str, size: int, swizzled: bool) -> Iterator[_Stretch]:
        view = self._tiling.view_of(buffer)
        length = self.lanes
        if swizzled:
            length = min(length, SWIZZLE_COLUMNS)
        elif view and view.is_transposed:
            length = 1
        for lane in range(0, self.lanes, length):
            if swizzled:
                grid = self._blocks_down, self._blocks_across
                offset = swizzled_index(self._matrix, self._down, self._across, *grid, further=lane) * size
            else:
                offset = view.offset(self._block_row, self._across + lane) if view else self.first * size
            count = self.count
            if length < self.lanes and not self._tiling.regular:
                count = count.saturating_subtract(lane).minimum(length)
            yield _Stretch(lane, length, offset, count * size)

    def load(self, buffer: str, type: Type, swizzled: bool) -> Value:
        stretches = self._stretches(buffer, type.bits // 8, swizzled)
        regular = self._tiling.regular
        return concatenate(
            [memory.load(buffer, type, lanes, offset, size, regular) for _, lanes, offset, size in stretches]
        )

    def load_whole_groups(self, buffer: str, type: Type, length: int) -> Value:
        """The entries of a dense buffer for each group of `length` blocks that the span touches."""
        lanes, size = max(self.lanes, length), type.bits // 8
        start = self._across // length * length
        count = select(self.count > 0, (self._blocks_across - start).minimum(lanes).convert(U32), 0)
        return memory.load(buffer, type, lanes, (self._block_row * self._blocks_across + start) * size, count * size)

    def store(self, buffer: str, value: Value, wanted: Value, swizzled: bool) -> Value:
        return together(
            memory.store(buffer, value[first:][:lanes], offset, select(wanted, size, 0), self._tiling.regular)
            for first, lanes, offset, size in self._stretches(buffer, value.type.bits // 8, swizzled)
        )


class BlockSpan:
    """A value has the lanes of each row's span, one row after another."""

    def __init__(self, block: BlockShape, step: Step) -> None:
        self._step = step
        self.rows = [RowSpan(block, row) for row in step.rows]

    def load(self, buffer: str, type: Type, swizzled: bool = False) -> Value:
        return concatenate([row.load(buffer, type, swizzled) for row in self.rows])

    def store(self, buffer: str, value: Value, wanted: Value, swizzled: bool = False) -> Value:
        """A block's entry is written by the step that holds its first element."""
        return together(
            row.store(buffer, share, wanted & row.is_origin, swizzled)
            for row, share in zip(self.rows, self._step.split(value), strict=True)
        )
