"""The plan of a call of a user's kernel.

One launch makes the array results, and each quantized result whose blocks it can see whole. Any other quantized result
is a quantization like that of an array, which computes its values as it reads them. The first launch leaves it the
rows' reductions.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from narrowcast._api.inputs import ArrayType, copying_first
from narrowcast._api.plans import backend_for, skip
from narrowcast._api.quantize_plans import Orientation, oriented, prepare_for_empty
from narrowcast._api.quantize_runs import Launches, add_quantize, arranged
from narrowcast._api.quantized_results import QuantizedResult
from narrowcast._api.results import Result
from narrowcast._api.traced import type_name
from narrowcast._api.traced_quantize import TracedQuantized
from narrowcast._api.tracing import Trace
from narrowcast._arrays.library import Library, Shape
from narrowcast._backends.base import Backend, Operands, Run
from narrowcast._backends.locking import tracing_lock
from narrowcast._ir.graph import rewrite
from narrowcast._ir.values import Value
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.operands import ValueType
from narrowcast._kernels.user.fused import Fused, Output, source_of
from narrowcast._kernels.user.graphs import REDUCTIONS, ComputedSource, Input, Inputs, Place, buffer_for, stored_codes
from narrowcast._kernels.views import View
from narrowcast._kernels.work import Launch
from narrowcast._spec.formats import Format, built_in_name


def result_name(position: int) -> str:
    return f"result{position}"


def _is_among(shape: Shape, *others: Shape) -> bool:
    # Python compares tuples of unequal lengths item by item, and torch would then guard on lengths that it traces.
    return any(len(shape) == len(other) and shape == other for other in others)


def _full_shape(arrays: Mapping[str, ArrayType]) -> Shape:
    """The shape of which each array has all, or the last axis, or all but the last axis, or nothing."""
    shapes = [array.shape for array in arrays.values() if array.shape]
    full = max(shapes, key=lambda shape: (len(shape), shape[-1] != 1), default=())
    for shape in shapes:
        if not _is_among(shape, full, full[-1:], (*full[:-1], 1)):
            raise ValueError(
                f"a kernel's arrays must have equal shapes, not {full} and {shape}. An array may also be 0-d, a vector "
                "as long as the last axis, or a column with one entry for each row"
            )
    return full


def _place(shape: Shape, full: Shape) -> Place:
    if _is_among(shape, full, full[-1:]):
        return "elements"
    return "rows" if shape else "memory"


def _broadcast(view: View, shape: Shape) -> View:
    """A vector or a column, as a view of the full shape."""
    if view.shape == shape:
        return view
    if view.shape == shape[-1:]:
        return View(shape, (0,) * (len(shape) - 1) + view.strides, view.itemsize)
    return View(shape, (*view.strides[:-1], 0), view.itemsize)


def _walked(inputs: Inputs, full_views: Mapping[str, View]) -> tuple[Inputs, dict[str, View]]:
    """How a kernel reads arrays that have been broadcast: one that stays the same along each row is read once a row."""
    arguments, views = [], {}
    for each in inputs.arguments:
        if (view := full_views.get(each.name)) is None:
            arguments.append(each)
        elif view.strides[-1] == 0:
            arguments.append(each._replace(place="rows"))
            views[each.name] = view._replace(shape=(*view.shape[:-1], 1))
        else:
            arguments.append(each._replace(place="elements"))
            views |= {} if view.is_dense else {each.name: view}
    return inputs._replace(arguments=tuple(arguments)), views


def _array_result(library: Library, shape: Shape, type: ValueType) -> Result:
    name = built_in_name(type) if isinstance(type, Format) else type_name(type)
    if name is None or (dtype := library.dtype(name)) is None:
        raise TypeError(
            f"{library.name} has no usable dtype for {type_name(type)}: "
            f"return its codes, with .view('uint{max(type.bits, 8)}')"
        )
    return Result(library, shape, dtype)


class KernelPlan:
    def __init__(self, library: Library, traced: Trace, arrays: Mapping[str, ArrayType], backend: str | None) -> None:
        self.library, self.returns_tuple = library, traced.returns_tuple
        self._arrays, self._shape = arrays, _full_shape(arrays)
        placed = [
            each._replace(place=_place(arrays[each.name].shape, self._shape)) if each.name in arrays else each
            for each in traced.inputs.arguments
        ]
        self._inputs = traced.inputs._replace(arguments=tuple(placed))
        self.results: dict[str, Result | QuantizedResult] = {}
        self._outputs: list[Output] = []
        self._quantized: list[tuple[Quantize, Orientation]] = []
        with tracing_lock:
            for position, result in enumerate(traced.results):
                if isinstance(result, TracedQuantized):
                    self._add_quantized(result_name(position), result)
                else:
                    self._add_array(result_name(position), result.type, stored_codes(result))
        self.launches: list[Launch] = []
        self.run: Run = skip
        if chosen := backend_for(library, backend):
            with tracing_lock:
                self.run = self._prepare_for_empty(chosen) if 0 in self._shape else self._prepare(chosen)

    def _without_idle_reductions(self, root: Value) -> Value:
        """A value with one entry for each row, or one in all, is its own sum and its own maximum."""

        def rule(value: Value) -> Value | None:
            if value.operation not in REDUCTIONS:
                return None
            (operand,) = value.operands
            return None if self._shape and "elements" in self._inputs.places_of(operand) else operand

        return rewrite([root], rule)[0]

    def _is_per_row(self, codes: Value) -> bool:
        places = self._inputs.places_of(codes)
        return "rows" in places and "elements" not in places

    def _add_array(self, name: str, type: ValueType, codes: Value) -> None:
        codes = self._without_idle_reductions(codes)
        is_per_row = self._is_per_row(codes)
        if is_per_row and self._shape[-1] == 0 and 0 not in self._shape[:-1]:
            raise ValueError(f"a kernel cannot return a value for each row of shape {self._shape}: the rows are empty")
        self._outputs.append(Output(buffer_for(name, type), codes, is_per_row))
        self.results[name] = _array_result(self.library, (*self._shape[:-1], 1) if is_per_row else self._shape, type)

    def _add_quantized(self, name: str, result: TracedQuantized) -> None:
        work, orientation = result.bound(self._inputs, name), oriented(self._shape, result.axis)
        source = replace(source_of(work), codes=self._without_idle_reductions(source_of(work).codes))
        if self._is_per_row(source.codes):
            raise ValueError("a kernel cannot quantize a value that has one entry for each row: return it instead")
        if orientation.is_swapped and source.inputs.seed:
            raise ValueError("a value that was rounded stochastically in a kernel can only be quantized with axis=-1")
        if isinstance(work.importance, ComputedSource):
            self._check_importance(work.importance, orientation)
        self._quantized.append((replace(work, source=source), orientation))
        self.results[name] = QuantizedResult(self.library, work, orientation.shape)

    def _check_importance(self, importance: ComputedSource, orientation: Orientation) -> None:
        shapes = {self._arrays[name].shape for name in importance.buffers if name in self._arrays} - {()}
        is_reduced = "rows" in importance.inputs.places_of(importance.codes)
        if shapes != {self._shape[-1:]} or is_reduced or importance.inputs.seed or orientation.is_swapped:
            raise ValueError("in a kernel, importance must come from vectors as long as the last axis, with axis=-1")

    def _prepare_for_empty(self, backend: Backend[Any]) -> Run:
        runs = [prepare_for_empty(backend, self.library, work, shape) for work, (shape, _) in self._quantized]

        def run_all(operands: Operands) -> None:
            for run in runs:
                run(operands)

        return run_all

    def _full_views(self) -> tuple[dict[str, View], list[str]]:
        """Each array that has an axis, as a view of the full shape; and the names of those to copy first."""
        is_ever_swapped = any(is_swapped for _, (_, is_swapped) in self._quantized)
        views, copied = {}, []
        for name, array in self._arrays.items():
            if not array.shape:
                continue
            view = array.view
            is_readable = view.is_readable and (
                not is_ever_swapped or _broadcast(view, self._shape).swapped.is_readable
            )
            if array.strides is not None and not (is_readable and array.shape == self._shape):
                view = array.dense_view
                copied.append(name)
            views[name] = _broadcast(view, self._shape)
        return views, copied

    def _prepare(self, backend: Backend[Any]) -> Run:
        launches = Launches(backend, self.library)
        full_views, copied = self._full_views()
        first = self._first_launch(launches, full_views)
        assert isinstance(first.work, Fused)
        kept = first.work.kept_reductions
        if not first.work.is_idle:
            launches.add(first)
        column = (*self._shape[:-1], 1)
        for name, type, _ in kept.values():
            launches.add_scratch(name, column, type.bits // 8)
            full_views[name] = _broadcast(View.dense(column, type.bits // 8), self._shape)
        done = [work.result for work in first.work.quantized]
        for work, orientation in self._quantized:
            if work.result not in done:
                _add_separate(launches, work, orientation, kept, full_views)
        self.launches = launches.added
        return copying_first(copied, self.library, launches.run)

    def _first_launch(self, launches: Launches, full_views: Mapping[str, View]) -> Launch:
        shape, (inputs, views) = self._shape, _walked(self._inputs, full_views)
        candidates, later = [], []
        for work, (_, is_swapped) in self._quantized:
            source = replace(source_of(work), inputs=inputs.needed_by([source_of(work).codes]))
            if is_swapped or (work.scheme.two_level and not work.tensor_scale):
                later.append(source.codes)
            else:
                candidates.append(arranged(replace(work, source=source), shape, keeps_rows=True)[0])
        fused = Fused(inputs, tuple(self._outputs), tuple(candidates), tuple(later))
        if not (fused.outputs or fused.reductions) and len(candidates) == 1:
            # It is a quantization alone, which has a schedule of its own.
            fused = fused.keeping([])
        if fused.is_elementwise and not fused.is_idle:
            return launches.schedule.elementwise(fused, shape, views)
        return launches.schedule.fused(fused, shape, views)


def _add_separate(
    launches: Launches,
    work: Quantize,
    orientation: Orientation,
    kept: Mapping[Value, Input],
    full_views: Mapping[str, View],
) -> None:
    source = source_of(work)
    stand_ins = {reduction: each.stand_in.bitcast(reduction.type) for reduction, each in kept.items()}
    (codes,) = rewrite([source.codes], lambda value: None, stand_ins)
    inputs = source.inputs._replace(arguments=(*source.inputs.arguments, *kept.values())).needed_by([codes])
    if orientation.is_swapped:
        full_views = {name: view.swapped for name, view in full_views.items()}
    inputs, views = _walked(inputs, full_views)
    if isinstance(work.importance, ComputedSource):
        vectors, their_views = _walked(work.importance.inputs, full_views)
        work, views = replace(work, importance=replace(work.importance, inputs=vectors)), views | their_views
    add_quantize(launches, replace(work, source=replace(source, codes=codes, inputs=inputs)), orientation.shape, views)
