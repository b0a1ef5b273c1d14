"""Signed floats, narrow and wide.

`encode` and `widen` use integers alone and define the results. The other functions give the same bits in fewer steps,
where a target has float arithmetic and the format suits it.
"""

from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.rounding import Unrounded, round_magnitude, shift_rounding, stops_at_the_limit
from narrowcast._ir.types import F32, U8, U16, Type, unsigned
from narrowcast._ir.values import Value, patterns, select
from narrowcast._spec.formats import FloatFormat, has_infinity, has_nan, largest_code, top_exponent


def sign_bit(format: FloatFormat) -> int:
    return 1 << (format.bits - 1)


def nan_code(format: FloatFormat) -> int:
    """What NaN encodes as. A format without NaN takes +max, as NVIDIA's instructions do."""
    return sign_bit(format) if format.specials == "fnuz" else sign_bit(format) - 1


def is_nan(codes: Value, format: FloatFormat) -> Value:
    if format.specials == "fnuz":
        return codes.equals(sign_bit(format))
    first_nan = largest_code(format) + (2 if has_infinity(format) else 1)
    return (codes & (sign_bit(format) - 1)) > first_nan - 1


def is_nonfinite(codes: Value, format: FloatFormat) -> Value:
    if format.specials == "fnuz":
        return is_nan(codes, format)
    return (codes & (sign_bit(format) - 1)) > largest_code(format)


def equal(left: Value, right: Value, format: FloatFormat) -> Value:
    same = left.equals(right)
    if format.specials != "fnuz":
        same |= ((left | right) & (sign_bit(format) - 1)).equals(0)
    return same & ~is_nan(left, format) if has_nan(format) else same


def _rounded(source: Unrounded, format: FloatFormat, rounding: str, noise: Value | None) -> Value:
    return round_magnitude(source, format.mantissa_bits, 1 - format.bias, rounding, noise)


def overflows(source: Unrounded, format: FloatFormat, rounding: str, noise: Value | None) -> Value:
    return _rounded(source, format, rounding, noise) > largest_code(format)


def encode(source: Unrounded, format: FloatFormat, conversion: Conversion, noise: Value | None) -> Value:
    magnitude = limited(_rounded(source, format, conversion.rounding, noise), source, format, conversion)
    return signed(magnitude, source, format, conversion)


def limited(magnitude: Value, source: Unrounded, format: FloatFormat, conversion: Conversion) -> Value:
    """A rounded magnitude's code, no further than the overflow policy lets it go."""
    largest = largest_code(format)
    if conversion.overflow == "saturate":
        return magnitude.minimum(largest)
    stops = stops_at_the_limit(source, conversion.rounding)
    return magnitude.minimum(largest + 1 if stops is None else select(stops, largest, magnitude.like(largest + 1)))


def signed(magnitude: Value, source: Unrounded, format: FloatFormat, conversion: Conversion) -> Value:
    """Add the sign and the NaNs to a magnitude's code, in which one past the largest marks an overflow."""
    sign = ((source.bits >> (source.width - format.bits)) & sign_bit(format)).convert(magnitude.type)
    codes = magnitude | sign
    if format.specials == "fnuz":
        codes = select(magnitude > 0, codes, 0)
    if conversion.overflow == "nonfinite" and not has_infinity(format):
        codes = select(magnitude > largest_code(format), nan_code(format), codes)
    if not conversion.never_nan:
        codes = select(source.is_nan, nan_code(format), codes)
    return codes.convert(unsigned(format.bits))


def adder_can_round(work: FloatFormat, format: FloatFormat, overflow: str) -> bool:
    """Whether `work` holds every constant of `encode_by_adding`, and the code inside its mantissa."""
    spare_bits = work.mantissa_bits - format.mantissa_bits
    largest_sum = largest_code(format) + (1 if overflow == "nonfinite" else 0)
    return (
        spare_bits > 1
        and largest_sum >> work.mantissa_bits == 0
        and top_exponent(format) + 2 + spare_bits <= work.bias
        and format.bias + format.mantissa_bits <= work.bias
    )


def _leading_power(magnitude: Value, source: Unrounded, format: FloatFormat) -> Value:
    return (magnitude & source.infinity).maximum((source.bias + 1 - format.bias) << source.mantissa_bits)


def encode_by_adding(source: Unrounded, work: Type, format: FloatFormat, conversion: Conversion) -> Value:
    magnitude = magnitude_by_adding(source, work, format, conversion)
    # 16-bit lanes are worked on two to a word, and bytes go four to a word.
    return signed(magnitude.convert(U8) if source.width == 16 else magnitude, source, format, conversion)


