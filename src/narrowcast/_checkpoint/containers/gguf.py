"""GGUF: two counts, the metadata, a list of tensors, and then their bytes, each at a multiple of the alignment."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

import numpy as np

from narrowcast._checkpoint.containers.base import MOST_VALUES_IN_ENTRY, Container, Entry, Header, NewFile
from narrowcast._checkpoint.containers.gguf_types import TENSOR_TYPES, GgufEntry
from narrowcast._checkpoint.containers.gguf_values import (
    LONGEST_HEADER,
    Cursor,
    DamagedError,
    Value,
    encoded,
    encoded_string,
)
from narrowcast._checkpoint.disk.stamps import Stamp
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._errors import CheckpointError
from narrowcast._spec.numbers import round_up

ALIGNMENT_KEY = "general.alignment"

_SIGNATURE = b"GGUF"
_VERSION = 3
_READ_VERSIONS = (2, 3)
_USUAL_ALIGNMENT = 32
_LARGEST_ALIGNMENT = 1 << 21
_MOST_KEYS = _MOST_TENSORS = 100_000
# ggml itself has four. Files for stable-diffusion.cpp and ComfyUI may have five.
_MOST_AXES = 8

_TYPE_NAMES = {type.number: name for name, type in TENSOR_TYPES.items()}


@dataclass(frozen=True)
class GgufHeader(Header):
    values: dict[str, Value]
    """The metadata. `metadata` itself is empty, since that is for the strings that go into other containers."""


class Gguf(Container):
    name = "GGUF"
    suffix = ".gguf"
    dtype_labels: ClassVar = {name: name.upper().replace("FLOAT", "F").replace("INT", "I") for name in TENSOR_TYPES}
    holds_layouts = False

    def recognises(self, start: bytes, file_size: int) -> bool:
        return start.startswith(_SIGNATURE)

    def read_header(self, file: BinaryIO, version: Stamp) -> GgufHeader:
        cursor = Cursor(file, version.status.size)
        try:
            tensor_count, key_count = _read_counts(cursor)
            values = _read_values(cursor, key_count)
            alignment = _alignment(values)
            listed = [_read_listed(cursor, version.path) for _ in range(tensor_count)]
        except DamagedError as error:
            raise CheckpointError(f"{version.path} {error}") from None
        start = round_up(cursor.position, alignment)
        entries: list[Entry] = [
            GgufEntry(entry.name, entry.dtype, entry.shape, version.path, start + entry.offset, version, self)
            for entry in listed
        ]
        entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
        _check_places(entries, alignment, version.status.size)
        return GgufHeader(version.path, entries, {}, version, values)

    def lay_out(self, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> NewFile:
        alignment = _alignment(metadata)
        tensors = _slices_by_tensor(entries)
        fields = [_SIGNATURE, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
        for key, value in metadata.items():
            fields += encoded_string(key), encoded(value)
        starts, position = {}, 0
        for name, slices in tensors.items():
            first = slices[0]
            shape = first.shape if name == first.name else (len(slices), *first.shape)
            number = TENSOR_TYPES[first.dtype].number
            fields.append(encoded_string(name))
            fields.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), number, position))
            for entry in slices:
                starts[entry.name] = position
                position += entry.nbytes
            position = round_up(position, alignment)
        header = b"".join(fields)
        if len(header) > LONGEST_HEADER or len(tensors) > _MOST_TENSORS:
            raise CheckpointError(f"a GGUF header of {len(header)} bytes and {len(tensors)} tensors is over the limit")
        start = round_up(len(header), alignment)
        return NewFile(header, {name: start + offset for name, offset in starts.items()}, start + position)


def _slices_by_tensor(entries: Sequence[Entry]) -> dict[str, list[GgufEntry]]:
    """The entries of each of the file's tensors, in order. Only a stack has several."""
    tensors: dict[str, list[GgufEntry]] = {}
    for entry in entries:
        assert isinstance(entry, GgufEntry)
        tensors.setdefault(entry.stack or entry.name, []).append(entry)
    for name, slices in tensors.items():
        slices.sort(key=lambda entry: entry.index)
        if [entry.index for entry in slices] != list(range(len(slices))):
            raise CheckpointError(f"the name {shortened(name)} would be stored twice")
    return tensors


