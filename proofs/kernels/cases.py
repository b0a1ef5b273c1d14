"""The calls whose kernels are printed: every kind of work, on flat, ragged and very large shapes.

No kernel runs, so the arrays are never filled, and even the largest takes no memory.
"""

import itertools
from functools import partial

import numpy as np

import narrowcast as nc
from narrowcast._api.statistics import largest_magnitude, squared_norms
from narrowcast._spec.dtypes import numpy_dtype
from tests import oracle

_FLAT, _MATRIX, _RAGGED, _PAST_32_BITS = (2**20,), (256, 1024), (3, 129, 161), (2**31 + 64,)
_STOCHASTIC = nc.Stochastic(7, 3)
_GAIN = np.array(0.5, np.float32)
_SCHEMES = {
    **nc.SCHEMES,
    "blocks_of_24": nc.Scheme("e2m1", (1, 24), "e8m0"),
    "columns_of_32": nc.Scheme("e4m3", (32, 1), "e8m0"),
    "squares_of_16": nc.Scheme("e2m1", (16, 16), "e4m3", two_level=True),
    "whole_columns": nc.Scheme("int8", (-1, 1), "float16"),
    "bfloat16_scales": nc.Scheme("int4", (1, 64), "bfloat16"),
}


def _empty(dtype, shape=_FLAT):
    return np.empty(shape, numpy_dtype(dtype))


def _call(function, dtype, shape, /, *arguments, **options):
    return lambda: function(_empty(dtype, shape), *arguments, **options)


def _plain_casts():
    for format, wide in itertools.product(oracle.NARROW, ("float32", "bfloat16", "float16")):
        yield f"encode-{wide}-{format}", _call(nc.encode, wide, _FLAT, format)
        yield f"decode-{format}-{wide}", _call(nc.decode, "uint8", _FLAT, format, dtype=wide)
    for source, wide in itertools.product(("float64", "float32", "bfloat16", "int32", "bool"), ("float16", "float32")):
        yield f"cast-{source}-{wide}", _call(nc.cast, source, _FLAT, wide)
    yield "encode-float64-e4m3", _call(nc.encode, "float64", _FLAT, "e4m3")
    yield "encode-past-32-bits", _call(nc.encode, "bfloat16", _PAST_32_BITS, "e4m3")


def _casts_with_options():
    options = {
        "up": {"rounding": "up"},
        "stochastic": {"rounding": _STOCHASTIC},
        "nonfinite": {"overflow": "nonfinite"},
        "raise": {"overflow": "raise"},
        "scale": {"scale": 0.5},
        "scale-in-memory": {"scale": _GAIN, "rounding": nc.Stochastic(np.array(7))},
    }
    for (label, chosen), wide in itertools.product(options.items(), ("float32", "bfloat16")):
        yield f"encode-{wide}-{label}", _call(nc.encode, wide, _FLAT, "e4m3", **chosen)
        yield f"round-{wide}-{label}", _call(nc.round, wide, _RAGGED, "e5m2", **chosen)
    for format, wide in itertools.product(("e4m3", "e2m1"), ("float32", "bfloat16")):
        yield f"decode-{format}-{wide}-scale", _call(nc.decode, "uint8", _FLAT, format, dtype=wide, scale=0.5)


def _packed_codes():
    packings = (("e2m1", "lsb"), ("int4", "interleaved"), ("e3m2", "msb"), ("int2", "lsb"))
    for (format, packing), shape in itertools.product(packings, (_MATRIX, (5, 132))):
        label = f"{format}-{packing}-{shape[-1]}"
        bits = nc.get_format(format).bits
        yield f"encode-{label}", _call(nc.encode, "bfloat16", shape, format, packing=packing)
        yield f"decode-{label}", _call(nc.decode, "uint8", shape, format, packing=packing, dtype="bfloat16")
        yield f"transcode-{label}", _call(nc.transcode, "uint8", shape, format, "e4m3", source_packing=packing)
        yield f"pack-{label}", _call(nc.pack, "uint8", shape, bits, packing)
        yield f"unpack-{label}", _call(nc.unpack, "uint8", shape, bits, packing)
    yield "encode-padded", _call(nc.encode, "float32", _RAGGED, "e3m2", packing="lsb")
    yield "transcode-scaled", _call(nc.transcode, "uint8", _FLAT, "int4", "e4m3", source_scale=_GAIN, scale=2.0)
    yield "codes_equal", _call(nc.codes_equal, "uint8", _FLAT, _empty("uint8"), "e4m3")


