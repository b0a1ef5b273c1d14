"""Where each tensor of a Hugging Face model lies in its GGUF file. Both directions, and `compare`, follow from this."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_types import slice_of
from narrowcast._checkpoint.gguf.families import EXPERT_STACKS, Weight
from narrowcast._checkpoint.gguf.metadata import EMBEDDING, HEAD
from narrowcast._checkpoint.gguf.settings import Settings
from narrowcast._checkpoint.gguf.storage import UNCHANGED, Change, gguf_storage
from narrowcast._checkpoint.tensors.tensor import Tensor

# What goes before the names of the text model's tensors, and the name of its head. A model that was saved without its
# head has no prefix, and the last two are multimodal models'.
_PREFIXES = {
    "model.": "lm_head.weight",
    "": "lm_head.weight",
    "language_model.model.": "language_model.lm_head.weight",
    "model.language_model.": "lm_head.weight",
}


class Slot(NamedTuple):
    """A tensor of the GGUF file, or one expert's matrix in it."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    expert: int | None = None


class Placement(NamedTuple):
    name: str
    shape: tuple[int, ...]
    slots: tuple[Slot, ...]
    """They hold its rows in order. Only stacked experts have several."""
    change: Change = UNCHANGED
    is_optional: bool = False

    def tensor(self, entries_of: Callable[[Slot], tuple[Entry, Entry | None]]) -> Tensor:
        """`entries_of` gives the entries of a slot's whole tensor: its data, and its tensor scale if it has one."""
        pieces = []
        for slot in self.slots:
            data, scale = entries_of(slot)
            if slot.expert is not None:
                data = slice_of(data, slot.expert)
                scale = slice_of(scale, slot.expert) if scale and scale.size > 1 else scale
            pieces.append(gguf_storage(self.name, data, scale, self.change))
        return Tensor(self.name, self.shape, tuple(pieces))


def placements(settings: Settings, names: Collection[str] = ()) -> Iterator[Placement]:
    """In the order of the layers. They are named as in `names`, where a model could name them in several ways.

    They come one at a time, so a config that claims billions of layers fails at the first that is missing.
    """
    prefix = next((prefix for prefix in _PREFIXES if f"{prefix}norm.weight" in names), "model.")
    embedding, head = f"{prefix}embed_tokens.weight", _PREFIXES[prefix]
    # Of two tensors that are tied, a file may hold either.
    is_head_alone = settings["tie_word_embeddings"] and head in names and embedding not in names
    yield _whole(settings, head if is_head_alone else embedding, "", Weight(EMBEDDING, "vocabulary hidden"))
    for layer in range(settings["num_hidden_layers"]):
        yield from _layer(settings, f"{prefix}layers.{layer}.", f"blk.{layer}.", names)
    yield _whole(settings, f"{prefix}norm.weight", "", Weight("output_norm.weight", "hidden"))
    if not is_head_alone:
        yield _whole(settings, head, "", Weight(HEAD, "vocabulary hidden", is_optional=settings["tie_word_embeddings"]))


def _layer(settings: Settings, prefix: str, block: str, names: Collection[str]) -> Iterator[Placement]:
    weights, experts = dict(settings.family.layer), range(settings.sizes["experts"])
    stacks = {
        prefix + stack: [weights.pop(member) for member in members]
        for stack, members in EXPERT_STACKS.items()
        if prefix + stack in names and members[0] in weights
    }
    for ending, weight in weights.items():
        if "{}" not in ending:
            yield _whole(settings, prefix + ending, block, weight)
            continue
        shape = _shape(settings, weight)
        for expert in experts:
            slot = Slot(block + weight.gguf, (len(experts), *shape), expert)
            yield Placement(prefix + ending.format(expert), shape, (slot,))
    # The router came before these, and has shown that the number of experts is true.
    for name, members in stacks.items():
        rows, columns = _shape(settings, members[0])
        stack = (len(experts), rows, columns)
        slots = tuple(Slot(block + member.gguf, stack, expert) for expert in experts for member in members)
        yield Placement(name, (len(experts), len(members) * rows, columns), slots)


def _shape(settings: Settings, weight: Weight) -> tuple[int, ...]:
    return tuple(settings.sizes[axis] for axis in weight.axes.split())


def _whole(settings: Settings, name: str, block: str, weight: Weight) -> Placement:
    shape = _shape(settings, weight)
    change = Change(
        head_rows=settings["head_dim"] if weight.is_rotated else 0,
        shift=settings.family.norm_shift if weight.gguf.endswith("norm.weight") else 0.0,
        factor=settings.query_factor if weight.gguf == "attn_q_norm.weight" else 1.0,
    )
    return Placement(name, shape, (Slot(block + weight.gguf, shape),), change, weight.is_optional)
