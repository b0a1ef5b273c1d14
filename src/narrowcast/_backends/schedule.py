"""How each kind of work is cut into tiles and steps. No choice made here changes a result.

`Schedule` knows what the work needs of a cut. Each back end's subclass fills in `Preferences`.
"""

import math
from dataclasses import replace

from narrowcast._backends.cuts import Arrays, Cut, Transposing, fitted_lanes, with_free_sides
from narrowcast._backends.preferences import Preferences
from narrowcast._codecs import estimates
from narrowcast._codecs.packing import group_length
from narrowcast._kernels.blocks import squared_norms
from narrowcast._kernels.blocks.compensation import RoundPanel
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.fitted import QuantizeFitted
from narrowcast._kernels.blocks.grid import ONE_BLOCK, SHORT_ROW, WHOLE, BlockShape
from narrowcast._kernels.blocks.maxima import Largest, Maxima
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.blocks.swizzling import Padding
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.tiling import Tiling
from narrowcast._kernels.user.fused import Fused
from narrowcast._kernels.views import Views
from narrowcast._kernels.work import Launch, Work
from narrowcast._spec.numbers import ceiling_divide, is_power_of_two, next_power_of_two, round_up

_WIDEST_ELEMENT_BYTES = 8
_NARROW_TILE_COLUMNS, _TALL_TILE_ROWS = 1024, 64
"""A tile that only finds maxima ends with an atomic store. To pay for that, a narrow one is made tall."""
MOST_ROWS_IN_FLIGHT = 128
"""A tile one step wide touches a cache line in each row, and more lines than this are gone by its second pass."""
_CODES_THAT_FILL_WORDS = 32


