"""A GGUF file's tensors: under their own names, or as the Hugging Face model that they stand for."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_types import GgufEntry, slice_of
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.config import config_of, settings_from, structure_from
from narrowcast._checkpoint.gguf.metadata import ROPE_DIVISORS
from narrowcast._checkpoint.gguf.placements import Slot, placements
from narrowcast._checkpoint.gguf.storage import UndecodedStorage, gguf_storage, scale_name
from narrowcast._checkpoint.layouts.activations import STATIC_NVFP4, WEIGHT_ONLY, Activations
from narrowcast._checkpoint.layouts.base import Layout
from narrowcast._checkpoint.layouts.checkpoint import Checkpoint, read_checkpoint
from narrowcast._checkpoint.models.model import module_of
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._checkpoint.tensors.windows import grid_of


class GgufLayout(Layout):
    """It is not in the table of layouts: a file has it by being GGUF, and no other container can."""

    name = quant_method = "gguf"
    part_suffixes = ()

    def read(self, source: Source) -> Iterator[Tensor]:
        """Unlike other layouts, it gives the unscaled tensors too, since they may need reordering."""
        weights = [entry for entry in source.entries.values() if entry.dtype == "nvfp4"]
        scales = {scale_name(entry.name, kind) for entry in weights for kind in ("scale", "input_scale")}
        for entry in source.entries.values():
            if entry.name not in scales:
                yield whole(gguf_storage(entry.name, entry, _tensor_scale(source, entry)))

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        """llama.cpp declares none. But in Hugging Face's form, an input scale means what it did before GGUF."""
        has_config = source.config is not None
        return [STATIC_NVFP4 if has_config and _input_scale(source, tensor) else WEIGHT_ONLY for tensor in tensors]


GGUF_LAYOUT = GgufLayout()


def _tensor_scale(source: Source, weight: Entry) -> Entry | None:
    entry = source.entries.get(scale_name(weight.name)) if weight.dtype == "nvfp4" else None
    if entry and not _is_scale_of(entry, weight):
        raise entry.fault(f"is {entry.dtype_label} {list(entry.shape)}, and must be one F32 for each matrix")
    return entry


def _input_scale(source: Source, tensor: Tensor) -> Entry | None:
    """The input scale of a matrix in Hugging Face's form, under its name there."""
    weight = tensor.pieces[0].data
    assert isinstance(weight, GgufEntry)
    stored = source.entries[weight.stack or weight.name]
    entry = source.entries.get(scale_name(stored.name, "input_scale"))
    if not (entry and weight.dtype == "nvfp4" and _is_scale_of(entry, stored)):
        return None
    if entry.size > 1:
        entry = slice_of(entry, weight.index)
    return replace(entry, name=f"{module_of(tensor.name)}.input_scale")


def _is_scale_of(entry: Entry, weight: Entry) -> bool:
    return entry.dtype == "float32" and entry.shape in ((), (1,), (grid_of(weight.shape).matrices,))


def read_any_checkpoint(source: Source) -> Checkpoint:
    """As `read_checkpoint`, for GGUF too."""
    if not isinstance(source, GgufSource):
        return read_checkpoint(source)
    tensors = {tensor.name: tensor for tensor in GGUF_LAYOUT.read(source)}
    used = {entry.name for tensor in tensors.values() for entry in tensor.entries}
    input_scales = [entry for name, entry in source.entries.items() if name not in used]
    if source.config is not None:
        tensors, others = hugging_face_tensors(source, tensors)
        if others:
            raise source.fault(f"has the tensor {shortened(min(others))}, for which transformers' model has no place")
        input_scales = [entry for tensor in tensors.values() if (entry := _input_scale(source, tensor))]
    return Checkpoint(source, GGUF_LAYOUT, tensors, input_scales)


def as_hugging_face(source: GgufSource) -> GgufSource:
    """The source with a config, which makes `read_any_checkpoint` give its tensors in Hugging Face's form."""
    settings = settings_from(source.values, source.entries, str(source.path))
    return replace(source, config=config_of(settings, source.values, source.entries))


def hugging_face_tensors(
    source: GgufSource, own: dict[str, Tensor], names: Collection[str] = ()
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The file's `own` tensors in Hugging Face's form, and those that have none. See `placements` for `names`."""

    def entries_of(slot: Slot) -> tuple[Entry, Entry | None]:
        if slot.name not in own:
            raise source.fault(f"lacks the tensor {slot.name}, which transformers' model needs")
        parts = own[slot.name].pieces[0].parts
        if parts["data"].shape != slot.shape:
            raise parts["data"].fault(f"has shape {list(parts['data'].shape)}, and the metadata say {list(slot.shape)}")
        others.pop(slot.name, None)
        return parts["data"], parts.get("tensor_scale")

    # The config has what the rotary divisors say.
    others = {name: tensor for name, tensor in own.items() if name != ROPE_DIVISORS}
    tensors = {}
    for placement in placements(structure_from(source.values, source.entries, str(source.path)), names):
        if placement.slots[0].name in own or not placement.is_optional:
            tensors[placement.name] = placement.tensor(entries_of)
    return tensors, others


def check_decodable(tensors: Collection[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(piece := tensor.pieces[0], UndecodedStorage):
            raise piece.refusal()


def gguf_names(checkpoint: Checkpoint) -> dict[str, tuple[str, ...]]:
    """The names that a GGUF source has for each tensor, which in Hugging Face's form are not the tensor's own."""
    return {
        name: tuple(
            {piece.data.stack or piece.data.name for piece in tensor.pieces if isinstance(piece.data, GgufEntry)}
        )
        for name, tensor in checkpoint.tensors.items()
        if checkpoint.layout is GGUF_LAYOUT
    }
