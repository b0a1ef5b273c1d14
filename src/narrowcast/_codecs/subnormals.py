"""Float32 arithmetic on tiny numbers, for processors that take a hundred cycles over each subnormal.

A *lifted* number has been multiplied by 2^76. That makes every subnormal normal, with room to spare.
"""

from narrowcast._ir.types import F32
from narrowcast._ir.values import Value, select

LIFT = 76
_LIFTED_LEAST_NORMAL = 2.0 ** (LIFT - 126)
_SIGN, _MAGNITUDE, _INFINITY = 0x80000000, 0x7FFFFFFF, 0x7F800000
LARGEST_LIFTABLE = 2.0**49


def flushed(values: Value) -> Value:
    """Float32 or bfloat16 values, with those under 2^-111 as zeros of the same sign."""
    bits, shift = values.raw, 32 - values.type.bits
    return select((bits & (0x78000000 >> shift)).equals(0), bits & (_SIGN >> shift), bits).bitcast(values.type)


def lifted(values: Value) -> Value:
    """Exactly 2^76 times each value, up to `LARGEST_LIFTABLE`."""
    raised = ((values.raw & _MAGNITUDE) + (LIFT << 23)).bitcast(F32)
    # Raising a subnormal's exponent field gives it a leading one, and halves the rest. This undoes both.
    if_subnormal = (raised + raised) - _LIFTED_LEAST_NORMAL
    return (raised.minimum(if_subnormal).raw | (values.raw & _SIGN)).bitcast(F32)


def small_products(values: Value, factors: Value) -> Value:
    """Each group of values times its factor, rounded once. It needs a fused multiply-add.

    A value is zero, not finite, or at least 2^-50. Factors and finite products are no more than `LARGEST_LIFTABLE`.
    """
    magnitudes = (values.raw & _MAGNITUDE).bitcast(F32)
    lifted_factors = lifted((factors.raw & _MAGNITUDE).bitcast(F32)).spread_over(values)
    products = magnitudes * lifted_factors
    normal = select(products.raw < _INFINITY, products.raw - (LIFT << 23), products.raw)
    # In this sum the last bit is worth one lifted subnormal step, so its mantissa is the subnormal's.
    least_normal = products.like(_LIFTED_LEAST_NORMAL)
    subnormal = magnitudes.multiply_add(lifted_factors, least_normal).raw - least_normal.raw
    signs = (values.raw ^ factors.raw.spread_over(values)) & _SIGN
    return (select(products < least_normal, subnormal, normal) | signs).bitcast(F32)
