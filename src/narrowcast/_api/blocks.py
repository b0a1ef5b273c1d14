"""Block-scaled quantization. The first two functions make plans, and `planned` turns them into calls."""

from typing import Any

from narrowcast._api import traced_quantize
from narrowcast._api.arguments import ArrayLike, adopt_beside, standard_float, value_type
from narrowcast._api.dispatch import dispatched
from narrowcast._api.importance import ImportanceLike, importance_source
from narrowcast._api.inputs import ArrayType, copying_first, views_and_copies
from narrowcast._api.plans import Plan, backend_for, cached, planned, prepare, skip
from narrowcast._api.quantize_plans import FakeQuantizePlan, QuantizePlan, checked_work, oriented
from narrowcast._api.quantized import Quantized, check_parts
from narrowcast._api.results import Result, result_of
from narrowcast._api.scalars import TensorScaleLike
from narrowcast._api.traced import Returnable
from narrowcast._arrays.adoption import adopt_view, array_adopters
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Run
from narrowcast._backends.cuts import Arrays
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.grid import arrange
from narrowcast._kernels.blocks.sources import ArraySource
from narrowcast._spec.formats import FormatLike
from narrowcast._spec.parts import PART_NAMES
from narrowcast._spec.rounding import Rounding
from narrowcast._spec.schemes import Scheme

_FURTHER_PARTS = tuple(name for name in PART_NAMES if name != "data")


@planned(in_kernel=traced_quantize.quantize)
def quantize(
    x: ArrayLike,
    scheme: Scheme | str,
    *,
    rule: str | None = None,
    tensor_scale: TensorScaleLike = None,
    rounding: Rounding = None,
    backend: str | None = None,
    axis: int = -1,
    swizzled: bool = False,
    out: Quantized | None = None,
    importance: ImportanceLike = None,
) -> Plan[Quantized]:
    """Cut `x` into the scheme's blocks, give each a scale by `rule`, and encode the values divided by it.

    `tensor_scale` replaces the one that a two-level scheme would take from the largest finite magnitude. A block that
    holds NaN or infinity gets a NaN scale and zero codes.

    With `axis=-2` the result is that of `x` with its last two axes swapped. With `swizzled`, the scales are stored as
    `swizzle_scales` gives them. `out` is a Quantized to fill.

    `importance` has a float32 for each column, by which `rule="best"` weights that column's squared errors.
    """
    source = ArraySource(value_type(x.dtype))
    factors = importance and importance_source(importance, oriented(x.shape, axis).shape)
    work = checked_work(source, scheme, rule, tensor_scale, rounding, factors, swizzled)
    return QuantizePlan(x, work, axis, backend)


@planned(passes_gradient=True)
def fake_quantize(
    x: ArrayLike,
    scheme: Scheme | str,
    *,
    rule: str | None = None,
    tensor_scale: TensorScaleLike = None,
    rounding: Rounding = None,
    backend: str | None = None,
    axis: int = -1,
    out: Array = None,
    importance: ImportanceLike = None,
) -> Plan[Array]:
    """`quantize` and then `dequantize` into the dtype and shape of `x`, without storing the codes.

    In torch the gradient passes straight through.
    """
    factors = importance and importance_source(importance, oriented(x.shape, axis).shape)
    work = checked_work(ArraySource(value_type(x.dtype)), scheme, rule, tensor_scale, rounding, factors)
    return FakeQuantizePlan(x, work, axis, backend)


@dispatched
def dequantize(q: Quantized, *, dtype: FormatLike = "float32", out: Array = None, backend: str | None = None) -> Array:
    """Each code's value times its block's scale, in a wide `dtype`. Finite products saturate at its range."""
    if not isinstance(q, Quantized):
        if isinstance(q, Returnable):
            q.refuse()
        raise TypeError(f"q must be a Quantized, not {type(q).__name__}")
    return dequantize_lifted(q, dtype, out, 1, backend)


def dequantize_lifted(q: Quantized, dtype: FormatLike, out: Array, lift: float, backend: str | None = None) -> Array:
    """See `Dequantize.lift`."""
    library, data, strides = array_adopters.get(type(q.data), adopt_view)(q.data)
    operands = {"data": data}
    types = [("data", data.dtype, data.shape, strides)]
    for name in _FURTHER_PARTS:
        if (given := getattr(q, name)) is not None:
            array, strides = adopt_beside(name, given, library, "data")
            operands[name] = array
            types.append((name, array.dtype, array.shape, strides))
    result, run = _plan_dequantize(library, q.scheme, q.shape, q.swizzled, tuple(types), dtype, lift, backend)
    if out is None:
        out = result.allocate()
    else:
        result.check(out, [getattr(q, name) for name in operands])
    operands["result"] = out
    run(operands)
    return result.deliver(out)


@cached
def _plan_dequantize(
    library: Library,
    scheme: Scheme,
    shape: Shape,
    swizzled: bool,
    types: tuple[tuple[str, Any, Shape, Shape | None], ...],
    dtype: FormatLike,
    lift: float,
    backend: Any,
) -> tuple[Result, Run]:
    """`types` has the name, dtype, shape and strides of each part."""
    # Checked again, because torch lets a tensor's shape change in place.
    check_parts(scheme, shape, tuple(each[:3] for each in types), swizzled)
    format = standard_float("dtype", dtype)
    result = result_of(library, shape, format)
    chosen = backend_for(library, backend)
    if not chosen or 0 in shape:
        return result, skip
    parts = {name: ArrayType(library, held, tuple(lengths), strides) for name, held, lengths, strides in types}
    views, copied = views_and_copies(parts)
    matrices, block = arrange(scheme, shape, keeps_rows=swizzled or bool(views))
    launch = chosen.schedule.dequantize(Dequantize(scheme, block, format, swizzled, lift), Arrays(matrices, views))
    return result, copying_first(copied, library, prepare(chosen, library, launch))
