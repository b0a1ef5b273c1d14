"""IEEE 754 arithmetic in integer operations, for targets whose own floats promise too little.

The functions take and return the bits of float32 values.
"""

from narrowcast._codecs.rounding import shift_rounding
from narrowcast._ir.types import S32, U32, U64, unsigned
from narrowcast._ir.values import Value, select
from narrowcast._spec.formats import FloatFormat

_SIGN, _MAGNITUDE, _INFINITY, _NAN = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000


def _split(magnitude: Value) -> tuple[Value, Value]:
    """The exponent field and the significand, with a subnormal's field read as 1."""
    field = (magnitude >> 23).maximum(1)
    return field.bitcast(S32), magnitude - ((field - 1) << 23)


def _normalised(magnitude: Value) -> tuple[Value, Value]:
    field, significand = _split(magnitude)
    shift = significand.leading_zeros() - 8
    return field - shift.bitcast(S32), significand << shift


def _assemble(field: Value, significand: Value) -> Value:
    """The magnitude nearest significand x 2^(field - 127 - 29). The significand is under 2^30."""
    shift = significand.leading_zeros() - 2
    field = field - shift.bitcast(S32)
    rounded = shift_rounding(significand << shift, (7 - field.minimum(1)).raw, "nearest", field < 0)
    return select(significand > 0, (((field.clamp(1, 255) - 1).raw << 23) + rounded).minimum(_INFINITY), 0)


def add(left: Value, right: Value) -> Value:
    swap = (left & _MAGNITUDE) < (right & _MAGNITUDE)
    large, small = select(swap, right, left), select(swap, left, right)
    (field, upper), (small_field, lower) = _split(large & _MAGNITUDE), _split(small & _MAGNITUDE)
    gap = (field - small_field).raw.minimum(31)
    aligned = (lower << 5) >> gap
    aligned |= ((lower << 5) - (aligned << gap)).minimum(1)
    opposed = (left ^ right) > _MAGNITUDE
    magnitude = _assemble(field + 1, select(opposed, (upper << 5) - aligned, (upper << 5) + aligned))
    total = select(opposed & magnitude.equals(0), 0, magnitude | large & _SIGN)
    special = select(opposed & (small & _MAGNITUDE).equals(_INFINITY), _NAN, large)
    return select((large & _MAGNITUDE) < _INFINITY, total, special)


def subtract(left: Value, right: Value) -> Value:
    return add(left, right ^ _SIGN)


def multiply(left: Value, right: Value) -> Value:
    first, second = left & _MAGNITUDE, right & _MAGNITUDE
    (first_field, a), (second_field, b) = _normalised(first), _normalised(second)
    low = (a & 0xFFF) * (b & 0xFFF)
    middle = (a >> 12) * (b & 0xFFF) + (a & 0xFFF) * (b >> 12) + (low >> 12)
    top = ((a >> 12) * (b >> 12) << 6) + (middle >> 6)
    product = _assemble(first_field + second_field - 126, top | ((middle & 0x3F) | (low & 0xFFF)).minimum(1))
    largest = first.maximum(second)
    special = select(first.minimum(second) > 0, largest, _NAN)
    return select(largest < _INFINITY, product, special) | (left ^ right) & _SIGN


def divide(left: Value, right: Value) -> Value:
    first, second = left & _MAGNITUDE, right & _MAGNITUDE
    (first_field, remainder), (second_field, divisor) = _normalised(first), _normalised(second)
    divisor = divisor.maximum(1)
    digits = remainder.like(0)
    for _ in range(4):
        digit = (remainder << 7) // divisor
        digits, remainder = (digits << 7) + digit, (remainder << 7) - digit * divisor
    quotient = _assemble(first_field - second_field + 128, digits | remainder.minimum(1))
    quotient = select(first.equals(_INFINITY) | second.equals(0), _INFINITY, select(second < _INFINITY, quotient, 0))
    invalid = (first.maximum(second) > _INFINITY) | first.equals(second) & (first.equals(0) | first.equals(_INFINITY))
    return select(invalid, _NAN, quotient) | (left ^ right) & _SIGN


def square_root(bits: Value) -> Value:
    magnitude = bits & _MAGNITUDE
    field, significand = _normalised(magnitude)
    # With the exponent made even, the radicand has 25 or 26 bits. Each round takes its top two, and finds one bit.
    radicand = significand << (2 - (field & 1).raw)
    root = remainder = bits.like(0)
    for _ in range(26):
        remainder, radicand = remainder << 2 | radicand >> 24, radicand << 2 & 0x3FFFFFF
        trial = root << 2 | 1
        is_short = remainder < trial
        root, remainder = root << 1 | select(is_short, 0, root.like(1)), select(is_short, remainder, remainder - trial)
    rounded = _assemble((field + 127) >> 1, root << 4 | remainder.minimum(1))
    special = select(magnitude.equals(0) | bits.equals(_INFINITY), bits, _NAN)
    return select(bits - 1 < _INFINITY - 1, rounded, special)


def _rank(bits: Value) -> Value:
    """Signed integers in the order of the values, with the two zeros equal."""
    magnitude = (bits & _MAGNITUDE).bitcast(S32)
    return select(bits > _MAGNITUDE, -magnitude, magnitude)


def _neither_nan(left: Value, right: Value) -> Value:
    return (left & _MAGNITUDE).maximum(right & _MAGNITUDE) < _INFINITY + 1


def less(left: Value, right: Value) -> Value:
    return (_rank(left) < _rank(right)) & _neither_nan(left, right)


def equal(left: Value, right: Value) -> Value:
    return _rank(left).equals(_rank(right)) & _neither_nan(left, right)


def from_integer(integers: Value, format: FloatFormat) -> Value:
    """The bits of the nearest float32 or float64."""
    negative = integers < 0
    magnitude = select(negative, -integers.convert(U64), integers.convert(U64))
    zeros = magnitude.leading_zeros().minimum(63)
    top = magnitude << zeros
    rounded = shift_rounding(top >> 1 | top & 1, top.like(62 - format.mantissa_bits), "nearest", negative)
    bits = select(magnitude > 0, (((format.bias + 62) - zeros) << format.mantissa_bits) + rounded, 0)
    return (bits | negative.convert(U32).convert(U64) << (format.bits - 1)).convert(unsigned(format.bits))
