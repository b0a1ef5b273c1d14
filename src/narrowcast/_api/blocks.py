"""Block-scaled quantization."""

from typing import Any

from narrowcast._api.arguments import same_library
from narrowcast._api.block_plans import QuantizePlan, plan_dequantize, plan_quantize
from narrowcast._api.dispatch import dispatched
from narrowcast._api.quantized import Quantized, arrays_of, part_types, unchecked_quantized
from narrowcast._api.scalars import Scalars
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.library import Array
from narrowcast._codecs.scales import LARGEST_TENSOR_SCALE, LEAST_TENSOR_SCALE
from narrowcast._spec.formats import FormatLike
from narrowcast._spec.numbers import float32_bits
from narrowcast._spec.rounding import Rounding
from narrowcast._spec.schemes import Scheme

_TENSOR_SCALE_LIMITS = float32_bits(LEAST_TENSOR_SCALE), float32_bits(LARGEST_TENSOR_SCALE)


def _quantize(
    x: Any,
    scheme: Scheme | str,
    rule: str | None,
    tensor_scale: Any,
    rounding: Rounding,
    backend: str | None,
    fake: bool,
) -> tuple[QuantizePlan, list[Array], Array]:
    """The plan, its results, and the tensor scale if it is in an array that the caller does not hold."""
    library, source = adopt(x)
    scalars = Scalars(library)
    given = scalars.scale("tensor_scale", tensor_scale, *_TENSOR_SCALE_LIMITS)
    plan = plan_quantize(
        library, source.dtype, source.shape, scheme, rule, given, scalars.rounding(rounding), backend, fake
    )
    if given is None and plan.scheme.two_level:
        tensor_scale = plan.find_tensor_scale(source)
        scalars.arrays.insert(0, tensor_scale)
    elif given and not fake:
        # A copy, so that the result still decodes after the caller has updated a running scale.
        tensor_scale = (
            library.copy(scalars.arrays[0])
            if given.in_memory
            else library.full((), float(tensor_scale), library.dtype("float32"))
        )
    return plan, plan.run(source, scalars), tensor_scale


@dispatched()
def quantize(
    x: Any,
    scheme: Scheme | str,
    *,
    rule: str | None = None,
    tensor_scale: Any = None,
    rounding: Rounding = None,
    backend: str | None = None,
) -> Quantized:
    """Cut `x` into the scheme's blocks, give each a scale by `rule`, and encode the values divided by it.

    `tensor_scale` replaces the one that a two-level scheme would take from the largest finite magnitude. A block that
    holds NaN or infinity gets a NaN scale and zero codes.
    """
    plan, (data, scales), tensor = _quantize(x, scheme, rule, tensor_scale, rounding, backend, fake=False)
    library = plan.library
    if library.holds_values and 0 in plan.shape and 0 not in scales.shape:
        # A block that spans an empty axis still has a scale: a zero block's.
        zeros = library.full(tuple(max(length, 1) for length in plan.shape), 0, library.dtype("float32"))
        scales = _quantize(library.deliver(zeros), scheme, None, tensor_scale, None, backend, fake=False)[1][1]
    tensor = None if tensor is None else library.deliver(tensor)
    return unchecked_quantized(
        plan.scheme,
        plan.shape,
        {"data": library.deliver(data), "scales": library.deliver(scales), "tensor_scale": tensor},
    )


@dispatched()
def fake_quantize(
    x: Any,
    scheme: Scheme | str,
    *,
    rule: str | None = None,
    tensor_scale: Any = None,
    rounding: Rounding = None,
    backend: str | None = None,
) -> Array:
    """`quantize` and then `dequantize` into the dtype of `x`, without storing the codes.

    In torch the gradient passes straight through.
    """
    plan, (values,), _ = _quantize(x, scheme, rule, tensor_scale, rounding, backend, fake=True)
    return plan.library.deliver(values)


@dispatched()
def dequantize(q: Quantized, *, dtype: FormatLike = "float32", out: Array = None, backend: str | None = None) -> Array:
    """Each code's value times its block's scale, in a wide `dtype`. Finite products saturate at its range."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a Quantized, not {type(q).__name__}")
    library, _ = adopt(q.data)
    given = arrays_of(q)
    arrays = {name: same_library(name, array, library, "data") for name, array in given.items()}
    plan, run = plan_dequantize(library, q.scheme, q.shape, part_types(arrays), dtype, backend)
    result = plan.allocate() if out is None else plan.checked(out, list(given.values()))
    data, scales, *rest = arrays.values()
    run((data, scales, result, *rest), ())
    return library.deliver(result)
