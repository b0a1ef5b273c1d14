"""What several layouts share in finding and checking the entries of a scaled tensor."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.json_documents import parse_object
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.activations import FP8_KV_CACHE, Attention
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES
from narrowcast._checkpoint.models.model import Model, module_of
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import BlockShape, scheme_with, shared_scheme
from narrowcast._checkpoint.tensors.storage import Storage, scaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor, swapped, whole
from narrowcast._spec.formats import E4M3, E8M0, Format

_MOST_JSON_BYTES = 1 << 16


def linear_tensors(source: Source, storages: Iterable[Storage]) -> Iterator[Tensor]:
    """For tools that store each weight as (outputs, inputs), even GPT-2's Conv1D, whose own order is the reverse."""
    architecture = Model(source, {}).architecture
    conv1d_modules = architecture.endings("conv1d_modules") if architecture.has("conv1d") else ()
    for storage in storages:
        if len(storage.shape) == 2 and module_of(storage.name).endswith(conv1d_modules):
            yield Tensor(storage.name, swapped(storage.shape), (storage,), transposed=True)
        else:
            yield whole(storage)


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
