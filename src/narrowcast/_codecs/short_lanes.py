"""16-bit floats in 16-bit integer lanes, for processors whose float arithmetic would take lanes twice as wide.

These give the same bits as `floats.encode`, `floats.widen` and float32 products do.
"""

from collections.abc import Callable

from narrowcast._codecs import floats, integers
from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.rounding import Unrounded, shift_rounding
from narrowcast._ir.types import BF16, F32, U16, U32
from narrowcast._ir.values import Value, select, tabulate
from narrowcast._spec.formats import BFLOAT16, FLOAT32, FloatFormat, Format, IntFormat, least_positive

_BINADE = 1 << BFLOAT16.mantissa_bits
_SIGN = 0x8000
LEAST_DIVIDING_EXPONENT = 40
"""From this E8M0 code up, zeros and subnormals stay under 2^-38 in `divide_by_powers`."""


def doubling_suits(conversion: Conversion) -> bool:
    source, format, rounding = conversion[:3]
    narrow = isinstance(format, FloatFormat) and format.bits <= 8
    return source == BFLOAT16 and narrow and rounding != "stochastic" and least_positive(format) >= 2.0**-125


def encode_by_doubling(source: Unrounded, format: FloatFormat, conversion: Conversion) -> Value:
    """Count the magnitude in 256ths of a code, then round that.

    The count is linear in the input's bits within each binade. It gains 1 a bit below the format's least value, and
    the slope doubles at each binade from there to the least normal, so no lane needs a shift of its own.

    For example, 2.75 as E2M1, whose codes 1 to 5 stand for 0.5, 1, 1.5, 2 and 3:

        bits              0x4030
        less 0x3E00          560    a binade is 128, and 0.5 counts 256
        past 256, doubled    864    now 1 counts 512
        past 512, doubled   1216    now 2 counts 1024, and 3 counts 1280
        over 256            4.75    which rounds to code 5
    """
    saturates = conversion.overflow == "saturate"
    clamped = source.magnitude.minimum(BF16.pattern(format.max) + (0 if saturates else _BINADE))
    count = clamped.saturating_subtract(BF16.pattern(least_positive(format)) - 2 * _BINADE)
    for binade in range(format.mantissa_bits + 1):
        count += count.saturating_subtract(256 << binade)
    if conversion.rounding in ("up", "down"):
        count = count.maximum(clamped.minimum(1))
    magnitude = shift_rounding(count, count.like(8), conversion.rounding, source.negative)
    if not saturates:
        magnitude = floats.limited(magnitude, source, format, conversion)
    return floats.signed(magnitude, source, format, conversion)


def offsets_suit(format: FloatFormat, wide: FloatFormat) -> bool:
    """Whether the table has 16 entries at most, and every nonzero value is a normal number of `wide`."""
    return format.mantissa_bits <= 3 and least_positive(format) >= 2.0 ** (1 - wide.bias) and format.max <= wide.max


def widen_with_offsets(codes: Value, format: FloatFormat, wide: FloatFormat) -> Value:
    """Move the fields into place and add an offset: the same for all normals, and one of its own for each subnormal."""
    least_normal, shift = 1 << format.mantissa_bits, wide.mantissa_bits - format.mantissa_bits

    def offset(magnitude: Value) -> Value:
        return floats.widen(magnitude, format, wide) - (magnitude.convert(U16) << shift)

    mask = floats.sign_bit(format) - 1
    offsets = tabulate(offset, (codes & mask).minimum(least_normal), 4)
    codes = codes.convert(U16)
    bits = floats.with_sign(((codes & mask) << shift) + offsets, codes, format, wide)
    return floats.with_specials(bits, codes, format, wide)


def divide_by_powers(bits: Value, exponents: Value) -> Value:
    """Each group of finite bfloat16 values over its E8M0 code. A quotient under 2^-38 is only known to be so."""
    fields = (exponents.convert(U16) * _BINADE).spread_over(bits)
    magnitude = ((bits & ~_SIGN) + BFLOAT16.bias * _BINADE).saturating_subtract(fields)
    return magnitude | (bits & _SIGN)


