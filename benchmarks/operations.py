"""narrowcast's calls, and two that show a machine's limits, each with the bytes that it has to read and write."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import narrowcast as nc
from benchmarks.data import TENSOR_SCALE, typed


class Operation(NamedTuple):
    call: Callable
    moved: int


def _elementwise(function, source, *arguments, fresh=False, **options):
    out = function(source, *arguments, **options)
    options = options if fresh else {**options, "out": out}
    return Operation(lambda: function(source, *arguments, **options), source.nbytes + out.nbytes)


def _in_parts(function, array, threads):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, np.array_split(array.reshape(-1).view(np.int64), threads)))


def read(x, threads):
    return Operation(lambda: _in_parts(np.max, x, threads), x.nbytes)


def fault(x, threads):
    return Operation(lambda: _in_parts(lambda part: part[::512].fill(1), np.empty_like(x), threads), x.nbytes)


def packing_of(format):
    return "lsb" if nc.get_format(format).bits < 8 else None


def encode(x, format, **options):
    return _elementwise(nc.encode, x, format, **{"packing": packing_of(format), **options})


def decode(x, format, **options):
    packing = options.setdefault("packing", packing_of(format))
    codes = nc.encode(x, format, packing=packing)
    return _elementwise(nc.decode, codes, format, dtype=x.dtype, count=x.shape[-1], **options)


def cast(x, dtype, **options):
    return _elementwise(nc.cast, x, dtype, **options)


def round_trip(x, format, **options):
    return _elementwise(nc.round, x, format, **options)


def int4_to_float8(x):
    words = nc.encode(x, "int4", packing="interleaved", scale=0.25)
    return _elementwise(nc.transcode, words, "int4", "e4m3fnuz", source_packing="interleaved", source_scale=1 / 16)


def transcode(x, source, target):
    return _elementwise(nc.transcode, nc.encode(x, source), source, target)


def pack(x, bits):
    return _elementwise(nc.pack, nc.encode(x, "e4m3"), bits)


def unpack(x, bits):
    return _elementwise(nc.unpack, nc.pack(nc.encode(x, "e4m3"), bits), bits)


def codes_equal(x):
    a, b = nc.encode(x, "e4m3"), nc.encode(x, "e4m3", rounding="zero")
    return Operation(lambda: nc.codes_equal(a, b, "e4m3"), 3 * a.nbytes)


def _given_scale(scheme):
    return {"tensor_scale": TENSOR_SCALE} if nc.get_scheme(scheme).two_level else {}


def quantize(x, scheme, **options):
    """A two-level scheme is given its tensor scale. `quantize` has no `out`, so the result is always fresh memory."""
    options = {**_given_scale(scheme), **options}
    q = nc.quantize(x, scheme, **options)
    return Operation(lambda: nc.quantize(x, scheme, **options), x.nbytes + q.data.nbytes + q.scales.nbytes)


def quantize_and_swizzle(x, scheme):
    def call():
        q = nc.quantize(x, scheme)
        return q.data, nc.swizzle_scales(q.scales)

    return Operation(call, x.nbytes + sum(part.nbytes for part in call()))


def fake_quantize(x, scheme):
    return Operation(lambda: nc.fake_quantize(x, scheme, **_given_scale(scheme)), 2 * x.nbytes)


def dequantize(x, scheme, fresh=False):
    q = nc.quantize(x, scheme)
    options = {} if fresh else {"out": nc.dequantize(q, dtype=x.dtype)}
    return Operation(lambda: nc.dequantize(q, dtype=x.dtype, **options), x.nbytes + q.data.nbytes + q.scales.nbytes)


def fused_kernel(x):
    @nc.kernel
    def multiply_add(a, b, factor):
        return (a * factor + b).to("e4m3")

    a, b = (typed(nc.encode(x, "e4m3", scale=scale), "e4m3") for scale in (1.0, 0.3))
    out = multiply_add(a, b, 0.5)
    return Operation(lambda: multiply_add(a, b, 0.5, out=out), 3 * a.nbytes)
