"""The nodes that stand for whole conversions until lowering picks instructions or a codec for them.

Values of every format travel as their codes, in unsigned lanes whose bits above the format's width are zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir.types import BF16, BOOL, F16, F32, F64, Type, unsigned
from narrowcast._ir.values import Value, node, select
from narrowcast._spec.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Format,
    default_overflow,
    has_nan,
    is_narrow,
    is_standard_float,
)

LANE_TYPES: dict[Format, Type] = {FLOAT16: F16, BFLOAT16: BF16, FLOAT32: F32, FLOAT64: F64}


class Conversion(NamedTuple):
    source: Format
    result: Format
    rounding: str
    """A mode's name, or "stochastic"."""
    overflow: str
    """Either "saturate" or "nonfinite"."""
    never_nan: bool = False
    """A promise about the input, which spares the codec its NaN test."""


def cast(
    codes: Value,
    source: Format,
    result: Format,
    rounding: str = "nearest",
    overflow: str | None = None,
    noise: Value | None = None,
    never_nan: bool = False,
) -> Value:
    """Codes of `source` as codes of `result`, rounded once. Stochastic rounding takes 16 bits of `noise` a lane."""
    overflow = overflow or default_overflow(result)
    if source == result and is_standard_float(result) and overflow == "nonfinite":
        return codes.raw
    operands = (codes.raw,) if noise is None else (codes.raw, noise)
    conversion = Conversion(source, result, rounding, overflow, never_nan)
    return node("cast", unsigned(result.bits), codes.lanes, operands, conversion)


def to_float32(codes: Value, source: Format) -> Value:
    return cast(codes, source, FLOAT32).bitcast(F32)


def codes_equal(left: Value, right: Value, format: Format) -> Value:
    """Whether codes have equal values: the zeros are equal, and NaN equals nothing."""
    return node("codes_equal", BOOL, left.lanes, (left, right), format)


def nearest_value(values: Value, format: Format) -> Value:
    """Float32 values, none of them NaN or, for a float format, negative, as the format's nearest. It saturates."""
    return node("nearest_value", F32, values.lanes, (values,), format)


def is_finite(values: Value) -> Value:
    """Of float32 or float64 values, or their bits."""
    unrounded = Unrounded.of(values.raw, FLOAT32 if values.type.bits == 32 else FLOAT64)
    return unrounded.magnitude < unrounded.infinity


def saturate_where(finite: Value, values: Value, result: Format) -> Value:
    """Float32 or float64 values as codes of `result`. They saturate where `finite`, even if they have overflowed."""
    source = FLOAT32 if values.type.bits == 32 else FLOAT64
    if is_narrow(result):
        saturated = cast(values, source, result)
        if not has_nan(result):
            return saturated
        return select(finite, saturated, cast(values, source, result, overflow="nonfinite"))
    bits = values.raw
    sign = bits & (1 << (source.bits - 1))
    clamped = Unrounded.of(bits, source).magnitude.minimum(LANE_TYPES[source].pattern(min(source.max, result.max)))
    return cast(select(finite, clamped | sign, bits), source, result)


def optional_operands(operands: Sequence[Value], present: Sequence[bool]) -> list[Value | None]:
    """A node leaves out the operands that it does not have. This puts None back in their places."""
    remaining = iter(operands)
    return [next(remaining) if is_present else None for is_present in present]
