"""Element conversion. Each call is one fused kernel.

The functions here make plans, and `planned` turns them into the calls that users see.
"""

from typing import Any

from narrowcast._api.arguments import (
    ArrayLike,
    adopt_beside,
    any_format,
    checked_overflow,
    checked_rounding,
    narrow_format,
    one_of,
    own_format,
    standard_float,
    value_type,
)
from narrowcast._api.code_arrays import result_codes, source_codes
from narrowcast._api.dispatch import dispatched
from narrowcast._api.element_plans import ElementPlan
from narrowcast._api.inputs import ArrayType
from narrowcast._api.plans import Plan, cached, planned
from narrowcast._api.range_errors import RaisingPlan
from narrowcast._api.results import Result, result_of
from narrowcast._api.scalars import ScaleLike
from narrowcast._arrays.adoption import adopt_codes
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._codecs.packing import PACKINGS
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.codes import Compare, Repack
from narrowcast._kernels.elementwise.convert import Convert
from narrowcast._kernels.operands import ValueType
from narrowcast._spec.formats import UINT8, Format, FormatLike
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.rounding import Rounding


def _values(x: ArrayType) -> tuple[Buffer, ValueType]:
    type = value_type(x.dtype)
    return Buffer("source", type.bits), type


def _convert(
    source: Buffer, type: ValueType, result: Buffer, format: Format, rounding: Any, overflow: Any, **rest: Any
) -> Convert:
    mode, seed = checked_rounding(rounding, format)
    return Convert(source, type, result, format, mode, checked_overflow(overflow, format), seed=seed, **rest)


def _plan(
    work: Convert, source: ArrayType, shape: Shape, result: Result, backend: str | None, in_place: bool = False
) -> ElementPlan:
    kind = RaisingPlan if work.overflow == "raise" else ElementPlan
    return kind(work, {"source": source}, shape, result, backend, in_place)


