"""What a layout must provide, and the reading and writing that several share."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.json_documents import parse_object
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.activations import FP8_KV_CACHE, WEIGHT_ONLY, Activations, Attention
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.sources.markers import QUANTIZATION_KEYS
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import BlockShape, part_names, scheme_with, shared_scheme
from narrowcast._checkpoint.tensors.storage import Storage, scaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor, swapped, whole
from narrowcast._checkpoint.tensors.windows import block_sides, count_blocks, grid_of
from narrowcast._spec.formats import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, Format, IntFormat, built_in_name
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import FittedScheme, Scheme

FLOAT_SCALES = (BFLOAT16, FLOAT16, FLOAT32)
_MOST_JSON_BYTES = 1 << 16


class UnfitError(Exception):
    """A layout cannot hold a tensor, which is then not quantized. The message is the reason, for the report."""


class Layout(ABC):
    name: str
    quant_method: str
    """Its name in config.json."""
    part_suffixes: tuple[str, ...]
    """How the names of its scales and packed data end. One that belongs to no tensor is an orphan."""
    calibration_suffixes: tuple[str, ...] = ()
    """How the names of its scales for activations end, beyond the usual ones."""
    has_plain_casts = False
    """Whether an FP8 matrix with no scale may stand beside the scaled ones."""

    def is_part(self, entry: Entry) -> bool:
        return entry.name.endswith(self.part_suffixes)

    def recognises(self, source: Source) -> bool:
        """Whether a checkpoint with no config has this layout's tensors."""
        return any(map(self.is_part, source.entries.values()))

    @abstractmethod
    def read(self, source: Source) -> Iterator[Tensor]:
        """Each scaled tensor, with one piece. Raises CheckpointError rather than guess."""

    def markers(self, source: Source) -> list[Entry]:
        """Entries that only describe the layout, and so are left out of any output."""
        return []

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        """What the source declares for each of its scaled tensors."""
        return [WEIGHT_ONLY] * len(tensors)

    def attention(self, source: Source) -> Attention:
        """What the source declares for its KV cache."""
        return Attention()


class WritableLayout(Layout):
    holds: str
    """The schemes that it can hold, in words."""
    written_parts: tuple[str, ...] = ("data", "scales")
    """The parts of a scheme for which it has names."""
    mixes_schemes = False
    """Whether one checkpoint can have several schemes, or several settings for activations."""
    cuts_experts = False
    """Whether it stores each expert as a linear module of its own."""
    scalar_shape: tuple[int, ...] = (1,)
    """The shape that its loaders expect of a scale for activations."""
    holds_fitted = False
    """Whether it takes schemes with fitted scales, which may be negative."""

    def can_hold(self, scheme: Scheme) -> bool:
        if isinstance(scheme, FittedScheme) and not self.holds_fitted:
            return False
        adapted = self.adapt(scheme, BFLOAT16)
        return adapted is not None and set(part_names(adapted)) <= set(self.written_parts)

    def may_be_default(self, scheme: Scheme) -> bool:
        """Whether a scheme that it holds may get this layout with neither `--layout` nor `--for`."""
        return True

    def can_hold_attention(self, attention: Attention) -> bool:
        """Whether its config can describe such a KV cache."""
        return False

    @abstractmethod
    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        """The scheme with the scale format in which this layout chooses scales, or None if it cannot hold it."""

    @abstractmethod
    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        """How the tensor would be stored. Raises UnfitError."""

    @abstractmethod
    def config(self, outcome: Outcome) -> dict[str, Any]:
        """The quantization_config, without its quant_method."""

    def description(self, outcome: Outcome) -> dict[str, Any]:
        """The whole quantization_config."""
        return {"quant_method": self.quant_method, **self.config(outcome)}

    def config_fields(self, description: dict[str, Any]) -> dict[str, Any]:
        """What the model's config gains."""
        return {QUANTIZATION_KEYS[0]: description}

    def side_documents(self, description: dict[str, Any]) -> dict[str, Any]:
        """Further JSON files for a folder, by their names."""
        return {}

    def declared(self, scheme: Scheme, wanted: Activations) -> Activations:
        """What its config would say of such weights' activations: `wanted`, if it can say that."""
        return WEIGHT_ONLY

    def input_scale(self, module: str, scheme: Scheme) -> tuple[str, bool]:
        """The name of a module's scale for static activations, and whether it divides."""
        return f"{module}.input_scale", False

    def attention_scale(self, attention: str, ending: str) -> str:
        """The name of a scale of the KV cache, such as `k_scale`, given its attention module."""
        return f"{attention}.{ending}"

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        """Header metadata for a file that holds these scaled pieces."""
        return {}


def new_storage(
    name: str, shape: tuple[int, ...], scheme: Scheme, data: Entry, names: Mapping[str, str], **options: Any
) -> Storage:
    """A storage to write. `names` has the name of the entry for each part but `data`. `options` are its fields.

    Each part has its own dtype, but E8M0 and integers are bytes. Each matrix of a stack has its own values.
    """
    parts = {"data": data}
    for part, dtype, part_shape in _further_parts(scheme, shape):
        parts[part] = Entry(names[part], dtype, part_shape)
    return Storage(name, shape, scheme.element, scheme, parts, **options)


