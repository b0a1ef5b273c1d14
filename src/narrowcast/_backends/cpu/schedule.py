"""How a CPU likes its work: steps of a few vector registers, and one thread to a tile."""

from narrowcast._backends.cpu.target import Processor
from narrowcast._backends.cuts import Cut, Transposing
from narrowcast._backends.schedule import MOST_ROWS_IN_FLIGHT, Schedule
from narrowcast._ir.types import U64, Type
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.user.fused import Fused
from narrowcast._kernels.work import Work
from narrowcast._spec.schemes import FittedScheme, is_nested

_TILE_COLUMNS = 2**13
_LARGEST_SMALL_ARRAY = 2**21
"""Longer steps take twice as long to compile, which only an array past this size repays."""
_MOST_STEP_BYTES = 1024
"""A step prefetches as much as it reads, all at once. With more lines than this, it stalls until they arrive."""


class CpuSchedule(Schedule):
    scan_columns = 2 * _TILE_COLUMNS

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor.target)
        self._register_bytes = processor.byte_shuffle.register_bytes
        self.scan_lanes = 2 * self._register_bytes
        self.panel_lanes = self._register_bytes
        # Such a tile is read twice, and Zen's second cache is half the size of a Xeon's.
        self._lanes_down_blocks = 256 if processor.is_zen else max(8 * self._register_bytes, 256)
        self.estimate_methods = ("table",) if self.target.word_tables else ()

    def elementwise_lanes(self, result_bits: int) -> int:
        return max(self._register_bytes, 32)

    def dequantize_lanes(self, work: Dequantize) -> int:
        # A fitted scheme has up to four parts beside its codes, and a longer step shares the work on them.
        return max(2 * self._register_bytes, 128 if isinstance(work.scheme, FittedScheme) else 64)

    def quantize_lanes(self, work: Quantize, shape: Matrices) -> int:
        block, is_large = work.block, shape.size > _LARGEST_SMALL_ARRAY
        if block.is_short_row:
            # Several blocks at a time keep the vectors full while their scales are worked out, and hide the wait.
            lanes = max((8 if is_large else 4) * self._register_bytes, 128)
            is_long_search = work.rule == "best" or is_nested(work.scheme)
            return lanes if is_long_search else min(lanes, 8 * _MOST_STEP_BYTES // work.source.type.bits)
        if is_large and 1 < block.rows <= MOST_ROWS_IN_FLIGHT and block.columns >= 32 and work.rule != "best":
            # A tile goes down its blocks, and memory is slow to serve a short stretch of each row.
            return self._lanes_down_blocks
        return max(2 * self._register_bytes, 64)

    def along_rows(self, work: Work, shape: Matrices, lanes: int) -> Cut:
        return Cut(lanes, 1, _TILE_COLUMNS)

    def fused_lanes(self, work: Fused, shape: Matrices) -> int:
        has_short_blocks = any(each.block.is_short_row for each in work.quantized)
        return max(4 * self._register_bytes, 128) if has_short_blocks else max(2 * self._register_bytes, 64)

    def transposing(self, work: Work, shape: Matrices, itemsize: int, result_bits: int) -> Transposing:
        """Squares of 16 bytes a side transpose with the cheapest shuffles. A patch takes whole cache lines."""
        return Transposing(min(16 // itemsize, 8), lanes=32, patch_rows=256 // itemsize, patch_columns=128)

    def rows_of_odd_blocks(self, lanes: int) -> int:
        return min(max(4 * self._register_bytes // lanes, 1), 8)

    def index_type(self, largest_offset: int) -> Type:
        return U64