def _read_counts(cursor: Cursor) -> tuple[int, int]:
    """How many tensors there are, and how many keys."""
    if cursor.take(len(_SIGNATURE)) != _SIGNATURE:
        raise DamagedError("is damaged or is no GGUF file: it does not start with GGUF")
    version = cursor.take(4)
    if int.from_bytes(version, "big") in (1, *_READ_VERSIONS):
        raise DamagedError("is a big-endian GGUF file: swap its bytes with the gguf package's gguf-convert-endian")
    if (number := int.from_bytes(version, "little")) not in _READ_VERSIONS:
        raise DamagedError(f"is a GGUF file of version {number}, and only versions 2 and 3 are read")
    tensor_count, key_count = cursor.integer(8), cursor.integer(8)
    if tensor_count > _MOST_TENSORS or key_count > _MOST_KEYS:
        raise DamagedError(
            f"is damaged: it claims {tensor_count} tensors and {key_count} keys, and each limit is {_MOST_KEYS:,}"
        )
    return tensor_count, key_count


def _read_values(cursor: Cursor, count: int) -> dict[str, Value]:
    values = {}
    for _ in range(count):
        key = cursor.name()
        if key in values:
            raise DamagedError(f"is damaged: its metadata has the key {shortened(key)} twice")
        values[key] = cursor.value()
    return values


def _alignment(values: Mapping[str, Value]) -> int:
    value = values.get(ALIGNMENT_KEY, np.uint32(_USUAL_ALIGNMENT))
    if not (isinstance(value, np.integer) and 0 < int(value) <= _LARGEST_ALIGNMENT and int(value).bit_count() == 1):
        raise DamagedError(f"is damaged: its {ALIGNMENT_KEY} must be a power of two, up to {_LARGEST_ALIGNMENT}")
    return int(value)


def _read_listed(cursor: Cursor, path: str) -> Entry:
    """One tensor of the header's list. Its offset counts from the start of the data."""
    name, axes = cursor.name(), cursor.integer(4)
    fault = Entry(name, "", (), path).fault
    if axes > _MOST_AXES:
        raise fault(f"claims {axes} axes, and the limit is {_MOST_AXES}")
    *lengths, number, offset = struct.unpack(f"<{axes}QIQ", cursor.take(8 * axes + 12))
    shape = tuple(reversed(lengths))
    if number not in _TYPE_NAMES:
        raise fault(f"has the type number {number}, which is damaged, withdrawn, or newer than this narrowcast")
    dtype = _TYPE_NAMES[number]
    # NumPy refuses an empty array too, if its other axes are too long.
    if math.prod(length for length in shape if length) >= MOST_VALUES_IN_ENTRY:
        raise fault(f"has the impossible shape {list(shape)}")
    if (shape[-1] if shape else 1) % TENSOR_TYPES[dtype].length:
        raise fault(f"has shape {list(shape)}, whose rows are no whole blocks of {dtype.upper()}")
    return Entry(name, dtype, shape, path, offset)


def _check_places(entries: list[Entry], alignment: int, file_size: int) -> None:
    names: set[str] = set()
    end, previous = 0, ""
    for entry in entries:
        if entry.name in names:
            raise entry.fault("is listed twice")
        names.add(entry.name)
        if entry.offset % alignment:
            raise entry.fault(f"does not start at a multiple of the alignment, {alignment}")
        if (excess := entry.offset + entry.nbytes - file_size) > 0:
            raise entry.fault(f"runs {excess} bytes past the end: the file is truncated or damaged")
        if entry.offset < end:
            raise entry.fault(f"overlaps tensor {shortened(previous)}")
        end, previous = entry.offset + entry.nbytes, entry.name


GGUF = Gguf()
