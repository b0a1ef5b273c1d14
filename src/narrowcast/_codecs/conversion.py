"""The nodes that stand for whole conversions until lowering picks instructions or a codec for them.

Values of every format travel as their codes, in unsigned lanes whose bits above the format's width are zero.
"""

from typing import NamedTuple

from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir.types import BOOL, F32, F64, unsigned
from narrowcast._ir.values import Value, node, select
from narrowcast._spec.formats import FLOAT32, FLOAT64, Format, default_overflow, has_nan, is_narrow, is_standard_float


class Conversion(NamedTuple):
    source: Format
    target: Format
    rounding: str
    """A mode's name, or "stochastic"."""
    overflow: str
    """Either "saturate" or "nonfinite"."""
    never_nan: bool = False
    """A promise about the input, which spares the codec its NaN test."""


def cast(
    codes: Value,
    source: Format,
    target: Format,
    rounding: str = "nearest",
    overflow: str | None = None,
    noise: Value | None = None,
    never_nan: bool = False,
) -> Value:
    """Codes of `source` as codes of `target`, rounded once. Stochastic rounding takes 16 bits of `noise` a lane."""
    overflow = overflow or default_overflow(target)
    if source == target and is_standard_float(target) and overflow == "nonfinite":
        return codes.raw
    operands = (codes.raw,) if noise is None else (codes.raw, noise)
    conversion = Conversion(source, target, rounding, overflow, never_nan)
    return node("cast", unsigned(target.bits), codes.lanes, operands, conversion)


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


def saturate_where(finite: Value, values: Value, target: Format) -> Value:
    """Float32 or float64 values as codes of `target`. They saturate where `finite`, even if they have overflowed."""
    source, lane = (FLOAT32, F32) if values.type.bits == 32 else (FLOAT64, F64)
    if is_narrow(target):
        saturated = cast(values, source, target)
        return (
            select(finite, saturated, cast(values, source, target, overflow="nonfinite"))
            if has_nan(target)
            else saturated
        )
    bits = values.raw
    clamped = Unrounded.of(bits, source).magnitude.minimum(lane.pattern(min(source.max, target.max)))
    return cast(select(finite, clamped | bits & 1 << (source.bits - 1), bits), source, target)