class Schedule(Preferences):
    def elementwise(self, work: ElementwiseWork, shape: tuple[int, ...], views: Views | None = None) -> Launch:
        buffers, matrices = work.walked, Matrices.of(shape)
        packing_group = max(group_length(buffer.bits, buffer.packing) for buffer in buffers)
        padded = matrices.columns % packing_group != 0
        if not views and not any(buffer.has_padding(matrices.columns) for buffer in buffers):
            matrices = matrices.flat
        arrays, result_bits = Arrays(matrices, views or {}), buffers[-1].stored_bits
        if transposing := self._transposing(work, arrays, result_bits):
            # A column of a view of 32-bit words holds several codes, and a step takes whole columns.
            least = _CODES_THAT_FILL_WORDS if any(buffer.row_multiple > 1 for buffer in buffers) else packing_group
            lanes = max(transposing.lanes, least)
            cut = _in_patches(Cut(lanes, 1, lanes), transposing, matrices)
        else:
            cut = self.along_rows(work, matrices, max(self.elementwise_lanes(result_bits), packing_group))
        return self._launch(work, arrays, max(buffer.stored_bits for buffer in buffers), cut, padded)

    def dequantize(self, work: Dequantize, arrays: Arrays) -> Launch:
        bits, least = work.format.bits, max(group_length(work.scheme.element.bits, "lsb"), 4)
        transposing = self._transposing(work, arrays, bits)
        lanes = max(transposing.lanes if transposing else self.dequantize_lanes(work), least)
        return self._launch_by_blocks(work, arrays, work.block, max(bits, 32), lanes, transposing)

    def largest(self, work: Largest, arrays: Arrays) -> Launch:
        """Tiles that each lie within one block, or within one step's blocks."""
        block, shape, widest_bits = work.block, arrays.shape, max(work.source.type.bits, 32)
        if block == ONE_BLOCK and shape.all_rows == 1 and (cut := self.partial_maxima(shape.size)):
            work = replace(work, maxima=work.maxima._replace(partial=cut.patch.across))
            return self._launch(work, arrays, widest_bits, cut)
        transposing = self._transposing(work, arrays, 8, block)
        lanes = fitted_lanes(transposing.lanes if transposing else self.scan_lanes, shape, block)
        cut = Cut(lanes, 1, self._scanned_columns(shape, block, lanes, bool(transposing)))
        if block.rows != 1 and cut.columns < _NARROW_TILE_COLUMNS and self._can_span(_TALL_TILE_ROWS, shape):
            cut = cut._replace(rows=_TALL_TILE_ROWS if block.rows == WHOLE else math.gcd(block.rows, _TALL_TILE_ROWS))
        if transposing:
            cut = _in_patches(cut, transposing, shape)
        # Down a transposed view it is neighbouring tiles that share cache lines, so a flat tile has one thread.
        if block.per_step(lanes) == 1 and not (transposing and cut.rows == cut.step_rows):
            cut = cut._replace(thread_group=self.threads_for_maximum(cut, is_scan=True))
        return self._launch(work, arrays, widest_bits, cut)

    def quantize(self, work: Quantize, arrays: Arrays) -> list[Launch]:
        """One launch; or two, if the blocks' maxima must be found first."""
        work = self._settled(work)
        block, shape, searches = work.block, arrays.shape, work.searches
        widest_bits = max(work.source.type.bits, 32)
        transposing = self._transposing(work, arrays, (work.back_to or work.scheme.element).bits, block)
        if transposing and searches and block.rows != 1:
            # A block's errors are summed one row after another.
            transposing = transposing._replace(step_rows=1)
        least_lanes = next_power_of_two(min(max(block.columns, 1), 32))
        lanes = max(transposing.lanes, least_lanes) if transposing else self.quantize_lanes(work, shape)
        lanes = fitted_lanes(lanes, shape, block, least=work.least_lanes)
        steps_cross_blocks = block.per_step(lanes) > 1
        rows = shape.rows if block.rows == WHOLE else block.rows
        columns = max(shape.columns, lanes) if block.columns == WHOLE else block.columns
        cut = Cut(lanes, rows, lanes if steps_cross_blocks else columns)
        if not searches and not self._stays_in_cache(cut, shape, steps_cross_blocks, bool(transposing)):
            first = self.largest(Largest(work.source, block, Maxima(work.buffer_of("maxima"))), arrays)
            assert isinstance(first.work, Largest)
            second = replace(work, maxima=first.work.maxima)
            lanes = lanes if transposing else self.scan_lanes
            return [first, self._launch_by_blocks(second, arrays, block, widest_bits, lanes, transposing)]
        if transposing:
            cut = _in_patches(cut, transposing, shape)
        elif _is_odd(block, lanes):
            arrays, cut = self._with_odd_blocks_stacked(arrays, cut, work.needs_rows)
        # A group's sums would depend on its size, so a search has one thread to a tile.
        if steps_cross_blocks and not searches:
            cut = cut._replace(thread_group=self.threads_down_blocks(cut.steps))
        elif not searches:
            cut = cut._replace(thread_group=self.threads_for_maximum(cut, is_scan=False))
        return [with_free_sides(self._launch(work, arrays, widest_bits, cut), block)]

    def fused(self, work: Fused, shape: tuple[int, ...], views: Views) -> Launch:
        """For a function that reduces rows, or quantizes. The launch's work leaves out what this cut cannot do."""
        arrays = Arrays(Matrices.of(shape), views)
        transposing = self._transposing(work, arrays, 8)
        lanes = transposing.lanes if transposing else self.fused_lanes(work, arrays.shape)
        lanes = fitted_lanes(lanes, arrays.shape, ONE_BLOCK)
        # A tile's length is compiled in, so rows of many lengths share that of the next power of two.
        steps = ceiling_divide(arrays.shape.columns, lanes)
        if not work.spans_rows:
            steps = min(steps, self.scan_columns // lanes)
        thread_group = self.threads_for_row(steps)
        columns = lanes * thread_group * next_power_of_two(ceiling_divide(steps, thread_group))
        step_rows = transposing.step_rows if transposing else 1
        cut = Cut(lanes, step_rows, columns, thread_group, step_rows)
        kept = [self._settled(each) for each in work.quantized if _fits_in(cut, each, arrays.shape)]
        widest_bits = max([32, *(buffer.stored_bits for buffer in work.walked)])
        return self._launch(work.keeping(kept), arrays, widest_bits, cut)

    def squared_norms(self, work: squared_norms.SquaredNorms, size: int) -> Launch:
        cut = Cut(squared_norms.LANES, 1, squared_norms.TILE_COLUMNS)
        return self._launch(work, Arrays(Matrices(1, 1, size), {}), 64, cut)

    def round_panel(self, work: RoundPanel, rows: int) -> Launch:
        cut = Cut(self.panel_lanes, 1, self.panel_lanes)
        return self._launch(work, Arrays(Matrices(1, 1, rows), {}), 32, cut)

    def in_steps_of(self, work: Work, size: int, lanes: int) -> Launch:
        """For a flat array of whole steps, in which no buffer has more than two bytes for each element."""
        shape = Matrices(1, 1, size)
        return self._launch(work, Arrays(shape, {}), 16, self.along_rows(work, shape, lanes))

    def _settled(self, work: Quantize) -> Quantize:
        """The work, with the choices that depend on the machine."""
        if work.swizzled is not None and self.copies_arrays:
            work = replace(work, swizzled=Padding())
        has_estimates = work.searches and not (work.importance or isinstance(work, QuantizeFitted))
        if has_estimates and self.target.multiply_add:
            work = replace(work, estimating=estimates.method_for(work.scheme, self.estimate_methods))
        return work

    def _transposing(
        self, work: Work, arrays: Arrays, result_bits: int, block: BlockShape = ONE_BLOCK
    ) -> Transposing | None:
        """None unless the work walks a transposed view. A step's rows lie in one matrix and one row of blocks."""
        views = [view for name, view in arrays.views.items() if view.is_transposed and work.walks(name)]
        if not views or self.copies_arrays:
            return None
        transposing = self.transposing(work, arrays.shape, max(view.itemsize for view in views), result_bits)
        # Matrices that are presented as one still lie apart.
        heights = [view.shape[-2] for view in views if view.shape[-2] != arrays.shape.rows]
        if block.rows > 1:
            heights.append(block.rows)
        most = next_power_of_two(arrays.shape.rows)
        return transposing._replace(step_rows=math.gcd(transposing.step_rows, most, *heights))

    def _can_span(self, rows: int, shape: Matrices) -> bool:
        return rows * shape.columns * _WIDEST_ELEMENT_BYTES <= self.largest_span

    def _stays_in_cache(self, cut: Cut, shape: Matrices, is_one_step_wide: bool, is_transposed: bool) -> bool:
        """Whether a tile can be read twice for the price of once."""
        if (is_transposed and cut.columns > SHORT_ROW) or (is_one_step_wide and cut.rows > MOST_ROWS_IN_FLIGHT):
            return False
        return cut.rows * cut.columns <= self.largest_cached_tile and self._can_span(cut.rows - 1, shape)

    def _scanned_columns(self, shape: Matrices, block: BlockShape, lanes: int, is_transposed: bool) -> int:
        most = MOST_ROWS_IN_FLIGHT if is_transposed else self.scan_columns
        if block.per_step(lanes) > 1:
            return lanes
        if block.columns != WHOLE:
            is_long_and_even = block.columns % _NARROW_TILE_COLUMNS == 0
            return math.gcd(block.columns, most) if is_long_and_even else block.columns
        if shape.all_rows > 1:
            return min(most, max(next_power_of_two(shape.columns), lanes))
        return most

    def _with_odd_blocks_stacked(self, arrays: Arrays, cut: Cut, keeps_rows: bool) -> tuple[Arrays, Cut]:
        """Several blocks to a step, one from each row. A dense array is presented with one block in each row."""
        step_rows, shape = self.rows_of_odd_blocks(cut.lanes), arrays.shape
        if step_rows > 1 and shape.columns % cut.columns == 0 and not (arrays.views or keeps_rows):
            shape = Matrices(1, shape.size // cut.columns, cut.columns)
        step_rows = min(step_rows, next_power_of_two(shape.rows))
        return arrays._replace(shape=shape), cut._replace(rows=step_rows, step_rows=step_rows)

    def _launch_by_blocks(
        self,
        work: Dequantize | Quantize,
        arrays: Arrays,
        block: BlockShape,
        widest_bits: int,
        lanes: int,
        transposing: Transposing | None,
    ) -> Launch:
        """In steps that each hold whole blocks or lie within one, and need nothing from each other."""
        lanes = fitted_lanes(lanes, arrays.shape, block)
        steps_line_up = block.columns == WHOLE or block.columns % lanes == 0 or lanes % block.columns == 0
        cut = Cut(lanes, 1, lanes if steps_line_up else block.columns)
        if transposing:
            cut = _in_patches(cut, transposing, arrays.shape)
        elif steps_line_up:
            cut = self.along_rows(work, arrays.shape, lanes)
        elif _is_odd(block, lanes):
            arrays, cut = self._with_odd_blocks_stacked(arrays, cut, keeps_rows=bool(work.swizzled))
        else:
            cut = cut._replace(thread_group=self.threads_within_block(cut.steps))
        return self._launch(work, arrays, widest_bits, cut)

    def _launch(self, work: Work, arrays: Arrays, widest_bits: int, cut: Cut, padded: bool = False) -> Launch:
        """`widest_bits` is the size of an element in the buffer that has the widest."""
        shape = arrays.shape
        views = {name: view for name, view in arrays.views.items() if name in work.buffers}
        walked = {name: view for name, view in views.items() if not self.copies_arrays or view.is_one_row}
        tiles_down = round_up(ceiling_divide(shape.rows, cut.rows), cut.patch.down)
        patches_across = ceiling_divide(shape.columns, cut.columns * cut.patch.across)
        steps_are_whole = all(side % cut.step_columns == 0 for side in (shape.columns, cut.columns))
        rows_are_aligned = all(jump % self.row_alignment == 0 for view in walked.values() for jump in view.jumps)
        # Each row may end in a word of padding.
        largest_offset = shape.size * max(widest_bits // 8, 1) + 4 * shape.all_rows
        tiling = Tiling(
            cut.lanes,
            step_rows=cut.step_rows,
            step_columns=cut.step_columns,
            tile_rows=cut.rows,
            tile_columns=cut.columns,
            patch=cut.patch,
            thread_group=cut.thread_group,
            thread_block=self.thread_block(work, cut),
            unrolled=cut.turns if self.unrolls(cut) else None,
            one_row=shape.all_rows == 1,
            one_matrix=shape.batch == 1,
            one_patch_across=patches_across == 1 and cut.thread_group > 1,
            padded=padded,
            regular=steps_are_whole and shape.rows % cut.step_rows == 0 and rows_are_aligned,
            index=self.index_type(
                max([largest_offset, work.largest_offset(shape), *(v.extent for v in walked.values())])
            ),
            views=tuple(view.kind(name) for name, view in walked.items()),
        )
        geometry = (*shape, cut.rows, cut.columns, tiles_down, patches_across)
        strides = tuple(number for view in walked.values() for number in view.numbers)
        items = shape.batch * tiles_down * patches_across * cut.patch.across
        return Launch(work, tiling, geometry + strides, items, shape.size, views)


def _in_patches(cut: Cut, transposing: Transposing, shape: Matrices) -> Cut:
    """The cut, for a transposed view. A tile of one row becomes one step high."""
    cut = cut._replace(rows=round_up(cut.rows, transposing.step_rows), step_rows=transposing.step_rows)
    return cut._replace(patch=transposing.patch(cut, shape))


def _is_odd(block: BlockShape, lanes: int) -> bool:
    """Whether a row's blocks are shorter than a step, and do not divide it."""
    return block.rows == 1 and 0 < block.columns < lanes and lanes % block.columns != 0


def _fits_in(cut: Cut, work: Quantize, shape: Matrices) -> bool:
    """Whether a kernel with this cut can quantize as it goes: each block lies in a step, a few threads, or the tile."""
    rows, columns = work.block
    if rows != 1 or work.searches:
        return False
    if columns == WHOLE or cut.lanes % columns == 0:
        return True
    threads = columns // cut.lanes
    return columns % cut.lanes == 0 and is_power_of_two(threads) and threads <= min(cut.thread_group, 32)
