"""Carrying the source's scales for activations and the KV cache over to the output."""

import re
from collections.abc import Collection, Iterator

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.layouts.checkpoint import Checkpoint
from narrowcast._checkpoint.layouts.outcome import Group
from narrowcast._checkpoint.models.model import module_of
from narrowcast._checkpoint.tensors.storage import plain
from narrowcast._checkpoint.tensors.tensor import whole

_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale", "qscale_act", "scale_input")
# ModelOpt keeps the cache's scales inside k_proj and v_proj. The others have them on the attention module.
_ATTENTION_SCALE = re.compile(r"(?P<attention>.*?)(\.[qkv]_proj)?\.(?P<ending>([qkv]|kv)_(scale|zero_point))")


def modules_with_input_scales(checkpoint: Checkpoint) -> set[str]:
    names = (entry.name.rpartition(".") for entry in checkpoint.calibration)
    return {module for module, _, ending in names if ending in _INPUT_SCALES}


def carried_scales(
    checkpoint: Checkpoint, layout: WritableLayout, groups: Collection[Group], *, has_attention: bool
) -> Iterator[Transfer]:
    """A transfer for each of the source's scales that the output's config needs. Engines refuse any other."""
    is_same_layout = checkpoint.layout is layout
    needing = {
        module_of(piece.name): group
        for group in groups
        if group.activations.kind == "static" or group.activations.outputs
        for tensor in group.tensors
        for piece in tensor.pieces
    }
    for entry in checkpoint.calibration:
        module, _, ending = entry.name.rpartition(".")
        if match := _ATTENTION_SCALE.fullmatch(entry.name):
            if has_attention:
                name = entry.name if is_same_layout else layout.attention_scale(match["attention"], match["ending"])
                yield _moved(entry, name, layout)
        elif module not in needing:
            continue
        elif is_same_layout and not entry.name.endswith(layout.calibration_suffixes):
            yield _moved(entry, entry.name, layout)
        elif ending in _INPUT_SCALES:
            name, divides = layout.input_scale(module, needing[module].scheme)
            # Only compressed-tensors has an input scale that divides.
            is_inverse = divides != (ending == "input_global_scale")
            yield _inverted(entry, name, layout) if is_inverse else _moved(entry, name, layout)


def _inverted(entry: Entry, name: str, layout: WritableLayout) -> Transfer:
    shape = layout.scalar_shape if entry.size == 1 else (entry.size,)
    return Transfer("invert", whole(plain(entry)), whole(plain(Entry(name, "float32", shape))))


def _moved(entry: Entry, name: str, layout: WritableLayout) -> Transfer:
    shape = layout.scalar_shape if entry.shape in ((), (1,)) else entry.shape
    return Transfer("copy", whole(plain(entry)), whole(plain(Entry(name, entry.dtype, shape))))
