"""The plans of `quantize` and `fake_quantize`, which may take several kernels."""

from dataclasses import replace
from typing import Any

from narrowcast._api.arguments import checked_rounding, one_of, own_format, value_type
from narrowcast._api.plans import ArrayType, Plan, backend_for, prepare, skip
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._api.results import result_of
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Backend, Run
from narrowcast._kernels.blocks.grid import WHOLE, BlockShape, arrange
from narrowcast._kernels.blocks.maxima import Largest, TensorScale
from narrowcast._kernels.blocks.quantize import WRITTEN_PARTS, Quantize
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.operands import Scalar, ValueType
from narrowcast._spec.formats import get_format
from narrowcast._spec.numbers import float32_value
from narrowcast._spec.parts import blocks_shape, parts_of
from narrowcast._spec.schemes import can_search, get_scheme, rules_for

_ONE_BLOCK = BlockShape(1, WHOLE)


def checked_work(x: ArrayType, scheme: Any, rule: Any, tensor_scale: Scalar | None, rounding: Any) -> Quantize:
    """The work as it was asked for. Its block is set later, since the lengths of `x` may be symbols."""
    scheme, type = get_scheme(scheme), value_type(x.dtype)
    if unwritten := [part.name for part in parts_of(scheme) if part.name not in WRITTEN_PARTS]:
        raise ValueError(f"a scheme with {' and '.join(unwritten)} can only be decoded")
    if not x.shape:
        raise ValueError("x must have at least one axis: a 0-d array cannot be packed")
    if tensor_scale and not scheme.two_level:
        raise ValueError(f"tensor_scale is for two-level schemes such as nvfp4, not {scheme}")
    rules = rules_for(scheme)
    rule = rules[0] if rule is None else one_of("rule", rule, rules, " for this scheme")
    mode, seed = checked_rounding(rounding, scheme.element)
    return Quantize(type, scheme, _ONE_BLOCK, rule, mode, tensor_scale, seed)


def prepare_largest(backend: Backend[Any], library: Library, type: ValueType, shape: Shape, finite_only: bool) -> Run:
    """It raises the zeroed 32-bit word "largest" to the bits of the largest magnitude in "source"."""
    work = Largest(type, _ONE_BLOCK, finite_only)
    return prepare(backend, library, backend.schedule.largest(work, Matrices.of(shape).flat))


class _Kernels:
    """Up to four kernels, in order: the array's maximum, the tensor scale, large blocks' maxima, and the work's own."""

    def __init__(self, x: ArrayType, work: Quantize, backend: str | None) -> None:
        library, scheme = x.library, work.scheme
        self._library = library
        self.finds_tensor_scale = scheme.two_level and not work.tensor_scale
        self._tensor_scale_runs: list[Run] = []
        self._find_maxima: Run | None = None
        self._quantize: Run = skip
        chosen = backend_for(library, backend)
        if not chosen or 0 in x.shape:
            return
        if self.finds_tensor_scale:
            work = replace(work, tensor_scale=Scalar("tensor_scale", in_memory=True))
            self._allocate_tensor_scale = library.allocator((), library.dtype("float32"))
            self._tensor_scale_runs = [
                prepare_largest(chosen, library, work.source_type, x.shape, finite_only=True),
                prepare(chosen, library, chosen.schedule.elementwise(TensorScale(scheme), ())),
            ]
        if work.rule == "best" and not can_search(scheme, x.shape):
            work = replace(work, rule=rules_for(scheme)[0])
        matrices, block = arrange(scheme, x.shape)
        launches = chosen.schedule.quantize(replace(work, block=block), matrices)
        self._quantize = prepare(chosen, library, launches[-1])
        if len(launches) == 2:
            self._find_maxima = prepare(chosen, library, launches[0])
            self._maxima_shape = blocks_shape(scheme, x.shape)

    def run(self, operands: dict[str, Any]) -> None:
        """A tensor scale that had to be found is left in `operands`, on the device."""
        library = self._library
        if self._tensor_scale_runs:
            operands["largest"] = library.full((), 0, library.dtype("int32"))
            operands["tensor_scale"] = self._allocate_tensor_scale()
            for run in self._tensor_scale_runs:
                run(operands)
        elif self.finds_tensor_scale:
            # The array is empty.
            operands["tensor_scale"] = library.full((), 1, library.dtype("float32"))
        if self._find_maxima:
            operands["largest"] = library.full(self._maxima_shape, 0, library.dtype("int32"))
            self._find_maxima(operands)
        self._quantize(operands)


class FakeQuantizePlan(Plan[Array]):
    def __init__(self, x: ArrayType, work: Quantize, backend: str | None) -> None:
        format = own_format(work.source_type)
        self._result = result_of(x.library, x.shape, format)
        self._kernels = _Kernels(x, replace(work, back_to=format), backend)

    def execute(self, operands: dict[str, Any], given: Any, out: Array) -> Array:
        operands["result"] = self._result.allocate()
        self._kernels.run(operands)
        return self._result.library.deliver(operands["result"])


class QuantizePlan(Plan[Quantized]):
    def __init__(self, x: ArrayType, work: Quantize, backend: str | None) -> None:
        library, scheme = x.library, work.scheme
        self._x, self._scheme, self._given_scale = x, scheme, work.tensor_scale
        parts = parts_of(scheme)
        self._names = [part.name for part in parts]
        self._results = {
            part.name: result_of(library, part.shape(scheme, x.shape), get_format(part.dtype))
            for part in parts
            if part.per != "array"
        }
        self._kernels = _Kernels(x, work, backend)
        # A block that spans an empty axis still has a scale: that of a block of zeros.
        self._plan_of_zeros: QuantizePlan | None = None
        if library.holds_values and 0 in x.shape and 0 not in blocks_shape(scheme, x.shape):
            zeros = ArrayType(library, library.dtype("float32"), tuple(max(length, 1) for length in x.shape))
            zero_work = checked_work(zeros, scheme, None, work.tensor_scale, None)
            self._plan_of_zeros = QuantizePlan(zeros, zero_work, backend)

    def _fill(self, operands: dict[str, Any]) -> None:
        for name, result in self._results.items():
            operands[name] = result.allocate()
        self._kernels.run(operands)
        if plan := self._plan_of_zeros:
            library, dtype, shape = plan._x
            of_zeros = operands | {"source": library.full(shape, 0, dtype)}
            plan._fill(of_zeros)
            operands["scales"] = of_zeros["scales"]

    def execute(self, operands: dict[str, Any], given: Any, out: Array) -> Quantized:
        library = self._x.library
        self._fill(operands)
        if self._given_scale and self._given_scale.in_memory:
            # A copy, so that the result still decodes after the caller has updated a running scale.
            operands["tensor_scale"] = library.copy(operands["tensor_scale"])
        elif self._given_scale:
            number = float32_value(operands["tensor_scale"])
            operands["tensor_scale"] = library.full((), number, library.dtype("float32"))
        arrays = {name: library.deliver(operands[name]) for name in self._names}
        return unchecked_quantized(self._scheme, self._x.shape, arrays)
