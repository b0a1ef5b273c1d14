"""Compiling and launching on the host."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from narrowcast import _settings
from narrowcast._backends.base import Backend, Memory, Operands, Run, as_words, picker
from narrowcast._backends.cpu import linear_schedule, nontemporal
from narrowcast._backends.cpu.compiler import Compiler, host_processor
from narrowcast._backends.cpu.printer import LlvmPrinter
from narrowcast._backends.cpu.schedule import CpuSchedule
from narrowcast._backends.cpu.target import Processor
from narrowcast._backends.cpu.threads import JOB_FIELDS, Pool
from narrowcast._backends.locking import tracing_lock
from narrowcast._ir.memory import Kernel
from narrowcast._kernels.blocks.compensation import RoundPanel
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.repair import Repair
from narrowcast._kernels.linear.staging import Staging
from narrowcast._kernels.linear.vectors import Multiply
from narrowcast._kernels.work import Launch
from narrowcast._lowering.pipeline import lower_kernel
from narrowcast._spec.numbers import ceiling_divide

_ProductWork: TypeAlias = Staging | Multiply | Repair

_CACHE_LINE = 64
_ELEMENTS_PER_THREAD = 2**16
_PANEL_ROWS_PER_THREAD = 128
_LARGEST_CHUNK = 2**20
"""Two megabytes of 16-bit values: threads that fault on one huge page would wait for each other."""


@functools.cache
def _pool() -> Pool:
    return Pool(host_processor(None, native=True))


def _scratch(size: int) -> tuple[object, int]:
    """What keeps the memory alive, and its address. A vector that lay across two cache lines would take two loads."""
    owner = ctypes.c_char.from_buffer(bytearray(size + _CACHE_LINE))
    return owner, (ctypes.addressof(owner) + _CACHE_LINE - 1) & -_CACHE_LINE


def _job_between_products(
    memory: Memory, items: int, most_threads: int
) -> tuple[Callable[[bytes], None], int, int, int]:
    """What runs a job, and its chunk, workers and pool. It borrows the library's threads, which are still spinning."""
    pool, threads = _pool(), 1 if _settings.this_thread.alone else min(_settings.threads, most_threads)
    if threads > 1 and (team := memory.team()):
        run, workers, source = pool.run_in_team, min(threads, team.size) - 1, team.start
    else:
        run, workers, source = pool.run, pool.workers(max(threads - 1, 0)), pool.address
    return run, ceiling_divide(items, 4 * (workers + 1)), workers, source


class CpuBackend(Backend[int]):
    def __init__(self, processor: Processor) -> None:
        super().__init__(CpuSchedule(processor))
        self.processor = processor
        self._serial = itertools.count()
        self._product_program = functools.cache(self._compile_product)

    @functools.cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self.processor)

    def source(self, kernel: Kernel) -> str:
        return LlvmPrinter(kernel, self.processor).module(kernel.name)

    def compile(self, kernel: Kernel) -> int:
        _pool()
        name = f"{kernel.name}_{next(self._serial)}"
        return self._compiler.addresses(self.source(kernel._replace(name=name)), [name])[0]

    def prepare(self, launch: Launch, memory: Memory) -> Run:
        # These are local names because a small call would notice each attribute lookup.
        work, items, geometry = launch.work, launch.items, as_words(launch.geometry)
        kernel, pool = self.program(work, launch.tiling), _pool()
        run, address = pool.run, memory.address
        arrays, numbers = picker(work.buffers), picker(work.numbers)
        pack_job = struct.Struct(f"{8 * JOB_FIELDS}s{len(work.buffers)}Q{len(geometry)}s{len(work.numbers)}Q").pack
        whole_job = as_words([kernel, items, items, 0, 0])
        most_threads = min(items, launch.elements // _ELEMENTS_PER_THREAD)
        largest_chunk = max(1, _LARGEST_CHUNK * items // launch.elements)
        may_bypass_cache = nontemporal.may_pay(launch, self.processor)

        def run_alone(operands: Operands) -> None:
            run(pack_job(whole_job, *map(address, arrays(operands)), geometry, *numbers(operands)))

        def run_together(operands: Operands) -> None:
            workers = 0 if _settings.this_thread.alone else pool.workers(min(_settings.threads, most_threads) - 1)
            # Four chunks for each thread let the quick ones make up for a slow one.
            chunk = min(largest_chunk, ceiling_divide(items, 4 * (workers + 1)))
            chosen = kernel
            if may_bypass_cache and nontemporal.pays_for(address(operands["result"]), operands["result"].nbytes):
                chosen = self.program(work, replace(launch.tiling, nontemporal=True))
            job = as_words([chosen, items, chunk, workers, pool.address])
            run(pack_job(job, *map(address, arrays(operands)), geometry, *numbers(operands)))

        def run_panel(operands: Operands) -> None:
            start, *sharing = _job_between_products(memory, items, launch.elements // _PANEL_ROWS_PER_THREAD)
            job = as_words([kernel, items, *sharing])
            start(pack_job(job, *map(address, arrays(operands)), geometry, *numbers(operands)))

        if isinstance(work, RoundPanel):
            return run_panel
        return run_together if most_threads > 1 else run_alone

    def fuses_product(self, product: Product, rows: int, library_is_quick: bool) -> bool:
        return linear_schedule.fuses(rows, self.processor, library_is_quick)

    def prepare_product(self, product: Product, sizes: Sizes, memory: Memory) -> Run:
        with tracing_lock:
            multiply = linear_schedule.multiply_for(product, sizes, self.processor)
            values = sizes.rows * sizes.columns
            run_staging = self._launcher(multiply.staging, sizes, memory, sizes.rows, values)
            run_multiply = self._launcher(multiply, sizes, memory, multiply.items(sizes), sizes.outputs * values)
        address, arrays = memory.address, picker(product.buffers)
        scratch_bytes = multiply.staging.size(sizes)

        def run(operands: Operands) -> None:
            _owner, staged = _scratch(scratch_bytes)
            addresses = [*map(address, arrays(operands))]
            run_staging(addresses[0], staged)
            run_multiply(*addresses, staged)

        return run

    def prepare_repair(self, product: Product, sizes: Sizes, memory: Memory) -> Run:
        with tracing_lock:
            launch = self._launcher(Repair(product), sizes, memory, Repair.items(sizes), sizes.rows * sizes.outputs)
        arrays = picker([*product.buffers, "result"])
        return lambda operands: launch(*map(memory.address, arrays(operands)))

    def _compile_product(self, work: _ProductWork) -> int:
        return self.compile(lower_kernel(work.kernel(), self.processor.target))

    def _launcher(
        self, work: _ProductWork, sizes: Sizes, memory: Memory, items: int, elements: int
    ) -> Callable[..., None]:
        """A function of the addresses of the work's buffers."""
        kernel, numbers = self._product_program(work), as_words(sizes)
        pack_job = struct.Struct(f"{JOB_FIELDS + len(work.buffers)}Q{len(numbers)}s").pack
        most_threads = min(items, elements // _ELEMENTS_PER_THREAD)

        def launch(*addresses: int) -> None:
            run, chunk, workers, source = _job_between_products(memory, items, most_threads)
            run(pack_job(kernel, items, chunk, workers, source, *addresses, numbers))

        return launch


@functools.cache
def cpu_backend(name: str | None, native: bool) -> CpuBackend:
    return CpuBackend(host_processor(name, native))
