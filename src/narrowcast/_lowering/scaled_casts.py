"""Replace scaled casts and scaled divisions by their quickest forms."""

from narrowcast._codecs import division, short_lanes, subnormals
from narrowcast._codecs.conversion import cast
from narrowcast._codecs.scaled_casts import ScaledCast
from narrowcast._ir.control import rarely
from narrowcast._ir.values import Value, tabulate
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, FLOAT32, Format, is_narrow


def uses_table(scaled: ScaledCast, target: Target) -> bool:
    """Whether to convert each possible code once, and look the answers up."""
    result = scaled.back_to or scaled.format
    if scaled.source.bits > target.table_bits or result.bits > 16 or scaled.rounding == "stochastic":
        return False
    # A plain decode has quicker forms, which `casts.py` knows.
    return scaled.is_scaled or is_narrow(scaled.format)


def lower_scaled_cast(value: Value, target: Target) -> Value | None:
    if value.operation != "scaled_cast":
        return None
    scaled, codes, noise = ScaledCast.from_node(value)

    def answers(every_code: Value) -> Value:
        return scaled.rounded(*scaled.unrounded(every_code, divide_exactly=True), None)

    if uses_table(scaled, target):
        return tabulate(answers, codes, scaled.source.bits)
    return scaled.rounded(*_unrounded(scaled, codes, target), noise)


def _unrounded(scaled: ScaledCast, codes: Value, target: Target) -> tuple[Value, Format]:
    """The scaled values. In vectors, bfloat16 values that round the same take half the registers."""
    fits_bfloat16 = scaled.source == BFLOAT16 or is_narrow(scaled.source)
    if target.words or not scaled.is_scaled or not fits_bfloat16:
        return scaled.unrounded(codes)

    def scale(floats: Value) -> Value:
        return scaled._replace(source=FLOAT32).unrounded(floats)[0]

    short = cast(codes, scaled.source, BFLOAT16)
    if short_lanes.odd_suits(scaled.format, scaled.rounding):
        return short_lanes.to_odd(short, scale), BFLOAT16
    is_plain_bfloat16 = (scaled.format, scaled.rounding, scaled.overflow) == (BFLOAT16, "nearest", "nonfinite")
    if is_plain_bfloat16 and scaled.divisor is None:
        return short_lanes.to_nearest(short, scale), BFLOAT16
    return scaled.unrounded(codes)


def lower_scaled_divide(value: Value, target: Target) -> Value | None:
    if value.operation != "scaled_divide":
        return None
    dividends, divisors, largest = value.operands
    exact = dividends / divisors.spread_over(dividends)
    if not (target.multiply_add and division.shortcut_suits(*value.attribute)):
        return exact
    careful = exact
    if target.slow_subnormals:
        # What is flushed would encode as zero, since the shortcut's divisors are 2^-50 at least.
        careful, dividends = divide_tiny(dividends, divisors, largest), subnormals.flushed(dividends)
    return rarely(
        division.outside_shortcut(largest, divisors), careful, division.divide_by_shortcut(dividends, divisors)
    )


def divide_tiny(dividends: Value, divisors: Value, largest: Value) -> Value:
    """As `scaled_divide`, for a format that the shortcut suits. It is quick where either side is subnormal."""
    exact = dividends / divisors.spread_over(dividends)
    quick = division.divide_by_shortcut(subnormals.lifted(dividends), subnormals.lifted(divisors))
    return rarely(division.outside_lifted_shortcut(largest, divisors), exact, quick)
