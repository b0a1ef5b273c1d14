"""What a back end chooses: the sizes that suit its machine. No choice made here changes a result."""

import math
from abc import ABC, abstractmethod

from narrowcast._backends.cuts import Cut, Transposing
from narrowcast._codecs import estimates
from narrowcast._ir.types import U32, U64, Type
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.user.fused import Fused
from narrowcast._kernels.work import Work
from narrowcast._lowering.target import Target

_SHORT_INDEX_LIMIT = 2**31


class Preferences(ABC):
    largest_cached_tile = 2**17
    """The most elements that a work item should read twice."""
    largest_span: float = math.inf
    """The most bytes of one buffer that a work item may span."""
    panel_lanes = 1
    """How many rows of a weight one thread rounds in calibration. Each sum waits for the last, so a CPU takes many."""
    scan_lanes: int
    """The lanes of a step in both passes over blocks that are too large for one."""
    scan_columns: int
    """The columns of a tile in the first of those passes."""
    row_alignment = 1
    """In a regular tiling, each row of a view must start at a multiple of so many bytes."""
    estimate_methods: tuple[estimates.Method, ...] = ()
    """The ways to estimate a search's errors that are quicker here than the plain one."""
    copies_arrays = False
    """Whether the launcher copies arrays to the device. A view is then dense there, and a result starts zeroed."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def elementwise_lanes(self, result_bits: int) -> int: ...

    @abstractmethod
    def quantize_lanes(self, work: Quantize, shape: Matrices) -> int: ...

    def dequantize_lanes(self, work: Dequantize) -> int:
        return self.elementwise_lanes(work.format.bits)

    @abstractmethod
    def along_rows(self, work: Work, shape: Matrices, lanes: int) -> Cut:
        """The cut for work whose steps need nothing from each other."""

    @abstractmethod
    def fused_lanes(self, work: Fused, shape: Matrices) -> int:
        """For a user's function that reduces rows, or quantizes."""

    def transposing(self, work: Work, shape: Matrices, itemsize: int, result_bits: int) -> Transposing:
        raise NotImplementedError("a back end that does not copy its arrays must say how to walk a transposed view")

    def rows_of_odd_blocks(self, lanes: int) -> int:
        """The rows of a step that is one block wide, because the block's length is no power of two."""
        return 1

    def thread_block(self, work: Work, cut: Cut) -> int:
        """How many threads CUDA starts together."""
        return 1

    def threads_within_block(self, steps: int) -> int:
        """The thread group for a tile of `along_rows` work that has to end where a block does."""
        return 1

    def threads_for_maximum(self, cut: Cut, is_scan: bool) -> int:
        """The thread group for a tile whose steps are reduced to one maximum."""
        return 1

    def threads_down_blocks(self, steps: int) -> int:
        """The thread group for a tile that is one step wide, and goes down several narrow blocks."""
        return 1

    def threads_for_row(self, steps: int) -> int:
        """The thread group for a whole row of a user's function. It is a power of two, or else takes one turn."""
        return 1

    def partial_maxima(self, size: int) -> Cut | None:
        """The cut of a small array into one patch, if partial maxima are better there than zeroing a buffer."""
        return None

    def unrolls(self, cut: Cut) -> bool:
        """Whether to write out a thread's steps, in place of a loop."""
        return cut.turns == 1

    def index_type(self, largest_offset: int) -> Type:
        return U32 if largest_offset < _SHORT_INDEX_LIMIT else U64