@planned(passes_gradient=True)
def cast(
    x: ArrayLike,
    dtype: FormatLike,
    *,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Plan[Array]:
    """Convert an array to another dtype, rounding once.

    Unlike `astype`, a narrow target saturates by default, integers round to nearest, and E8M0 rounds up.
    """
    format = any_format("dtype", dtype)
    work = _convert(*_values(x), Buffer("result", format.bits), format, rounding, overflow)
    return _plan(work, x, x.shape, result_of(x.library, x.shape, format), backend)


@planned()
def encode(
    x: ArrayLike,
    format: FormatLike,
    *,
    packing: str | None = None,
    scale: ScaleLike = None,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Plan[Array]:
    """The uint8 codes of `x / scale` in a narrow format: one to a byte, or packed along the last axis."""
    format = narrow_format("format", format)
    result = result_codes(x.shape, format.bits, packing)
    work = _convert(*_values(x), result.buffer, format, rounding, overflow, scale=scale)
    return _plan(work, x, x.shape, result_of(x.library, result.shape, UINT8), backend)


@planned(adopt_codes)
def decode(
    codes: ArrayLike,
    format: FormatLike,
    *,
    dtype: FormatLike = "float32",
    packing: str | None = None,
    count: int | None = None,
    scale: ScaleLike = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Plan[Array]:
    """The values of a narrow format's codes, times `scale`, in a wide `dtype`.

    `count` is the number of values in each packed row. By default it is as many as fit.
    """
    format, wide = narrow_format("format", format), standard_float("dtype", dtype)
    source, shape = source_codes(codes, format, packing, count)
    work = _convert(source, format, Buffer("result", wide.bits), wide, None, overflow, source_scale=scale)
    return _plan(work, codes, shape, result_of(codes.library, shape, wide), backend)


@planned(adopt_codes)
def transcode(
    codes: ArrayLike,
    source: FormatLike,
    target: FormatLike,
    *,
    source_packing: str | None = None,
    count: int | None = None,
    source_scale: ScaleLike = None,
    packing: str | None = None,
    scale: ScaleLike = None,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Plan[Array]:
    """`decode` to float32 and then `encode`, in one pass."""
    source, target = narrow_format("source", source), narrow_format("target", target)
    buffer, shape = source_codes(codes, source, source_packing, count, "source_packing")
    result = result_codes(shape, target.bits, packing)
    work = _convert(buffer, source, result.buffer, target, rounding, overflow, source_scale=source_scale, scale=scale)
    return _plan(work, codes, shape, result_of(codes.library, result.shape, UINT8), backend)


@planned(passes_gradient=True)
def round(
    x: ArrayLike,
    format: FormatLike,
    *,
    scale: ScaleLike = None,
    rounding: Rounding = None,
    overflow: str | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Plan[Array]:
    """`encode` and then `decode` into the dtype of `x`, in one pass. The format may be wide, and `out` may be `x`."""
    source, type = _values(x)
    format, own = any_format("format", format), own_format(type)
    work = _convert(source, type, Buffer("result", own.bits), format, rounding, overflow, scale=scale, back_to=own)
    return _plan(work, x, x.shape, result_of(x.library, x.shape, own), backend, in_place=True)


@planned(adopt_codes)
def pack(
    codes: ArrayLike, bits: int, packing: str = "lsb", *, out: Array = None, backend: str | None = None
) -> Plan[Array]:
    """Pack the low `bits` bits of each byte along the last axis. Each row is padded with zero bits."""
    bits = checked_integer("bits", bits, 1, 8)
    source, shape = source_codes(codes, bits, None, None)
    result = result_codes(shape, bits, one_of("packing", packing, PACKINGS))
    return ElementPlan(
        Repack(source, result.buffer), {"source": codes}, shape, result_of(codes.library, result.shape, UINT8), backend
    )


@planned(adopt_codes)
def unpack(
    packed: ArrayLike,
    bits: int,
    packing: str = "lsb",
    *,
    count: int | None = None,
    out: Array = None,
    backend: str | None = None,
) -> Plan[Array]:
    """The reverse of `pack`: `count` codes from each row, one to a byte."""
    bits = checked_integer("bits", bits, 1, 8)
    source, shape = source_codes(packed, bits, one_of("packing", packing, PACKINGS), count)
    return ElementPlan(
        Repack(source, Buffer("result", bits)),
        {"source": packed},
        shape,
        result_of(packed.library, shape, UINT8),
        backend,
    )


@dispatched
def codes_equal(
    a: ArrayLike,
    b: ArrayLike,
    format: FormatLike,
    *,
    packing: str | None = None,
    count: int | None = None,
    bitwise: bool = False,
    backend: str | None = None,
) -> Array:
    """One bool for each pair of codes: by value (+0 equals -0, NaN equals nothing), or by code if `bitwise`."""
    library, left, left_strides = adopt_codes(a)
    right, right_strides = adopt_beside("b", b if hasattr(b, "dtype") else adopt_codes(b)[1], library, "a")
    types = (left.dtype, left.shape, left_strides), (right.dtype, right.shape, right_strides)
    plan = _plan_comparison(library, types, format, packing, count, bitwise, backend)
    return plan.execute({"left": left, "right": right}, a, None)


@cached
def _plan_comparison(
    library: Library,
    types: tuple[tuple[Any, Shape, Shape | None], ...],
    format: FormatLike,
    packing: Any,
    count: Any,
    bitwise: Any,
    backend: Any,
) -> ElementPlan:
    format = narrow_format("format", format)
    a, b = (ArrayType(library, dtype, tuple(shape), strides) for dtype, shape, strides in types)
    left, right = (source_codes(array, format, packing, count) for array in (a, b))
    if left.shape != right.shape:
        raise ValueError(f"a and b must have equal shapes, not {a.shape} and {b.shape}")
    work = Compare(left.buffer._replace(name="left"), right.buffer._replace(name="right"), None if bitwise else format)
    return ElementPlan(
        work, {"left": a, "right": b}, left.shape, Result(library, left.shape, library.dtype("bool")), backend
    )
