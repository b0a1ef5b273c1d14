"""The schemes that have names in checkpoints, and the name of any other."""

import functools

from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import E4M3, E4M3FNUZ, E8M0, Format, IntFormat, is_standard_float
from narrowcast._spec.schemes import SCHEMES, Scheme

CHECKPOINT_SCHEMES = {
    **SCHEMES,
    "fp8_block_ue8m0": Scheme(E4M3, (128, 128), E8M0),
    **{
        f"{name}_fnuz": Scheme(E4M3FNUZ, scheme.block, scheme.scale)
        for name, scheme in SCHEMES.items()
        if name.startswith("fp8_")
    },
}


@functools.lru_cache(256)
def _relatives(scheme: Scheme) -> dict[str, Scheme]:
    """The named schemes that differ from this one only in their blocks, or in the width of float scales."""
    return {
        name: known
        for name, known in CHECKPOINT_SCHEMES.items()
        if known.element == scheme.element
        and known.two_level == scheme.two_level
        and (known.scale == scheme.scale or (is_standard_float(known.scale) and is_standard_float(scheme.scale)))
    }


def describe(format: Format, scheme: Scheme | None = None) -> str:
    """The nearest name that `--to` takes, and a scheme's differences from it."""
    if not scheme:
        return format.name
    for name, known in _relatives(scheme).items():
        if known.block == scheme.block:
            return name
    block = "x".join(map(str, scheme.block)) if scheme.block else "whole"
    text = f"{scheme.element.name} {block} blocks, {scheme.scale.name} scales"
    return f"{text}, two-level" if scheme.two_level else text


def stored_encoding_name(tensor: Tensor) -> str:
    return describe(tensor.format, tensor.scheme) if tensor.format else tensor.pieces[0].data.dtype


def block_kind(scheme: Scheme) -> str:
    match scheme.block:
        case None:
            return "tensor"
        case (1, -1):
            return "channel"
        case (1, _):
            return "group"
    return "block"


def family_of(scheme: Scheme) -> str:
    """The scheme's name, whatever the size of its groups or tiles. The tables of runtimes and architectures use it."""
    return _known_family(scheme) or describe(scheme.element, scheme)


@functools.lru_cache(256)
def _known_family(scheme: Scheme) -> str | None:
    for name, known in _relatives(scheme).items():
        if block_kind(known) == block_kind(scheme):
            return name
    if scheme.element == IntFormat(scheme.element.bits) and is_standard_float(scheme.scale):
        return f"int{scheme.element.bits}_{block_kind(scheme)}"
    return None
