"""What is measured, and each row's target. A suite yields (name, measure); `measure()` returns the row's figures."""

import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import cache, partial
from pathlib import Path

import torch

import narrowcast as nc
from benchmarks import operations
from benchmarks.comparisons import against_peers
from benchmarks.data import WIDTH, values
from benchmarks.small_calls import small_calls

MX = ("mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4", "mxint8")
SHORT_BLOCKS = (*MX, "nvfp4", "fp8_group", "int4_group")


def _large(bench, dtype, kind="normal", width=WIDTH):
    return values(bench, (bench.size // width, width), dtype, kind)


def _share(bench, make, dtype, least, rows=None):
    operation = make(values(bench, (rows, WIDTH), dtype) if rows else _large(bench, dtype))
    seconds = bench.seconds(operation.call)
    return {"value": operation.moved / seconds / bench.copy_rate, "least": least, "seconds": seconds}


def shares(bench):
    """Share of the copy rate, on large arrays."""
    alone = not bench.is_gpu and bench.threads == 1
    general = None if alone else 0.9 if bench.is_gpu else 0.8

    def row(name, make, dtype="bf16", one_thread=None, gpu=general, least=general):
        return name, partial(_share, bench, make, dtype, one_thread if alone else gpu if bench.is_gpu else least)

    if not bench.is_gpu:
        yield row("limit: only reading, by NumPy", partial(operations.read, threads=bench.threads), least=None)
        yield row("limit: the system zeroing fresh pages", partial(operations.fault, threads=bench.threads), least=None)
    for scheme in ("mxfp8", "nvfp4", "fp8_block") if alone else ():
        make = partial(operations.quantize, scheme=scheme)
        yield f"limit: quantize {scheme} within the cache", partial(_share, bench, make, "bf16", least=None, rows=64)
    for dtype in ("f32", "bf16", "f16"):
        for name, format in nc.FORMATS.items():
            if format.bits > 8 or (dtype == "f16" and name not in ("float8_e4m3fn", "float6_e3m2fn")):
                continue
            fp8 = name in ("float8_e4m3fn", "float8_e5m2")
            gpu = 0.95 if fp8 else general
            encoding = (
                {"f32": 0.9, "bf16": 0.8}.get(dtype) if fp8 else 0.8 if (dtype, format.bits) == ("f32", 6) else None
            )
            yield row(f"{dtype} to {name}", partial(operations.encode, format=name), dtype, encoding, gpu)
            yield row(
                f"{name} to {dtype}",
                partial(operations.decode, format=name),
                dtype,
                0.9 if fp8 and dtype == "f32" else None,
                gpu,
            )
    for source, target in (("f32", "bf16"), ("f32", "f16"), ("bf16", "f32"), ("f16", "bf16"), ("f64", "f32")):
        yield row(f"{source} to {target}", partial(operations.cast, dtype=target), source)
    yield row("interleaved int4 to e4m3fnuz", operations.int4_to_float8)
    for scheme in nc.SCHEMES:
        short = {"least": general, "gpu": general} if scheme in SHORT_BLOCKS else {"least": None, "gpu": None}
        short["gpu"] = 0.85 if scheme == "fp8_block" else short["gpu"]
        one_thread = 0.6 if scheme in MX else 0.35 if scheme in ("nvfp4", "fp8_block") else None
        yield row(f"quantize {scheme}", partial(operations.quantize, scheme=scheme), one_thread=one_thread, **short)
        yield row(f"dequantize {scheme}", partial(operations.dequantize, scheme=scheme), one_thread=0.8)
    yield row("user kernel: decode, multiply, add, encode", operations.fused_kernel, least=None)
    others = {
        "bf16 to e4m3, scaled": partial(operations.encode, format="e4m3", scale=0.01),
        "e4m3 to bf16, scaled": partial(operations.decode, format="e4m3", scale=0.01),
        "bf16 to e3m2, checked": partial(operations.encode, format="e3m2", packing="msb", overflow="raise"),
        "round bf16 to e4m3": partial(operations.round_trip, format="e4m3"),
        "transcode e4m3 to e5m2": partial(operations.transcode, source="e4m3", target="e5m2"),
        "pack 6 bits": partial(operations.pack, bits=6),
        "unpack 6 bits": partial(operations.unpack, bits=6),
        "codes_equal e4m3": operations.codes_equal,
        "quantize nvfp4, finding the tensor scale": partial(operations.quantize, scheme="nvfp4", tensor_scale=None),
        "fake_quantize mxfp4": partial(operations.fake_quantize, scheme="mxfp4"),
    }
    for name, make in others.items():
        yield row(name, make, least=None, gpu=None)


def _slowdown(bench, dtype, make, variant, most=3, **data):
    ordinary = bench.seconds(make(_large(bench, dtype)).call)
    seconds = bench.seconds((variant or make)(_large(bench, dtype, **data)).call)
    return {"value": seconds / ordinary, "most": most, "seconds": seconds, "ordinary_seconds": ordinary}


def cliffs(bench):
    """Time, over that of the ordinary neighbour."""
    row = partial(partial, _slowdown, bench)
    for format in ("e4m3", "e2m1"):
        encode = partial(operations.encode, format=format)
        for rounding in ("nearest_away", "zero", "up", nc.Stochastic(1)):
            name = rounding if isinstance(rounding, str) else "stochastic"
            yield f"bf16 to {format}, {name}", row("bf16", encode, partial(encode, rounding=rounding))
        yield f"f32 to {format}, stochastic", row("f32", encode, partial(encode, rounding=nc.Stochastic(1)))
        yield f"f32 to {format}, subnormal data", row("f32", encode, None, kind="subnormal")
    encode, decode = (partial(call, format="e4m3") for call in (operations.encode, operations.decode))
    yield "e4m3 to bf16, without out", row("bf16", decode, partial(decode, fresh=True), most=None)
    yield "bf16 to e4m3, nonfinite", row("bf16", encode, partial(encode, overflow="nonfinite"))
    yield "bf16 to e4m3, unaligned", row("bf16", encode, lambda x: encode(x.reshape(-1)[1:]))
    for format in (nc.FloatFormat(2, 2, specials="finite"), nc.FloatFormat(3, 3, specials="ieee"), nc.IntFormat(3)):
        yield f"bf16 to {format.name}", row("bf16", encode, partial(encode, format=format))
        yield f"{format.name} to bf16", row("bf16", decode, partial(decode, format=format))
    for width in (4097, 101):
        for name, call in (("bf16 to e2m1", operations.encode), ("e2m1 to bf16", operations.decode)):
            yield f"{name}, width {width}", row("bf16", partial(call, format="e2m1"), None, width=width)
    for scheme in ("mxfp4", "nvfp4", "fp8_block", "fp8_channel"):
        for call in (operations.quantize, operations.dequantize):
            name, make = f"{call.__name__} {scheme}", partial(call, scheme=scheme)
            for width in (576, 4097, 101):
                yield f"{name}, width {width}", row("bf16", make, None, width=width)
            yield f"{name}, subnormal data", row("bf16", make, None, kind="subnormal")
    for call in (operations.quantize, operations.dequantize):
        for block in ((32, 1), (32, 32), (1, 24), (-1, 1)):
            made = nc.Scheme("e4m3", block, "e8m0")
            yield (
                f"{call.__name__} e4m3 in {block}",
                row("bf16", partial(call, scheme="mxfp8"), partial(call, scheme=made)),
            )
    for scheme in ("mxfp4", "mxfp8", "nvfp4", "int4_group", "fp8_group"):
        quantize = partial(operations.quantize, scheme=scheme)
        yield f"quantize {scheme}, stochastic", row("bf16", quantize, partial(quantize, rounding=nc.Stochastic(1)))
        yield f"quantize {scheme}, best", row("bf16", quantize, partial(quantize, rule="best"), most=8)


def _extra_memory(bench, call):
    x = _large(bench, "bf16")
    call(x)
    if bench.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        result = call(x)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    else:
        tracemalloc.start()
        result = call(x)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        extra = peak - kept
    del result
    return {"value": extra / x.nbytes, "most": 0.001}


@cache
def _first_calls(device):
    """Three new processes. The first writes bytecode, as an install does. CUDA's cache on disk is off."""
    with tempfile.TemporaryDirectory() as bytecode:
        settings = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": "", "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", "benchmarks.first_calls", device]
        root = Path(__file__).parent.parent
        return [json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=root)) for _ in range(3)]


def _first_call(bench, name, most):
    seconds = min(run[name] for run in _first_calls(bench.device))
    return {"value": seconds, "most": None if bench.is_gpu else most}


def overheads(bench):
    """Temporary memory as a share of the input, and the seconds that a kernel's first call takes."""
    yield "memory: encode", partial(_extra_memory, bench, partial(nc.encode, format="e3m2", packing="msb"))
    for scheme in ("nvfp4", "fp8_block", "fp8_tensor"):
        yield f"memory: quantize {scheme}", partial(_extra_memory, bench, partial(nc.quantize, scheme=scheme))
    targets = {
        "import": 0.1,
        "cast, loading the compiler": None,
        "encode": 0.2,
        "quantize mxfp4": 0.2,
        "quantize nvfp4, best": 0.2,
    }
    for name, most in targets.items():
        yield f"first call: {name}", partial(_first_call, bench, name, most)


SUITES = {"shares": shares, "cliffs": cliffs, "peers": against_peers, "overheads": overheads, "small": small_calls}
