"""Block-scaled quantization. The first two functions make plans, and `planned` turns them into calls."""

from typing import Any

from narrowcast._api.arguments import ArrayLike, same_library, standard_float
from narrowcast._api.dispatch import dispatched
from narrowcast._api.plans import Plan, backend_for, cached, planned, prepare, skip
from narrowcast._api.quantize_plans import FakeQuantizePlan, QuantizePlan, checked_work
from narrowcast._api.quantized import PartTypes, Quantized, arrays_of, check_parts
from narrowcast._api.results import Result, result_of
from narrowcast._api.scalars import TensorScaleLike
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Run
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.grid import arrange
from narrowcast._spec.formats import FormatLike
from narrowcast._spec.parts import PART_NAMES
from narrowcast._spec.rounding import Rounding
from narrowcast._spec.schemes import Scheme

_FURTHER_PARTS = tuple(name for name in PART_NAMES if name != "data")


@planned()
def quantize(
    x: ArrayLike,
    scheme: Scheme | str,
    *,
    rule: str | None = None,
    tensor_scale: TensorScaleLike = None,
    rounding: Rounding = None,
    backend: str | None = None,
) -> Plan[Quantized]:
    """Cut `x` into the scheme's blocks, give each a scale by `rule`, and encode the values divided by it.

    `tensor_scale` replaces the one that a two-level scheme would take from the largest finite magnitude. A block that
    holds NaN or infinity gets a NaN scale and zero codes.
    """
    return QuantizePlan(x, checked_work(x, scheme, rule, tensor_scale, rounding), backend)


@planned(passes_gradient=True)
def fake_quantize(
    x: ArrayLike,
    scheme: Scheme | str,
    *,
    rule: str | None = None,
    tensor_scale: TensorScaleLike = None,
    rounding: Rounding = None,
    backend: str | None = None,
) -> Plan[Array]:
    """`quantize` and then `dequantize` into the dtype of `x`, without storing the codes.

    In torch the gradient passes straight through.
    """
    return FakeQuantizePlan(x, checked_work(x, scheme, rule, tensor_scale, rounding), backend)


@dispatched
def dequantize(q: Quantized, *, dtype: FormatLike = "float32", out: Array = None, backend: str | None = None) -> Array:
    """Each code's value times its block's scale, in a wide `dtype`. Finite products saturate at its range."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a Quantized, not {type(q).__name__}")
    library, data = adopt(q.data)
    operands = {"data": data}
    types = [("data", data.dtype, data.shape)]
    for name in _FURTHER_PARTS:
        if (given := getattr(q, name)) is not None:
            operands[name] = array = same_library(name, given, library, "data")
            types.append((name, array.dtype, array.shape))
    result, run = _plan_dequantize(library, q.scheme, q.shape, tuple(types), dtype, backend)
    if out is None:
        out = result.allocate()
    else:
        result.check(out, list(arrays_of(q).values()))
    operands["result"] = out
    run(operands)
    return library.deliver(out)


@cached
def _plan_dequantize(
    library: Library, scheme: Scheme, shape: Shape, types: PartTypes, dtype: FormatLike, backend: Any
) -> tuple[Result, Run]:
    # Checked again, because torch lets a tensor's shape change in place.
    check_parts(scheme, shape, types)
    format = standard_float("dtype", dtype)
    result = result_of(library, shape, format)
    chosen = backend_for(library, backend)
    if not chosen or 0 in shape:
        return result, skip
    matrices, block = arrange(scheme, shape)
    return result, prepare(chosen, library, chosen.schedule.dequantize(Dequantize(scheme, block, format), matrices))