def _dequantize(scheme, shape, dtype):
    nc.dequantize(nc.quantize(_empty("float32", shape), scheme), dtype=dtype)


def _blocks():
    for name, scheme in _SCHEMES.items():
        for dtype, shape in (("bfloat16", _MATRIX), ("float32", _RAGGED)):
            yield f"quantize-{name}-{dtype}", _call(nc.quantize, dtype, shape, scheme)
            yield f"dequantize-{name}-{dtype}", partial(_dequantize, scheme, shape, dtype)
        yield f"fake_quantize-{name}", _call(nc.fake_quantize, "bfloat16", _MATRIX, scheme)
    for name in ("mxfp4", "nvfp4", "int4_group", "fp8_group"):
        yield f"quantize-{name}-best", _call(nc.quantize, "bfloat16", _MATRIX, name, rule="best")
        yield f"quantize-{name}-stochastic", _call(nc.quantize, "bfloat16", _MATRIX, name, rounding=_STOCHASTIC)
        yield f"quantize-{name}-float16", _call(nc.quantize, "float16", (7, 64), name)
    for name in ("nvfp4", "int8_channel", "q4_k"):
        importance = np.ones(_MATRIX[-1], np.float32)
        yield f"quantize-{name}-importance", _call(nc.quantize, "bfloat16", _MATRIX, name, importance=importance)
    for rule in ("ceil", "even", "rceil"):
        yield f"quantize-mxfp8-{rule}", _call(nc.quantize, "float32", _MATRIX, "mxfp8", rule=rule)
    yield "quantize-nvfp4-given", _call(nc.quantize, "bfloat16", _MATRIX, "nvfp4", tensor_scale=0.5)
    yield "quantize-long-rows", _call(nc.quantize, "bfloat16", (2, 2**18), "fp8_channel")
    yield "quantize-past-32-bits", _call(nc.quantize, "bfloat16", _PAST_32_BITS, "mxfp4")


def _on_a_view(function, view, /, *arguments, **options):
    return lambda: function(view(_empty("bfloat16", _MATRIX)), *arguments, **options)


def _views():
    for label, view in {"sliced": lambda x: x[:, :512], "transposed": lambda x: x.T}.items():
        yield f"encode-{label}", _on_a_view(nc.encode, view, "e4m3")
        for name in ("mxfp8", "nvfp4", "fp8_block"):
            yield f"quantize-{name}-{label}", _on_a_view(nc.quantize, view, name)
    yield "quantize-nvfp4-swizzled", _call(nc.quantize, "bfloat16", _RAGGED, "nvfp4", swizzled=True)
    for name in ("mxfp4", "nvfp4", "fp8_block", "int4_group"):
        yield f"quantize-{name}-large", _call(nc.quantize, "bfloat16", (4096, 4096), name)


def _users_kernels():
    @nc.kernel
    def gated(x, codes, gain, shift):
        return (x * gain + codes.view("e4m3")).maximum(shift), x > 0

    @nc.kernel
    def dithered(x, counts, rounding):
        return (x / counts).to("e4m3", rounding=rounding), (counts * 3 - 1).to("int16")

    @nc.kernel
    def normed(x, scheme):
        return nc.quantize(x * (1 / (x * x).sum().sqrt()), scheme)

    for name in ("fp8_channel", "mxfp4"):
        yield f"kernel-normed-{name}", _call(normed, "bfloat16", _MATRIX, name)
    for shape in (_FLAT, _RAGGED):
        yield f"kernel-gated-{len(shape)}", _call(gated, "bfloat16", shape, _empty("uint8", shape), _GAIN, 2)
        yield f"kernel-dithered-{len(shape)}", _call(dithered, "float32", shape, _empty("int32", shape), _STOCHASTIC)


def _error_of_quantizing(x, scheme):
    squared_norms(x, nc.quantize(x, scheme), nc.get_format("float32"))


def _checkpoint_statistics():
    float32 = nc.get_format("float32")
    yield "largest_magnitude", _call(largest_magnitude, "bfloat16", _MATRIX)
    yield "squared_norms", _call(squared_norms, "bfloat16", _MATRIX, _empty("float16", _MATRIX), float32)
    for name in ("nvfp4", "fp8_block"):
        yield f"squared_norms-{name}", _call(_error_of_quantizing, "bfloat16", _MATRIX, name)


def calls(on_cpu):
    """Each case's name, and a function that makes its call."""
    groups = [_plain_casts, _casts_with_options, _packed_codes, _blocks, _views, _users_kernels]
    if on_cpu:
        groups.append(_checkpoint_statistics)
    return dict(case for group in groups for case in group())
