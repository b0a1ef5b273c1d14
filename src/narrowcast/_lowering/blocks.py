"""Replace the encoding and decoding of blocks by their quickest forms. Most of them keep bfloat16 in 16-bit lanes."""

import math
from functools import partial

from narrowcast._codecs import division, errors, exponents, short_lanes, subnormals, thresholds
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import Conversion, cast, to_float32
from narrowcast._ir.control import rarely
from narrowcast._ir.types import BF16, F32, U16
from narrowcast._ir.values import Value, select
from narrowcast._lowering.casts import encodes_in_short_lanes, rounds_in_short_lanes
from narrowcast._lowering.scaled_casts import divide_tiny
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, E2M1, E8M0, FLOAT16, FLOAT32, Format, has_nan, least_positive


def lower_blocks(value: Value, target: Target) -> Value | None:
    if value.operation == "block_encode":
        blocks, (values, amax, *noise) = BlockScales.from_node(value)
        source, rounding = value.attribute[2:]
        return _codes(blocks, values, source, amax, rounding, noise[0] if noise else None, target)
    if value.operation == "block_decode":
        blocks, (codes,) = BlockScales.from_node(value)
        wide = value.attribute[2]
        return _with_tiny_scales_apart(blocks, codes, wide, _products(blocks, codes, wide, target), target)
    if value.operation == "run_errors":
        blocks, (values, amax) = BlockScales.from_node(value)
        return _run_errors(blocks, values, value.attribute[2], amax, target)
    return None


def _run_errors(blocks: BlockScales, values: Value, source: Format, amax: Value, target: Target) -> Value:
    """One test chooses the division for all the columns."""
    errors_by = partial(errors.run_errors, blocks, values, source, amax)
    if blocks.scheme.scale == E8M0:
        return errors_by(lambda column: blocks.quotients(column, FLOAT32, amax, "nearest"))
    divisors = blocks.divisors(amax)
    exact = errors_by(lambda column: column / divisors.spread_over(column))
    if not (target.multiply_add and division.shortcut_suits(blocks.scheme.element, "nearest")):
        return exact
    quick = errors_by(lambda column: division.divide_by_shortcut(column, divisors))
    return rarely(division.outside_shortcut(amax, divisors), exact, quick)


def _codes(
    blocks: BlockScales, values: Value, source: Format, amax: Value, rounding: str, noise: Value | None, target: Target
) -> Value:
    element = blocks.scheme.element
    quotients = _quotients(blocks, values, source, amax, rounding, target)
    general = cast(quotients, FLOAT32, element, rounding, noise=noise, never_nan=True)
    if source != BFLOAT16:
        return general
    if noise is not None:
        is_exact = blocks.scheme.scale == E8M0 and least_positive(element) > 2.0**-22 and element.max < 2.0**100
        if not (is_exact and rounds_in_short_lanes(BFLOAT16, element, target)):
            return general
        is_tiny, short = _over_powers(blocks, values, amax)
        return rarely(is_tiny, general, cast(short, BFLOAT16, element, rounding, noise=noise, never_nan=True))
    if (quick := _short_quotients(blocks, values, amax, rounding, target)) is not None:
        general = cast(quick, BFLOAT16, element, rounding, never_nan=True)
    if (element, rounding) == (E2M1, "nearest") and _thresholds_pay(blocks, values, target):
        divisors = blocks.divisors(amax)
        return rarely(thresholds.outside_range(divisors), general, thresholds.encode(values, divisors))
    return general


def _thresholds_pay(blocks: BlockScales, values: Value, target: Target) -> bool:
    is_long = values.lanes >= 16 * blocks.codes.lanes
    return is_long and blocks.scheme.scale != E8M0 and target.multiply_add and not target.words


def _over_powers(blocks: BlockScales, values: Value, amax: Value) -> tuple[Value, Value]:
    """Which blocks' E8M0 scales are too small for `divide_by_powers`, and its quotients."""
    # A block of zeros has the least scale. Dividing it by 1 keeps it on the quick path.
    scale_codes = select(amax > 0, blocks.codes, BFLOAT16.bias)
    return scale_codes < short_lanes.LEAST_DIVIDING_EXPONENT, short_lanes.divide_by_powers(values, scale_codes)


def _quotients(blocks: BlockScales, values: Value, source: Format, amax: Value, rounding: str, target: Target) -> Value:
    """Other scales than powers of two make a `scaled_divide`, which sees to subnormals itself."""
    is_at_risk = target.slow_subnormals and blocks.scheme.scale == E8M0 and source != FLOAT16
    if not (is_at_risk and division.shortcut_suits(blocks.scheme.element, rounding)):
        return blocks.quotients(values, source, amax, rounding)
    dividends, divisors = to_float32(values, source), blocks.divisors(amax)
    usual = blocks.quotients(subnormals.flushed(dividends), FLOAT32, amax, rounding)
    return rarely(divisors.raw < F32.pattern(2.0**-50), divide_tiny(dividends, divisors, amax), usual)


