"""The schemes that have names in checkpoints, and the name of any other."""

import functools

from narrowcast._checkpoint.tensors.shared_schemes import affine_scheme, part_names
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import E4M3, E4M3FNUZ, E8M0, FLOAT32, Format, IntFormat, is_standard_float
from narrowcast._spec.schemes import SCHEMES, FittedScheme, Scheme

CHECKPOINT_SCHEMES = {
    **SCHEMES,
    "fp8_block_ue8m0": Scheme(E4M3, (128, 128), E8M0),
    **{f"uint{bits}_affine": affine_scheme(bits, 64, FLOAT32) for bits in (2, 3, 5, 6, 8)},
    **{
        f"{name}_fnuz": Scheme(E4M3FNUZ, scheme.block, scheme.scale)
        for name, scheme in SCHEMES.items()
        if name.startswith("fp8_")
    },
}


@functools.lru_cache(256)
def _relatives(scheme: Scheme) -> dict[str, Scheme]:
    """The named schemes that differ from this one only in their blocks, or in the width of float scales."""
    return {name: known for name, known in CHECKPOINT_SCHEMES.items() if _is_relative(known, scheme)}


def _is_relative(known: Scheme, scheme: Scheme) -> bool:
    if isinstance(known, FittedScheme):
        # Each of ggml's names stands for one exact scheme. The others leave the format of their scales to a layout.
        if known.scale != FLOAT32 or part_names(known) != part_names(scheme):
            return known == scheme
    elif isinstance(scheme, FittedScheme) and not scheme.zero_point:
        return False
    has_like_scales = known.scale == scheme.scale or (
        is_standard_float(known.scale) and is_standard_float(scheme.scale)
    )
    return known.element == scheme.element and known.two_level == scheme.two_level and has_like_scales


def describe(format: Format, scheme: Scheme | None = None) -> str:
    """The nearest name that `--to` takes, and a scheme's differences from it."""
    if not scheme:
        return format.name
    for name, known in _relatives(scheme).items():
        if known.block == scheme.block:
            return name
    block = "x".join(map(str, scheme.block)) if scheme.block else "whole"
    text = f"{scheme.element.name} {block} blocks, {scheme.scale.name} scales"
    if isinstance(scheme, FittedScheme) and not scheme.is_symmetric:
        text += ", zero points" if scheme.zero_point else ", offsets"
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
    # Sorting puts the scheme's own name first, if it has one.
    for name, known in sorted(_relatives(scheme).items(), key=lambda item: item[1] != scheme):
        if block_kind(known) == block_kind(scheme):
            return name
    if isinstance(scheme, FittedScheme) and scheme.element.min == 0 and not scheme.super_block:
        return f"{scheme.element.name}_{block_kind(scheme) if scheme.zero_point else 'affine'}"
    if scheme.element == IntFormat(scheme.element.bits) and is_standard_float(scheme.scale):
        return f"int{scheme.element.bits}_{block_kind(scheme)}"
    return None
