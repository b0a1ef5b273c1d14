"""Replace the decoding of blocks by its quickest form."""

import math
from collections.abc import Callable

from narrowcast._codecs import integers, short_lanes, subnormals
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import cast, to_float32
from narrowcast._codecs.tables import fits_bfloat16
from narrowcast._ir.control import rarely
from narrowcast._ir.types import BF16, F32, U8, U16
from narrowcast._ir.values import Value, concatenate, lookup_by_bytes, patterns
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, E8M0, FLOAT32, Format, IntFormat, TableFormat, has_nan, least_positive
from narrowcast._spec.schemes import is_symmetric


def lower_block_decode(value: Value, target: Target) -> Value | None:
    if value.operation != "block_decode":
        return None
    blocks, (codes,) = BlockScales.from_node(value)
    wide = value.attribute[2]

    def decode(codes: Value) -> Value:
        return _with_tiny_scales_apart(blocks, codes, wide, _products(blocks, codes, wide, target), target)

    if _block_tables_suit(blocks, codes, wide, target):
        return _by_block_tables(blocks, codes, decode, target)
    return decode(codes)


def _block_tables_suit(blocks: BlockScales, codes: Value, wide: Format, target: Target) -> bool:
    """Whether a block is much longer than a table of its values, and rounding those to 16 bits is the main cost."""
    bits, length = blocks.scheme.element.bits, codes.lanes // blocks.codes.lanes
    only_moves_exponents = wide == BFLOAT16 and blocks.scheme.scale == E8M0
    has_tables = not target.words and target.table_bits >= max(bits, 4) and codes.lanes >= 64
    return has_tables and wide.bits == 16 and length >= 2 << bits and not only_moves_exponents


def _by_block_tables(blocks: BlockScales, codes: Value, decode: Callable[[Value], Value], target: Target) -> Value:
    """Decode every code once for each block, and look the answers up. Some neighbouring blocks share a table."""
    entries, count = 1 << blocks.scheme.element.bits, blocks.codes.lanes
    answers = decode(patterns([*range(entries)] * count, U8))
    sharing = min(count, (1 << min(target.table_bits, 6)) // entries)
    length, found = codes.lanes // count, []
    starts = patterns([lane // length * entries for lane in range(sharing * length)], U8)
    for first in range(0, count, sharing):
        table = answers[first * entries : (first + sharing) * entries]
        found.append(lookup_by_bytes(table, codes[first * length : (first + sharing) * length] | starts))
    return concatenate(found)


def _may_overflow(blocks: BlockScales, wide: Format) -> Value:
    """Where a scale or an offset is NaN, or so large that a value might have to saturate."""
    element, limit = blocks.scheme.element, min(wide.max, FLOAT32.max)
    reach = max(-element.min, element.max)
    if (offsets := blocks.offsets) is not None:
        return _exceeds(blocks.values, limit / 2 / reach) | _exceeds(offsets, limit / 2)
    if (zero_points := blocks.zero_points) is not None:
        return _exceeds(blocks.values, limit / 3 / reach) | _exceeds(zero_points, 2 * reach)
    return _exceeds(blocks.values, limit / reach)


def _exceeds(values: Value, limit: float) -> Value:
    power_below_limit = math.ldexp(1, math.frexp(limit)[1] - 1)
    return (values.raw & 0x7FFFFFFF) > F32.pattern(min(power_below_limit, FLOAT32.max))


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
    """Whether a value is only its code times a scale, and the code is no table's."""
    return is_symmetric(blocks.scheme) and not isinstance(blocks.scheme.element, TableFormat)


def _products(blocks: BlockScales, codes: Value, wide: Format, target: Target) -> Value:
    """Saturation costs more than the product, so it is left to the rare steps that may need it."""
    careful = blocks.products(codes, wide)
    element, scale = blocks.scheme.element, blocks.values
    may_overflow = _may_overflow(blocks, wide)
    floats = blocks.unsaturated(codes)
    general = cast(floats, FLOAT32, wide)
    if wide != BFLOAT16 or not fits_bfloat16(element) or (target.words and not _is_plain_product(blocks)):
        return rarely(may_overflow, careful, general)

    short, scale_is_power = cast(codes, element, BFLOAT16), blocks.scheme.scale == E8M0
    scale_is_power &= _is_plain_product(blocks)
    if scale_is_power and ("multiply", BF16) in target.pairs and least_positive(element) >= 2.0**-22:
        # The float32 product is exact, so rounding it once in bfloat16 is the same.
        factors = cast(blocks.codes, E8M0, BFLOAT16).spread_over(codes)
        return rarely(may_overflow, careful, (short.bitcast(BF16) * factors.bitcast(BF16)).raw)
    if short_lanes.pairs_share(codes, blocks.codes) and not target.words:
        general = short_lanes.to_nearest(short, blocks.scaled)
        is_looked_up = element.bits <= min(target.table_bits, 7)
        if isinstance(element, IntFormat) and integers.adder_can_count(element) and not is_looked_up:
            general = short_lanes.integers_to_nearest(codes, element, blocks.scaled)
    if not scale_is_power:
        return rarely(may_overflow, careful, general)

    # A power of two changes only the exponent, so there is nothing to round unless a product is subnormal.
    is_unusual = may_overflow | (scale.raw < F32.pattern(2.0**-126 / least_positive(element)))
    if target.words:
        return rarely(is_unusual, careful, (floats.raw >> 16).convert(U16))
    usual = short_lanes.multiply_by_powers(short, blocks.codes, all_finite=not has_nan(element))
    # Every block of zeros has a tiny scale, so those do not go the careful way.
    return rarely(is_unusual, rarely(may_overflow, careful, general), usual)
