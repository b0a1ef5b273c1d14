"""Conversions between any two types that an array can hold. Between formats they are the ordinary casts."""

from typing import NamedTuple

from narrowcast._codecs.conversion import cast, codes_equal
from narrowcast._codecs.rounding import Unrounded, shift_rounding
from narrowcast._ir.types import BOOL, F32, U8, Type, signed, unsigned
from narrowcast._ir.values import Value, select
from narrowcast._kernels.operands import ValueType, as_format
from narrowcast._spec.formats import FLOAT32, FLOAT64, Format, IntFormat, is_standard_float


class Typed(NamedTuple):
    codes: Value
    """Unsigned lanes, or bools."""
    type: ValueType
    is_number: bool = False
    """A Python number, whose type gives way to the other operand's."""


def integer_range(type: ValueType) -> tuple[int, int] | None:
    """The least and the greatest value of an integer or bool type."""
    if isinstance(type, Format):
        return (int(type.min), int(type.max)) if isinstance(type, IntFormat) and not type.fraction_bits else None
    least = -(1 << (type.bits - 1)) if type.is_signed else 0
    return least, least + type.mask


def convert(
    value: Typed, type: ValueType, rounding: str = "nearest", overflow: str | None = None, noise: Value | None = None
) -> Typed:
    if type == BOOL:
        return Typed(_is_nonzero(value), BOOL)
    source_range, target_range = integer_range(value.type), integer_range(type)
    if source_range and target_range:
        return Typed(_between_integers(value, source_range, target_range, type.bits), type)
    if source_range and value.type.bits <= 32 and (type, rounding) == (FLOAT32, "nearest"):
        # The same as going by way of float64, which holds these exactly.
        return Typed(_extended(value, source_range).convert(F32).raw, type)
    codes, source = as_format(value.codes.convert(U8) if value.type == BOOL else value.codes, _stored(value))
    if isinstance(type, Format):
        return Typed(cast(codes, source, type, rounding, overflow, noise), type)
    wide = FLOAT64 if source == FLOAT64 else FLOAT32
    return Typed(_to_long_integer(Unrounded.of(cast(codes, source, wide), wide), type, rounding, noise), type)


def _stored(value: Typed) -> ValueType:
    """A number's type may be a bit short of its lanes."""
    return value.type._replace(bits=value.codes.type.bits) if isinstance(value.type, Type) else value.type


def _is_nonzero(value: Typed) -> Value:
    codes, type, _ = value
    if type == BOOL:
        return codes
    if isinstance(type, Type):
        return codes > 0
    if is_standard_float(type):
        return Unrounded.of(codes, type).magnitude > 0
    # E8M0 has no zero.
    return codes.equals(codes) if type.min > 0 else ~codes_equal(codes, codes.like(0), type)


def _extended(value: Typed, limits: tuple[int, int]) -> Value:
    """Integers in lanes of 32 or 64 bits, which are signed if the type is."""
    width, sign_bit = max(value.type.bits, 32), -limits[0]
    lanes = value.codes.convert(unsigned(width))
    if not sign_bit:
        return lanes
    return (lanes if value.type.bits == width else (lanes ^ sign_bit) - sign_bit).bitcast(signed(width))


def _between_integers(value: Typed, source: tuple[int, int], target: tuple[int, int], bits: int) -> Value:
    lanes = _extended(value, source)
    if source[0] < target[0]:
        lanes = lanes.maximum(target[0])
    if source[1] > target[1]:
        lanes = lanes.minimum(target[1])
    stored = unsigned(bits)
    return (lanes.raw if stored.bits <= lanes.type.bits else lanes).convert(stored) & ((1 << bits) - 1)


def _to_long_integer(source: Unrounded, type: Type, rounding: str, noise: Value | None) -> Value:
    """Round and saturate. NaN gives zero, as it does in the narrow integers."""
    lane = unsigned(max(source.width, type.bits))
    magnitude, negative = source.magnitude.convert(lane), source.negative
    field = (magnitude >> source.mantissa_bits).maximum(1)
    significand = magnitude - ((field - 1) << source.mantissa_bits)
    # From this exponent field on, every value is a whole number.
    whole = source.bias + source.mantissa_bits
    rounded = shift_rounding(significand, whole - field.minimum(whole - 1), rounding, negative, noise)
    steps = select(field < whole, rounded, significand << field.saturating_subtract(whole).minimum(lane.bits - 1))
    below = 1 << (type.bits - 1) if type.is_signed else 0
    limit = select(negative, below, steps.like(type.mask - below))
    steps = select(field < source.bias + type.bits, steps.minimum(limit), limit)
    return select(source.is_nan, 0, select(negative, -steps, steps)).convert(unsigned(type.bits))
