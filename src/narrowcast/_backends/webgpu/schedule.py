"""How WebGPU likes its work: one thread to a tile, and no tile that outgrows a binding."""

from narrowcast._backends.cuts import Cut
from narrowcast._backends.schedule import Schedule
from narrowcast._backends.webgpu.target import WGSL
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.user.fused import Fused
from narrowcast._kernels.work import Work


class WebGpuSchedule(Schedule):
    scan_lanes = 16
    scan_columns = 256
    copies_arrays = True

    def __init__(self, binding_size: int) -> None:
        super().__init__(WGSL)
        self.largest_span = binding_size // 4

    def elementwise_lanes(self, result_bits: int) -> int:
        return min(8, 128 // result_bits)

    def quantize_lanes(self, work: Quantize, shape: Matrices) -> int:
        return 16

    def fused_lanes(self, work: Fused, shape: Matrices) -> int:
        return 16

    def along_rows(self, work: Work, shape: Matrices, lanes: int) -> Cut:
        return Cut(lanes, 1, lanes)
