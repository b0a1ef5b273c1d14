"""The operands of a tensor core's product, as one thread holds them: pairs of bfloat16 values.

A sum may take its terms in any order. So two codes make a pair if they lie alike in the two halves of a word, where
one shift and mask serves both, and x is put in the same order.

What bfloat16 cannot hold closely enough becomes two *terms*: its nearest bfloat16, and the nearest to the rest.
"""

from collections.abc import Mapping

from narrowcast._codecs import factors, floats, integers, packing
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import cast, to_float32
from narrowcast._ir.types import BF16, BOOL, U32
from narrowcast._ir.values import Value, constant, interleave, shuffle
from narrowcast._kernels.linear.product import Product
from narrowcast._kernels.linear.results import scales_each_sum
from narrowcast._spec.formats import BFLOAT16, FLOAT32, FloatFormat, Format, IntFormat, TableFormat
from narrowcast._spec.schemes import FittedScheme, Scheme, is_symmetric

_HEADROOM = 2.0**-16
"""Moved fields need a factor of 2^126 to become counts of units. With this much less, the factor can hold the scale."""


def group_length(element: Format) -> int:
    """How many neighbouring columns are reordered among themselves."""
    return max(8, 2 * packing.distance_in_pair(element.bits))


def x_term_count(product: Product) -> int:
    return 1 if product.x == BFLOAT16 else 2


def weight_term_count(product: Product) -> int:
    scheme = product.scheme
    fits = scales_each_sum(product) or _significant_bits(scheme.element) + _significant_bits(scheme.scale) <= 8
    return 1 if fits and not isinstance(scheme, FittedScheme) else x_term_count(product)


def _goes_through_float32(scheme: Scheme) -> bool:
    """Whether each weight is worked out as `dequantize` does it, because it is no short code times a factor."""
    return not is_symmetric(scheme) or isinstance(scheme.element, TableFormat)


def _significant_bits(format: Format) -> int:
    """How many it can add to a product."""
    if isinstance(format, FloatFormat):
        return format.mantissa_bits + 1
    return format.bits - 1 if isinstance(format, IntFormat) else 0


def weight_gain(product: Product) -> float:
    """How many times too large `weight_terms` are."""
    is_moved = isinstance(product.scheme.element, FloatFormat) and not _goes_through_float32(product.scheme)
    return _HEADROOM if is_moved else 1


def _split(values: Value, count: int) -> list[Value]:
    """Float32 values as one or two terms."""
    nearest = cast(values, FLOAT32, BFLOAT16)
    rest = cast(values - to_float32(nearest, BFLOAT16), FLOAT32, BFLOAT16)
    return [term.bitcast(BF16) for term in (nearest, rest)[:count]]


def x_terms(product: Product, codes: Value) -> list[Value]:
    codes = shuffle([codes], packing.paired_order(product.scheme.element.bits, codes.lanes))
    if product.x == BFLOAT16:
        return [codes.bitcast(BF16) * factors.LIFT]
    return _split(to_float32(codes, product.x) * factors.LIFT, 2)


def weight_terms(product: Product, packed: Value, parts: Mapping[str, Value]) -> tuple[list[Value], Value]:
    """The terms of a run of codes, and whether they may be wrong. `parts` has the codes of the run's blocks."""
    scheme, element = product.scheme, product.scheme.element
    codes, scaling = packing.unpack(packed, element.bits, "lsb"), BlockScales(scheme, parts)
    order = packing.paired_order(element.bits, codes.lanes)
    if _goes_through_float32(scheme):
        values = shuffle([scaling.unsaturated(codes)], order)
        return _split(values, weight_term_count(product)), factors.unusual_blocks(scaling, packed)

    counts, unit_now, is_wrong = _unscaled(packed, element)
    gain = weight_gain(product) / unit_now
    if scales_each_sum(product):
        return [counts if gain == 1 else counts * gain], is_wrong

    scales, is_unusual = factors.block_scales(scaling), factors.unusual_blocks(scaling, packed)
    blocks = [column * scales.lanes // codes.lanes for column in order]
    block_factors = factors.times_power(scales, factors.unit(element) * gain)
    factor, *rest = _split(shuffle([block_factors], blocks), weight_term_count(product))
    terms = [counts * factor]
    if rest:
        rounded_off = counts.multiply_add(factor, counts * -factor)
        terms.append(counts.multiply_add(rest[0], rounded_off))
    return terms, is_wrong | is_unusual


def _unscaled(packed: Value, element: Format) -> tuple[Value, float, Value]:
    """Exact values in paired order, what the unit has become, and whether an infinity or a NaN was lost."""
    paired, never = packing.unpack_in_pairs(packed, element.bits), constant(0, BOOL)
    if isinstance(element, IntFormat):
        return integers.steps_in_pairs(paired, element), 1, never
    assert isinstance(element, FloatFormat)
    codes = packing.unpack(packed, element.bits, "lsb")
    is_wrong = never if floats.keeps_specials(element, BFLOAT16) else floats.is_nonfinite(codes, element).any()
    if element.bits == 4:
        moved = interleave(floats.move_fields_of_nibbles(packed.bitcast(U32), element, BFLOAT16))
    else:
        moved = floats.move_fields(paired, element, BFLOAT16)
    return moved.bitcast(BF16), factors.unit(BFLOAT16), is_wrong
