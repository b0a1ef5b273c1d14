"""safetensors: the header's length in 8 bytes, the header as JSON, and then the entries with no gaps between them."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, ClassVar

from narrowcast._checkpoint.containers import safetensors_json
from narrowcast._checkpoint.containers.base import MOST_VALUES_IN_ENTRY, Container, Entry, Header, NewFile, are_counts
from narrowcast._checkpoint.containers.safetensors_json import LimitError
from narrowcast._checkpoint.disk.stamps import Stamp
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._errors import CheckpointError
from narrowcast._spec.numbers import round_up

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
_METADATA_KEY = "__metadata__"

_compact = json.JSONEncoder(separators=(",", ":")).encode

_DTYPES = {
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


class Safetensors(Container):
    name = "safetensors"
    suffix = ".safetensors"
    dtype_labels: ClassVar = {dtype: label for label, dtype in _DTYPES.items()}
    default_metadata: ClassVar = {"format": "pt"}

    def recognises(self, start: bytes, file_size: int) -> bool:
        """There is no signature, so a believable length has to do."""
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        is_json = start[_LENGTH_BYTES:].lstrip().startswith(b"{")
        return length <= _LONGEST_HEADER and (is_json or _LENGTH_BYTES + length <= file_size)

    def read_header(self, file: BinaryIO, version: Stamp) -> Header:
        path, file_size = version.path, version.status.size
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        _check_length(path, length, file_size)
        text = file.read(length)
        data_start = _LENGTH_BYTES + length
        try:
            spans = safetensors_json.top_members(text)
            metadata = _metadata(text, spans.pop(_METADATA_KEY, None))
            entries = [
                self._entry(version, name, safetensors_json.small_value(text, span), data_start)
                for name, span in spans.items()
            ]
        except CheckpointError:
            raise
        except LimitError as error:
            raise CheckpointError(f"{path}: the safetensors header is over the limit, with {error}") from None
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path}: the safetensors header is damaged ({error})") from None
        entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
        _check_coverage(path, entries, data_start, file_size)
        return Header(path, entries, metadata, version)

    def _entry(self, version: Stamp, name: str, fields: Any, data_start: int) -> Entry:
        if not isinstance(fields, dict):
            fields = {}
        label, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
        if not (isinstance(label, str) and are_counts(shape) and are_counts(offsets) and len(offsets) == 2):
            raise CheckpointError(
                f"{version.path}: tensor {shortened(name)} lacks a valid dtype, shape or data_offsets"
            )
        if label not in _DTYPES:
            raise CheckpointError(f"{version.path}: tensor {shortened(name)} has the unknown dtype {shortened(label)}")
        start, end = offsets
        entry = Entry(name, _DTYPES[label], _shared(tuple(shape)), version.path, data_start + start, version, self)
        # NumPy refuses an empty array too, if its other axes are too long.
        is_too_large = math.prod(length for length in shape if length) >= MOST_VALUES_IN_ENTRY
        if is_too_large or entry.size * entry.bits != 8 * (end - start):
            raise entry.fault(f"is {label} {shape}, which does not fill its offsets {offsets}")
        return entry

    def lay_out(self, entries: Sequence[Entry], metadata: Mapping[str, str]) -> NewFile:
        members = [f'"{_METADATA_KEY}":{_compact(dict(sorted(metadata.items())))}'] if metadata else []
        starts: dict[str, int] = {}
        position = 0
        # Widest first, so that every tensor is aligned for loaders that map the file.
        for entry in sorted(entries, key=lambda entry: -entry.bits):
            if entry.name in starts or entry.name == _METADATA_KEY:
                raise CheckpointError(f"the name {shortened(entry.name)} would be stored twice: rename that tensor")
            starts[entry.name] = position
            end, fields = position + entry.nbytes, _type_fields(self.dtype_labels[entry.dtype], entry.shape)
            members.append(f'{_compact(entry.name)}:{{{fields},"data_offsets":[{position},{end}]}}')
            position = end
        text = ("{" + ",".join(members) + "}").encode()
        del members  # They take more memory than the text does.
        text = text.ljust(round_up(len(text), 8))
        _check_readable(text, len(entries))
        header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        return NewFile(header, {name: len(header) + start for name, start in starts.items()}, len(header) + position)


@functools.lru_cache(1024)
def _type_fields(label: str, shape: tuple[int, ...]) -> str:
    return f'"dtype":"{label}","shape":{_compact(shape)}'


def _check_length(path: str, length: int, file_size: int) -> None:
    if file_size < _LENGTH_BYTES:
        raise CheckpointError(f"{path} is truncated: it has only {file_size} bytes")
    if length > _LONGEST_HEADER:
        raise CheckpointError(
            f"{path} is damaged or is no safetensors file: it claims a header of {length} bytes, "
            f"and the limit is {_LONGEST_HEADER // 10**6} MB"
        )
    if _LENGTH_BYTES + length > file_size:
        raise CheckpointError(f"{path} is truncated: it ends inside its header")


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


@functools.lru_cache(1024)
def _shared(shape: tuple[int, ...]) -> tuple[int, ...]:
    """One object for equal shapes: the largest models have over 100,000 tensors, of a few dozen shapes."""
    return shape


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


def _check_readable(text: bytes, entry_count: int) -> None:
    """Refuse a new header that is over one of the reader's limits."""
    if len(text) > _LONGEST_HEADER:
        raise CheckpointError(f"{entry_count} tensors need a header over safetensors' limit of 100 MB: use more files")
    try:
        _metadata(text, safetensors_json.top_members(text).get(_METADATA_KEY))
    except LimitError as error:
        raise CheckpointError(f"the new file's safetensors header would be over the limit, with {error}") from None
