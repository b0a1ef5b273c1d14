"""Each kind of format's own codec, behind one set of functions."""

from narrowcast._codecs import exponents, floats, integers
from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir.values import Value
from narrowcast._spec.formats import FLOAT32, FloatFormat, Format, IntFormat


def encode(source: Unrounded, conversion: Conversion, noise: Value | None) -> Value:
    """Codes from float32 or float64."""
    if isinstance(conversion.result, FloatFormat):
        return floats.encode(source, conversion.result, conversion, noise)
    if isinstance(conversion.result, IntFormat):
        return integers.encode(source, conversion.result, conversion, noise)
    return exponents.encode(source, conversion, noise)


def out_of_range(source: Unrounded, format: Format, rounding: str, noise: Value | None) -> Value:
    """Where a float32 or float64 value is NaN, or overflows the format."""
    if format.bits >= source.width:
        return source.magnitude > source.infinity - 1
    if isinstance(format, FloatFormat):
        return floats.overflows(source, format, rounding, noise) | source.is_nan
    if isinstance(format, IntFormat):
        return integers.overflows(source, format, rounding, noise) | source.is_nan
    return exponents.overflows(source, rounding, noise) | source.is_nan


def widen(codes: Value, format: Format) -> Value:
    """The bits of the float32 values of a narrow format, or of float16."""
    if isinstance(format, FloatFormat):
        return floats.widen(codes, format, FLOAT32)
    return integers.widen(codes, format) if isinstance(format, IntFormat) else exponents.widen(codes)


def equal(left: Value, right: Value, format: Format) -> Value:
    if isinstance(format, FloatFormat):
        return floats.equal(left, right, format)
    return left.equals(right) if isinstance(format, IntFormat) else left.equals(right) & ~left.equals(exponents.NAN)
