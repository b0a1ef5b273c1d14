"""Saving and loading a dict of arrays and Quantized as one file."""

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from narrowcast._api.arguments import one_of
from narrowcast._api.elements import pack, unpack
from narrowcast._api.quantized import Quantized, arrays_of, check_parts, introduce, part_types, unchecked_quantized
from narrowcast._api.swizzle import unswizzled_arrays
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.tagged import tagged_dtype
from narrowcast._arrays.transfers import LIBRARIES, importer
from narrowcast._checkpoint.containers.base import Container, Entry
from narrowcast._checkpoint.containers.reading import Array, read_header, read_whole
from narrowcast._checkpoint.containers.table import DEFAULT_CONTAINER, container_by_suffix
from narrowcast._checkpoint.containers.writing import writing
from narrowcast._checkpoint.disk.user_input import PathLike, checked_path, shortened
from narrowcast._checkpoint.layouts import native
from narrowcast._checkpoint.layouts.checkpoint import read_checkpoint
from narrowcast._checkpoint.sources.source import Source, open_file
from narrowcast._checkpoint.tensors.storage import Storage, plain
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._spec.dtypes import DTYPE_TAG, PAIRED_FLOAT4, dtype_name
from narrowcast._spec.formats import E2M1, FORMATS, is_narrow
from narrowcast._spec.parts import Part, packed_shape, parts_of

HandOver: TypeAlias = Callable[[Array], Any]
"""Turns a NumPy array into one of the caller's library."""
_PAIRS = np.dtype([(DTYPE_TAG + PAIRED_FLOAT4, "V1")])


