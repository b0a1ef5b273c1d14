"""The safetensors header: its dtypes, a reader that trusts nothing, and its bytes for a new file."""

import functools
import json
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from narrowcast._arrays.tagged import tagged_dtype
from narrowcast._checkpoint.containers import safetensors_json
from narrowcast._checkpoint.containers.safetensors_json import LimitError
from narrowcast._checkpoint.containers.unreadable import SIGNATURE_BYTES, other_format
from narrowcast._checkpoint.disk.names import shortened
from narrowcast._checkpoint.disk.stamps import Stamp, check_unchanged, stamp
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import FORMATS, Format, IntFormat

LONGEST_HEADER = 100_000_000

DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "C64": "complex64",
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
NUMPY_DTYPES = {dtype: tagged_dtype(name) for dtype, name in DTYPE_NAMES.items()}
DTYPE_FORMATS = {dtype: FORMATS[name] for dtype, name in DTYPE_NAMES.items() if name in FORMATS}
FORMAT_DTYPES = {format: dtype for dtype, format in DTYPE_FORMATS.items()}
_BITS = {
    dtype: DTYPE_FORMATS[dtype].bits if dtype in DTYPE_FORMATS else 8 * NUMPY_DTYPES[dtype].itemsize
    for dtype in DTYPE_NAMES
}


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor of a safetensors file. One that is yet to be written has no `path`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: str = ""
    offset: int = 0
    stamp: Stamp | None = field(default=None, repr=False, compare=False)
    """The version of the file in which `offset` holds."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        return _BITS[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def tagged_dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[self.dtype]

    @property
    def float_format(self) -> Format | None:
        format = DTYPE_FORMATS.get(self.dtype)
        return None if isinstance(format, IntFormat) else format

    def fault(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: tensor {shortened(self.name)} {problem}")


@dataclass(frozen=True)
class Header:
    path: str
    entries: list[Entry]
    metadata: dict[str, str]
    stamp: Stamp


def read_header(path: str) -> Header:
    """The header of a file whose tensors are all there, each in bytes of its own. Entries come in file order."""
    version = stamp(path)
    try:
        return _read_header(version)
    except CheckpointError:
        # A file that is being replaced looks damaged, and is not.
        check_unchanged([version])
        raise


def _read_header(version: Stamp) -> Header:
    path, file_size = version.path, version.status.size
    with version.reading() as raw, open(raw.fileno(), "rb", closefd=False) as file:
        length = _header_length(path, file.read(SIGNATURE_BYTES), file_size)
        file.seek(8)
        text = file.read(length)
    try:
        spans = safetensors_json.top_members(text)
        metadata = _metadata(text, spans.pop("__metadata__", None))
        entries = [
            _entry(version, name, safetensors_json.small_value(text, span), 8 + length) for name, span in spans.items()
        ]
    except CheckpointError:
        raise
    except LimitError as error:
        raise CheckpointError(f"{path}: the safetensors header is over the limit, with {error}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: the safetensors header is damaged ({error})") from None
    entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
    _check_coverage(path, entries, 8 + length, file_size)
    return Header(path, entries, metadata, version)


def _metadata(text: bytes, span: slice | None) -> dict[str, str]:
    if span is None:
        return {}
    if text.startswith(b"{", span.start):
        values = safetensors_json.members(text, span)
        if all(text.startswith(b'"', value.start) for value in values.values()):
            return {key: safetensors_json.string(text, value) for key, value in values.items()}
    elif text[span] in (b"null", b"[]"):
        return {}
    raise ValueError("__metadata__ must hold only strings")


def _header_length(path: str, start: bytes, file_size: int) -> int:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its repository")
    length = int.from_bytes(start[:8], "little")
    # A sound file's length can spell another format's signature, so those are tried only on what is not sound.
    looks_sound = length <= LONGEST_HEADER and start[8:].lstrip().startswith(b"{")
    fits = 8 + length <= min(file_size, 8 + LONGEST_HEADER)
    if not looks_sound and not fits and (message := other_format(path, start)):
        raise CheckpointError(message)
    if file_size < 8:
        raise CheckpointError(f"{path} is truncated: it has only {file_size} bytes")
    if length > LONGEST_HEADER:
        raise CheckpointError(
            f"{path} is damaged or is no safetensors file: it claims a header of {length} bytes, "
            f"and the limit is {LONGEST_HEADER // 10**6} MB"
        )
    if 8 + length > file_size:
        raise CheckpointError(f"{path} is truncated: it ends inside its header")
    return length


def are_counts(value: Any) -> bool:
    """Whether a JSON value is a list of sizes or offsets that an array could have."""
    return (
        isinstance(value, list) and len(value) <= 32 and all(type(item) is int and 0 <= item < 2**59 for item in value)
    )


@functools.lru_cache(1024)
def _shared(shape: tuple[int, ...]) -> tuple[int, ...]:
    """One object for equal shapes: the largest models have over 100,000 tensors, of a few dozen shapes."""
    return shape


def _entry(version: Stamp, name: str, fields: Any, data_start: int) -> Entry:
    dtype, shape, offsets = (
        fields.get(key) if isinstance(fields, dict) else None for key in ("dtype", "shape", "data_offsets")
    )
    if not (isinstance(dtype, str) and are_counts(shape) and are_counts(offsets) and len(offsets or ()) == 2):
        raise CheckpointError(f"{version.path}: tensor {shortened(name)} lacks a valid dtype, shape or data_offsets")
    assert shape is not None and offsets is not None
    entry = Entry(name, sys.intern(dtype), _shared(tuple(shape)), version.path, data_start + offsets[0], version)
    if dtype not in DTYPE_NAMES:
        raise entry.fault(f"has the unknown dtype {shortened(dtype)}")
    if entry.size * entry.bits != 8 * (offsets[1] - offsets[0]) or math.prod(filter(None, shape)) >= 2**59:
        raise entry.fault(f"is {dtype} {shape}, which does not fill its offsets {offsets}")
    return entry


def _check_coverage(path: str, entries: list[Entry], position: int, file_size: int) -> None:
    for entry in entries:
        if entry.offset + entry.nbytes > file_size:
            raise entry.fault(
                f"runs {entry.offset + entry.nbytes - file_size} bytes past the end: the file is truncated or damaged"
            )
    previous = ""
    for entry in entries:
        if entry.offset < position:
            raise entry.fault(f"overlaps tensor {shortened(previous)}")
        if entry.offset > position:
            raise entry.fault(f"follows {entry.offset - position} bytes that belong to no tensor")
        position, previous = position + entry.nbytes, entry.name
    if position < file_size:
        raise CheckpointError(f"{path} is damaged: its last {file_size - position} bytes belong to no tensor")


def build_header(entries: Iterable[Entry], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
    """A new file's first bytes, each tensor's offset in the file, and the file's size."""
    compact = json.JSONEncoder(separators=(",", ":")).encode
    members = [f'"__metadata__":{compact(dict(sorted(metadata.items())))}'] if metadata else []
    starts: dict[str, int] = {}
    position = 0
    # Widest first, so that every tensor is aligned for loaders that map the file.
    for entry in sorted(entries, key=lambda entry: -entry.bits):
        if entry.name in starts or entry.name == "__metadata__":
            raise CheckpointError(f"the name {shortened(entry.name)} would be stored twice: rename that tensor")
        starts[entry.name] = position
        position += entry.nbytes
        fields = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (starts[entry.name], position)}
        members.append(compact({entry.name: fields})[1:-1])
    text = ("{" + ",".join(members) + "}").encode()
    del members
    text += b" " * (-len(text) % 8)
    if len(text) > LONGEST_HEADER:
        raise CheckpointError(f"{len(starts)} tensors need a header over safetensors' limit of 100 MB: use more files")
    try:
        # Nothing is written that could not be read back.
        _metadata(text, safetensors_json.top_members(text).get("__metadata__"))
    except LimitError as error:
        raise CheckpointError(f"the new file's safetensors header would be over the limit, with {error}") from None
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}, len(header) + position
