"""e^x, from additions and multiplications that each round once. So every back end gives the same bits.

x is split as n ln 2 + r, with n whole and |r| at most ln 2 / 2. A Taylor polynomial gives e^r, and n goes into the
exponent. Stored results depend on every step, so they never change.
"""

import math
from typing import NamedTuple

from narrowcast._ir.types import F32, F64, signed
from narrowcast._ir.values import Value, select


class _Constants(NamedTuple):
    mantissa_bits: int
    bias: int
    least: float
    """Below this the result is zero."""
    most: float
    """The result is infinite here already."""
    ln2_high: float
    """The leading bits of ln 2, few enough that any n times them is exact."""
    ln2_low: float
    degree: int


_CONSTANTS = {
    F32: _Constants(23, 127, -104, 89, 0.693359375, -2.1219444005469057e-4, degree=7),
    F64: _Constants(52, 1023, -746, 710, 0.6931471803691238, 1.9082149292705877e-10, degree=13),
}


def exp(x: Value) -> Value:
    mantissa_bits, bias, least, most, ln2_high, ln2_low, degree = _CONSTANTS[x.type]
    # A result that underflows to zero is not computed, since some processors take a hundred cycles over it.
    vanishes = x < least
    # NaN fails both comparisons, and spreads to the result through r.
    clamped = select(vanishes, 0, select(x > most, most, x))
    # Adding this rounds to a whole number, which is then the low bits of the sum.
    large = 1.5 * 2.0**mantissa_bits
    total = clamped * math.log2(math.e) + large
    n = total - large
    r = (clamped - n * ln2_high) - n * ln2_low
    tail = r.like(1 / math.factorial(degree))
    for power in range(degree - 1, 1, -1):
        tail = tail * r + 1 / math.factorial(power)
    near_one = (r + r * r * tail) + 1
    # 2^n may be out of range though the result is not, so it is applied in two halves.
    exponent = (total.raw - x.type.pattern(large)).bitcast(signed(x.type.bits))
    halves = exponent >> 1, exponent - (exponent >> 1)
    first, second = (((half + bias) << mantissa_bits).bitcast(x.type) for half in halves)
    return select(vanishes, 0, near_one * first * second)
