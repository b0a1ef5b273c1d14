"""Saving and loading a dict of arrays and Quantized as one file."""

import ctypes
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
from narrowcast._checkpoint.gguf.reading import check_decodable, read_any_checkpoint
from narrowcast._checkpoint.layouts import native
from narrowcast._checkpoint.sources.opening import open_lone_file
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import Storage, plain
from narrowcast._checkpoint.tensors.whole_arrays import whole_parts, whole_values
from narrowcast._spec.dtypes import DTYPE_TAG, PAIRED_FLOAT4, dtype_name
from narrowcast._spec.formats import E2M1, FORMATS, is_narrow
from narrowcast._spec.parts import packed_shape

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
    if not container.holds_layouts:
        raise ValueError(f"save_file writes no {container.name} files, which need a model's metadata: use convert")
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
    """Read a safetensors or GGUF file into arrays, with a Quantized for each scaled tensor.

    `library` is "numpy", "torch", "cupy" or "jax", and `device` is one of its devices.
    """
    path = checked_path("path", path)
    hand_over = importer(one_of("library", library, LIBRARIES), device)
    header = read_header(str(path))
    # What `save_file` wrote comes back as it went in, even if its names or metadata look like another layout's.
    is_ours = native.METADATA_KEY in header.metadata
    source = Source(path, {path.name: header}, None, {}) if is_ours else open_lone_file(header)
    tensors = list(native.Native().read(source) if is_ours else read_any_checkpoint(source).tensors.values())
    check_decodable(tensors)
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
            loaded[name] = _load_scaled(piece, hand_over) if piece.scheme else _load_array(piece, library, hand_over)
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


def _load_scaled(storage: Storage, hand_over: HandOver) -> Any:
    if storage.is_only_decoded:
        return hand_over(whole_values(storage))
    assert storage.scheme
    arrays = whole_parts(storage)
    check_parts(storage.scheme, storage.shape, part_types(arrays))
    arrays = {name: hand_over(array) for name, array in arrays.items()}
    introduce(type(arrays["data"]))
    return unchecked_quantized(storage.scheme, storage.shape, arrays)
