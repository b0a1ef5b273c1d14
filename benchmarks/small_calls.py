"""What a call costs when there is almost nothing to convert."""

from functools import partial

import torch

import narrowcast as nc
from benchmarks import operations
from benchmarks.data import numpy_dtype, values

SIZE, ROUNDS = 4096, 100


def _ratio(bench, library, source, target, most):
    x, name = torch.randn(SIZE, device=bench.device), nc.get_format(target).name
    if library == "NumPy":
        x, dtype = nc.cast(x.numpy(), source), numpy_dtype(name)
        theirs = partial(x.astype, dtype)
    else:
        x, dtype = nc.cast(x, source), getattr(torch, name)
        theirs = partial(x.to, dtype)
    seconds, peer_seconds = bench.seconds_in_turns([partial(nc.cast, x, dtype), theirs], ROUNDS)
    return {"value": seconds / peer_seconds, "most": most, "seconds": seconds, "peer_seconds": peer_seconds}


def _in_a_graph(bench, make):
    """A call's time when it is replayed in a CUDA graph, over its time from Python."""
    call = make(values(bench, (64, SIZE), "bf16")).call
    from_python, seconds = bench.seconds(call), bench.device_seconds(call)
    return {"value": seconds / from_python, "seconds": seconds, "ordinary_seconds": from_python}


def small_calls(bench):
    """Time of a 4096-element cast, over that of ml_dtypes' or torch's own; and what a CUDA graph saves."""
    pairs = [("f32", "e4m3"), ("bf16", "e4m3"), ("e4m3", "f32"), ("e4m3", "bf16")]
    for library, most in [("torch", 1.5)] if bench.is_gpu else [("NumPy", 0.5), ("torch", 1.5)]:
        for source, target in pairs:
            yield f"{library}: {source} to {target}", partial(_ratio, bench, library, source, target, most)
    yield "torch: f32 to bf16", partial(_ratio, bench, "torch", "f32", "bf16", 1.5)
    if bench.is_gpu:
        makers = {
            "bf16 to e4m3": partial(operations.cast, dtype="e4m3", fresh=True),
            "quantize mxfp8, swizzled": partial(operations.quantize, scheme="mxfp8", swizzled=True, fresh=True),
        }
        for name, make in makers.items():
            yield f"in a graph: {name}, 64 x 4096", partial(_in_a_graph, bench, make)
