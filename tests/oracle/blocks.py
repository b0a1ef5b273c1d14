"""Block scaling. NumPy's float32 operations are correctly rounded and never fused, which is the arithmetic wanted."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.oracle import fitting
from tests.oracle.elements import encode, scaled_and_saturated
from tests.oracle.formats import FORMATS, IQ4, NF4, Format, get_format, int_format, store, values
from tests.oracle.packing import pack, unpack
from tests.oracle.rounding import round_values


@dataclass(frozen=True)
class Scheme:
    element: Format
    block: tuple | None
    scale: Format
    two_level: bool = False
    zero_point: Format | None = None
    offset: bool = False
    """Whether it has offsets, which are of the scales' format."""
    nested: bool = False
    fitted: bool = False

    def __post_init__(self):
        object.__setattr__(self, "element", get_format(self.element))
        object.__setattr__(self, "scale", get_format(self.scale))
        object.__setattr__(self, "zero_point", self.zero_point and get_format(self.zero_point))
        object.__setattr__(self, "fitted", bool(self.fitted or self.zero_point or self.offset or self.nested))

    def __str__(self):
        block = "whole" if self.block is None else "x".join(str(side).replace("-1", "all") for side in self.block)
        zero_point = f".minus_{self.zero_point}" if self.zero_point else ""
        kinds = "".join(f".{kind}" for kind in ("two_level", "offset", "nested") if getattr(self, kind))
        return f"{self.element}.{block}.{self.scale}{kinds}{zero_point}"

    @property
    def rules(self):
        """The default comes first."""
        if self.fitted:
            return ("fit", "best")
        if self.scale.kind != "e8m0":
            return ("amax", "best")
        return ("floor", "ceil", "rceil", "best") + ("even",) * (not self.element.is_integer)


class Quantized(NamedTuple):
    data: np.ndarray
    scales: np.ndarray
    scheme: Scheme | str
    shape: tuple
    tensor_scale: np.ndarray | None = None
    swizzled: bool = False
    zero_points: np.ndarray | None = None
    offsets: np.ndarray | None = None
    super_scales: np.ndarray | None = None
    super_offsets: np.ndarray | None = None


FURTHER_PARTS = ("tensor_scale", "zero_points", "offsets", "super_scales", "super_offsets")


SCHEMES = {
    "mxfp8": Scheme("e4m3", (1, 32), "e8m0"),
    "mxfp8_e5m2": Scheme("e5m2", (1, 32), "e8m0"),
    "mxfp6_e3m2": Scheme("e3m2", (1, 32), "e8m0"),
    "mxfp6_e2m3": Scheme("e2m3", (1, 32), "e8m0"),
    "mxfp4": Scheme("e2m1", (1, 32), "e8m0"),
    "mxint8": Scheme(int_format(8, fraction_bits=6), (1, 32), "e8m0"),
    "nvfp4": Scheme("e2m1", (1, 16), "e4m3", two_level=True),
    "fp8_tensor": Scheme("e4m3", None, "float32"),
    "fp8_channel": Scheme("e4m3", (1, -1), "float32"),
    "fp8_group": Scheme("e4m3", (1, 128), "float32"),
    "fp8_block": Scheme("e4m3", (128, 128), "float32"),
    "int8_channel": Scheme("int8", (1, -1), "float32"),
    "int4_group": Scheme("int4", (1, 128), "float32"),
}
FITTED = {
    "uint4_group": Scheme("uint4", (1, 128), "float32", zero_point="uint4"),
    "uint4_affine": Scheme("uint4", (1, 64), "float32", offset=True),
    "nf4": Scheme(NF4, (1, 64), "float32", fitted=True),
    "q4_0": Scheme("int4", (1, 32), "float16", fitted=True),
    "q4_1": Scheme("uint4", (1, 32), "float16", offset=True),
    "q5_0": Scheme(int_format(5), (1, 32), "float16", fitted=True),
    "q5_1": Scheme(int_format(5, False), (1, 32), "float16", offset=True),
    "q8_0": Scheme("int8", (1, 32), "float16", fitted=True),
    "q2_k": Scheme("uint2", (1, 16), "uint4", offset=True, nested=True),
    "q3_k": Scheme(int_format(3), (1, 16), int_format(6), nested=True),
    "q4_k": Scheme("uint4", (1, 32), int_format(6, False), offset=True, nested=True),
    "q5_k": Scheme(int_format(5, False), (1, 32), int_format(6, False), offset=True, nested=True),
    "q6_k": Scheme(int_format(6), (1, 16), "int8", nested=True),
    "iq4_nl": Scheme(IQ4, (1, 32), "float16", fitted=True),
    "iq4_xs": Scheme(IQ4, (1, 32), int_format(6), nested=True),
}
"""The named schemes whose scales are fitted."""
SUPER_BLOCKS = Scheme("int8", (1, 256), "float16")
"""It cuts an array as nested scales' super blocks do."""


