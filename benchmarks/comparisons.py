"""The suite that times each job in narrowcast and in its peers."""

from collections import defaultdict
from functools import partial

import torch

import narrowcast as nc
from benchmarks import operations, peers
from benchmarks.data import WIDTH, typed, values

LEVEL = 1 / 1.05
"""The usual target: no slower than the fastest peer, allowing for noise."""

_failures = defaultdict(dict)
"""Why peers failed, for each machine and row. torch takes seconds to fail to compile, so it tries only once."""


def _compare(bench, row, shape, build, least, dtype="bf16", kind="normal"):
    ours, theirs = build(values(bench, shape, dtype, kind))
    seconds, peer_seconds, failures = bench.seconds(ours.call), {}, _failures[bench.label, row]
    for name, call in theirs.items():
        if name in failures or (bench.is_rehearsal and not name.endswith("compiled")):
            continue
        try:
            peer_seconds[name] = bench.seconds(call)
        except torch.OutOfMemoryError:  # That is the fault of the run, not of the peer.
            raise
        except Exception as error:  # Not every peer runs or compiles on every device. The results say which did not.
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    return {
        "value": min(peer_seconds.values()) / seconds if peer_seconds else None,
        "least": least,
        "shape": shape,
        "bytes": ours.moved,
        "seconds": seconds,
        "peers": peer_seconds,
        "failures": failures,
    }


def _cast(x, source, target):
    x = typed(nc.encode(x, source), source) if nc.get_format(source).bits == 8 else x
    return operations.cast(x, target, fresh=True), peers.casts(x, target)


def _cast_half_the_columns(x):
    return _cast(x[:, : WIDTH // 2], "bf16", "e4m3")


def _quantize(x, scheme):
    return operations.quantize(x, scheme, fresh=True), peers.quantizers(x, scheme)


def _quantize_transposed(x):
    return _quantize(x.T, "mxfp8")


def _quantize_swizzled(x, scheme):
    return operations.quantize(x, scheme, swizzled=True, fresh=True), peers.swizzling_quantizers(x, scheme)


def _quantize_finding_the_scale(x):
    ours = operations.quantize(x, "nvfp4", tensor_scale=None, fresh=True)
    return ours, peers.nvfp4_quantizers_that_find_the_scale(x)


def _dequantize_swizzled(x):
    return operations.dequantize(x, "nvfp4", swizzled=True, fresh=True), peers.comfy_kitchen_dequantizers(x, "nvfp4")


def _dequantize(x, scheme):
    return operations.dequantize(x, scheme, fresh=True), peers.dequantizers(x, scheme)


def against_peers(bench):
    """Speed, over that of the fastest peer. Everyone allocates the result."""
    # No larger on many threads than on one, since torchao's eager code takes seconds on this already.
    large = (bench.size // WIDTH, WIDTH) if bench.is_gpu else (min(bench.size, 2**26) // WIDTH, WIDTH)

    def row(name, build, shape=None, least=LEVEL, **data):
        size = f"{shape[0]} x {shape[1]}" if shape else "large"
        if shape and shape[0] * shape[1] < 2**20:
            least = None
        name = f"{name}, {size}"
        return name, partial(_compare, bench, name, shape or large, build, least, **data)

    for source, target in (("f32", "e4m3"), ("bf16", "e4m3"), ("e4m3", "f32"), ("e4m3", "bf16"), ("f32", "bf16")):
        least = 1.5 if target == "e4m3" and bench.is_one_thread else LEVEL
        dtype = "bf16" if source == "bf16" else "f32"
        yield row(f"{source} to {target}", partial(_cast, source=source, target=target), least=least, dtype=dtype)
    for scheme in ("mxfp8", "mxfp6_e3m2", "mxfp4", "nvfp4", "fp8_channel", "fp8_block"):
        least = 4 if bench.is_gpu and "fp4" in scheme else LEVEL
        yield row(f"quantize {scheme}", partial(_quantize, scheme=scheme), least=least)
    yield row("quantize nvfp4, finding the tensor scale", _quantize_finding_the_scale)
    for scheme in ("mxfp8", "mxfp4", "nvfp4", "fp8_block"):
        yield row(f"dequantize {scheme}", partial(_dequantize, scheme=scheme))

    yield row("bf16 to e4m3, half the columns", _cast_half_the_columns)
    yield row("quantize mxfp8, transposed", _quantize_transposed)
    for scheme in ("mxfp8", "nvfp4"):
        yield row(f"quantize {scheme}, swizzled", partial(_quantize_swizzled, scheme=scheme))
    if bench.is_gpu:
        yield row("dequantize nvfp4, swizzled", _dequantize_swizzled)

    for shape in ((1, 4096), (16, 4096), (256, 4096), (4096, 4097)):
        for source, target in (("bf16", "e4m3"), ("e4m3", "bf16")):
            yield row(f"{source} to {target}", partial(_cast, source=source, target=target), shape)
    for scheme in ("mxfp8", "nvfp4"):
        yield row(f"quantize {scheme}", partial(_quantize, scheme=scheme), (64, 4096))
        yield row(f"quantize {scheme}, swizzled", partial(_quantize_swizzled, scheme=scheme), (64, 4096))

    to_e4m3 = partial(_cast, source="f32", target="e4m3")
    yield row("f32 to e4m3, subnormal data", to_e4m3, (1536, 4096), dtype="f32", kind="subnormal")
    yield row("quantize mxfp8, real weights", partial(_quantize, scheme="mxfp8"), (1536, 576), kind="weights")
