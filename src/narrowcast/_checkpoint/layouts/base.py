"""What a layout must provide, and the reading and writing that several share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from narrowcast._checkpoint.header import FORMAT_DTYPES, Entry
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.source import Source
from narrowcast._checkpoint.storage import Storage, shared_scheme
from narrowcast._checkpoint.tensors import Tensor, swapped
from narrowcast._formats import BFLOAT16, E8M0, FLOAT16, FLOAT32, Format
from narrowcast._schemes import Scheme

Block = tuple[int, int] | None

WIDE_SCALES = (BFLOAT16, FLOAT16, FLOAT32)

# Output heads that a loader may create with no tensor in the checkpoint, tied or untrained.
_IMPLIED_MODULES = (
    *("lm_head", "lm_head.decoder", "predictions.decoder", "generator_lm_head", "vocab_projector", "proj_out"),
    *("embed_out", "output_projection", "classifier", "score", "pooler.dense", "decoder"),
)


class UnfitError(Exception):
    """A layout cannot hold a tensor, which stays wide. The message is the reason, for the report."""


@dataclass(frozen=True)
class Outcome:
    """What a conversion to a scheme will write, for the config to describe."""

    scheme: Scheme
    model: Model
    scaled: Sequence[Tensor]
    wide: Sequence[Tensor]

    @property
    def wide_modules(self) -> list[str]:
        """Every module that a loader might take for a scaled linear layer, and must not."""
        return [
            module_of(tensor.name)
            for tensor in self.wide
            if len(tensor.shape) == 2 and tensor.name.endswith(".weight") and tensor.format
        ]

    @property
    def implied_modules(self) -> list[str]:
        """The endings of module names that may be missing from the checkpoint, and that no scaled module has."""
        names = [module_of(tensor.name) for tensor in self.scaled]
        # Some loaders match these against the start of a name too, and `decoder` is half of many models.
        return [
            ending
            for ending in _IMPLIED_MODULES
            if not any(name.endswith(ending) or f".{ending}" in f".{name}" for name in names)
        ]

    @property
    def wide_stacks(self) -> list[str]:
        """The modules whose stacked experts stay wide."""
        return [tensor.name.rpartition(".")[0] for tensor in self.wide if self.model.role(tensor) == Role.EXPERTS]


class Layout(ABC):
    name: str
    quant_method: str
    """Its name in config.json."""
    part_suffixes: tuple[str, ...]
    """How the names of its scales and packed data end. One that belongs to no tensor is an orphan."""

    def is_part(self, entry: Entry) -> bool:
        return entry.name.endswith(self.part_suffixes)

    def recognises(self, source: Source) -> bool:
        """Whether a checkpoint with no config has this layout's tensors."""
        return any(map(self.is_part, source.entries.values()))

    @abstractmethod
    def read(self, source: Source) -> Iterator[Tensor]:
        """Each scaled tensor, with one piece. Raises CheckpointError rather than guess."""


class WritableLayout(Layout):
    holds: str
    """The schemes that it can hold, in words."""
    divides = False
    """Whether it stores a tensor scale as a divisor."""

    @abstractmethod
    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        """The scheme with the scale format in which this layout chooses scales, or None if it cannot hold it."""

    @abstractmethod
    def arrange(self, tensor: Tensor, scheme: Scheme, model: Model) -> Tensor:
        """How the tensor would be stored. Raises UnfitError."""

    @abstractmethod
    def config(self, outcome: Outcome) -> dict[str, Any]:
        """The quantization_config, without its quant_method."""

    def loads_experts(self, model: Model) -> bool:
        """Whether transformers finds this model's stacked experts once they are in this layout."""
        return True

    def needed_format(self, scheme: Scheme) -> Format | None:
        """The one wide format in which transformers can run a model with such weights, if there is only one."""
        return None

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        """Header metadata for a file that holds these scaled pieces."""
        return {}

    def caveats(self, outcome: Outcome) -> Iterator[str]:
        """Known faults of loaders that this output would meet."""
        return iter(())


def new_storage(name: str, shape: tuple[int, ...], scheme: Scheme, data: Entry, scales_name: str) -> Storage:
    """A storage with scales in their own dtype, or as bytes if they are E8M0, one for each block."""
    storage = Storage(name, shape, data, scheme.element, scheme)
    dtype = "U8" if scheme.scale == E8M0 else FORMAT_DTYPES[scheme.scale]
    return replace(storage, scales=Entry(scales_name, dtype, (*shape[:-2], *storage.scale_grid[1:])))


