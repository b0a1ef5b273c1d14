"""What goes into a GGUF file, before any type is chosen: the tensors, each with its place, and the metadata."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_values import Value
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.model_card import licence_of
from narrowcast._checkpoint.convert.notes import warnings_into
from narrowcast._checkpoint.disk.stamps import Stamp, stamp
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.families import TWO_STEPS
from narrowcast._checkpoint.gguf.metadata import ROPE_DIVISORS, model_metadata
from narrowcast._checkpoint.gguf.placements import Placement, Slot, placements
from narrowcast._checkpoint.gguf.settings import Settings, read_settings
from narrowcast._checkpoint.gguf.storage import ComputedStorage
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.side_files import CARD_FILE
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._checkpoint.vocabulary.to_gguf import tokenizer_metadata
from narrowcast._spec.formats import FLOAT32

_VISION = ("vision_tower.", "multi_modal_projector.")
_RECOMPUTED = "rotary_emb.inv_freq"
_TOKENIZER_FILES = (
    "tokenizer*",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "generation_config.json",
)
_SENTENCE_TRANSFORMERS_FILE = "modules.json"


@dataclass(frozen=True)
class Contents:
    tensors: list[tuple[Tensor, Placement]]
    metadata: dict[str, Value]
    notes: list[str] = field(default_factory=list)
    """Warnings for the report."""
    stamps: list[Stamp] = field(default_factory=list)
    """Of the files beside the weights that may have been read."""

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the file's tensors."""
        return {slot.name: slot.shape for _, placement in self.tensors for slot in placement.slots}


def contents_of(component: Component) -> Contents:
    source = component.source
    if isinstance(source, GgufSource):
        return Contents([_in_own_place(tensor) for tensor in component.tensors], source.values)
    settings = read_settings(source.config, str(source.path))
    notes: list[str] = []
    tensors = _placed(component, settings, notes)
    if settings.rope_type == "llama3":
        tensors.append(_in_own_place(_rope_divisors(settings)))
    notes += _attention_notes(settings)
    folder = source.path if source.path.is_dir() else source.path.parent
    if (folder / _SENTENCE_TRANSFORMERS_FILE).is_file():
        notes.append("sentence-transformers' pooling and further modules are left out: give llama.cpp its --pooling")
    stamps = [stamp(path) for glob in _TOKENIZER_FILES for path in folder.glob(glob) if path.is_file()]
    metadata = model_metadata(settings, folder.name if source.path.is_file() else source.origin.name.split("/")[-1])
    if (folder / CARD_FILE).is_file():
        licence = licence_of((folder / CARD_FILE).read_bytes())
        metadata |= {f"general.{key.replace('_', '.')}": text for key, text in licence.items()}
    with warnings_into(notes):
        metadata |= tokenizer_metadata(folder, source.config or {}, settings["vocab_size"])
    return Contents(tensors, metadata, notes, stamps)


def _attention_notes(settings: Settings) -> Iterator[str]:
    window = settings.values.get("sliding_window")
    if settings.family.has_local_layers:
        if settings["sliding_window_pattern"] > settings["num_hidden_layers"]:
            yield "no layer has full attention, and llama.cpp b9222 stops with an error on such a model"
    elif window and window < settings["max_position_embeddings"]:
        yield f"llama.cpp has no sliding window for this model, so it differs beyond {window} tokens"


def _in_own_place(tensor: Tensor) -> tuple[Tensor, Placement]:
    return tensor, Placement(tensor.name, tensor.shape, (Slot(tensor.name, tensor.shape),))


def _rope_divisors(settings: Settings) -> Tensor:
    divisors = settings.rope_divisors()
    entry = Entry(ROPE_DIVISORS, FLOAT32.name, (len(divisors),))
    return whole(ComputedStorage(entry.name, entry.shape, FLOAT32, None, {"data": entry}, numbers=divisors))


def _placed(component: Component, settings: Settings, notes: list[str]) -> list[tuple[Tensor, Placement]]:
    """Raises unless the model has just the tensors that llama.cpp will ask for."""
    source, rest, placed = component.source, dict(component.checkpoint.tensors), []
    for placement in placements(settings, component.checkpoint.tensors):
        tensor = rest.pop(placement.name, None)
        if tensor is None:
            if not placement.is_optional:
                raise source.fault(f"lacks the tensor {placement.name}, which its config calls for")
            continue
        data = tensor.pieces[0].data
        if tensor.shape != placement.shape:
            raise data.fault(f"has shape {list(tensor.shape)}, and the config calls for {list(placement.shape)}")
        if tensor.format is None:
            raise data.fault(f"is {data.dtype_label}, and must hold floats")
        placed.append((tensor, placement))
    vision = {name for name in rest if name.removeprefix("model.").startswith(_VISION)}
    if vision:
        notes.append(f"only the text model is written: the {len(vision)} tensors for images are left out")
    for name in rest:
        if name not in vision and not name.endswith(_RECOMPUTED):
            raise source.fault(f"has the tensor {shortened(name)}, which has no known place in GGUF: {TWO_STEPS}")
    return placed
