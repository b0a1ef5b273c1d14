"""The shortcut of `_codecs/division.py` gives the rounded quotient of every pair of float32 significands.

For a / b it takes y = round(1 / b), q = round(a y), r = round(a - q b), and rounds q + r y. With p-bit significands,
and in units of the quotient's last place:

- q is less than 2 from a / b: under 1 from the error of y, and at most 1 from its own rounding.
- y and r each have a relative error under 2^-p. So q + r y misses a / b by less than 2 x 2 x 2^-p x (1 + 2^-p).
- The result can only be wrong if a midpoint m / 2, with m odd, lies that close to a / b. That distance is
  |a 2^s - m b| / 2b, where s is p if a >= b and else p + 1. As b < 2^p, the integer a 2^s - m b is then 8 or less.

For each b, a congruence gives the few such a. The library's own code runs on them all, beside the processor's
division. Scaling by powers of two changes nothing unless a step overflows or underflows, so they also run at the
corners of the range in which the shortcut is used.
"""

from dataclasses import dataclass

import numpy as np

from narrowcast._api.element_plans import ElementPlan
from narrowcast._api.results import Result
from narrowcast._arrays.numpy import NUMPY
from narrowcast._codecs import division
from narrowcast._ir.types import F32
from narrowcast._ir.values import select
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from tests.oracle import assert_same

NEAR = 8
CORNERS = ((0, 0), (-100, -50), (49, -50), (-1, 49), (49, 49))
"""The exponents of the dividend and the divisor. Quotients under 2^-50 are allowed to be wrong."""


def hard_pairs(divisors, precision=24):
    """All significands (a, b), with b among `divisors`, for which a 2^s - m b is at most NEAR in size."""
    found, least = [], 2 ** (precision - 1)
    for twos in (1, 2, 4, 8):
        # As m is odd, the difference has as many factors of two as b.
        b = divisors[divisors & -divisors == twos]
        inverse = odd = b // twos
        for _ in range(4):
            # Newton's method modulo 2^64, from three correct bits.
            inverse = inverse * (2 - odd * inverse)
        for s in (precision, precision + 1):
            modulus = 2**s // twos
            for difference in (number for number in range(-NEAR, NEAR + 1) if number & -number == twos):
                for start in range(0, 4 * least, modulus):
                    m = start + (-difference // twos * inverse) % modulus
                    a = (m * b + difference) >> s
                    kept = (least <= a) & (a < 2 * least) & ((a >= b) == (s == precision))
                    found.append(np.stack([a[kept], b[kept]]))
    return np.concatenate(found, axis=1)


@dataclass(frozen=True)
class _Shortcut(ElementwiseWork):
    """The quotients, and zero where the library would not take the shortcut."""

    walked = (Buffer("dividends", 32), Buffer("divisors", 32), Buffer("result", 32))

    def step_effects(self, step):
        dividends, divisors = (step.load(buffer).bitcast(F32) for buffer in self.walked[:2])
        outside = division.outside_shortcut(dividends.raw & 0x7FFFFFFF, divisors)
        return [step.store(self.walked[2], select(outside, 0, division.divide_by_shortcut(dividends, divisors).raw))]


def by_shortcut(dividends, divisors):
    result = Result(NUMPY, dividends.shape, dividends.dtype)
    plan = ElementPlan(_Shortcut(), {}, dividends.shape, result, None)
    return plan.execute({"dividends": dividends, "divisors": divisors}, None, None)


def check(divisors):
    """Returns the number of pairs."""
    pairs = hard_pairs(divisors).astype(np.float32)
    pairs[0, ::2] *= -1
    for corner in CORNERS:
        a, b = (np.ldexp(side, exponent - 23) for side, exponent in zip(pairs, corner, strict=True))
        assert_same(by_shortcut(a, b), a / b, b)
    return pairs.shape[1]


def prove():
    """One reciprocal and a correction give the rounded quotient, for all 2^46 pairs of significands."""
    count = sum(check(np.arange(start, start + 2**17)) for start in range(2**23, 2**24, 2**17))
    print(f"{count} pairs lie near enough to a midpoint to go wrong, and each is right at {len(CORNERS)} scalings")
