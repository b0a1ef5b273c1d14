"""How work is cut into tiles and steps. No choice made here changes a result.

`Schedule` knows what each kind of work needs of a cut. Each back end's subclass gives the sizes that suit its machine.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

from narrowcast._codecs.blocks import ERROR_RUN
from narrowcast._codecs.packing import group_length
from narrowcast._ir.types import U32, U64, Type
from narrowcast._kernels.blocks import squared_norms
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.grid import WHOLE, BlockShape
from narrowcast._kernels.blocks.maxima import Largest
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.tiling import Tiling
from narrowcast._kernels.work import Launch, Work
from narrowcast._lowering.target import Target
from narrowcast._spec.numbers import ceiling_divide, is_power_of_two, largest_power_of_two_dividing, next_power_of_two

_SHORT_INDEX_LIMIT = 2**31
_WIDEST_ELEMENT_BYTES = 8
_NARROW_TILE_COLUMNS, _TALL_TILE_ROWS = 1024, 64
"""A tile that only finds maxima ends with an atomic store. To pay for that, a narrow one is made tall."""
_MOST_ROWS_IN_FLIGHT = 128
"""A tile one step wide touches a cache line in each row, and more lines than this are gone by its second pass."""


class Cut(NamedTuple):
    lanes: int
    """The columns of a step."""
    rows: int
    """The rows of a tile."""
    columns: int
    thread_group: int = 1


class Schedule(ABC):
    largest_cached_tile = 2**17
    """The most elements that a work item should read twice."""
    largest_span: float = math.inf
    """The most bytes of one buffer that a work item may span."""
    scan_lanes: int
    """The lanes of a step in both passes over blocks that are too large for one."""
    scan_columns: int
    """The columns of a tile in the first of those passes."""

    def __init__(self, target: Target) -> None:
        self.target = target

    # ---- What a back end chooses ----

    @abstractmethod
    def elementwise_lanes(self, result_bits: int) -> int: ...

    @abstractmethod
    def quantize_lanes(self, work: Quantize) -> int: ...

    def dequantize_lanes(self, result_bits: int) -> int:
        return self.elementwise_lanes(result_bits)

    @abstractmethod
    def along_rows(self, work: Work, shape: Matrices, lanes: int) -> Cut:
        """The cut for work whose steps need nothing from each other."""

    def threads_within_block(self, steps: int) -> int:
        """The thread group for a tile of `along_rows` work that has to end where a block does."""
        return 1

    def threads_for_maximum(self, steps: int, is_scan: bool) -> int:
        """The thread group for a tile whose steps are reduced to one maximum."""
        return 1

    def unrolls(self, turns: int, cut: Cut) -> bool:
        """Whether to write out a thread's steps, in place of a loop."""
        return turns == 1

    def index_type(self, largest_offset: int) -> Type:
        return U32 if largest_offset < _SHORT_INDEX_LIMIT else U64

    # ---- The launch of each kind of work ----

    def elementwise(self, work: ElementwiseWork, shape: tuple[int, ...]) -> Launch:
        buffers, matrices = work.walked, Matrices.of(shape)
        packing_group = max(group_length(buffer.bits, buffer.packing) for buffer in buffers)
        padded = matrices.columns % packing_group != 0
        if not any(buffer.has_padding(matrices.columns) for buffer in buffers):
            matrices = matrices.flat
        lanes = max(self.elementwise_lanes(buffers[-1].stored_bits), packing_group)
        widest_bits = max(buffer.stored_bits for buffer in buffers)
        return self._launch(work, matrices, widest_bits, self.along_rows(work, matrices, lanes), padded=padded)

    def dequantize(self, work: Dequantize, shape: Matrices) -> Launch:
        lanes = max(self.dequantize_lanes(work.format.bits), group_length(work.scheme.element.bits, "lsb"), 4)
        return self._launch(work, shape, max(work.format.bits, 32), self._cut_by_blocks(work, shape, work.block, lanes))

    def largest(self, work: Largest, shape: Matrices) -> Launch:
        """Tiles that each lie within one block, or within one step's blocks."""
        block = work.block
        lanes = _fitted_lanes(self.scan_lanes, shape, block)
        columns = self._scanned_columns(shape, block, lanes)
        rows = 1
        if block.rows != 1 and columns < _NARROW_TILE_COLUMNS and self._can_span(_TALL_TILE_ROWS, shape):
            rows = _TALL_TILE_ROWS if block.rows == WHOLE else math.gcd(block.rows, _TALL_TILE_ROWS)
        thread_group = 1
        if block.per_step(lanes) == 1:
            thread_group = self.threads_for_maximum(rows * ceiling_divide(columns, lanes), is_scan=True)
        return self._launch(work, shape, max(work.source_type.bits, 32), Cut(lanes, rows, columns, thread_group))

    def quantize(self, work: Quantize, shape: Matrices) -> list[Launch]:
        """One launch; or two, if the blocks' maxima must be found first."""
        block, searches = work.block, work.rule == "best"
        widest_bits = max(work.source_type.bits, 32)
        lanes = _fitted_lanes(self.quantize_lanes(work), shape, block, least=ERROR_RUN if searches else 8)
        steps_cross_blocks = block.per_step(lanes) > 1
        rows = shape.rows if block.rows == WHOLE else block.rows
        columns = shape.columns if block.columns == WHOLE else block.columns
        if steps_cross_blocks:
            columns = lanes
        is_cached = rows * columns <= self.largest_cached_tile and (
            rows <= _MOST_ROWS_IN_FLIGHT or not steps_cross_blocks
        )
        if not searches and not (is_cached and self._can_span(rows - 1, shape)):
            second = replace(work, maxima_precomputed=True)
            cut = self._cut_by_blocks(second, shape, block, self.scan_lanes)
            return [
                self.largest(Largest(work.source_type, block), shape),
                self._launch(second, shape, widest_bits, cut),
            ]
        thread_group = 1
        # A group's sums would depend on its size, so a search has one thread to a tile.
        if not searches and not steps_cross_blocks:
            thread_group = self.threads_for_maximum(rows * ceiling_divide(columns, lanes), is_scan=False)
        launch = self._launch(work, shape, widest_bits, Cut(lanes, rows, columns, thread_group))
        return [_with_free_sides(launch, block)]

    def squared_norms(self, work: squared_norms.SquaredNorms, size: int) -> Launch:
        return self._launch(work, Matrices(1, 1, size), 64, Cut(squared_norms.LANES, 1, squared_norms.TILE_COLUMNS))

    def _can_span(self, rows: int, shape: Matrices) -> bool:
        return rows * shape.columns * _WIDEST_ELEMENT_BYTES <= self.largest_span

    def _scanned_columns(self, shape: Matrices, block: BlockShape, lanes: int) -> int:
        if block.per_step(lanes) > 1:
            return lanes
        if block.columns != WHOLE:
            is_long_and_even = block.columns % _NARROW_TILE_COLUMNS == 0
            return math.gcd(block.columns, self.scan_columns) if is_long_and_even else block.columns
        if shape.all_rows > 1:
            return min(self.scan_columns, max(next_power_of_two(shape.columns), lanes))
        return self.scan_columns

    def _cut_by_blocks(self, work: Work, shape: Matrices, block: BlockShape, lanes: int) -> Cut:
        """Along rows, in steps that each hold whole blocks or lie within one."""
        lanes = _fitted_lanes(lanes, shape, block)
        if block.columns == WHOLE or block.columns % lanes == 0 or lanes % block.columns == 0:
            return self.along_rows(work, shape, lanes)
        return Cut(lanes, 1, block.columns, self.threads_within_block(ceiling_divide(block.columns, lanes)))

    def _launch(self, work: Work, shape: Matrices, widest_bits: int, cut: Cut, padded: bool = False) -> Launch:
        """`widest_bits` is the size of an element in the buffer that has the widest."""
        steps = cut.rows * ceiling_divide(cut.columns, cut.lanes)
        turns = ceiling_divide(steps, cut.thread_group)
        # Each row may end in a word of padding.
        largest_offset = shape.size * max(widest_bits // 8, 1) + 4 * shape.all_rows
        tiling = Tiling(
            cut.lanes,
            tile_rows=cut.rows,
            tile_columns=cut.columns,
            thread_group=cut.thread_group,
            unrolled=turns if self.unrolls(turns, cut) else None,
            one_row=shape.all_rows == 1,
            padded=padded,
            regular=shape.columns % cut.lanes == 0 and cut.columns % cut.lanes == 0,
            index=self.index_type(largest_offset),
        )
        tiles_down, tiles_across = ceiling_divide(shape.rows, cut.rows), ceiling_divide(shape.columns, cut.columns)
        geometry = (shape.rows, shape.columns, cut.rows, cut.columns, tiles_down, tiles_across)
        return Launch(work, tiling, geometry, shape.batch * tiles_down * tiles_across, shape.size)


def _fitted_lanes(lanes: int, shape: Matrices, block: BlockShape, least: int = 8) -> int:
    """Fewer lanes where rows are short, or where blocks would otherwise end in the middle of a step."""
    if shape.all_rows > 1:
        lanes = min(lanes, next_power_of_two(shape.columns))
    if block.columns != WHOLE and not is_power_of_two(block.columns):
        dividing = largest_power_of_two_dividing(block.columns)
        lanes = min(lanes, dividing if dividing >= 32 else next_power_of_two(block.columns))
    return max(lanes, least)


def _with_free_sides(launch: Launch, block: BlockShape) -> Launch:
    """A tile's side that spans an axis is passed at launch. Compiled in, it would need a kernel for each length."""
    tiling = launch.tiling
    if block.rows == WHOLE and tiling.tile_rows != 1:
        tiling = replace(tiling, tile_rows=None)
    if block.columns == WHOLE:
        tiling = replace(tiling, tile_columns=None)
    return launch._replace(tiling=tiling)