def magnitude_by_adding(source: Unrounded, work: Type, format: FloatFormat, conversion: Conversion) -> Value:
    """Round to nearest even by adding a number so large that the float adder drops exactly the unwanted bits.

    That number takes its exponent from the value's own, but from no lower than the format's least normal, so normals
    and subnormals share the path. Its low bits hold the code's exponent field, so the sum's low bits are the code.

    For example, 5.3 as E4M3. It lies between 4 and 8, where E4M3's values are 0.5 apart:

        power    0x40800000    4, the leading power of two of 5.3
        large    0x4A800040    2^22, whose last bit is worth 0.5; and 0x40, the code of 4 less its 8 steps from zero
        total    0x4A80004B    the adder has rounded 5.3 to 11 steps of 0.5
        code           0x4B    which is 5.5
    """
    spare_bits = source.mantissa_bits - format.mantissa_bits
    least_field = source.bias + 1 - format.bias
    limit = work.pattern(format.max)
    if conversion.overflow == "nonfinite":
        limit = work.pattern(format.max + 2.0 ** (max(top_exponent(format), 1 - format.bias) - format.mantissa_bits))
    clamped = source.magnitude.minimum(limit)
    power = _leading_power(clamped, source, format)
    with_exponent_field = power.add_without_wrapping(power >> spare_bits)
    raise_and_rebias = (spare_bits << source.mantissa_bits) - (least_field << format.mantissa_bits)
    large = with_exponent_field.add_without_wrapping(raise_and_rebias)
    total = (clamped.bitcast(work) + large.bitcast(work)).raw
    kept_bits = format.bits - 1
    if conversion.overflow == "nonfinite" and format.specials == "fnuz":
        # Every magnitude is a number there, so the mark of an overflow takes one more bit.
        kept_bits += 1
    return total & ((1 << kept_bits) - 1)


def lines_suit(work: FloatFormat, format: FloatFormat, overflow: str) -> bool:
    """Whether `encode_by_lines` is right, and has so few lines that it beats `encode_by_adding`."""
    is_short = format.exponent_bits <= 2 and format.mantissa_bits >= 1
    return is_short and overflow == "saturate" and adder_can_round(work, format, overflow)


def encode_by_lines(source: Unrounded, work: Type, format: FloatFormat, conversion: Conversion) -> Value:
    """Round to nearest even with one multiply-add for each binade. A GPU has those to spare, unlike integer steps.

    Within a binade the code is a straight line in the magnitude. Each line is less steep than the last, so the right
    one is the lowest. For E2M1 the code of x is the least of 2x, x + 2, x/2 + 4 and 7, each rounded.
    """
    magnitude, large = source.magnitude.bitcast(work), 2.0**source.mantissa_bits
    least = source.bits.like(work.pattern(large) + largest_code(format))
    least_exponent = 1 - format.bias
    for binade in range(max(top_exponent(format) - least_exponent, 0) + 1):
        slope = magnitude.like(2.0 ** (format.mantissa_bits - least_exponent - binade))
        # The last bit of `large` is worth 1, so the sum is rounded to a whole code.
        start = magnitude.like(large + (binade << format.mantissa_bits))
        least = least.minimum(magnitude.multiply_add(slope, start).raw)
    codes = least & (sign_bit(format) - 1)
    return signed(codes.convert(U8), source, format, conversion)


def nearest_by_adding(source: Unrounded, format: FloatFormat) -> Value:
    """The value of what `encode_by_adding` gives a float32 that has no sign."""
    clamped = source.bits.minimum(F32.pattern(format.max))
    large = (_leading_power(clamped, source, format) + ((23 - format.mantissa_bits) << 23)).bitcast(F32)
    return (clamped.bitcast(F32) + large) - large


def shorten(source: Unrounded, conversion: Conversion) -> Value:
    """float32 to bfloat16, to nearest even. The exponents match, so overflow is a carry and the sign can stay."""
    rounded = shift_rounding(source.bits, source.bits.like(16), "nearest", source.negative)
    return (rounded if conversion.never_nan else select(source.is_nan, 0x7FFF, rounded)).convert(U16)


def saturate(source: Unrounded) -> Value:
    """Infinities as the largest finite values of their own format."""
    return select(source.magnitude.equals(source.infinity), source.bits - 1, source.bits)


def _in_wide_lanes(codes: Value, format: FloatFormat, wide: FloatFormat) -> tuple[Value, Value]:
    """The codes in the wide format's lanes, and their magnitudes."""
    codes = codes.convert(unsigned(wide.bits))
    return codes, codes & (sign_bit(format) - 1)


def with_sign(bits: Value, codes: Value, format: FloatFormat, wide: FloatFormat) -> Value:
    return bits | (codes & sign_bit(format)) << (wide.bits - format.bits)


