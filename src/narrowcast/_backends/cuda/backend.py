"""Compiling and launching on an NVIDIA GPU."""

import functools
import struct
from dataclasses import replace

from narrowcast._backends.base import Backend, Memory, Operands, Run, as_words, picker
from narrowcast._backends.cuda.compiler import architecture_for, compile_source, kernel_source
from narrowcast._backends.cuda.driver import Gpu, Grid
from narrowcast._backends.cuda.linear import schedule as linear_schedule
from narrowcast._backends.cuda.linear.layout import ArrayFit, Layout
from narrowcast._backends.cuda.linear.schedule import Machine
from narrowcast._backends.cuda.linear.source import KERNEL_NAME, linear_source
from narrowcast._backends.cuda.schedule import CudaSchedule
from narrowcast._backends.cuda.target import cuda_target
from narrowcast._backends.locking import tracing_lock
from narrowcast._errors import BackendError
from narrowcast._ir.memory import Kernel
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.repair import RESULTS_IN_AN_ITEM, Repair
from narrowcast._kernels.work import Launch
from narrowcast._lowering.pipeline import lower_kernel
from narrowcast._spec.numbers import ceiling_divide

_LARGEST_GRID = 2**31 - 1
_REPAIR_THREADS = 256


class CudaBackend(Backend[int]):
    def __init__(self, ordinal: int, native: bool) -> None:
        self._gpu = Gpu(ordinal)
        self.architecture = architecture_for(self._gpu.capability)
        capability = int(self.architecture.partition("_")[2].rstrip("a"))
        has_warpgroups = self.architecture == "sm_90" and native
        self._machine = Machine(capability, self._gpu.multiprocessors, self._gpu.shared_bytes, has_warpgroups)
        self._repair_program = functools.cache(self._compile_repair)
        self._product_program = functools.cache(self._compile_product)
        super().__init__(CudaSchedule(cuda_target(self.architecture.replace("compute_", "sm_"), native)))

    def source(self, kernel: Kernel) -> str:
        return kernel_source(kernel)

    def compile(self, kernel: Kernel) -> int:
        return self._gpu.load(compile_source(self.source(kernel), self.architecture), kernel.name)

    def prepare(self, launch: Launch, memory: Memory) -> Run:
        work, tiling, items, geometry = launch.work, launch.tiling, launch.items, as_words(launch.geometry)
        thread_blocks = ceiling_divide(items * tiling.thread_group, tiling.thread_block)
        if thread_blocks > _LARGEST_GRID:
            raise BackendError(
                f"{launch.elements} values in this shape exceed one CUDA grid: convert the array in parts"
            )
        start = self._gpu.launcher(
            lambda is_aligned: self.program(work, replace(tiling, regular=tiling.regular and is_aligned)),
            Grid((thread_blocks, 1, 1), tiling.thread_block),
            memory,
        )
        pack = struct.Struct(f"{1 + len(work.buffers)}Q{len(geometry)}s{len(work.numbers)}Q").pack
        address, arrays, numbers = memory.address, picker(work.buffers), picker(work.numbers)

        def run(operands: Operands) -> None:
            addresses = [*map(address, arrays(operands))]
            start(addresses, pack(items, *addresses, geometry, *numbers(operands)))

        return run

    def fuses_product(self, product: Product, rows: int, library_is_quick: bool) -> bool:
        return linear_schedule.fuses(product, rows, self._machine, library_is_quick)

    def _compile_product(self, layout: Layout, fit: ArrayFit) -> int:
        # The suffix allows the instructions that only Hopper has.
        architecture = "sm_90a" if layout.cut.in_warpgroups else self.architecture
        image = compile_source(linear_source(layout, fit, self.schedule.target), architecture)
        return self._gpu.load(image, KERNEL_NAME, layout.shared_bytes)

    def prepare_product(self, product: Product, sizes: Sizes, memory: Memory) -> Run:
        layout = linear_schedule.layout_for(product, sizes, self._machine)

        def kernel_for(are_aligned: bool) -> int:
            with tracing_lock:
                return self._product_program(layout, layout.fit(sizes, are_aligned))

        grid = Grid(
            layout.grid(sizes), layout.threads, layout.shared_bytes, layout.cut.splits, self._machine.has_clusters
        )
        start, numbers = self._gpu.launcher(kernel_for, grid, memory), as_words(sizes)
        pack = struct.Struct(f"{len(product.buffers)}Q{len(numbers)}s").pack
        address, arrays = memory.address, picker(product.buffers)

        def run(operands: Operands) -> None:
            addresses = [*map(address, arrays(operands))]
            start(addresses, pack(*addresses, numbers))

        return run

    def _compile_repair(self, product: Product, is_regular: bool) -> int:
        return self.compile(lower_kernel(Repair(product, is_regular, _REPAIR_THREADS).kernel(), self.schedule.target))

    def prepare_repair(self, product: Product, sizes: Sizes, memory: Memory) -> Run:
        results, items = sizes.rows * sizes.outputs, Repair.items(sizes)

        def kernel_for(are_aligned: bool) -> int:
            with tracing_lock:
                return self._repair_program(product, are_aligned and results % RESULTS_IN_AN_ITEM == 0)

        grid = Grid((ceiling_divide(items, _REPAIR_THREADS), 1, 1), _REPAIR_THREADS)
        start, arrays = self._gpu.launcher(kernel_for, grid, memory), picker([*product.buffers, "result"])

        def run(operands: Operands) -> None:
            addresses = [*map(memory.address, arrays(operands))]
            start(addresses, as_words([items, *addresses, *sizes]))

        return run


@functools.cache
def cuda_backend(ordinal: int, native: bool) -> CudaBackend:
    return CudaBackend(ordinal, native)
