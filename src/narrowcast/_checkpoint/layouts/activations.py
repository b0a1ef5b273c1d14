"""How a checkpoint tells its runtime to quantize activations and the KV cache.

narrowcast never quantizes them itself: it only declares them. Every layout's settings are held in the terms of
compressed-tensors, which can express all the others.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from narrowcast._checkpoint.tensors.scheme_names import block_kind, family_of
from narrowcast._spec.formats import E4M3, E4M3FNUZ
from narrowcast._spec.schemes import Scheme

Arguments = dict[str, Any]
"""One of compressed-tensors' QuantizationArgs, as JSON."""

ActivationKind = Literal["none", "dynamic", "static"]


@dataclass(frozen=True)
class Activations:
    """The quantization of one layer's inputs and outputs."""

    inputs: Arguments | None = None
    outputs: Arguments | None = None

    def __hash__(self) -> int:
        return hash((self.kind, self.group_size))

    @property
    def kind(self) -> ActivationKind:
        """Static activations need a stored scale for each layer. NVFP4's, which are "local", need one too."""
        if not self.inputs:
            return "none"
        return "dynamic" if self.inputs.get("dynamic") is True else "static"

    @property
    def group_size(self) -> int | None:
        size = (self.inputs or {}).get("group_size")
        return size if isinstance(size, int) and size > 0 else None


@dataclass(frozen=True)
class Attention:
    """The quantization of the KV cache, and the config groups for queries."""

    kv_cache: Arguments | None = None
    groups: tuple[dict[str, Any], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.kv_cache or self.groups)


def _arguments(bits: int, type: str, strategy: str, group_size: int | None, dynamic: bool | str) -> Arguments:
    return {
        "num_bits": bits,
        "type": type,
        "symmetric": True,
        "dynamic": dynamic,
        "strategy": strategy,
        "group_size": group_size,
    }


def _microscaled(bits: int) -> Activations:
    return Activations(_arguments(bits, "float", "group", 32, dynamic=True) | {"scale_dtype": "torch.uint8"})


WEIGHT_ONLY = Activations()
STATIC_FP8 = Activations(_arguments(8, "float", "tensor", None, dynamic=False))
STATIC_NVFP4 = Activations(
    _arguments(4, "float", "tensor_group", 16, dynamic="local") | {"scale_dtype": "torch.float8_e4m3fn"}
)
DYNAMIC_NVFP4 = Activations(_arguments(4, "float", "tensor_group", 16, dynamic=True))
FP8_KV_CACHE = Attention(STATIC_FP8.inputs)

_DYNAMIC = {
    "int8_channel": Activations(_arguments(8, "int", "token", None, dynamic=True)),
    "mxfp8": _microscaled(8),
    "mxfp6_e2m3": _microscaled(8),
    "mxfp4": _microscaled(4),
}


def static_activations(scheme: Scheme, wanted: Activations | None = None) -> Activations | None:
    """What one stored input scale means beside such weights, in ModelOpt and ComfyUI. None unless that is `wanted`."""
    static = {"nvfp4": STATIC_NVFP4, "fp8_tensor": STATIC_FP8}.get(family_of(scheme))
    if not (static and static.inputs) or wanted is None:
        return static
    keys = ("num_bits", "type", "strategy")
    is_wanted = wanted.kind == "static" and all((wanted.inputs or {}).get(key) == static.inputs[key] for key in keys)
    return static if is_wanted else None


@functools.lru_cache(256)
def dynamic_activations(scheme: Scheme) -> Activations | None:
    """What compressed-tensors' presets pair with such weights, if that needs no calibration."""
    if activations := _DYNAMIC.get(family_of(scheme)):
        return activations
    if scheme.element not in (E4M3, E4M3FNUZ):
        return None
    if scheme.block and block_kind(scheme) != "channel":
        return Activations(_arguments(8, "float", "group", scheme.block[1], dynamic=True))
    return Activations(_arguments(8, "float", "token", None, dynamic=True))
