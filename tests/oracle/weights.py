"""Weights for `linear`, of random codes and scales. `quantize` would leave some codes out, and all padding zero."""

import numpy as np

from tests.oracle.blocks import FITTED, SUPER_BLOCKS, Quantized, Scheme, Tiling, get_scheme, swizzle_scales
from tests.oracle.elements import cast, encode
from tests.oracle.formats import float_format, int_format
from tests.oracle.packing import pack

OWN_ELEMENTS = (
    Scheme("e3m2", (1, 16), "e4m3", two_level=True),
    Scheme("e2m3", (1, 128), "float16"),
    Scheme("e4m3fnuz", (1, 32), "e8m0"),
    Scheme("e5m2fnuz", (1, 64), "bfloat16"),
    Scheme("float8_e4m3", (1, 32), "float32"),
    Scheme("e3m4", (1, 16), "e4m3"),
    Scheme("int2", (1, 64), "float16"),
    Scheme(int_format(3), (1, 32), "bfloat16"),
    Scheme(int_format(5, fraction_bits=3), (1, 32), "e8m0"),
    Scheme(int_format(7, fraction_bits=-20), (1, 64), "float32"),
    Scheme(float_format(1, 1, "finite"), (1, 32), "e8m0"),
    Scheme(float_format(2, 1, "fnuz"), (1, 32), "e8m0"),
    Scheme(float_format(2, 2, "ieee"), (1, 16), "float16"),
    Scheme(float_format(3, 3, "nan"), (1, 32), "e4m3", two_level=True),
    Scheme(float_format(6, 1, "ieee"), (1, 32), "e8m0"),  # more exponents than float16 has
    Scheme(float_format(5, 2, "finite"), (1, 32), "e8m0"),  # numbers where float16 has infinity
    Scheme(float_format(3, 2, "fnuz", 20), (1, 32), "float32"),  # among float16's subnormals
    Scheme(float_format(4, 3, "nan", 124), (1, 32), "e8m0"),  # the least value is float32's least normal
    Scheme(float_format(2, 1, "finite", -110), (1, 32), "bfloat16"),
)
OWN_BLOCKS = (
    Scheme("e2m1", (1, 2), "e4m3"),
    Scheme("e2m1", (1, 8), "e8m0"),
    Scheme("int4", (1, 24), "float16"),
    Scheme("int4", (1, 32), "bfloat16"),
    Scheme("e3m2", (3, 40), "float32"),
    Scheme("e2m1", (16, 16), "e4m3", two_level=True),
    Scheme("e2m1", (128, 128), "e8m0"),
    Scheme("int8", (-1, 32), "bfloat16"),
    Scheme("e4m3", (32, 1), "e8m0"),
    Scheme("int4", (1, -1), "float16"),
    Scheme("e2m3", None, "e4m3", two_level=True),
    Scheme("e5m2", (-1, -1), "float16"),
    Scheme("int4", (1000, 2**20), "float32"),
    Scheme("e4m3", (1, 2**40), "e8m0"),
)
WITH_ZERO_POINTS = (
    Scheme("int4", (1, 128), "float16", zero_point="float32"),
    Scheme("int4", (1, 32), "bfloat16", zero_point="float32"),
    Scheme("int8", (1, -1), "float32", zero_point="float32"),
    Scheme("int4", (2, 24), "float32", zero_point="float16"),
)


def random_codes(element, shape, seed=0):
    """Every finite code is as likely as any other."""
    finite = np.flatnonzero(np.isfinite(element.table)).astype(np.uint8)
    return np.random.default_rng(seed).choice(finite, shape)


def random_scales(scheme, shape, largest, seed=0):
    """The product of both levels for each block, in float64. Values then reach `largest`, or a sixteenth of it."""
    scheme = get_scheme(scheme)
    powers = np.random.default_rng(seed).uniform(-4, 0, Tiling(scheme, shape).scales_shape)
    return np.asarray(largest / scheme.element.max * 2**powers)


def assemble(scheme, codes, scales, *, tensor_scale=1.0, zero_points=None, swizzled=False):
    """A weight of unpacked `codes`, and of numbers that are rounded to their formats. All its padding is ones."""
    record = get_scheme(scheme)
    data = pack(codes, record.element.bits)
    if used_bits := codes.shape[-1] * record.element.bits % 8:
        data[..., -1] |= 0xFF << used_bits & 0xFF

    scales = np.asarray(scales, np.float64)
    if record.scale.is_wide:
        scales = cast(np.where(np.isinf(scales), scales, scales.clip(record.scale.min, record.scale.max)), record.scale)
    else:
        scales = encode(scales, record.scale, rounding="zero")
    if swizzled:
        is_padding = ~swizzle_scales(np.ones(scales.shape, bool))
        scales = swizzle_scales(scales)
        # All ones is NaN in every scale format.
        scales.view(f"i{scales.itemsize}")[is_padding] = -1

    tensor_scale = np.array(tensor_scale, np.float32) if record.two_level else None
    store = cast if record.zero_point and record.zero_point.is_wide else encode
    zero_points = store(zero_points, record.zero_point) if record.zero_point else None
    return Quantized(data, np.asarray(scales), scheme, codes.shape, tensor_scale, swizzled, zero_points)


def scaled_weight(scheme, codes, scales, *, swizzled=False, seed=0):
    """As `assemble`. It divides `scales` between the two levels, and draws the zero points."""
    record, scales = get_scheme(scheme), np.asarray(scales)
    tensor_scale = 1.0
    if record.two_level:
        largest = np.abs(scales[np.isfinite(scales)]).max(initial=0)
        tensor_scale = min(largest / record.scale.max, float(np.finfo(np.float32).max)) or 1.0
    # Whole numbers, as checkpoints have, so that some values cancel to zero.
    zero_points = np.random.default_rng(seed).uniform(record.element.min, record.element.max, scales.shape).round()
    options = {"tensor_scale": tensor_scale, "zero_points": zero_points, "swizzled": swizzled}
    return assemble(scheme, codes, scales / tensor_scale, **options)


def _fitted_weight(scheme, shape, largest, swizzled, seed):
    """Scales have both signs. Offsets are near whole numbers of scales, so that some values all but cancel."""
    record, random = get_scheme(scheme), np.random.default_rng(seed)
    codes, scales = random_codes(record.element, shape, seed), random_scales(scheme, shape, largest, seed)
    scales *= random.choice([-1, 1], scales.shape)
    whole = random.integers(0, 2**record.element.bits, scales.shape)
    if not record.nested:
        weight = assemble(scheme, codes, scales, zero_points=whole, swizzled=swizzled)
        return weight._replace(offsets=cast(-whole * scales, record.scale)) if record.offset else weight
    integers = record.scale.table[random_codes(record.scale, scales.shape, seed)]
    supers = random_scales(SUPER_BLOCKS, shape, largest * 127 / record.element.max / record.scale.max, seed)
    weight = assemble(scheme, codes, integers, swizzled=swizzled)._replace(super_scales=cast(supers, "float16"))
    if not record.offset:
        return weight
    offsets = np.where(whole % 2, weight.scales if not swizzled else whole, whole).astype(np.uint8)
    return weight._replace(offsets=offsets, super_offsets=cast(2 * supers, "float16"))


def random_weight(scheme, shape, *, largest=4.0, swizzled=False, seed=0):
    if scheme in FITTED:
        return _fitted_weight(scheme, shape, largest, swizzled, seed)
    codes = random_codes(get_scheme(scheme).element, shape, seed)
    return scaled_weight(scheme, codes, random_scales(scheme, shape, largest, seed), swizzled=swizzled, seed=seed)
