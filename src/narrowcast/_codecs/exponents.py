"""E8M0, the format of bare powers of two."""

from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.rounding import Unrounded, shift_rounding, stops_at_the_limit
from narrowcast._ir.types import U8, U32
from narrowcast._ir.values import Value, select

NAN = 255
LARGEST = 254


def _rounded(source: Unrounded, rounding: str, noise: Value | None) -> Value:
    magnitude, one = source.magnitude, 1 << source.mantissa_bits
    if source.bias == 127:
        # Code 0 stands for 2^-127, so the upper half of float32's subnormals is one whole step.
        above_least = select(magnitude < one, magnitude.saturating_subtract(one // 2) << 1, magnitude)
    else:
        above_least = magnitude.saturating_subtract((source.bias - 127) * one)
    # With no mantissa there is no even neighbour, and a tie goes up.
    rounding = "nearest_away" if rounding == "nearest" else rounding
    return shift_rounding(above_least, magnitude.like(source.mantissa_bits), rounding, source.negative, noise)


def below_zero(source: Unrounded) -> Value:
    return source.bits > 1 << (source.width - 1)


def overflows(source: Unrounded, rounding: str, noise: Value | None) -> Value:
    return below_zero(source) | (_rounded(source, rounding, noise) > LARGEST)


def encode(source: Unrounded, conversion: Conversion, noise: Value | None) -> Value:
    codes = _rounded(source, conversion.rounding, noise)
    if conversion.overflow == "saturate":
        return with_specials(codes.minimum(LARGEST), source, conversion)
    limit = codes.like(NAN)
    if (stops := stops_at_the_limit(source, conversion.rounding)) is not None:
        limit = select(stops, LARGEST, limit)
    return with_specials(codes.minimum(limit), source, conversion)


def with_specials(codes: Value, source: Unrounded, conversion: Conversion) -> Value:
    """Correct the codes of magnitudes for negative values and NaN."""
    codes = select(below_zero(source), 0 if conversion.overflow == "saturate" else NAN, codes)
    return (codes if conversion.never_nan else select(source.is_nan, NAN, codes)).convert(U8)


def widen_normal(codes: Value) -> Value:
    """As `widen`, but code 0 gives zero, and code 255 infinity."""
    return codes.convert(U32) << 23


def widen(codes: Value) -> Value:
    """The bits of the float32 values. The mantissa's top bit makes code 0 a subnormal, and code 255 a NaN."""
    bits = widen_normal(codes)
    return select(codes.convert(U32) - 1 < LARGEST, bits, bits | 1 << 22)
