"""The transfers that fill a GGUF file."""

from collections import defaultdict
from collections.abc import Iterator

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_types import GgufEntry, slice_of
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.gguf_choice import TypeChoice, keeps_codes
from narrowcast._checkpoint.convert.gguf_contents import Contents
from narrowcast._checkpoint.convert.request import Request
from narrowcast._checkpoint.convert.transfer import Action, Transfer
from narrowcast._checkpoint.gguf.placements import Placement, Slot
from narrowcast._checkpoint.gguf.storage import UndecodedStorage, gguf_storage, scale_name
from narrowcast._checkpoint.models.model import module_of
from narrowcast._checkpoint.tensors.storage import plain
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._checkpoint.tensors.windows import grid_of

# How layouts end the name of a layer's scale for 4-bit activations, and what makes it llama.cpp's, which multiplies.
_INPUT_SCALES: dict[str, Action] = {"input_scale": "cast", "input_global_scale": "invert"}


def weight_transfer(tensor: Tensor, placement: Placement, choice: TypeChoice, request: Request) -> Transfer:
    name, origin = placement.slots[0].name, tensor.pieces[0]
    type = choice.types.get(name) or choice.unconverted_type(name)
    is_same = origin.data.dtype == type and (isinstance(origin.data, GgufEntry) or not tensor.scheme)
    has_scale = "tensor_scale" in origin.parts if is_same else type == "nvfp4"

    def entries_of(slot: Slot) -> tuple[Entry, Entry | None]:
        return GgufEntry(slot.name, type, slot.shape), _scale_entry(slot, "scale") if has_scale else None

    output = placement.tensor(entries_of)
    if is_same and not has_scale and not placement.change.alters_values and len(output.pieces) == 1:
        return Transfer("copy", tensor, output)
    if isinstance(origin, UndecodedStorage):
        raise origin.refusal(": convert the model that the file was made from, or copy such tensors with --skip")
    if not output.scheme:
        return Transfer("cast", tensor, output)
    if keeps_codes(tensor, type):
        return Transfer("keep codes", tensor, output)
    # llama.cpp fuses no layers, so each matrix has a tensor scale of its own.
    fused = (tensor,) if has_scale else ()
    rule, codes = request.rule_for(output.scheme), request.findings.codes.get(tensor.name)
    return Transfer("quantize", tensor, output, output.scheme, rule, fused, calibrated=codes)


def _scale_entry(slot: Slot, kind: str) -> GgufEntry:
    return GgufEntry(scale_name(slot.name, kind), "float32", (grid_of(slot.shape).matrices,))


def input_scale_transfers(component: Component, contents: Contents, transfers: list[Transfer]) -> Iterator[Transfer]:
    """The source's scales for activations, for those of the weights' `transfers` that keep their NVFP4 codes."""
    scales = {entry.name: entry for entry in component.checkpoint.calibration}
    by_tensor: dict[str, list[Transfer | None]] = defaultdict(list)
    for (tensor, placement), transfer in zip(contents.tensors, transfers, strict=True):
        is_kept = transfer.action != "quantize" and transfer.output.pieces[0].data.dtype == "nvfp4"
        if is_kept and len(tensor.pieces) == len(placement.slots):
            for piece, slot in zip(tensor.pieces, placement.slots, strict=True):
                by_tensor[slot.name].append(_input_scale_transfer(scales, module_of(piece.name), slot))
        else:
            for slot in placement.slots:
                by_tensor[slot.name].append(None)
    for found in by_tensor.values():
        # A stack needs a scale for each of its experts.
        if all(found):
            yield from filter(None, found)


def _input_scale_transfer(scales: dict[str, Entry], module: str, slot: Slot) -> Transfer | None:
    entry = _scale_entry(slot, "input_scale")
    if slot.expert is not None:
        entry = slice_of(entry, slot.expert)
    for ending, action in _INPUT_SCALES.items():
        scale = scales.get(f"{module}.{ending}")
        if scale and scale.size == entry.size and scale.float_format:
            return Transfer(action, whole(plain(scale)), whole(gguf_storage(entry.name, entry)))
    return None
