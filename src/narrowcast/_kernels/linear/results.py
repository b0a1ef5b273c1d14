"""From a quick sum to a result, and the careful sum that stands in where the quick one fails."""

from narrowcast._codecs import factors, packing
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import cast, is_finite, to_float32
from narrowcast._ir import memory
from narrowcast._ir.control import loop
from narrowcast._ir.reductions import group_sum
from narrowcast._ir.types import BOOL, F32, F64, U32, Type, unsigned
from narrowcast._ir.values import Value, constant, patterns, select
from narrowcast._kernels.blocks.grid import WHOLE
from narrowcast._kernels.linear.product import Product
from narrowcast._kernels.linear.runs import Run, block_offset, length_of, long
from narrowcast._spec.formats import FLOAT32, least_positive
from narrowcast._spec.schemes import FittedScheme

_CAREFUL_RUN = 8


def scales_each_sum(product: Product) -> bool:
    """Whether a row has one scale, which is left until its sum is known."""
    return product.block.columns == WHOLE and not isinstance(product.scheme, FittedScheme)


def _load_one(buffer: str, type: Type, offset: Value) -> Value:
    return memory.load(buffer, type, 1, offset, constant(type.bits // 8, U32), regular=True)


def quick_sum(product: Product, output: Value, total: Value, weight_gain: float) -> tuple[Value, Value]:
    """A sum at its true size, and whether it can be trusted.

    `total` is of lifted x and of weights that were `weight_gain` times too large. They lack the tensor scale. With
    `scales_each_sum` they are counts of units.
    """
    scheme, unit = product.scheme, factors.unit(product.scheme.element)
    is_small = is_large = constant(0, BOOL)
    factor = constant(1 / (factors.LIFT * weight_gain), F32)
    if scales_each_sum(product):
        (part,) = product.block_parts
        codes = _load_one(part.name, unsigned(part.format.bits), block_offset(product, part, output, output.like(0)))
        scale = factors.scale_values(codes, part.format)
        is_small, is_large = factors.unusual_scales(scale, part.format, unit)
        factor *= factors.times_power(scale, unit)
    if scheme.two_level:
        tensor_scale = memory.load_scalar("tensor_scale", F32)
        # Both the scale of a block and its weights must stay clear of the subnormals.
        is_small |= factors.unusual_scales(tensor_scale, FLOAT32, min(unit, 1) * least_positive(scheme.scale))[0]
        is_large |= factors.unusual_scales(tensor_scale, FLOAT32, 1)[1]
        factor *= tensor_scale
    scaled = total * factor
    # A row of zeros has a tiny scale. Other terms that cancel exactly pass too, though `dequantize` might round them.
    return scaled, is_finite(scaled) & ~is_large & (~is_small | total.equals(0))


def careful_sum(product: Product, row: Value, output: Value) -> Value:
    """With the weights that `dequantize` gives, in float64, where no term or partial sum can leave the range."""
    scheme = product.scheme

    def add_run(turn: Value, sums: Value) -> list[Value]:
        run = Run(product, output, turn * _CAREFUL_RUN, _CAREFUL_RUN, is_ragged=True)
        parts = dict(run.blocks().parts)
        if scheme.two_level:
            parts["tensor_scale"] = memory.load_scalar("tensor_scale", F32).raw
        weights = BlockScales(scheme, parts).products(packing.unpack(run.packed(), scheme.element.bits, "lsb"), FLOAT32)
        # Past the end of the row, a weight could be NaN.
        weights = select(patterns(range(_CAREFUL_RUN), U32) < run.present, weights, 0).bitcast(F32)
        terms = weights.convert(F64) * to_float32(run._replace(row=row).x(), product.x).convert(F64)
        return [sums + group_sum(terms, _CAREFUL_RUN)]

    # Padding and divergence make whole rows of x NaN. One run then settles the sum.
    first = to_float32(Run(product, row, row.like(0), 1, is_ragged=False).x(), product.x)
    runs = select(first.equals(first), length_of("columns").ceiling_divide(_CAREFUL_RUN), 1)
    (total,) = loop(runs, [constant(0, F64)], add_run, may_be_empty=False)
    return total


def store_result(product: Product, row: Value, output: Value, total: Value, wanted: Value | None = None) -> Value:
    """Add the bias to a float32 or float64 sum, and round it."""
    if product.bias:
        size = product.bias.bits // 8
        bias = to_float32(_load_one("bias", unsigned(product.bias.bits), long(output) * size), product.bias)
        total += bias.convert(total.type)
    size = product.x.bits // 8
    offset = (long(row) * long(length_of("outputs")) + long(output)) * size
    stored = constant(size, U32) if wanted is None else select(wanted, constant(size, U32), 0)
    return memory.store("result", cast(total.convert(F32), FLOAT32, product.x), offset, stored, regular=True)
