"""How an NVIDIA GPU likes its work: a step is one thread's, and a group of threads takes a tile."""

from narrowcast._backends.cuts import Cut, Transposing
from narrowcast._backends.locking import tracing_lock
from narrowcast._backends.schedule import Schedule
from narrowcast._kernels.blocks.compensation import RoundPanel
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.blocks.sources import ArraySource
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.elementwise.convert import Convert
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.tiling import Patch
from narrowcast._kernels.user.fused import Fused
from narrowcast._kernels.work import Work
from narrowcast._lowering.scaled_casts import uses_table
from narrowcast._spec.formats import E8M0, Format
from narrowcast._spec.numbers import ceiling_divide, next_power_of_two, round_up

WARP = 32
_LARGEST_GROUP = 1024
_PARTIAL_MAXIMA = 32
_LARGEST_SMALL_ARRAY = 2**22
"""Up to this many elements, one more launch would be a large part of the time."""
_LARGEST_TINY_ARRAY = 2**20
"""Up to this many, a kernel's time is that of one thread."""


class CudaSchedule(Schedule):
    scan_lanes = 16
    scan_columns = 2**14
    row_alignment = 16
    estimate_methods = ("subnormals",)

    def elementwise_lanes(self, result_bits: int) -> int:
        """A thread writes 16 bytes at most, so that a warp's stores fill whole sectors."""
        return min(16, 128 // result_bits)

    def quantize_lanes(self, work: Quantize, shape: Matrices) -> int:
        """With 32 values, a thread spends half as much on scales as with 16, but takes longer to finish."""
        if work.block.rows != 1 and 0 < work.block.columns < 8:
            # Each lane has a scale to work out.
            return 8
        has_long_search = work.searches and work.scheme.scale != E8M0
        fits_registers = work.source.type.bits <= 16 and not work.back_to and not has_long_search
        return 32 if work.block.is_short_row and fits_registers and shape.size > _LARGEST_TINY_ARRAY else 16

    def along_rows(self, work: Work, shape: Matrices, lanes: int) -> Cut:
        thread_group = WARP
        turns = self._elementwise_turns(work, lanes) if isinstance(work, ElementwiseWork) else 2
        if isinstance(work, Dequantize) and work.format.bits >= 32:
            # It is bound by its stores, and one step already has two.
            turns = 1
        if shape.all_rows > 1:
            # A tile ends with its row, so a short row has work for fewer threads.
            steps = next_power_of_two(ceiling_divide(shape.columns, lanes))
            thread_group = min(thread_group, steps)
            turns = min(turns, steps // thread_group)
        return Cut(lanes, 1, lanes * thread_group * turns, thread_group)

    def _elementwise_turns(self, work: ElementwiseWork, lanes: int) -> int:
        """How many steps a thread takes. Their loads are in flight together, which hides their latency."""
        if self._builds_table(work):
            # Each thread builds its own, which has to pay for itself.
            return 8
        inputs = work.walked[:-1]
        loaded_bytes = lanes * sum(buffer.stored_bits for buffer in inputs) // 8
        if loaded_bytes >= 64:
            return 1
        if work.widens:
            # Decoding is bound by its stores.
            return 1 if inputs[0].stored_bits == 8 else 2
        return 2 if loaded_bytes >= 32 else 4

    def _builds_table(self, work: ElementwiseWork) -> bool:
        if not (isinstance(work, Convert) and isinstance(work.source_type, Format)):
            return False
        with tracing_lock:
            return uses_table(work.scaled_cast(work.source_type), self.target)

    def thread_block(self, work: Work, cut: Cut) -> int:
        if cut.thread_group > WARP:
            # Such a group meets in shared memory, and so has a thread block to itself.
            return cut.thread_group
        if isinstance(work, RoundPanel):
            # It has only one thread for each row, and these should spread over all the multiprocessors.
            return WARP
        # One warp that has to search exactly keeps the place of its whole thread block.
        return 64 if isinstance(work, Quantize) and work.estimating else 256

    def threads_within_block(self, steps: int) -> int:
        return min(WARP, next_power_of_two(steps))

    def threads_for_maximum(self, cut: Cut, is_scan: bool) -> int:
        """One step each within a warp, whose reduction is cheap. Past that, about 64 values each."""
        steps = next_power_of_two(cut.steps)
        if steps <= WARP:
            return steps
        most = 256 if is_scan else _LARGEST_GROUP
        return min(most, max(WARP, steps // max(64 // max(cut.step_rows * cut.lanes, 16), 1)))

    def threads_down_blocks(self, steps: int) -> int:
        """Few enough that a thread's rows fit its registers, so that they are read once."""
        return min(WARP, next_power_of_two(ceiling_divide(steps, 8)))

    def fused_lanes(self, work: Fused, shape: Matrices) -> int:
        return 32 if shape.size > _LARGEST_TINY_ARRAY else 16

    def threads_for_row(self, steps: int) -> int:
        return next_power_of_two(steps) if steps <= WARP else min(round_up(steps, WARP), _LARGEST_GROUP)

    def transposing(self, work: Work, shape: Matrices, itemsize: int, result_bits: int) -> Transposing:
        """A thread block covers a patch, so that its loads and its stores fill whole cache lines."""
        rows_in_word = max(4 // itemsize, 1)
        if isinstance(work, Quantize) and work.back_to:
            # The result is transposed too, so the threads go mostly down.
            return Transposing(2 * rows_in_word, 16, patch_rows=128 * rows_in_word, patch_columns=64)
        if result_bits == 8 and itemsize in (2, 4) and shape.size > _LARGEST_TINY_ARRAY and _is_light(work):
            return Transposing(4 * rows_in_word, 16, patch_rows=64 * rows_in_word, patch_columns=128)
        lanes = min(32, 256 // result_bits)
        return Transposing(rows_in_word, lanes, patch_rows=64 * rows_in_word, patch_columns=8 * lanes)

    def partial_maxima(self, size: int) -> Cut | None:
        if size > _LARGEST_SMALL_ARRAY:
            return None
        steps = max(next_power_of_two(ceiling_divide(size, _PARTIAL_MAXIMA * self.scan_lanes)), WARP)
        thread_group, patch = min(steps, _LARGEST_GROUP), Patch(across=_PARTIAL_MAXIMA)
        return Cut(self.scan_lanes, 1, steps * self.scan_lanes, thread_group, patch=patch)

    def unrolls(self, cut: Cut) -> bool:
        fits_registers = cut.turns * cut.step_rows * cut.lanes <= 128
        return cut.turns == 1 or (cut.thread_group > 1 and cut.turns <= 8 and fits_registers)


def _is_light(work: Work) -> bool:
    """Whether it does so little to a value that a thread has the registers to load 16 bytes of each column."""
    if isinstance(work, Quantize):
        is_plain = isinstance(work.source, ArraySource) and work.rule != "best" and not work.seed
        return is_plain and work.scheme.scale == E8M0 and work.block.is_short_row
    return isinstance(work, Convert) and not work.seed
