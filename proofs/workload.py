"""A short run of every kind of kernel, on shapes that end in partial steps, words and blocks."""

import math

import numpy as np

import narrowcast as nc
from tests import oracle
from tests.api.harness import STOCHASTIC
from tests.api.products import MANY_ROWS, check_linear
from tests.oracle.inputs import normal
from tests.oracle.weights import random_weight

SHAPES = ((1,), (67,), (8209,), (3, 131), (2, 129, 161), (4, 256), (19, 4224))
_SCHEMES = ("mxfp4", "mxfp6_e3m2", "nvfp4", "fp8_block", "fp8_tensor", "int8_channel", "int4_group")
_SCHEMES += ("uint4_group", "nf4", "q4_k", "q6_k")
_ROWS_OF_X = (1, 3, 9, 19, 70, MANY_ROWS)


@nc.kernel
def _fused(x, codes, gain):
    return x * gain + codes.view("e4m3"), x > 0


def elements(backend, shape):
    x, halves, count, gain = normal(shape, deviation=3), normal(shape, "bfloat16"), shape[-1], np.array(0.3, np.float32)
    codes = backend.check("encode", halves, "e4m3", scale=gain)
    backend.check("decode", codes, "e4m3", dtype="bfloat16")
    backend.check("round", halves, "e5m2", rounding=STOCHASTIC)
    backend.check("cast", x, "float64")
    backend.check("cast", x, "float16")
    packed = backend.check("encode", x, "e3m2", packing="msb", overflow="raise")
    backend.check("decode", packed, "e3m2", packing="msb", count=count)
    backend.check("codes_equal", packed, packed, "e3m2", packing="msb", count=count)
    backend.check("unpack", backend.check("pack", codes, 3), 3, count=count)
    words = backend.check("encode", x, "int4", packing="interleaved")
    options = {"source_packing": "interleaved", "source_scale": 1 / 16, "count": count}
    backend.check("transcode", words, "int4", "e4m3fnuz", **options)
    results = _fused(*map(backend.put, (x, codes, gain)), **backend.options)
    for result, expected in zip(results, (x * gain + oracle.decode(codes, "e4m3"), x > 0), strict=True):
        oracle.assert_same(backend.get(result), expected)


def blocks(backend, shape, schemes=_SCHEMES):
    x = normal(shape, "bfloat16")
    for scheme in schemes:
        quantized = backend.check("quantize", x, scheme, rule="best" if scheme == "int4_group" else None)
        expected = backend.check("dequantize", quantized._replace(scheme=scheme), dtype="bfloat16")
        if scheme in ("nvfp4", "fp8_block"):
            oracle.assert_same(backend.call("fake_quantize", x, scheme), expected)


def products(backend, shape, schemes=_SCHEMES):
    """`shape` is the weight's, once its leading axes are joined. The dtypes take turns."""
    outputs, columns = math.prod(shape[:-1]), shape[-1]
    dtypes = [dtype for dtype in ("bfloat16", "float32", "float16") if backend.holds(dtype)]
    for first, scheme in enumerate(schemes):
        weight = random_weight(scheme, (outputs, columns), swizzled=scheme == "mxfp4")
        for turn, rows in enumerate(_ROWS_OF_X, first):
            dtype = dtypes[turn % len(dtypes)]
            check_linear(backend, normal((rows, columns), dtype), weight, normal(outputs, dtype))


def prove(backend, shapes=SHAPES):
    """Every kind of kernel on awkward shapes, beside the oracle. The sanitizer and the emulators run this."""
    for shape in shapes:
        elements(backend, shape)
        blocks(backend, shape)
        # WebGPU has no `linear`.
        if backend.name != "webgpu":
            products(backend, shape)
    print(f"{backend}: every call matches on {len(shapes)} shapes")
