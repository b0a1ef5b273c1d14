"""Narrow integers, which may count in steps of a power of two."""

from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.rounding import Unrounded, round_magnitude
from narrowcast._ir.types import BF16, F32, S32, U8, U16, U32, signed
from narrowcast._ir.values import Value, select
from narrowcast._spec.formats import IntFormat, least_positive


def _steps_and_limit(source: Unrounded, format: IntFormat, rounding: str, noise: Value | None) -> tuple[Value, Value]:
    # An integer is a float whose subnormals and first binade, which have one spacing, hold all its values.
    steps = round_magnitude(source, format.bits - 1, format.bits - 1 - format.fraction_bits, rounding, noise)
    below, above = (int(abs(end) / least_positive(format)) for end in (format.min, format.max))
    return steps, select(source.negative, below, steps.like(above))


def overflows(source: Unrounded, format: IntFormat, rounding: str, noise: Value | None) -> Value:
    steps, limit = _steps_and_limit(source, format, rounding, noise)
    return steps > limit


def _codes(integers: Value, source: Unrounded, format: IntFormat, conversion: Conversion) -> Value:
    if not conversion.never_nan:
        integers = select(source.is_nan, 0, integers)
    return integers.convert(U8) & ((1 << format.bits) - 1)


def encode(source: Unrounded, format: IntFormat, conversion: Conversion, noise: Value | None) -> Value:
    steps, limit = _steps_and_limit(source, format, conversion.rounding, noise)
    steps = steps.minimum(limit)
    return _codes(select(source.negative, -steps, steps), source, format, conversion)


def adder_can_count(format: IntFormat) -> bool:
    """Whether float32 has a number whose last bit is worth one step."""
    return format.fraction_bits > -104


def _add_large(source: Unrounded, format: IntFormat) -> tuple[Value, float]:
    """Round float32 to nearest even by adding a number whose last bit is worth one step."""
    large = 3 * 2**22 * least_positive(format)
    return source.bits.bitcast(F32).clamp(format.min, format.max) + large, large


def encode_by_adding(source: Unrounded, format: IntFormat, conversion: Conversion) -> Value:
    return _codes(_add_large(source, format)[0].raw, source, format, conversion)


def nearest_by_adding(source: Unrounded, format: IntFormat) -> Value:
    total, large = _add_large(source, format)
    return total - large


def widen(codes: Value, format: IntFormat) -> Value:
    """The bits of the float32 values."""
    codes = codes.convert(U32)
    magnitude_bits = format.bits - 1 if format.signed else format.bits
    negative = codes > (1 << magnitude_bits) - 1
    steps = select(negative, (1 << format.bits) - codes, codes)
    zeros = steps.leading_zeros()
    bits = (steps << (zeros - 8)) + (((157 - format.fraction_bits) - zeros) << 23)
    return select(steps > 0, bits | negative.convert(U32) << 31, 0)


def widen_by_subtracting(codes: Value, format: IntFormat) -> Value:
    """As `widen`: put the code, offset to be unsigned, under a leading one, and subtract both again."""
    large = 2**23 * least_positive(format)
    sign_bit = 1 << (format.bits - 1) if format.signed else 0
    offset = codes.convert(U32) ^ (sign_bit | F32.pattern(large))
    return (offset.bitcast(F32) - (large - format.min)).raw


def steps_in_pairs(codes: Value, format: IntFormat) -> Value:
    """Signed codes as bfloat16 counts of steps, by the way of `widen_by_subtracting`."""
    codes, sign_bit, large = codes.convert(U16), 1 << (format.bits - 1), 2**7
    if format.bits < 8:
        return (codes ^ (sign_bit | BF16.pattern(large))).bitcast(BF16) + -(large + sign_bit)
    # The mantissa has no room for the sign bit. In the exponent it doubles what is taken away.
    low_bits = (codes & (sign_bit - 1)) | BF16.pattern(large)
    return low_bits.bitcast(BF16) + ((codes & sign_bit) | BF16.pattern(-large)).bitcast(BF16)


def steps_from_top(codes: Value, format: IntFormat) -> Value:
    """Signed codes, moved to the top of their bytes, as float32 values. A step is then 2^(8 - bits)."""
    return (codes << (8 - format.bits)).bitcast(signed(8)).convert(S32).convert(F32)
