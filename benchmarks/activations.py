"""The suite for a layer's activations on a GPU: from one row of 4096 to a few thousand."""

from functools import partial

import torch

from benchmarks import fused_kernels, operations, peers, schemes
from benchmarks.data import WIDTH, as_torch, values

ROW_COUNTS = (1, 8, 64, 512, 2048, 8192)
FEW_ROWS = 64
ROUNDS = 20


def _in_a_graph(bench, calls):
    return [bench.device_seconds(call) for call in calls]


def _from_python(bench, calls):
    return bench.seconds_in_turns(calls, ROUNDS)


_CLOCKS = {"in a graph": _in_a_graph, "from Python": _from_python}


def _ratio(bench, clock, build, rows, most):
    seconds, peer_seconds = _CLOCKS[clock](bench, build(values(bench, (rows, WIDTH), "bf16")))
    return {"value": seconds / peer_seconds, "most": most, "seconds": seconds, "peer_seconds": peer_seconds}


def _beside_compiled_torch(x, layer, scheme):
    return fused_kernels.ours(x, layer, scheme, fresh=True).call, fused_kernels.compiled_torch(x, layer, scheme)


def _beside_a_cast(x, scheme, **options):
    return operations.quantize(x, scheme, **options).call, partial(as_torch(x).to, torch.float8_e4m3fn)


def _beside_comfy_kitchen(x, scheme):
    ours = operations.quantize(x, scheme, swizzled=True, fresh=True)
    return ours.call, peers.comfy_kitchen_quantizers(x, scheme)["comfy-kitchen"]


def activations(bench):
    """Time, over that of the same job in compiled torch for a layer, and of torch's FP8 cast for `quantize` alone."""
    if not bench.is_gpu:
        return

    def row(clock, name, build, most, rows=FEW_ROWS):
        return f"{clock}: {name}, {rows} x {WIDTH}", partial(_ratio, bench, clock, build, rows, most)

    jobs = [("RMSNorm", scheme, 1) for scheme in fused_kernels.SCHEMES] + [("SiLU-gate", "fp8_channel", None)]
    for layer, scheme, most in jobs:
        build = partial(_beside_compiled_torch, layer=layer, scheme=scheme)
        for rows in ROW_COUNTS:
            for clock in _CLOCKS:
                yield row(clock, f"{layer} to {scheme}", build, most, rows)

    quantizers = {f"quantize {scheme}": partial(_beside_a_cast, scheme=scheme) for scheme in schemes.PLAIN}
    nvfp4 = quantizers["quantize nvfp4"]
    quantizers |= {
        "quantize mxfp8, swizzled": partial(quantizers["quantize mxfp8"], swizzled=True),
        "quantize nvfp4, swizzled": partial(nvfp4, swizzled=True),
        "quantize nvfp4, finding the tensor scale": partial(nvfp4, tensor_scale=None),
        "quantize nvfp4, swizzled, finding the tensor scale": partial(nvfp4, swizzled=True, tensor_scale=None),
    }
    on_the_device = {"quantize nvfp4, swizzled": 2, "quantize nvfp4, swizzled, finding the tensor scale": 3}
    for name, build in quantizers.items():
        yield row("in a graph", name, partial(build, fresh=True), on_the_device.get(name))
        yield row("from Python", name, partial(build, fresh=True), 2)
        yield row("from Python", f"{name}, into out", build, 2)

    for scheme in ("mxfp8", "nvfp4") if peers.is_installed("comfy_kitchen") else ():
        build = partial(_beside_comfy_kitchen, scheme=scheme)
        yield row("in a graph", f"quantize {scheme}, swizzled, beside comfy-kitchen", build, None)