def save_file(tensors: Mapping[str, Any], path: PathLike, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write arrays and Quantized, of any array library, to a safetensors file. An old file survives any failure.

    Swizzled scales are stored in their plain order.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("tensors must be a dict from names to arrays or Quantized")
    path, metadata = checked_path("path", path), metadata or {}
    if not isinstance(metadata, Mapping) or not all(isinstance(text, str) for text in (*metadata, *metadata.values())):
        raise TypeError("metadata must be a dict from strings to strings")
    if any(key.partition(".")[0] == native.METADATA_KEY for key in metadata):
        raise ValueError(f"the metadata key {native.METADATA_KEY!r}, and those under it, are reserved")
    if path.is_dir():
        raise ValueError(f"path must name a file, and {path} is a folder")
    if path.exists() and not path.is_file():
        raise ValueError(f"path must name a file, and {path} is a device, a pipe or a socket")
    container = container_by_suffix(path.name) or DEFAULT_CONTAINER
    stored = []
    for name, value in tensors.items():
        try:
            stored.append(_stored(name, value, container))
        except TypeError as error:
            raise TypeError(f"tensor {shortened(name)!r}: {error}") from None
        except ValueError as error:
            raise ValueError(f"tensor {shortened(name)!r}: {error}") from None
    described = [storage for storage, _ in stored if storage.data.name != storage.name]
    entries = [entry for storage, _ in stored for entry in storage.entries]
    with writing(path, container, entries, dict(metadata) | native.Native().metadata(described)) as writer:
        for storage, arrays in stored:
            for entry, array in zip(storage.entries, arrays, strict=True):
                writer.write(entry, array)


def _stored(name: str, value: Any, container: Container) -> tuple[Storage, list[Array]]:
    """How a value lies in the file, and an array for each entry."""
    if isinstance(value, Quantized):
        # Its arrays may have been resized in place since it was made.
        check_parts(value.scheme, value.shape, part_types(arrays_of(value)), value.swizzled)
        arrays = [_on_host(array)[0] for array in unswizzled_arrays(value).values()]
        return native.store(name, value.shape, value.scheme), arrays
    array, dtype = _on_host(value)
    if dtype == PAIRED_FLOAT4:
        array, dtype = unpack(np.atleast_1d(array), 4), E2M1.name
    format = FORMATS.get(dtype)
    if container.holds(dtype) and (format is None or array.size * format.bits % 8 == 0):
        storage, rows = plain(Entry(name, dtype, array.shape)), array.reshape(-1)
    elif format and is_narrow(format):
        storage, rows = native.store_codes(name, array.shape, format), np.atleast_1d(array)
    else:
        raise TypeError(f"{container.name} cannot hold {dtype}")
    return storage, [pack(rows.view(np.uint8), format.bits) if format and format.bits < 8 else rows]


def _on_host(value: Any) -> tuple[Array, str]:
    """The value's bytes in NumPy, with no copy if they are on the host and contiguous, and its dtype's name."""
    library, array = adopt(value)
    if not library.holds_values:
        raise TypeError(f"a {library!r} has no values to save")
    library, array = adopt(library.to_host(array))
    if not isinstance(array, np.ndarray):
        # torch gives NumPy none of the narrow dtypes, nor bfloat16.
        memory = (ctypes.c_char * array.nbytes).from_address(library.address(array))
        memory.owner = array
        return np.ndarray(tuple(array.shape), f"u{min(array.itemsize, 8)}", memory), dtype_name(array.dtype)
    return array, dtype_name(array.dtype)


def load_file(path: PathLike, *, library: str = "numpy", device: Any = None) -> dict[str, Any]:
    """Read a safetensors file into arrays, with a Quantized for each scaled tensor.

    `library` is "numpy", "torch", "cupy" or "jax", and `device` is one of its devices.
    """
    path = checked_path("path", path)
    hand_over = importer(one_of("library", library, LIBRARIES), device)
    header = read_header(str(path))
    # What `save_file` wrote comes back as it went in, even if its names or metadata look like another layout's.
    is_ours = native.METADATA_KEY in header.metadata
    source = Source(path, {path.name: header}, None, {}) if is_ours else open_file(path)
    tensors = native.Native().read(source) if is_ours else read_checkpoint(source).tensors.values()
    pieces = {}
    for tensor in tensors:
        for piece in tensor.pieces:
            is_whole_transposed = tensor.transposed and piece.name == tensor.name
            pieces[f"{piece.name}.T" if is_whole_transposed else piece.name] = piece
    used = {entry.name for piece in pieces.values() for entry in piece.entries}
    pieces |= {name: plain(entry) for name, entry in source.entries.items() if name not in used}
    loaded = {}
    # One at a time, so that the host never holds all that is on its way to a GPU.
    for name, piece in pieces.items():
        try:
            loaded[name] = _load_quantized(piece, hand_over) if piece.scheme else _load_array(piece, library, hand_over)
        except TypeError as error:
            raise TypeError(f"tensor {shortened(name)!r}: {error}; library='numpy' takes every dtype") from None
    return loaded


def _load_array(storage: Storage, library: str, hand_over: HandOver) -> Any:
    data, format, shape = read_whole(storage.data), storage.format, storage.shape
    if format is None:
        return hand_over(data.view(storage.data.tagged_dtype).reshape(shape))
    if library == "torch" and format == E2M1 and shape and shape[-1] % 2 == 0:
        # torch has FP4 only in pairs, which is how the file holds it.
        return hand_over(data.view(_PAIRS).reshape(packed_shape(format, shape)))
    if format.bits < 8 and storage.data.bits < 8:
        data = unpack(data, format.bits, count=storage.data.size)
    elif format.bits < 8:
        data = unpack(data.reshape(storage.data.shape), format.bits, count=storage.grid.columns)
    return hand_over(data.view(tagged_dtype(format.name)).reshape(shape))


def _load_quantized(storage: Storage, hand_over: HandOver) -> Quantized:
    scheme, shape = storage.scheme, storage.shape
    assert scheme
    if storage.has_foreign_parts or _has_other_sizes(storage):
        raise storage.data.fault("has zero points or a scale for each expert, unlike a Quantized: use nc.convert")
    arrays = {part.name: _load_part(storage, part, part.shape(scheme, shape)) for part in parts_of(scheme)}
    if scheme.two_level and storage.divides:
        arrays["tensor_scale"] = np.asarray(np.float32(1) / arrays["tensor_scale"])
    check_parts(scheme, shape, part_types(arrays))
    arrays = {name: hand_over(array) for name, array in arrays.items()}
    introduce(type(arrays["data"]))
    return unchecked_quantized(scheme, shape, arrays)


def _has_other_sizes(storage: Storage) -> bool:
    """Whether a part has another number of values than in a Quantized, as a tensor scale for each expert has."""
    assert storage.scheme
    for part in parts_of(storage.scheme):
        may_be_padded = part.per == "value" or (part.per == "block" and storage.swizzled)
        size = math.prod(part.shape(storage.scheme, storage.shape))
        if not may_be_padded and storage.parts[part.name].size != size:
            return True
    return False


def _load_part(storage: Storage, part: Part, shape: tuple[int, ...]) -> Array:
    if part.per == "value":
        return _load_codes(storage, part, shape)
    if part.per == "array" or storage.swizzled:
        first_matrix = Window(0, range(storage.grid.rows), range(storage.grid.columns))
        array = storage.read_part(part, first_matrix)
    else:
        array = read_whole(storage.parts[part.name])
    return array.view(tagged_dtype(part.dtype)).reshape(shape)


def _load_codes(storage: Storage, part: Part, shape: tuple[int, ...]) -> Array:
    if 0 in shape:
        return np.empty(shape, np.uint8)
    # The matrices of a stack follow each other, so one window that runs on through them all reads them at once.
    matrices, rows, columns = storage.grid
    codes = storage.read_part(part, Window(0, range(matrices * rows), range(columns)))
    return codes.reshape(shape)
