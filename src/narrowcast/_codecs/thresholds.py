"""bfloat16 values over their blocks' scales as E2M1, with no division and without leaving 16-bit lanes.

A magnitude's code is the number of midpoints, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5 and 5, that its quotient passes. So each
block works out its *thresholds*: the least bfloat16 that passes each midpoint. The last three midpoints are doubles of
earlier ones, and doubling only adds a binade to the bits, so four thresholds do for all seven.
"""

import math

from narrowcast._ir.types import F32, U8, U16
from narrowcast._ir.values import Value, select
from narrowcast._spec.formats import BFLOAT16, E2M1, largest_code

_BINADE = 1 << BFLOAT16.mantissa_bits
_LEAST, _MOST = F32.pattern(2.0**-90), F32.pattern(2.0**90)


def outside_range(divisors: Value) -> Value:
    """Where a threshold might not be a normal number, or might not be found exactly."""
    return divisors.raw - _LEAST > _MOST - _LEAST


def _threshold(divisors: Value, midpoint: float, tie_passes: bool) -> Value:
    """It is the bfloat16 nearest to midpoint x divisor, or else the next one. It needs a fused multiply-add."""
    nearest = ((divisors * midpoint).raw + 0x8000) & 0xFFFF0000
    excess = divisors.multiply_add(divisors.like(-midpoint), nearest.bitcast(F32))
    # The quotient is rounded to float32 first, which makes a tie of anything within half an ulp of the midpoint.
    half_ulp = math.ldexp(1, math.frexp(midpoint)[1] - 25)
    margin = divisors.multiply_add(divisors.like(half_ulp if tie_passes else -half_ulp), excess)
    falls_short = margin.raw >> 31
    return ((nearest >> 16) + falls_short).convert(U16)


def encode(bits: Value, divisors: Value) -> Value:
    """Each group of finite values over its divisor, rounded to nearest even."""
    magnitude = bits & 0x7FFF
    count = magnitude.like(0)
    for midpoint, tie_passes in ((1.25, False), (1.75, True)):
        binade_below = (_threshold(divisors, midpoint, tie_passes) - _BINADE).spread_over(bits)
        count += magnitude.saturating_subtract(binade_below) >> BFLOAT16.mantissa_bits
    for midpoint, tie_passes in ((0.25, False), (0.75, True)):
        count = select(magnitude < _threshold(divisors, midpoint, tie_passes).spread_over(bits), count, count + 1)
    return (count.minimum(largest_code(E2M1)) | (bits >> 12 & 8)).convert(U8)