def get_scheme(scheme):
    return scheme if isinstance(scheme, Scheme) else (SCHEMES | FITTED)[scheme]


class Tiling:
    """How a scheme cuts an array of one shape into blocks."""

    def __init__(self, scheme, shape):
        block = get_scheme(scheme).block
        self.shape = tuple(shape)
        if block is None:
            self.batch, self.lengths, sides = 1, (1, math.prod(shape)), (-1, -1)
        else:
            self.batch, self.lengths, sides = math.prod(shape[:-2]), (1, *shape)[-2:], block
        pairs = list(zip(sides, self.lengths, strict=True))
        self.counts = [1 if side < 0 else -(-length // side) for side, length in pairs]
        self.sides = [max(1, length if side < 0 else min(side, length)) for side, length in pairs]
        self.nominal_size = math.prod(length if side < 0 else side for side, length in pairs)
        self.scales_shape = () if block is None else (*shape[:-2], *self.counts[-len(shape) :])

    def cut(self, x):
        """An array of (block, row, column), with zeros beyond the edges."""
        (down, across), (rows, columns) = self.counts, self.sides
        padded = np.zeros((self.batch, down * rows, across * columns), x.dtype)
        padded[:, : self.lengths[0], : self.lengths[1]] = x.reshape(self.batch, *self.lengths)
        return padded.reshape(self.batch, down, rows, across, columns).swapaxes(2, 3).reshape(-1, rows, columns)

    def spread(self, per_block):
        """Each element's entry of `per_block`."""
        row, column = (np.arange(length) // side for length, side in zip(self.lengths, self.sides, strict=True))
        return per_block.reshape(self.batch, *self.counts)[:, row[:, None], column].reshape(self.shape)


def _power_candidates(amax, element, rule):
    half, power = np.frexp(values(amax))
    significand, floor = 2 * half, power - math.frexp(element.max)[1]
    if rule == "ceil":
        floor = floor + (significand > 1)
    elif rule == "even":
        floor = floor + (significand >= 2 - 2.0 ** -(element.mantissa_bits + 1))
    elif rule == "rceil":
        floor = floor + (values(amax) > np.ldexp(element.max, floor))
    exponent = np.where(amax == 0, -127, np.clip(floor, -127, 127))
    return [np.ldexp(1.0, np.clip(exponent + step, -127, 127)) for step in (0, -1, 1)]


def _ratio(amax, divisor, scale):
    least = {"float8_e4m3fn": 2.0**-9, "float16": 2.0**-24}.get(scale.name, 2.0**-126)
    return np.maximum(round_values(values(amax / np.float32(divisor)), scale, "nearest", "saturate")[0], least)


def _candidates(amax, scheme, rule, tensor_scale):
    """The stored scales that "best" tries, in order. The first is the one that any other rule takes."""
    element, scale = scheme.element, scheme.scale
    if scale.kind == "e8m0":
        return _power_candidates(amax, element, rule)
    if not scale.is_wide:
        code = store(_ratio(amax, np.float32(element.max) * tensor_scale, scale), scale).astype(int)
        return [scale.table[np.clip(code + step, 1, 126)] for step in (0, -2, -1, 1, 2, 3, 4, 5, 6)]
    if element.is_integer:
        divisors = [element.max + step * 2.0**-element.fraction_bits for step in (0, -0.25, 0.5, 1, 1.5, 2)]
    else:
        divisors = [element.max * sixteenths / 16 for sixteenths in (16, 17, 15, 14, 13, 12)]
    return [_ratio(amax, min(divisor, FORMATS["float32"].max), scale) for divisor in divisors]


def _unit(largest):
    power = np.clip(np.frexp(values(largest))[1] - 1, -126, 126)
    return np.ldexp(1.0, np.where(largest == 0, 126, -power)).astype(np.float32)


def _relative(importance):
    """Each block's importance, times the power of two that brings its largest near 1."""
    return importance * _unit(importance.max(axis=tuple(range(1, importance.ndim)), keepdims=True))


def _error(blocks, amax, scale, element, importance):
    norm = _unit(amax)[:, None, None]
    scale = scale[:, None, None]
    stored = round_values(values(blocks / scale), element, "nearest", "saturate")[0].astype(np.float32)
    difference = blocks * norm - stored * (scale * norm)
    terms = np.pad(difference * difference * importance, [(0, 0), (0, 0), (0, -blocks.shape[2] % 16)])
    for _ in range(4):
        terms = terms[..., 0::2] + terms[..., 1::2]
    total = np.zeros(len(blocks), np.float32)
    for row, run in np.ndindex(terms.shape[1:]):
        total = total + terms[:, row, run]
    return total


def _tensor_scale(x, scheme):
    largest = np.abs(x[np.isfinite(x)]).max(initial=0)
    if largest == 0:
        return np.float32(1)
    ratio = largest / (np.float32(scheme.element.max) * np.float32(scheme.scale.max))
    return np.clip(ratio, np.float32(2.0**-117), np.float32(2.0**117))


@np.errstate(all="ignore")
def quantize(x, scheme, *, rule=None, tensor_scale=None, rounding=None, axis=-1, swizzled=False, importance=None):
    record = get_scheme(scheme)
    rule = rule if importance is None else "best"
    assert rule is None or rule in record.rules
    x = values(np.swapaxes(x, axis, -1).copy()).astype(np.float32)
    if record.fitted:
        q = _quantize_fitted(x, record, rule, rounding, importance)._replace(scheme=scheme, swizzled=swizzled)
        return q._replace(scales=swizzle_scales(q.scales)) if swizzled else q
    outer = np.float32(1)
    if record.two_level:
        outer = _tensor_scale(x, record) if tensor_scale is None else np.float32(tensor_scale)

    tiling = Tiling(record, x.shape)
    blocks = tiling.cut(x)
    bad = ~np.isfinite(blocks).all(axis=(1, 2))
    blocks = np.where(bad[:, None, None], np.float32(0), blocks)
    amax = np.abs(blocks).max(axis=(1, 2))

    chosen, *others = _candidates(amax, record, rule, outer)
    if rule == "best" and (tiling.nominal_size <= 128 or importance is not None):
        factors = np.float32(1)
        if importance is not None:
            factors = _relative(tiling.cut(np.broadcast_to(importance, x.shape)))
        if importance is not None and record.block is None:
            blocks, factors = (each.reshape(1, -1, x.shape[-1]) for each in (blocks, factors))
        least = _error(blocks, amax, chosen.astype(np.float32) * outer, record.element, factors)
        for candidate in others:
            error = _error(blocks, amax, candidate.astype(np.float32) * outer, record.element, factors)
            chosen, least = np.where(error < least, candidate, chosen), np.where(error < least, error, least)

    codes = encode(x / tiling.spread(chosen.astype(np.float32) * outer), record.element, rounding=rounding)
    data = pack(np.where(tiling.spread(bad), np.uint8(0), codes), record.element.bits)
    scales = store(np.where(bad, np.nan, chosen), record.scale).reshape(tiling.scales_shape)
    scales = swizzle_scales(scales) if swizzled else scales
    return Quantized(data, scales, scheme, x.shape, np.asarray(outer) if record.two_level else None, swizzled)


def _quantize_fitted(x, scheme, rule, rounding, importance):
    (*leading, columns), length = x.shape, scheme.block[1]
    outer = 256 if scheme.nested else length
    padded = np.pad(x, [(0, 0)] * len(leading) + [(0, -columns % outer)])
    importance = np.ones(columns, np.float32) if importance is None else importance
    valid = np.broadcast_to(np.arange(padded.shape[-1]) < columns, padded.shape).reshape(-1, length)
    factors = np.broadcast_to(np.pad(importance, (0, -columns % outer)), padded.shape).reshape(-1, length)
    counted = fitting.Counted(valid, _relative(factors))
    bad = ~np.isfinite(padded.reshape(-1, outer)).all(axis=1, keepdims=True)
    blocks = np.where(bad, np.float32(0), padded.reshape(-1, outer)).reshape(-1, length)
    scale, offset, zero_point = fitting.fit(blocks, counted, scheme, rule)
    if scheme.nested:
        count = outer // length
        supers = [fitting.super_scales(each.reshape(-1, count), scheme.scale) for each in (scale, offset)]
        spread = [each.repeat(count, axis=0) for each in supers]
        scale, offset = fitting.nested_integers(blocks, counted, scheme, rule, scale, offset, *spread)

    def stored(numbers, format, side, is_nan=False):
        rounded = round_values(values(numbers), format, "nearest", "saturate")[0] + (0.0 if format.is_integer else -0.0)
        whole = store(np.where(is_nan, np.nan, rounded), format).reshape(*leading, padded.shape[-1] // side)
        return whole[..., : -(-columns // side)].copy()

    parts = {"scales": stored(scale, scheme.scale, length, not scheme.nested and bad)}
    if scheme.zero_point:
        parts["zero_points"] = stored(zero_point, scheme.zero_point, length)
    if scheme.offset:
        parts["offsets"] = stored(offset, scheme.scale, length)
    if scheme.nested:
        parts["super_scales"] = stored(supers[0], FORMATS["float16"], outer, bad)
    if scheme.nested and scheme.offset:
        parts["super_offsets"] = stored(supers[1], FORMATS["float16"], outer)

    q = Quantized(None, scheme=scheme, shape=x.shape, **parts)
    scale, offset, zero_point = _terms(q)
    positions = (x - offset) * (np.float32(1) / fitting.divisor(scale)) + zero_point
    if scheme.element.kind == "table":
        codes = fitting.table_codes(positions, scheme.element)
    else:
        codes = encode(np.maximum(positions, -127), scheme.element, rounding=rounding)
    return q._replace(data=pack(np.where(np.isnan(scale), np.uint8(0), codes), scheme.element.bits))


def fake_quantize(x, scheme, *, axis=-1, **options):
    q = quantize(x, scheme, axis=axis, **options)
    return np.swapaxes(dequantize(q, dtype=x.dtype.name), axis, -1).copy()


def _terms(q):
    """Each element's float32 scale, offset and zero point."""
    scheme = get_scheme(q.scheme)
    blocks, super_blocks = Tiling(scheme, q.shape), Tiling(SUPER_BLOCKS, q.shape)

    def spread(part, format, tiling=blocks):
        numbers = values(part) if format.is_wide else format.table[part & (2**format.bits - 1)]
        return tiling.spread(np.asarray(numbers, np.float32))

    scale = spread(q.scales[_swizzled_places(blocks.scales_shape)[0]] if q.swizzled else q.scales, scheme.scale)
    # Adding -0 changes nothing, not even a zero's sign.
    offset = spread(q.offsets, scheme.scale) if scheme.offset else np.float32(-0.0)
    if scheme.two_level:
        scale = scale * np.float32(q.tensor_scale)
    if scheme.nested:
        scale = scale * spread(q.super_scales, SUPER_BLOCKS.scale, super_blocks)
    if scheme.nested and scheme.offset:
        offset = -(offset * spread(q.super_offsets, SUPER_BLOCKS.scale, super_blocks))
    return scale, offset, spread(q.zero_points, scheme.zero_point) if scheme.zero_point else np.float32(0)


@np.errstate(all="ignore")
def dequantize(q, *, dtype="float32"):
    scheme, (scale, offset, zero_point) = get_scheme(q.scheme), _terms(q)
    stored = scheme.element.table[unpack(q.data, scheme.element.bits, count=q.shape[-1])]
    if not scheme.fitted:
        return scaled_and_saturated(stored, scale, get_format(dtype))
    exact = values((stored.astype(np.float32) - zero_point) * scale + offset)
    is_finite = np.isfinite(stored) & np.isfinite(scale) & np.isfinite(offset) & np.isfinite(zero_point)
    largest = FORMATS["float32"].max
    return scaled_and_saturated(np.where(is_finite, exact.clip(-largest, largest), exact), None, get_format(dtype))


def _swizzled_places(shape):
    """Where each scale goes in a flat run of 128 by 4 tiles, and the length of that run."""
    *batch, rows, columns = (1, *shape)
    matrices, down, across = math.prod(batch), -(-rows // 128), -(-columns // 4)
    matrix, row, column = np.indices((matrices, rows, columns))
    tile = (matrix * down + row // 128) * across + column // 4
    places = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    return places.reshape(shape), matrices * down * across * 512


def swizzle_scales(scales):
    places, length = _swizzled_places(scales.shape)
    flat = np.zeros(length, scales.dtype)
    flat[places] = scales
    return flat