@functools.lru_cache(1024)
def _further_parts(scheme: Scheme, shape: tuple[int, ...]) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, dtype and shape of each part but `data`."""
    grid = grid_of(shape)
    _, rows, columns = count_blocks(grid, block_sides(scheme, grid))
    shapes = {"block": (*shape[:-2], rows, columns), "array": (*shape[:-2], 1)}
    # Equal schemes share this result, so it must not show a name that a user gave a format.
    return [(part.name, _dtype_of(part.format), shapes[part.per]) for part in parts_of(scheme) if part.name != "data"]


def _dtype_of(format: Format) -> str:
    return "uint8" if format == E8M0 or isinstance(format, IntFormat) else str(built_in_name(format))


def with_block_parts_reshaped(storage: Storage, shape: tuple[int, ...]) -> Storage:
    """For a scheme with one block in each matrix, for which every layout has its own shape."""
    assert storage.scheme
    parts = dict(storage.parts)
    for part in parts_of(storage.scheme):
        if part.per == "block":
            parts[part.name] = replace(parts[part.name], shape=shape)
    return replace(storage, parts=parts)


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


def linear_tensors(source: Source, storages: Iterable[Storage]) -> Iterator[Tensor]:
    """For tools that store each weight as (outputs, inputs), even GPT-2's Conv1D, whose own order is the reverse."""
    architecture = Model(source, {}).architecture
    conv1d_modules = architecture.endings("conv1d_modules") if architecture.has("conv1d") else ()
    for storage in storages:
        if len(storage.shape) == 2 and module_of(storage.name).endswith(conv1d_modules):
            yield Tensor(storage.name, swapped(storage.shape), (storage,), transposed=True)
        else:
            yield whole(storage)


def is_plain_integer_scheme(scheme: Scheme) -> bool:
    """Whether it has signed integers, or unsigned ones with zero points of their own width.

    ggml's schemes are not among them: each name stands for float16 scales exactly, which only its own files have.
    """
    element = scheme.element
    if isinstance(scheme, FittedScheme):
        return scheme.zero_point == element == IntFormat(element.bits, signed=False)
    return element == IntFormat(element.bits)


def check_not_embedding(tensor: Tensor, model: Model) -> None:
    if model.role(tensor) == Role.EMBEDDING:
        raise UnfitError("it is an embedding, and this layout describes only linear modules")


def check_whole_groups(shape: tuple[int, ...], scheme: Scheme) -> None:
    if scheme.block and scheme.block[0] == 1 and scheme.block[1] > 0 and shape[-1] % scheme.block[1]:
        fitting = math.gcd(shape[-1], scheme.block[1])
        # Microscaled groups have one size only.
        hint = f" (--block 1x{fitting} would fit)" if fitting >= 16 and scheme.scale in FLOAT_SCALES else ""
        raise UnfitError(f"its width, {shape[-1]}, is no multiple of the group size, {scheme.block[1]}{hint}")


def stored_kv_cache(source: Source) -> Attention:
    """An FP8 cache, if the source has its scales. Only some writers say so in the config; engines go by the tensors."""
    return FP8_KV_CACHE if any(name.endswith((".k_scale", ".kv_scale")) for name in source.entries) else Attention()


def companion(source: Source, data: Entry, *names: str) -> Entry:
    """The first of `names` that the checkpoint has, without which `data` cannot be decoded."""
    for name in names:
        if name in source.entries:
            return source.entries[name]
    raise data.fault(f"holds scaled codes, but {names[0]} is missing")


def check_entry(entry: Entry, dtypes: Sequence[str], shape: tuple[int, ...]) -> Entry:
    """Returns it, if it has one of the dtypes and the shape."""
    if entry.dtype not in dtypes or entry.shape != shape:
        wanted = f"{' or '.join(map(entry.label, dtypes))} {list(shape)}"
        raise entry.fault(f"is {entry.dtype_label} {list(entry.shape)}, and must be {wanted}")
    return entry


def json_in(entry: Entry) -> dict[str, Any]:
    """The object in a tensor that holds the bytes of a short JSON text."""
    if entry.dtype != "uint8" or not 0 < entry.size <= _MOST_JSON_BYTES:
        raise entry.fault(f"is {entry.dtype_label} {list(entry.shape)}, and must be the bytes of a short JSON text")
    return parse_object(read_whole(entry).tobytes(), f"{entry.path}: tensor {shortened(entry.name)}")


def read_storage(
    name: str, shape: tuple[int, ...], data: Entry, element: Format, scales: Entry, blocks: Sequence[BlockShape]
) -> Storage:
    """A storage with the first of `blocks` that gives as many scales as there are."""
    scale = E8M0 if scales.dtype == "uint8" else scales.float_format
    if len(shape) < 2:
        raise data.fault(f"has a scale, but its shape {list(shape)} is no matrix")
    for block in blocks:
        try:
            scheme = shared_scheme(element, block, scale or scales.dtype)
        except (TypeError, ValueError) as error:
            raise scales.fault(f"({scales.dtype_label}) cannot be read as scales: {error}") from None
        storage = scaled_storage(name, shape, scheme, {"data": data, "scales": scales})
        expected = (*shape[:-2], *storage.block_grid[1:])
        if _squeezed(scales.shape) == _squeezed(expected) or (block is None and scales.size == 1):
            return storage
    described = " or ".join("the whole matrix" if block is None else f"{block[0]}x{block[1]}" for block in blocks)
    raise scales.fault(
        f"has shape {list(scales.shape)}, which does not fit a weight of shape {list(shape)} with blocks of {described}"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def with_tensor_scale(storage: Storage, entry: Entry, *, divides: bool) -> Storage:
    assert storage.scheme
    if entry.float_format not in FLOAT_SCALES or entry.size not in (1, math.prod(storage.shape[:-2])):
        raise entry.fault(f"is {entry.dtype_label} {list(entry.shape)}, and must be one float for each matrix")
    scales = storage.parts["scales"]
    if scales.dtype != E4M3.name:
        raise scales.fault(f"is {scales.dtype_label}, and must be {scales.label(E4M3.name)} under a tensor scale")
    scheme = scheme_with(storage.scheme, two_level=True)
    return replace(storage, scheme=scheme, parts={**storage.parts, "tensor_scale": entry}, divides=divides)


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
