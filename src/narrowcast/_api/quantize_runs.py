"""The launches that one quantization takes. Most take one.

Before it may come the array's largest magnitude, for a tensor scale, and the maxima of blocks too large for a cache.
Nested scales are fitted first.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from narrowcast._api.plans import prepare
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Backend, Operands, Run
from narrowcast._backends.cuts import Arrays
from narrowcast._backends.schedule import Schedule
from narrowcast._kernels.blocks.fitted import FitLines, QuantizeFitted
from narrowcast._kernels.blocks.grid import arrange, as_one_block
from narrowcast._kernels.blocks.maxima import Largest, Maxima
from narrowcast._kernels.blocks.quantize import FoundScale, Quantize
from narrowcast._kernels.blocks.sources import ArraySource, Gather, Source
from narrowcast._kernels.blocks.swizzling import padding_of
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.elementwise.codes import Repack
from narrowcast._kernels.views import Views
from narrowcast._kernels.work import Launch
from narrowcast._spec.parts import blocks_shape
from narrowcast._spec.schemes import can_search, rules_for


class Launches:
    """Launches in order, and the scratch arrays through which they pass results."""

    def __init__(self, backend: Backend[Any], library: Library) -> None:
        self.schedule, self._backend, self._library = backend.schedule, backend, library
        self._scratch: list[tuple[str, Callable[[], Array]]] = []
        self._runs: list[Run] = []
        self.added: list[Launch] = []

    def add(self, launch: Launch) -> None:
        self.added.append(launch)
        self._runs.append(prepare(self._backend, self._library, launch))

    def add_scratch(self, name: str, shape: Sequence[int], itemsize: int) -> None:
        # As bytes, since JAX has no 64-bit dtype unless it is asked to.
        self._scratch.append((name, self._library.allocator((*shape, itemsize), self._library.dtype("uint8"))))

    def add_maxima(self, launch: Launch, shape: Shape) -> Maxima:
        """A launch of `Largest`, for blocks of this `shape`."""
        assert isinstance(launch.work, Largest)
        maxima, library = launch.work.maxima, self._library
        if maxima.partial:
            self.add_scratch(maxima.name, (maxima.partial,), 4)
        else:
            self._scratch.append((maxima.name, partial(library.full, shape, 0, library.dtype("int32"))))
        self.add(launch)
        return maxima

    @property
    def run(self) -> Run:
        scratch, runs = self._scratch, self._runs

        def run_all(given: Operands) -> None:
            operands = dict(given)
            for name, allocate in scratch:
                operands[name] = allocate()
            for run in runs:
                run(operands)

        return runs[0] if len(runs) == 1 and not scratch else run_all


def largest_of_all(schedule: Schedule, source: Source, shape: Shape, views: Views, name: str, finite: bool) -> Launch:
    if isinstance(source, ArraySource) and (view := views.get(source.name)) and view.is_transposed:
        # The order makes no difference, so the array is read as it lies.
        shape, views = view.swapped.shape, {} if view.swapped.is_dense else {source.name: view.swapped}
    views = {buffer: view for buffer, view in views.items() if buffer in source.buffers}
    matrices, block = as_one_block(Matrices.of(shape), keeps_rows=bool(views))
    return schedule.largest(Largest(source, block, Maxima(name), finite), Arrays(matrices, views))


def arranged(work: Quantize, shape: Shape, keeps_rows: bool) -> tuple[Quantize, Matrices]:
    """The work with all that follows from its array's shape."""
    matrices, block = arrange(work.scheme, shape, keeps_rows or work.needs_rows)
    swizzled = None if work.swizzled is None else padding_of(block, matrices)
    gives_way = work.rule == "best" and not (work.importance or can_search(work.scheme, shape))
    rule = rules_for(work.scheme)[0] if gives_way else work.rule
    if isinstance(work, QuantizeFitted):
        work = replace(work, is_ragged=matrices.columns % block.columns != 0)
    return replace(work, block=block, rule=rule, swizzled=swizzled), matrices


def add_quantize(launches: Launches, work: Quantize, shape: Shape, views: Views) -> None:
    """`shape` and `views` have the axis along which blocks lie as their last."""
    scheme = work.scheme
    views = {name: view for name, view in views.items() if name in work.buffers}
    is_plain_search = work.rule == "best" and not work.importance and can_search(scheme, shape)
    if views and scheme.block is None and is_plain_search:
        _add_by_way_of_copies(launches, work, shape, views)
        return
    if scheme.two_level and not work.tensor_scale:
        finding = largest_of_all(launches.schedule, work.source, shape, views, work.buffer_of("largest"), finite=True)
        work = replace(work, tensor_scale=FoundScale(launches.add_maxima(finding, ()), scheme))
    work, matrices = arranged(work, shape, keeps_rows=bool(views))
    if isinstance(work, QuantizeFitted) and work.lines:
        for name in work.lines:
            launches.add_scratch(name, blocks_shape(scheme, shape), 4)
        launches.add(*launches.schedule.quantize(FitLines.before(work), Arrays(matrices, views)))
    *finding_maxima, quantizing = launches.schedule.quantize(work, Arrays(matrices, views))
    for launch in finding_maxima:
        launches.add_maxima(launch, blocks_shape(scheme, shape))
    launches.add(quantizing)


def _add_by_way_of_copies(launches: Launches, work: Quantize, shape: Shape, views: Views) -> None:
    """For a search over one block of 128 values at most. Its errors are summed in runs that cross the rows."""
    gathered = ArraySource(work.source.format, work.buffer_of("gathered"))
    launches.add_scratch(gathered.name, shape, gathered.type.bits // 8)
    launches.add(launches.schedule.elementwise(Gather(work.source, gathered.buffer), shape, views))
    if not (work.back_to and work.result in views):
        add_quantize(launches, replace(work, source=gathered), shape, {})
        return
    dense, result = (Buffer(name, work.back_to.bits) for name in (work.buffer_of("dense"), work.result))
    launches.add_scratch(dense.name, shape, dense.stored_bits // 8)
    add_quantize(launches, replace(work, source=gathered, result=dense.name), shape, {})
    launches.add(launches.schedule.elementwise(Repack(dense, result), shape, views))
