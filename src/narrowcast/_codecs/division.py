"""Many quotients with one divisor, for the price of one division."""

from narrowcast._codecs import subnormals
from narrowcast._ir.types import F32
from narrowcast._ir.values import Value, node, select
from narrowcast._spec.formats import Format, least_positive

_LEAST, _MOST = F32.pattern(2.0**-50), F32.pattern(2.0**50)
LARGEST_RESCALED = 2.0**50


def scaled_divide(dividends: Value, divisors: Value, largest: Value, format: Format, rounding: str) -> Value:
    """Each group of lanes over its divisor, or else values that encode in `format` just as those quotients do.

    `largest` is the bits of the dividends' magnitudes, or of the largest in each group.
    """
    return node("scaled_divide", F32, dividends.lanes, (dividends, divisors, largest), (format, rounding))


def shortcut_suits(format: Format, rounding: str) -> bool:
    """Whether quotients under 2^-50, which the shortcut may get wrong, all encode as zero anyway."""
    return rounding in ("nearest", "nearest_away", "stochastic") and least_positive(format) > 2.0**-30


def outside_shortcut(largest_dividend: Value, divisor: Value) -> Value:
    """Where a step of the shortcut could overflow or underflow, or meet a NaN. Takes the bits of a magnitude."""
    return (largest_dividend > _MOST) | (divisor.raw - _LEAST > _MOST - _LEAST)


def outside_lifted_shortcut(largest_dividend: Value, divisor: Value) -> Value:
    """The same, if both sides are first made `subnormals.lifted`."""
    most = F32.pattern(subnormals.LARGEST_LIFTABLE)
    may_overflow = largest_dividend > divisor.raw + (100 << 23)
    return (largest_dividend > most) | (divisor.raw - 1 > most - 1) | may_overflow


def unit_of(magnitudes: Value) -> Value:
    """A power of two near the reciprocal of each float32, from its bits."""
    return ((254 - (magnitudes >> 23).clamp(1, 253)) << 23).bitcast(F32)


def rescaled(dividends: Value, units: Value) -> Value:
    """Finite float32 or bfloat16 values, times the `unit_of` their divisors.

    If the divisors are multiplied too, both are in the shortcut's range. A quotient is then the same, unless it was
    huge or tiny and still is.
    """
    type = dividends.type
    factors = (units.raw >> (32 - type.bits)).convert(dividends.raw.type).bitcast(type)
    bits, sign_bit = (dividends * factors.spread_over(dividends)).raw, 1 << (type.bits - 1)
    return ((bits & (sign_bit - 1)).minimum(type.pattern(LARGEST_RESCALED)) | (bits & sign_bit)).bitcast(type)


def divide_by_shortcut(dividends: Value, divisors: Value) -> Value:
    """The rounded quotients of each group of lanes by its divisor.

    With a correctly rounded reciprocal, one correction by the exact remainder gives the correctly rounded quotient.
    `proofs/division.py` checks that for every pair of significands. The signs are arranged to keep -0.
    """
    reciprocals = divisors.like(1) / divisors
    estimates = dividends * reciprocals.spread_over(dividends)
    excess = estimates.multiply_add(divisors.spread_over(dividends), -dividends)
    return excess.multiply_add((-reciprocals).spread_over(dividends), estimates)


def divide_short_values(dividends: Value, divisors: Value) -> Value:
    """Each group of bfloat16 values, as float32, over its divisor, in two steps. A zero may lose its sign.

    The reciprocal is held as a sum of two floats, so a result is within 2^-45 of the quotient before it is rounded. It
    may round to the wrong float32, but lies below, at or above each bfloat16 just as the right one does. That is
    because 8 bits over 24 cannot come so close to the midpoint beside a bfloat16, unless the 24 are all ones. The next
    divisor down then gives the same order.
    """
    bits = divisors.raw
    divisors = select((bits & 0x7FFFFF).equals(0x7FFFFF), bits - 1, bits).bitcast(F32)
    high = divisors.rough_reciprocal()
    low = high.multiply_add(-divisors, high.like(1)) * high
    return dividends.multiply_add(high.spread_over(dividends), dividends * low.spread_over(dividends))