def with_specials(bits: Value, codes: Value, format: FloatFormat, wide: FloatFormat) -> Value:
    """Fill the exponent field of infinities and NaNs. The mantissa, which is in place, tells them apart."""
    infinity = largest_code(wide) + 1
    if format.specials == "fnuz":
        return select(is_nan(codes, format), infinity | 1 << (wide.mantissa_bits - 1), bits)
    if format.specials == "finite":
        return bits
    return select((codes & (sign_bit(format) - 1)) > largest_code(format), bits | infinity, bits)


def widen(codes: Value, format: FloatFormat, wide: FloatFormat) -> Value:
    """Exact, where every nonzero value is a normal number of `wide`."""
    codes, magnitude = _in_wide_lanes(codes, format, wide)
    shift = magnitude.leading_zeros().saturating_subtract(wide.bits - 1 - format.mantissa_bits)
    aligned = magnitude << (shift + (wide.mantissa_bits - format.mantissa_bits))
    bits = select(magnitude > 0, aligned + (((wide.bias - format.bias) - shift) << wide.mantissa_bits), 0)
    return with_specials(with_sign(bits, codes, format, wide), codes, format, wide)


def widen_by_subtracting(codes: Value, format: FloatFormat, wide: FloatFormat, work: Type) -> Value:
    """As `widen`. A subnormal is read with a leading one, which a subtraction then takes away.

    No float subnormal goes in or comes out: some processors take a hundred cycles over each.
    """
    codes, magnitude = _in_wide_lanes(codes, format, wide)
    aligned = magnitude << (wide.mantissa_bits - format.mantissa_bits)
    normal = aligned + ((wide.bias - format.bias) << wide.mantissa_bits)
    subnormal = (normal + (1 << wide.mantissa_bits)).bitcast(work) - 2.0 ** (1 - format.bias)
    bits = select(magnitude < 1 << format.mantissa_bits, subnormal.raw, normal)
    return with_specials(with_sign(bits, codes, format, wide), codes, format, wide)


def multiplier_can_widen(format: FloatFormat, wide: FloatFormat) -> bool:
    fits = largest_code(format) >> format.mantissa_bits <= 2 * wide.bias and format.exponent_bits <= wide.exponent_bits
    return fits and 0 <= format.bias <= wide.bias and format.max <= wide.max


def move_fields(codes: Value, format: FloatFormat, wide: FloatFormat) -> Value:
    """Each finite code's fields in the places of `wide`'s, which makes its least normal value that of `wide`."""
    codes, magnitude = _in_wide_lanes(codes, format, wide)
    return with_sign(magnitude << (wide.mantissa_bits - format.mantissa_bits), codes, format, wide)


def move_fields_from_top(lanes: Value, format: FloatFormat, wide: FloatFormat) -> Value:
    """As `move_fields`, for codes in the top bits of their lanes. The bits below them may be anything."""
    moved = lanes.bitcast(Type("s", wide.bits)) >> (wide.exponent_bits - format.exponent_bits)
    return moved.raw & move_fields(lanes.like((1 << format.bits) - 1), format, wide)


def move_fields_of_nibbles(words: Value, format: FloatFormat, wide: FloatFormat) -> list[Value]:
    """As `move_fields`, for each nibble in turn of the words' 16-bit halves. The two codes of a byte share the work."""
    mask = move_fields(patterns([15, 15], U8), format, wide).bitcast(words.type)
    distance, moved = wide.mantissa_bits - format.mantissa_bits - 4, []
    for magnitudes, signs in ((words << distance, words << 8), (words >> (8 - distance), words)):
        # The high nibble's fields are in place, and the low one's are four bits short.
        both = magnitudes ^ ((magnitudes ^ signs) & 0x88008800)
        moved += [(both << 4) & mask, both & mask]
    return moved


def keeps_specials(format: FloatFormat, wide: FloatFormat) -> bool:
    """Whether moving the fields also gives the right infinities and NaNs."""
    return not has_nan(format) or (has_infinity(format) and wide.exponent_bits == format.exponent_bits)


def widen_by_multiplying(codes: Value, format: FloatFormat, wide: FloatFormat, work: Type) -> Value:
    """Move the fields into place, then correct the bias with one product, which also normalises subnormals."""
    moved, codes = move_fields(codes, format, wide), codes.convert(unsigned(wide.bits))
    if wide.bias == format.bias and wide.exponent_bits == format.exponent_bits and has_infinity(format):
        return moved
    return (with_specials(moved, codes, format, wide).bitcast(work) * 2.0 ** (wide.bias - format.bias)).raw
