"""The plans of `quantize` and `fake_quantize`."""

from dataclasses import replace
from typing import Any, NamedTuple

from narrowcast._api.arguments import checked_rounding, one_of, own_format
from narrowcast._api.inputs import ArrayType, copying_first
from narrowcast._api.plans import Plan, backend_for, inputs_as_given, skip
from narrowcast._api.quantize_runs import Launches, add_quantize
from narrowcast._api.quantized import Quantized
from narrowcast._api.quantized_results import QuantizedResult
from narrowcast._api.results import result_of
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Backend, Operands, Run
from narrowcast._kernels.blocks.fitted import QuantizeFitted
from narrowcast._kernels.blocks.grid import ONE_BLOCK
from narrowcast._kernels.blocks.quantize import Quantize, TensorScaleSource
from narrowcast._kernels.blocks.sources import ArraySource, Source
from narrowcast._kernels.blocks.swizzling import Padding
from narrowcast._kernels.views import swap_last_axes
from narrowcast._spec.formats import FLOAT32, TableFormat
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.parts import blocks_shape, check_swizzled, parts_of
from narrowcast._spec.schemes import FittedScheme, get_scheme, rules_for


def checked_work(
    source: Source,
    scheme: Any,
    rule: Any,
    tensor_scale: TensorScaleSource | None,
    rounding: Any,
    importance: Source | None,
    swizzled: Any = False,
) -> Quantize:
    """The work as it was asked for. Its block is set later, since an array's lengths may be symbols."""
    scheme = get_scheme(scheme)
    if tensor_scale and not scheme.two_level:
        raise ValueError(f"tensor_scale is for two-level schemes such as nvfp4, not {scheme}")
    rules = rules_for(scheme)
    if importance:
        rule = "best" if rule is None else one_of("rule", rule, ("best",), " or None, where importance is given")
    rule = rules[0] if rule is None else one_of("rule", rule, rules, " for this scheme")
    mode, seed = checked_rounding(rounding, scheme.element)
    padding = Padding() if check_swizzled(scheme, swizzled) else None
    if not isinstance(scheme, FittedScheme):
        return Quantize(
            source, scheme, ONE_BLOCK, rule, mode, tensor_scale, seed, swizzled=padding, importance=importance
        )
    _check_fitted(scheme, mode)
    return QuantizeFitted(source, scheme, ONE_BLOCK, rule, mode, seed=seed, swizzled=padding, importance=importance)


def _check_fitted(scheme: FittedScheme, rounding: str) -> None:
    if not scheme.can_be_fitted:
        raise ValueError(f"{scheme} can only be decoded")
    if isinstance(scheme.element, TableFormat) and rounding != "nearest":
        raise ValueError(f"rounding must be 'nearest' for a scheme whose elements are a table, not {rounding!r}")
    if rounding not in ("nearest", "stochastic"):
        # With a negative scale or an offset, the direction of a code is not that of its value.
        raise ValueError(
            f"rounding must be 'nearest' or a Stochastic for a scheme with fitted scales, not {rounding!r}"
        )


class Orientation(NamedTuple):
    shape: Shape
    """With the axis along which blocks lie as its last."""
    is_swapped: bool


def oriented(shape: Shape, axis: Any) -> Orientation:
    count = len(shape)
    if not count:
        raise ValueError("x must have at least one axis: a 0-d array cannot be packed")
    axis = checked_integer("axis", axis, -(2**63), 2**63)
    if axis in (-1, count - 1):
        return Orientation(shape, False)
    if count > 1 and axis in (-2, count - 2):
        return Orientation(swap_last_axes(shape), True)
    allowed = "one of the last two axes, -1 or -2" if count > 1 else "-1"
    raise ValueError(f"axis must be {allowed}, for an array of shape {shape}, not {axis}")


def _prepare(x: ArrayType, work: Quantize, orientation: Orientation, backend: str | None) -> Run:
    library, (shape, is_swapped) = x.library, orientation
    if not (chosen := backend_for(library, backend)):
        return skip
    if 0 in shape:
        return prepare_for_empty(chosen, library, work, shape)
    is_readable = (x.view.swapped if is_swapped else x.view).is_readable
    views = {"source": x.view if is_readable else x.dense_view}
    if work.back_to:
        views[work.result] = x._replace(dtype=library.dtype(work.back_to.name)).dense_view
    views = {name: view.swapped if is_swapped else view for name, view in views.items()}
    launches = Launches(chosen, library)
    add_quantize(launches, work, shape, {name: view for name, view in views.items() if not view.is_dense})
    return copying_first([] if is_readable else ["source"], library, launches.run)


def prepare_for_empty(backend: Backend[Any], library: Library, work: Quantize, shape: Shape) -> Run:
    """An empty array still has a tensor scale, and a scale for each block that spans its empty axis: those of zeros."""
    has_scales = 0 not in blocks_shape(work.scheme, shape)
    if work.back_to or not (has_scales or work.scheme.two_level):
        return skip
    zeros_shape = tuple(max(length, 1) if has_scales else 1 for length in shape)
    zeros = ArraySource(FLOAT32, work.buffer_of("zeros"))
    work = replace(work, source=zeros, rule=rules_for(work.scheme)[0], importance=None)
    launches = Launches(backend, library)
    for part in parts_of(work.scheme):
        if part.per == "value" or (part.per == "block" and not has_scales):
            part_shape = part.shape(work.scheme, zeros_shape, work.swizzled is not None)
            launches.add_scratch(work.buffer_of(part.name), part_shape, 4)
    add_quantize(launches, work, zeros_shape, {})
    run = launches.run

    def run_on_zeros(operands: Operands) -> None:
        run({**operands, zeros.name: library.full(zeros_shape, 0, library.dtype("float32"))})

    return run_on_zeros


class FakeQuantizePlan(Plan[Array]):
    def __init__(self, x: ArrayType, work: Quantize, axis: Any, backend: str | None) -> None:
        format, orientation = own_format(work.source.type), oriented(x.shape, axis)
        self._result = result_of(x.library, x.shape, format)
        self._run = _prepare(x, replace(work, back_to=format), orientation, backend)

    def execute(self, operands: dict[str, Any], given: Any, out: Array) -> Array:
        result = self._result
        if out is None:
            out = result.allocate()
        else:
            result.check(out, inputs_as_given(operands, given))
        operands["result"] = out
        self._run(operands)
        return result.deliver(out)


class QuantizePlan(Plan[Quantized]):
    def __init__(self, x: ArrayType, work: Quantize, axis: Any, backend: str | None) -> None:
        orientation = oriented(x.shape, axis)
        self._result = QuantizedResult(x.library, work, orientation.shape)
        self._run = _prepare(x, work, orientation, backend)

    def execute(self, operands: dict[str, Any], given: Any, out: Any) -> Quantized:
        result = self._result
        if out is None:
            q = result.allocate(operands)
            self._run(operands)
            return result.deliver(q)
        result.take(
            out, operands, [given, operands.get("seed"), operands.get("importance")], operands.get("tensor_scale")
        )
        self._run(operands)
        return out  # type: ignore[no-any-return]
