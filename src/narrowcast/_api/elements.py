"""Element conversion. Each call is one fused kernel."""

from typing import Any

from narrowcast._api import element_plans as plans
from narrowcast._api.arguments import same_library
from narrowcast._api.dispatch import dispatched
from narrowcast._api.plans import ElementPlan
from narrowcast._api.range_errors import run_checked
from narrowcast._api.scalars import Scalars
from narrowcast._arrays.adoption import adopt, adopt_codes
from narrowcast._arrays.library import Array
from narrowcast._spec.formats import FormatLike
from narrowcast._spec.rounding import Rounding


def _run(
    plan: ElementPlan,
    given: Any,
    source: Array,
    scalars: Scalars,
    overflow: str | None,
    out: Array,
    in_place: bool = False,
) -> Array:
    result = plan.result.allocate() if out is None else plan.result.checked(out, [given, *scalars.arrays], in_place)
    if overflow == "raise":
        run_checked(plan, source, result, scalars)
    else:
        plan.run((source, result, *scalars.arrays), scalars.numbers)
    return scalars.library.deliver(result)


@dispatched(plans.plan_cast)
def cast(
    x: Any,
    dtype: FormatLike,
    *,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Convert an array to another dtype, rounding once.

    Unlike `astype`, a narrow target saturates by default, integers round to nearest, and E8M0 rounds up.
    """
    library, source = adopt(x)
    scalars = Scalars(library)
    plan = plans.plan_cast(library, source.dtype, source.shape, dtype, scalars.rounding(rounding), overflow, backend)
    return _run(plan, x, source, scalars, overflow, out)


@dispatched(plans.plan_encode)
def encode(
    x: Any,
    format: FormatLike,
    *,
    packing: str | None = None,
    scale: Any = None,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """The uint8 codes of `x / scale` in a narrow format: one to a byte, or packed along the last axis."""
    library, source = adopt(x)
    scalars = Scalars(library)
    divisor = scalars.scale("scale", scale)
    plan = plans.plan_encode(
        library, source.dtype, source.shape, format, packing, divisor, scalars.rounding(rounding), overflow, backend
    )
    return _run(plan, x, source, scalars, overflow, out)


@dispatched(plans.plan_decode, adopt_codes)
def decode(
    codes: Any,
    format: FormatLike,
    *,
    dtype: FormatLike = "float32",
    packing: str | None = None,
    count: int | None = None,
    scale: Any = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """The values of a narrow format's codes, times `scale`, in a wide `dtype`.

    `count` is the number of values in each packed row. By default it is as many as fit.
    """
    library, source = adopt_codes(codes)
    scalars = Scalars(library)
    factor = scalars.scale("scale", scale)
    plan = plans.plan_decode(
        library, source.dtype, source.shape, format, dtype, packing, count, factor, overflow, backend
    )
    return _run(plan, codes, source, scalars, overflow, out)


@dispatched(plans.plan_transcode, adopt_codes)
def transcode(
    codes: Any,
    source: FormatLike,
    target: FormatLike,
    *,
    source_packing: str | None = None,
    count: int | None = None,
    source_scale: Any = None,
    packing: str | None = None,
    scale: Any = None,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """`decode` to float32 and then `encode`, in one pass."""
    library, array = adopt_codes(codes)
    scalars = Scalars(library)
    factor, divisor = scalars.scale("source_scale", source_scale), scalars.scale("scale", scale)
    plan = plans.plan_transcode(
        library,
        array.dtype,
        array.shape,
        source,
        target,
        source_packing,
        count,
        factor,
        packing,
        divisor,
        scalars.rounding(rounding),
        overflow,
        backend,
    )
    return _run(plan, codes, array, scalars, overflow, out)


@dispatched(plans.plan_round)
def round(
    x: Any,
    format: FormatLike,
    *,
    scale: Any = None,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """`encode` and then `decode` into the dtype of `x`, in one pass. The format may be wide, and `out` may be `x`."""
    library, source = adopt(x)
    scalars = Scalars(library)
    divisor = scalars.scale("scale", scale)
    plan = plans.plan_round(
        library, source.dtype, source.shape, format, divisor, scalars.rounding(rounding), overflow, backend
    )
    return _run(plan, x, source, scalars, overflow, out, in_place=True)


@dispatched()
def codes_equal(
    a: Any,
    b: Any,
    format: FormatLike,
    *,
    packing: str | None = None,
    count: int | None = None,
    bitwise: bool = False,
    backend: str | None = None,
) -> Array:
    """One bool for each pair of codes: by value (+0 equals -0, NaN equals nothing), or by code if `bitwise`."""
    library, left = adopt_codes(a)
    right = same_library("b", b if hasattr(b, "dtype") else adopt_codes(b)[1], library, "a")
    plan = plans.plan_codes_equal(
        library, (left.dtype, right.dtype), (left.shape, right.shape), format, packing, count, bitwise, backend
    )
    result = plan.result.allocate()
    plan.run((left, right, result), ())
    return library.deliver(result)


@dispatched()
def pack(codes: Any, bits: int, packing: str = "lsb", *, out: Array = None, backend: str | None = None) -> Array:
    """Pack the low `bits` bits of each byte along the last axis. Each row is padded with zero bits."""
    library, source = adopt_codes(codes)
    plan = plans.plan_pack(library, source.dtype, source.shape, bits, packing, backend)
    return _run(plan, codes, source, Scalars(library), None, out)


@dispatched()
def unpack(
    packed: Any,
    bits: int,
    packing: str = "lsb",
    *,
    count: int | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """The reverse of `pack`: `count` codes from each row, one to a byte."""
    library, source = adopt_codes(packed)
    plan = plans.plan_unpack(library, source.dtype, source.shape, bits, packing, count, backend)
    return _run(plan, packed, source, Scalars(library), None, out)
