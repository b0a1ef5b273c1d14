"""The checks and the kernels of the block-scaled calls."""

from typing import Any

from narrowcast._api import arguments
from narrowcast._api.element_plans import own_format
from narrowcast._api.plans import backend_for, planner, prepare, skip
from narrowcast._api.quantized import PartTypes, check_parts
from narrowcast._api.results import Result
from narrowcast._api.scalars import Scalars
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Backend, Run
from narrowcast._kernels import planning
from narrowcast._kernels.blocks import Block, Dequantize, Largest, Quantize, TensorScale
from narrowcast._kernels.operands import Scalar, ValueType
from narrowcast._spec.formats import FormatLike, is_standard_float
from narrowcast._spec.parts import blocks_shape, packed_shape
from narrowcast._spec.schemes import Scheme, can_search, get_scheme, rules_for


def prepare_largest(backend: Backend[Any], library: Library, type: ValueType, shape: Shape, finite_only: bool) -> Run:
    """Takes the whole array, and a zeroed 32-bit word for the bits of its largest magnitude."""
    work = Largest(type, Block(1, -1), finite_only)
    return prepare(backend, library, planning.plan_largest(work, planning.Matrices.of(shape).flat, backend.machine))


class QuantizePlan:
    """With `fake`, the one result is the values that the codes stand for."""

    def __init__(
        self,
        library: Library,
        held: Any,
        shape: Shape,
        scheme: Any,
        rule: Any,
        tensor_scale: Scalar | None,
        rounding: Any,
        backend: Any,
        fake: bool,
    ) -> None:
        self.library, self.scheme, self.shape = library, get_scheme(scheme), tuple(shape)
        scheme, shape, type = self.scheme, self.shape, arguments.value_type(held)
        if not shape:
            raise ValueError("x must have at least one axis: a 0-d array cannot be packed")
        if tensor_scale and not scheme.two_level:
            raise ValueError(f"tensor_scale is for two-level schemes such as nvfp4, not {scheme}")
        rules = rules_for(scheme)
        rule = rules[0] if rule is None else arguments.one_of("rule", rule, rules, " for this scheme")
        mode, seed = arguments.checked_rounding(rounding, scheme.element)
        if fake:
            self.results = [Result(library, shape, arguments.result_dtype(library, own_format(type)))]
        else:
            scale_dtype = (
                arguments.result_dtype(library, scheme.scale)
                if is_standard_float(scheme.scale)
                else library.dtype("uint8")
            )
            data = Result(library, packed_shape(scheme.element, shape), library.dtype("uint8"))
            self.results = [data, Result(library, blocks_shape(scheme, shape), scale_dtype)]
        chosen = backend_for(library, backend)
        self._find_tensor_scale: list[Run] = []
        self._passes: list[Run] = [skip]
        if not chosen or 0 in shape:
            return
        if scheme.two_level and not tensor_scale:
            tensor_scale = Scalar("tensor_scale", in_memory=True)
            finish = planning.plan_elements(TensorScale(scheme), (), chosen.machine)
            self._find_tensor_scale = [
                prepare_largest(chosen, library, type, shape, True),
                prepare(chosen, library, finish),
            ]
        rule = rules[0] if rule == "best" and not can_search(scheme, shape) else rule
        matrices, block = planning.arrange(scheme, shape)
        work = Quantize(type, scheme, block, rule, mode, tensor_scale, seed, own_format(type) if fake else None)
        self._passes = [
            prepare(chosen, library, launch) for launch in planning.plan_quantize(work, matrices, chosen.machine)
        ]

    def _zeros(self, shape: Shape) -> Array:
        return self.library.full(shape, 0, self.library.dtype("int32"))

    def find_tensor_scale(self, source: Array) -> Array:
        """A two-level scheme's scale, left on the device."""
        library = self.library
        if not self._find_tensor_scale:
            return library.full((), 1, library.dtype("float32"))
        largest, tensor_scale = self._zeros(()), library.allocator((), library.dtype("float32"))()
        self._find_tensor_scale[0]((source, largest), ())
        self._find_tensor_scale[1]((largest, tensor_scale), ())
        return tensor_scale

    def run(self, source: Array, scalars: Scalars) -> list[Array]:
        results = [result.allocate() for result in self.results]
        arrays = [source, *results, *scalars.arrays]
        if len(self._passes) > 1:
            arrays.append(self._zeros(blocks_shape(self.scheme, self.shape)))
            self._passes[0]((source, arrays[-1]), ())
        self._passes[-1](arrays, scalars.numbers)
        return results


plan_quantize = planner(QuantizePlan)


@planner
def plan_dequantize(
    library: Library,
    scheme: Scheme,
    shape: Shape,
    types: PartTypes,
    dtype: FormatLike,
    backend: Any,
) -> tuple[Result, Run]:
    # Checked again, because torch lets a tensor's shape change in place.
    check_parts(scheme, shape, types)
    format = arguments.named_format("dtype", dtype, wide=True)
    result = Result(library, shape, arguments.result_dtype(library, format))
    chosen = backend_for(library, backend)
    if not chosen or 0 in shape:
        return result, skip
    matrices, block = planning.arrange(scheme, shape)
    return result, prepare(
        chosen, library, planning.plan_dequantize(Dequantize(scheme, block, format), matrices, chosen.machine)
    )
