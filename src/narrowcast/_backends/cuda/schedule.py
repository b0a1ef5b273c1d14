"""How an NVIDIA GPU likes its work: a step is one thread's, and a group of threads takes a tile."""

from narrowcast._backends.locking import tracing_lock
from narrowcast._backends.schedule import Cut, Schedule
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.elementwise.convert import Convert
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.work import Work
from narrowcast._lowering.scaled_casts import uses_table
from narrowcast._spec.formats import E8M0, Format
from narrowcast._spec.numbers import ceiling_divide, next_power_of_two

WARP = 32


class CudaSchedule(Schedule):
    scan_lanes = 16
    scan_columns = 2**14

    def elementwise_lanes(self, result_bits: int) -> int:
        """A thread writes 16 bytes at most, so that a warp's stores fill whole sectors."""
        return min(16, 128 // result_bits)

    def quantize_lanes(self, work: Quantize) -> int:
        """A thread takes 32 values where they are whole blocks, and fit its registers."""
        has_short_blocks = work.block.is_short_row and work.block.columns <= 32
        has_long_search = work.rule == "best" and work.scheme.scale != E8M0
        if has_short_blocks and work.source_type.bits <= 16 and not work.back_to and not has_long_search:
            return 32
        return 16

    def along_rows(self, work: Work, shape: Matrices, lanes: int) -> Cut:
        thread_group = WARP
        turns = self._elementwise_turns(work, lanes) if isinstance(work, ElementwiseWork) else 2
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

    def threads_within_block(self, steps: int) -> int:
        return min(WARP, next_power_of_two(steps))

    def threads_for_maximum(self, steps: int, is_scan: bool) -> int:
        """One step each within a warp, whose reduction is cheap. Past that, about four steps each."""
        if steps <= WARP:
            return next_power_of_two(steps)
        most = 256 if is_scan else 1024
        return min(most, max(WARP, next_power_of_two(steps) // 4))

    def unrolls(self, turns: int, cut: Cut) -> bool:
        return turns <= (8 if cut.thread_group > 1 else 1)
