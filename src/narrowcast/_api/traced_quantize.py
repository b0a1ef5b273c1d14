"""`quantize` of a traced value, inside a user's function."""

from dataclasses import dataclass, replace
from typing import Any

from narrowcast._api.quantize_plans import checked_work
from narrowcast._api.scalars import TENSOR_SCALE, scale_bits
from narrowcast._api.traced import Returnable, Traced, refuse_literal_seed, typed
from narrowcast._ir.types import U32
from narrowcast._ir.values import patterns
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.user.arithmetic import settled
from narrowcast._kernels.user.casts import convert
from narrowcast._kernels.user.graphs import ComputedScale, ComputedSource, Inputs, stored_codes
from narrowcast._spec.formats import FLOAT32
from narrowcast._spec.rounding import is_array

_NOT_KNOWN_YET = Inputs((), None)


@dataclass(frozen=True)
class TracedQuantized(Returnable):
    work: Quantize
    axis: Any

    def bound(self, inputs: Inputs, result: str) -> Quantize:
        """The work, once it is known where the function's inputs are."""
        work = self.work
        source, scale = work.source, work.tensor_scale
        assert isinstance(source, ComputedSource)
        if isinstance(scale, ComputedScale):
            if not inputs.places_of(scale.float32_bits) <= {"memory", "number"}:
                raise ValueError(
                    "tensor_scale must be one value: a number, a 0-d array, or something computed from them"
                )
            scale = scale._replace(inputs=inputs.needed_by([scale.float32_bits]))
        source, importance = replace(source, inputs=inputs.needed_by([source.codes])), work.importance
        if isinstance(importance, ComputedSource):
            importance = replace(importance, inputs=inputs.needed_by([importance.codes]))
        return replace(work, source=source, tensor_scale=scale, importance=importance, result=result)


def quantize(
    x: Traced,
    scheme: Any,
    *,
    rule: Any = None,
    tensor_scale: Any = None,
    rounding: Any = None,
    backend: Any = None,
    axis: Any = -1,
    swizzled: Any = False,
    out: Any = None,
    importance: Any = None,
) -> TracedQuantized:
    if out is not None or backend is not None:
        raise TypeError("inside a kernel, quantize takes no out or backend: pass them to the kernel")
    if isinstance(axis, Traced):
        raise TypeError("axis must be written in the kernel's function: a number that is passed to it is traced")
    refuse_literal_seed(rounding)
    value = settled(typed(x))
    source = ComputedSource(value.type, stored_codes(value), _NOT_KNOWN_YET)
    work = checked_work(source, scheme, rule, _scale(tensor_scale), rounding, _importance(importance), swizzled)
    return TracedQuantized(work, axis)


def _importance(importance: Any) -> ComputedSource | None:
    if importance is None:
        return None
    return ComputedSource(FLOAT32, convert(typed(importance), FLOAT32).codes, _NOT_KNOWN_YET)


def _scale(tensor_scale: Any) -> ComputedScale | None:
    if tensor_scale is None:
        return None
    if isinstance(tensor_scale, Traced) or is_array(tensor_scale):
        return ComputedScale(convert(typed(tensor_scale), FLOAT32).codes, _NOT_KNOWN_YET)
    return ComputedScale(patterns([scale_bits("tensor_scale", tensor_scale, TENSOR_SCALE)], U32), _NOT_KNOWN_YET)
