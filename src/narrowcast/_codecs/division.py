"""Many quotients with one divisor, for the price of one division."""

from narrowcast._ir.types import F32
from narrowcast._ir.values import Value
from narrowcast._spec.formats import Format, least_positive

_LEAST, _MOST = F32.pattern(2.0**-50), F32.pattern(2.0**50)


def shortcut_suits(format: Format, rounding: str) -> bool:
    """Whether quotients under 2^-50, which the shortcut may get wrong, all encode as zero anyway."""
    return rounding in ("nearest", "nearest_away", "stochastic") and least_positive(format) > 2.0**-30


def outside_shortcut(largest_dividend: Value, divisor: Value) -> Value:
    """Where a step of the shortcut could overflow or underflow, or meet a NaN. Takes the bits of a magnitude."""
    return (largest_dividend > _MOST) | (divisor.raw - _LEAST > _MOST - _LEAST)


def divide_by_shortcut(dividends: Value, divisors: Value) -> Value:
    """The rounded quotients of each group of lanes by its divisor.

    With a correctly rounded reciprocal, one correction by the exact remainder gives the correctly rounded quotient.
    `proofs/division.py` checks that for every pair of significands. The signs are arranged to keep -0.
    """
    length = dividends.lanes // divisors.lanes
    reciprocals = (divisors.like(1) / divisors).repeat(length)
    estimates = dividends * reciprocals
    excess = estimates.multiply_add(divisors.repeat(length), -dividends)
    return excess.multiply_add((-(divisors.like(1) / divisors)).repeat(length), estimates)
