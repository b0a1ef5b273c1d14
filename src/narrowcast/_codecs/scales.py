"""The rules that choose a block's scale. `amax` is the bits of the block's largest magnitude, as a float32."""

import math

from narrowcast._codecs import exponents, floats
from narrowcast._codecs.conversion import cast
from narrowcast._ir.types import F32, S32, U8, U32
from narrowcast._ir.values import Value, constant, select
from narrowcast._spec.formats import (
    E4M3,
    E8M0,
    FLOAT32,
    FloatFormat,
    Format,
    IntFormat,
    largest_code,
    least_positive,
    top_exponent,
)
from narrowcast._spec.schemes import Scheme

LEAST_TENSOR_SCALE, LARGEST_TENSOR_SCALE = 2.0**-117, 2.0**117
INFINITY = 0x7F800000
_MANTISSA = 0x7FFFFF
_NEIGHBOURS: dict[Format, tuple[int, int]] = {E8M0: (1, 1), E4M3: (2, 6)}
"""How many codes below the default one "best" tries, and how many above."""


def tensor_scale(largest: Value, scheme: Scheme) -> Value:
    """A two-level scheme's scale, from the array's largest finite magnitude."""
    quotient = largest.bitcast(F32) / (scheme.element.max * scheme.scale.max)
    bits = quotient.raw.clamp(F32.pattern(LEAST_TENSOR_SCALE), F32.pattern(LARGEST_TENSOR_SCALE))
    return select(largest > 0, bits, F32.pattern(1)).bitcast(F32)


def with_nan(codes: Value, bad: Value, scheme: Scheme) -> Value:
    return select(bad, floats.nan_code(scheme.scale) if isinstance(scheme.scale, FloatFormat) else exponents.NAN, codes)


def scale_codes(amax: Value, scheme: Scheme, rule: str, tensor: Value | None) -> Value:
    """The scale that a rule gives a finite block. "best" starts from the default rule's."""
    if scheme.scale == E8M0:
        return _exponent(amax, scheme, rule)
    return _quotient(amax, constant(scheme.element.max, F32), scheme, tensor)


def _exponent(amax: Value, scheme: Scheme, rule: str) -> Value:
    element = scheme.element
    bits = amax.bitcast(S32)
    if top_exponent(element) < 1:
        # Only here can a subnormal amax give a code above 0. Normalising it takes its exponent field below 1.
        shift = amax.leading_zeros().saturating_subtract(8)
        bits = ((amax << shift) - (shift << 23)).bitcast(S32)
    # Each rule adds one to the exponent from some mantissa on, so adding the rest of the way carries into it.
    carry = 0
    if rule == "ceil":
        carry = _MANTISSA
    elif rule == "rceil":
        carry = _MANTISSA - (F32.pattern(element.max) & _MANTISSA)
    elif rule == "even":
        assert isinstance(element, FloatFormat)
        carry = 1 << (22 - element.mantissa_bits)
    codes = (((bits + carry) >> 23) - top_exponent(element)).clamp(0, exponents.LARGEST)
    return (select(amax > 0, codes, 0) if top_exponent(element) < 1 else codes).convert(U8)


def _quotient(amax: Value, largest: Value, scheme: Scheme, tensor: Value | None) -> Value:
    assert isinstance(scheme.scale, FloatFormat)
    divisor, least = largest if tensor is None else largest * tensor, max(least_positive(scheme.scale), 2.0**-126)
    if 2 <= scheme.element.max <= 2**9 and least < 1:
        # Dividing is slow where a subnormal goes in or comes out. Any lesser maximum gets the least scale as well.
        amax = amax.maximum((divisor * least).raw)
    raised = (amax.bitcast(F32) / divisor).raw.maximum(F32.pattern(least))
    if scheme.element.max < 1:
        # The divisor may have underflowed, and machines differ in the NaN that they give for 0 / 0.
        raised = raised.minimum(INFINITY)
    return cast(raised, FLOAT32, scheme.scale, overflow="saturate", never_nan=True)


def _divisors(scheme: Scheme) -> list[float]:
    element = scheme.element
    if isinstance(element, IntFormat):
        divisors = [element.max + math.ldexp(steps, -element.fraction_bits) for steps in (0, -0.25, 0.5, 1, 1.5, 2)]
    else:
        divisors = [element.max * sixteenths / 16 for sixteenths in (16, 17, 15, 14, 13, 12)]
    return [min(divisor, FLOAT32.max) for divisor in divisors]


def candidate_count(scheme: Scheme) -> int:
    return 1 + sum(_NEIGHBOURS[scheme.scale]) if scheme.scale in _NEIGHBOURS else len(_divisors(scheme))


def clipping_count(scheme: Scheme) -> int:
    """How many candidates come before those that are so large that a float element seldom has to saturate."""
    if scheme.scale in _NEIGHBOURS and isinstance(scheme.element, FloatFormat):
        return 1 + _NEIGHBOURS[scheme.scale][0]
    return candidate_count(scheme)


def candidate(position: Value, amax: Value, scheme: Scheme, tensor: Value | None) -> Value:
    """The scale codes that "best" tries at a position. The first is the default rule's."""
    if scheme.scale not in _NEIGHBOURS:
        divisor = constant(0, U32)
        for index, choice in enumerate(_divisors(scheme)):
            divisor = select(position.equals(index), F32.pattern(choice), divisor)
        return _quotient(amax, divisor.bitcast(F32), scheme, tensor)
    least, most = (0, exponents.LARGEST) if scheme.scale == E8M0 else (1, largest_code(E4M3))
    default = scale_codes(amax, scheme, "floor", tensor).convert(S32)
    # 0, then the steps down from the furthest, then those up.
    below, _ = _NEIGHBOURS[scheme.scale]
    later = position.convert(S32) - below
    step = select(position.equals(0), 0, select(later > 0, later, later - 1))
    return (default + step).clamp(least, most).convert(U8)