def linear_pieces(tensor: Tensor, model: Model) -> tuple[list[str], tuple[int, ...], bool]:
    """For layouts that describe linear modules: the pieces' names and their shape, and whether they are transposed."""
    transposed = bool(model.is_transposed(tensor))
    shape = swapped(tensor.shape) if transposed else tensor.shape
    if model.role(tensor) == Role.EXPERTS:
        if names := model.separate_experts(tensor):
            return names, (shape[0] * shape[1] // len(names), shape[2]), transposed
        return [tensor.name], shape, transposed
    if len(shape) != 2 or not tensor.name.endswith(".weight"):
        raise UnfitError("it is not the weight of a linear module")
    if transposed:
        raise UnfitError("it is a Conv1D weight, stored transposed, which only --layout narrowcast can describe")
    if model.is_tied(tensor):
        raise UnfitError("the embedding and the output head are tied")
    return [tensor.name], shape, False


def stack_caveats(layout: WritableLayout, outcome: Outcome) -> Iterator[str]:
    """The warning for experts that `linear_pieces` could not cut up, or that transformers will not join again."""
    stacks = [tensor for tensor in outcome.scaled if outcome.model.role(tensor) == Role.EXPERTS]
    if lost := [t.name for t in stacks if len(t.pieces[0].shape) == 3 or not layout.loads_experts(outcome.model)]:
        yield f"transformers 5.27 cannot load the experts in {some(lost)} from the {layout.name} layout"


def some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def with_partial_blocks(tensors: Sequence[Tensor]) -> list[str]:
    pieces = (tensor.pieces[0] for tensor in tensors)
    return [p.name for p in pieces if any(size % side for size, side in zip(p.grid[1:], p.sides, strict=True))]


def check_whole_groups(shape: tuple[int, ...], scheme: Scheme) -> None:
    if scheme.block and scheme.block[0] == 1 and scheme.block[1] > 0 and shape[-1] % scheme.block[1]:
        fitting = math.gcd(shape[-1], scheme.block[1])
        # Microscaled groups have one size only.
        hint = f" (--block 1x{fitting} would fit)" if fitting >= 16 and scheme.scale in WIDE_SCALES else ""
        raise UnfitError(f"its width, {shape[-1]}, is no multiple of the group size, {scheme.block[1]}{hint}")


def companion(source: Source, data: Entry, *names: str) -> Entry:
    """The first of `names` that the checkpoint has, without which `data` cannot be decoded."""
    for name in names:
        if name in source.entries:
            return source.entries[name]
    raise data.fault(f"holds scaled codes, but {names[0]} is missing")


def read_storage(
    name: str, shape: tuple[int, ...], data: Entry, element: Format, scales: Entry, blocks: Sequence[Block]
) -> Storage:
    """A storage with the first of `blocks` that gives as many scales as there are."""
    scale = E8M0 if scales.dtype == "U8" else scales.float_format
    if len(shape) < 2:
        raise data.fault(f"has a scale, but its shape {list(shape)} is no matrix")
    for block in blocks:
        try:
            scheme = shared_scheme(element, block, scale or scales.dtype)
        except (TypeError, ValueError) as error:
            raise scales.fault(f"({scales.dtype}) cannot be read as scales: {error}") from None
        storage = Storage(name, shape, data, element, scheme, scales)
        expected = (*shape[:-2], *storage.scale_grid[1:])
        if _squeezed(scales.shape) == _squeezed(expected) or (block is None and scales.size == 1):
            return storage
    described = " or ".join("the whole matrix" if block is None else f"{block[0]}x{block[1]}" for block in blocks)
    raise scales.fault(
        f"has shape {list(scales.shape)}, which does not fit a weight of shape {list(shape)} with blocks of {described}"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def with_tensor_scale(storage: Storage, entry: Entry, *, divides: bool) -> Storage:
    assert storage.scheme and storage.scales
    if entry.float_format not in WIDE_SCALES or entry.size not in (1, math.prod(storage.shape[:-2])):
        raise entry.fault(f"is {entry.dtype} {list(entry.shape)}, and must be one float for each matrix")
    if storage.scales.dtype != "F8_E4M3":
        raise storage.scales.fault(f"is {storage.scales.dtype}, and must be F8_E4M3 under a tensor scale")
    scheme = shared_scheme(storage.scheme.element, storage.scheme.block, storage.scheme.scale, two_level=True)
    return replace(storage, scheme=scheme, tensor_scale=entry, divides=divides)


def unpacked_shape(data: Entry, bits: int) -> tuple[int, ...]:
    """The shape of the values in rows of packed bytes."""
    if not data.shape or data.shape[-1] * data.bits % bits:
        raise data.fault(f"has shape {list(data.shape)}, which holds no whole rows of {bits}-bit values")
    return (*data.shape[:-1], data.shape[-1] * data.bits // bits)


def declared_block(value: Any, source: Source) -> tuple[int, int]:
    """A config's [rows, columns]."""
    if not (isinstance(value, list) and len(value) == 2 and all(type(side) is int and side > 0 for side in value)):
        raise source.fault(f"has {value!r} for a block size in its quantization_config, and needs positive integers")
    return value[0], value[1]