def _pairs_share_scales(blocks: BlockScales, values: Value) -> bool:
    """`short_lanes` works on the even lanes and then on the odd ones, which must have the same scales."""
    return values.lanes > blocks.codes.lanes


def _short_quotients(blocks: BlockScales, values: Value, amax: Value, rounding: str, target: Target) -> Value | None:
    """bfloat16 values over their scales, as bfloat16 values that encode the same. None if that is no quicker."""
    element = blocks.scheme.element
    # A power of two divides a bfloat16 exactly, unless the quotient is tiny.
    is_exact = blocks.scheme.scale == E8M0 and division.shortcut_suits(element, rounding) and element.max < 2.0**100
    if is_exact and ("multiply", BF16) in target.pairs:
        inverses = cast(exponents.LARGEST - blocks.codes, E8M0, BFLOAT16).spread_over(values)
        return values.bitcast(BF16) * inverses.bitcast(BF16)
    is_quicker = encodes_in_short_lanes(Conversion(BFLOAT16, element, rounding, "saturate"), target)
    if not (is_quicker and _pairs_share_scales(blocks, values) and short_lanes.odd_suits(element, rounding)):
        return None
    general = short_lanes.to_odd(values, lambda floats: blocks.quotients(floats, FLOAT32, amax, rounding))
    if not is_exact:
        return general
    if target.slow_subnormals:
        general = short_lanes.to_odd(values, lambda floats: divide_tiny(floats, blocks.divisors(amax), amax))
    is_tiny, quick = _over_powers(blocks, values, amax)
    return rarely(is_tiny, general, quick)


def _may_overflow(blocks: BlockScales, wide: Format) -> Value:
    """Where a scale is NaN, or so large that a product might have to saturate."""
    limit = min(wide.max, FLOAT32.max) / -blocks.scheme.element.min
    power_below_limit = math.ldexp(1, math.frexp(limit)[1] - 1)
    return (blocks.values.raw & 0x7FFFFFFF) > F32.pattern(min(power_below_limit, FLOAT32.max))


def _with_tiny_scales_apart(blocks: BlockScales, codes: Value, wide: Format, usual: Value, target: Target) -> Value:
    """The `usual` products, but by another way where some may be subnormal and that would be slow."""
    scheme, element = blocks.scheme, blocks.scheme.element
    least_safe = 2.0**-126 / min(least_positive(element), 1)
    may_be_tiny = scheme.two_level or least_positive(scheme.scale) < least_safe
    suits = _is_plain_product(blocks) and least_positive(element) >= 2.0**-50 and 1 <= element.max < 2.0**50
    if not (target.slow_subnormals and may_be_tiny and suits):
        return usual
    magnitudes = blocks.values.raw & 0x7FFFFFFF
    is_large = magnitudes > F32.pattern(min(subnormals.LARGEST_LIFTABLE, wide.max) / (4 * element.max))
    small = cast(subnormals.small_products(to_float32(codes, element), blocks.values), FLOAT32, wide)
    return rarely((magnitudes < F32.pattern(least_safe)).any() & ~is_large.any(), small, usual)


def _is_plain_product(blocks: BlockScales) -> bool:
    """Whether a value is only its code times a scale."""
    return blocks.parts.keys() <= {"scales", "tensor_scale"}


def _products(blocks: BlockScales, codes: Value, wide: Format, target: Target) -> Value:
    """Saturation costs more than the product, so it is left to the rare steps that may need it."""
    careful = blocks.products(codes, wide)
    if not _is_plain_product(blocks):
        return careful
    element, scale = blocks.scheme.element, blocks.values
    may_overflow = _may_overflow(blocks, wide)
    floats = to_float32(codes, element) * scale.spread_over(codes)
    general = cast(floats, FLOAT32, wide)
    if wide != BFLOAT16:
        return rarely(may_overflow, careful, general)

    short, scale_is_power = cast(codes, element, BFLOAT16), blocks.scheme.scale == E8M0
    if scale_is_power and ("multiply", BF16) in target.pairs and least_positive(element) >= 2.0**-22:
        # The float32 product is exact, so rounding it once in bfloat16 is the same.
        factors = cast(blocks.codes, E8M0, BFLOAT16).spread_over(codes)
        return rarely(may_overflow, careful, (short.bitcast(BF16) * factors.bitcast(BF16)).raw)
    if _pairs_share_scales(blocks, codes) and not target.words:
        general = short_lanes.to_nearest(short, lambda half: half * scale.spread_over(half))
    if not scale_is_power:
        return rarely(may_overflow, careful, general)

    # A power of two changes only the exponent, so there is nothing to round unless a product is subnormal.
    is_unusual = may_overflow | (scale.raw < F32.pattern(2.0**-126 / least_positive(element)))
    if target.words:
        return rarely(is_unusual, careful, (floats.raw >> 16).convert(U16))
    usual = short_lanes.multiply_by_powers(short, blocks.codes, all_finite=not has_nan(element))
    # Every block of zeros has a tiny scale, so those do not go the careful way.
    return rarely(is_unusual, rarely(may_overflow, careful, general), usual)
