"""A layer and `quantize` in one kernel: the examples' kernels, and the same jobs in compiled torch."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import narrowcast as nc
from benchmarks import operations, peers

SCHEMES = ("fp8_channel", "fp8_group", "mxfp8", "nvfp4")


def _example(name):
    """By its path, since any installed package that is called `examples` would hide the folder."""
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"{name}.py"))[name]


class _Layer(NamedTuple):
    kernel: Callable
    in_torch: Callable
    further_arguments: Callable
    """From the first array to the second, and any numbers."""


LAYERS = {
    "RMSNorm": _Layer(_example("rms_norm_quantize"), peers.rms_norm, lambda x: (x[-1], x.shape[-1])),
    # The second array has memory of its own, since one array read twice would come from the cache.
    "SiLU-gate": _Layer(_example("silu_gate_quantize"), peers.silu_gate, lambda x: (nc.round(x, "e4m3"),)),
}


def ours(x, layer, scheme, fresh=False):
    second, *numbers = LAYERS[layer].further_arguments(x)
    options = {"fresh": fresh, **operations.given_scale(scheme)}
    call, moved = operations.operation(LAYERS[layer].kernel, x, second, *numbers, scheme, **options)
    return operations.Operation(call, moved + second.nbytes)


def compiled_torch(x, layer, scheme):
    second, *_ = LAYERS[layer].further_arguments(x)
    return peers.compiled_with_quantize(LAYERS[layer].in_torch, scheme, x, second)
