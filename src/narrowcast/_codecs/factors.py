"""The scales of a quick product, and the range in which it can be trusted.

A quick product does not work out each weight's value. It counts codes in *units*, and multiplies by a *factor*: the
scale of a block, times the unit, times a power of two. x is *lifted* by a power of two, so that no term underflows. A
term or a sum may overflow instead, but that shows in the result. What would not show is a weight that `dequantize`
saturates or rounds to a subnormal, so scales that could give one count as *unusual*.
"""

import math
from functools import reduce
from operator import or_

from narrowcast._codecs import exponents, packing
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import to_float32
from narrowcast._ir.types import BOOL, F32, U8, U32
from narrowcast._ir.values import Value, constant
from narrowcast._spec.formats import E8M0, FLOAT32, FloatFormat, Format, TableFormat, least_positive
from narrowcast._spec.schemes import is_nested

_MAGNITUDE = 0x7FFFFFFF

LIFT = 2.0**32
LEAST_USUAL, MOST_USUAL = 2.0**-80, 2.0**17
"""The usual range of a unit times a scale."""


def unit(element: Format) -> float:
    """A float's least normal value, an integer's step, or 1 for a table."""
    if isinstance(element, TableFormat):
        return 1
    return 2.0 ** (1 - element.bias) if isinstance(element, FloatFormat) else least_positive(element)


def times_power(values: Value, power: float) -> Value:
    """Float32 values times a power of two, which may lie beyond float32's range."""
    if 2.0**-126 <= power <= FLOAT32.max:
        return values if power == 1 else values * power
    half = 2.0 ** (math.frexp(power)[1] // 2)
    return values * half * (power / half)


def scale_values(codes: Value, format: Format) -> Value:
    """They are wrong only where `unusual_scales` says so."""
    return exponents.widen_normal(codes).bitcast(F32) if format == E8M0 else to_float32(codes, format)


def block_scales(blocks: BlockScales) -> Value:
    """As `scale_values`, with any super scales."""
    return blocks.values if is_nested(blocks.scheme) else scale_values(blocks.codes, blocks.scheme.scale)


def _bits_of_limit(limit: float) -> int:
    return F32.pattern(min(max(limit, 2.0**-126), 2.0**127))


def unusual_scales(values: Value, format: Format, unit: float) -> tuple[Value, Value]:
    """Which of the `scale_values` are too small, and which are too large.

    A scale of zero is exact. NaN may count as too large. If not, it will show in the result.
    """
    least, most = LEAST_USUAL / unit, MOST_USUAL / unit
    magnitudes, never = values.raw & _MAGNITUDE, constant(0, BOOL, values.lanes)
    if format == E8M0:
        return magnitudes < _bits_of_limit(least), magnitudes > _bits_of_limit(most)
    is_small = _is_between_zero_and(least, magnitudes) if least_positive(format) < least else never
    return is_small, magnitudes > _bits_of_limit(most) if format.max > most else never


def _is_between_zero_and(limit: float, magnitudes: Value) -> Value:
    # Taking 1 from zero wraps.
    return magnitudes - 1 < _bits_of_limit(limit) - 1


def unusual_blocks(blocks: BlockScales, packed: Value) -> Value:
    """Whether a run of codes may be wrong in a quick product."""
    scheme, element = blocks.scheme, blocks.scheme.element
    if is_nested(scheme):
        # A float16 times two small integers is never near either end of float32's range.
        return constant(0, BOOL)
    scales = block_scales(blocks)
    is_small, is_large = unusual_scales(scales, scheme.scale, unit(element))
    if (zero_points := blocks.zero_points) is not None:
        is_slight = _is_between_zero_and(unit(element) * 2.0**-20, zero_points.raw & _MAGNITUDE)
        return (is_small | is_large | is_slight).any()
    if (offsets := blocks.offsets) is not None:
        is_small |= unusual_scales(offsets, blocks.format_of("offsets"), 1)[0]
    elif is_small.uniform is None and not isinstance(element, TableFormat):
        # Every block of zeros has a tiny scale, and those are common.
        is_small &= _has_nonzero(packed, element, scales.lanes)
    is_unusual = is_small | is_large
    return is_unusual.any() if is_unusual.uniform is None else constant(0, BOOL)


def _has_nonzero(packed: Value, element: Format, blocks: int) -> Value:
    """A lane for each block."""
    has_negative_zero = isinstance(element, FloatFormat) and element.specials != "fnuz"
    counted = (1 << (element.bits - has_negative_zero)) - 1
    masks = packing.pack(constant(counted, U8, packed.lanes * 8 // element.bits), element.bits, "lsb")
    type = U8 if packed.lanes // blocks % 4 else U32
    pieces = packed.bitcast(type)
    each = pieces.lanes // blocks
    return reduce(or_, [pieces[place::each] & masks.bitcast(type)[place::each] for place in range(each)]) > 0