def multiply_by_powers(bits: Value, exponents: Value, all_finite: bool) -> Value:
    """Each group of bfloat16 values times its E8M0 code. No value may be or become subnormal, or overflow."""
    steps = ((exponents.convert(U16) - BFLOAT16.bias) * _BINADE).spread_over(bits)
    magnitude = bits & ~_SIGN
    # Zero, infinity and NaN stay as they are. Taking 1 from zero wraps, so one comparison finds all three.
    changes = magnitude > 0 if all_finite else magnitude - 1 < BF16.pattern(BFLOAT16.max)
    return select(changes, bits + steps, bits)


def pairs_share(bits: Value, scales: Value) -> bool:
    """`to_nearest` and `to_odd` work on the even lanes and then on the odd ones, which must have the same scales."""
    return bits.lanes > scales.lanes


def _even_and_odd(bits: Value, function: Callable[[Value], Value]) -> list[Value]:
    """The bits of a float32 function of the even bfloat16 lanes, and of the odd ones.

    They widen where they lie, so nothing crosses a register.
    """
    pairs = bits.bitcast(U32)
    return [function(part.bitcast(F32)).raw for part in (pairs << 16, pairs & 0xFFFF0000)]


def adder_beats_doubling(format: FloatFormat, rounding: str) -> bool:
    """For values that are float32 already. Doubling takes two steps for each bit of the mantissa."""
    return format.mantissa_bits >= 3 and rounding == "nearest" and floats.adder_can_round(FLOAT32, format, "saturate")


def encode_each_half(bits: Value, function: Callable[[Value], Value], format: FloatFormat) -> Value:
    """The nearest codes to the function's results, which are never NaN, and have the signs of its values."""
    conversion = Conversion(FLOAT32, format, "nearest", "saturate", never_nan=True)
    even, odd = (
        floats.magnitude_by_adding(Unrounded.of(half, FLOAT32), F32, format, conversion)
        for half in _even_and_odd(bits, function)
    )
    return floats.signed((even | odd << 16).bitcast(U16), Unrounded.of(bits, BFLOAT16), format, conversion)


def _high_and_low(even: Value, odd: Value) -> tuple[Value, Value]:
    """The halves of float32 bits, with the even and the odd lanes back in their places."""
    high = (even >> 16) | (odd & 0xFFFF0000)
    low = (even & 0xFFFF) | (odd << 16)
    return high.bitcast(U16), low.bitcast(U16)


def _nearest(even: Value, odd: Value) -> Value:
    high, low = _high_and_low(even, odd)
    # A low half of 0x8000 is a tie, and an odd high half tips it over.
    rounds_up = (low | (high & 1)) > 0x8000
    return select(rounds_up, high + 1, high)


def to_nearest(bits: Value, function: Callable[[Value], Value]) -> Value:
    """The function's results as bfloat16. No NaN that goes into it may have a bit set in its low half."""
    return _nearest(*_even_and_odd(bits, function))


def integers_to_nearest(codes: Value, format: IntFormat, function: Callable[[Value], Value]) -> Value:
    """The same for the codes of integers, which widen to float32 more quickly than to bfloat16."""
    pairs = codes.convert(U16).bitcast(U32)
    halves = (integers.widen_by_subtracting(half, format) for half in (pairs & 0xFFFF, pairs >> 16))
    return _nearest(*(function(half.bitcast(F32)).raw for half in halves))


def odd_suits(format: Format, rounding: str) -> bool:
    """Whether `to_odd` keeps enough bits for a format, and `encode_by_doubling` takes it from there."""
    suits = doubling_suits(Conversion(BFLOAT16, format, rounding, "saturate"))
    return suits and isinstance(format, FloatFormat) and format.mantissa_bits <= BFLOAT16.mantissa_bits - 2


def to_odd(bits: Value, function: Callable[[Value], Value]) -> Value:
    """The function's results cut to bfloat16, with the last bit set if any was lost. They round as the whole do."""
    high, low = _high_and_low(*_even_and_odd(bits, function))
    return high | low.minimum(1)
