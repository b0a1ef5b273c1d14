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
from benchmarks.activations import activations
from benchmarks.comparisons import against_peers
from benchmarks.data import large
from benchmarks.shares import fused, shares, views
from benchmarks.small_calls import small_calls


def _slowdown(bench, dtype, make, variant, most=3, **data):
    ordinary = bench.seconds(make(large(bench, dtype)).call)
    seconds = bench.seconds((variant or make)(large(bench, dtype, **data)).call)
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
    for scheme in ("mxfp8", "mxfp4", "nvfp4", "fp8_block", "fp8_channel", "int4_group"):
        for call in (operations.quantize, operations.dequantize):
            make = partial(call, scheme=scheme)
            yield f"{call.__name__} {scheme}, subnormal data", row("bf16", make, None, kind="subnormal")
    for call in (operations.quantize, operations.dequantize):
        for block in ((32, 1), (32, 32), (1, 24), (-1, 1)):
            made = nc.Scheme("e4m3", block, "e8m0")
            yield (
                f"{call.__name__} e4m3 in {block}",
                row("bf16", partial(call, scheme="mxfp8"), partial(call, scheme=made)),
            )
        in_24 = partial(call, scheme=nc.Scheme("e2m1", (1, 24), "e8m0"))
        yield f"{call.__name__} e2m1 in (1, 24)", row("bf16", partial(call, scheme="mxfp4"), in_24)
    for scheme in ("mxfp4", "mxfp8", "nvfp4", "int4_group", "fp8_group"):
        quantize = partial(operations.quantize, scheme=scheme)
        yield f"quantize {scheme}, stochastic", row("bf16", quantize, partial(quantize, rounding=nc.Stochastic(1)))
        yield f"quantize {scheme}, best", row("bf16", quantize, partial(quantize, rule="best"), most=8)


def _extra_memory(bench, call):
    x = large(bench, "bf16")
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


def _first_calls_of_a_process(device, bytecode):
    """CUDA's cache on disk is off."""
    settings = {"PYTHONPYCACHEPREFIX": bytecode.name, "PYTHONDONTWRITEBYTECODE": "", "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-m", "benchmarks.first_calls", device]
    return json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=Path(__file__).parent.parent))


@cache
def _bytecode(device):
    """A folder of bytecode, such as an install writes."""
    folder = tempfile.TemporaryDirectory()
    _first_calls_of_a_process(device, folder)
    return folder


@cache
def _first_calls(device):
    return [_first_calls_of_a_process(device, _bytecode(device)) for _ in range(2)]


def _first_call(bench, name, most):
    if bench.is_rehearsal:
        _bytecode(bench.device)
        return {}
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


SUITES = {
    "shares": shares,
    "views": views,
    "fused": fused,
    "activations": activations,
    "cliffs": cliffs,
    "peers": against_peers,
    "overheads": overheads,
    "small": small_calls,
}
