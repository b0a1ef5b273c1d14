"""narrowcast's calls, and some that show a machine's limits, each with the bytes that it has to read and write."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import narrowcast as nc
from benchmarks.data import TENSOR_SCALE, as_torch, typed


class Operation(NamedTuple):
    call: Callable
    moved: int


def operation(function, source, *arguments, fresh=False, **options):
    """The call writes into `out`, unless it is to allocate a `fresh` result."""
    out = function(source, *arguments, **options)
    options = options if fresh else {**options, "out": out}
    return Operation(partial(function, source, *arguments, **options), source.nbytes + out.nbytes)


def _in_parts(function, array, threads):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, np.array_split(array.reshape(-1).view(np.int64), threads)))


def read(x, threads):
    return Operation(lambda: _in_parts(np.max, x, threads), x.nbytes)


def fault(x, threads):
    return Operation(lambda: _in_parts(lambda part: part[::512].fill(1), np.empty_like(x), threads), x.nbytes)


def torch_copy(view):
    tensor = as_torch(view)
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return Operation(partial(out.copy_, tensor), 2 * tensor.nbytes)


def packing_of(format):
    return "lsb" if nc.get_format(format).bits < 8 else None


def encode(x, format, **options):
    return operation(nc.encode, x, format, **{"packing": packing_of(format), **options})


def decode(x, format, **options):
    packing = options.setdefault("packing", packing_of(format))
    codes = nc.encode(x, format, packing=packing)
    return operation(nc.decode, codes, format, dtype=x.dtype, count=x.shape[-1], **options)


def cast(x, dtype, **options):
    return operation(nc.cast, x, dtype, **options)


def round_trip(x, format, **options):
    return operation(nc.round, x, format, **options)


def int4_to_float8(x):
    words = nc.encode(x, "int4", packing="interleaved", scale=0.25)
    return operation(nc.transcode, words, "int4", "e4m3fnuz", source_packing="interleaved", source_scale=1 / 16)


def transcode(x, source, target):
    return operation(nc.transcode, nc.encode(x, source), source, target)


def pack(x, bits):
    return operation(nc.pack, nc.encode(x, "e4m3"), bits)


def unpack(x, bits):
    return operation(nc.unpack, nc.pack(nc.encode(x, "e4m3"), bits), bits)


def codes_equal(x):
    a, b = nc.encode(x, "e4m3"), nc.encode(x, "e4m3", rounding="zero")
    return Operation(lambda: nc.codes_equal(a, b, "e4m3"), 3 * a.nbytes)


def given_scale(scheme):
    return {"tensor_scale": TENSOR_SCALE} if nc.get_scheme(scheme).two_level else {}


def quantize(x, scheme, **options):
    """A two-level scheme is given its tensor scale, unless `tensor_scale` is None."""
    return operation(nc.quantize, x, scheme, **given_scale(scheme) | options)


def fake_quantize(x, scheme, **options):
    return operation(nc.fake_quantize, x, scheme, **given_scale(scheme), **options)


def dequantize(x, scheme, swizzled=False, **options):
    return operation(nc.dequantize, nc.quantize(x, scheme, swizzled=swizzled), dtype=x.dtype, **options)


def fused_kernel(x):
    @nc.kernel
    def multiply_add(a, b, factor):
        return (a * factor + b).to("e4m3")

    a, b = (typed(nc.encode(x, "e4m3", scale=scale), "e4m3") for scale in (1.0, 0.3))
    out = multiply_add(a, b, 0.5)
    return Operation(lambda: multiply_add(a, b, 0.5, out=out), 3 * a.nbytes)
