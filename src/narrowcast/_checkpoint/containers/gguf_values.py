"""GGUF's metadata: typed values, in little-endian bytes."""

import struct
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from narrowcast._checkpoint.disk.user_input import shortened

LONGEST_HEADER = 100_000_000
_MOST_STRINGS = 4_000_000
_MOST_INNER_ARRAYS = 100_000
_DEEPEST_NESTING = 8
_LONGEST_NAME = 4096
_READ_BYTES = 1 << 20

_BOOL, _STRING, _ARRAY = 7, 8, 9
_NUMBERS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(name)
    for kind, name in enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8"))
    if name
}
_KINDS = {dtype: kind for kind, dtype in _NUMBERS.items()}

_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IIQ")

# Some vocabularies have tokens that are no UTF-8. This way they keep their bytes.
_ANY_BYTES = "surrogateescape"


class Encoded(bytes):
    """A value as it lies in a file, after the number of its type. Arrays of arrays are only ever held so."""


PlainValue: TypeAlias = str | bool | np.generic | list[str] | NDArray[Any]
Value: TypeAlias = PlainValue | Encoded
"""Each has its own GGUF type. So a number is a NumPy scalar, and never a Python one."""


class DamagedError(ValueError):
    """The message goes after the file's path."""


def encoded_string(text: str) -> bytes:
    data = text.encode("utf-8", _ANY_BYTES)
    return _LENGTH.pack(len(data)) + data


def encoded(value: Value) -> Encoded:
    if isinstance(value, Encoded):
        return value
    if isinstance(value, str):
        return Encoded(struct.pack("<I", _STRING) + encoded_string(value))
    if isinstance(value, list):
        return Encoded(_ARRAY_START.pack(_ARRAY, _STRING, len(value)) + b"".join(map(encoded_string, value)))
    if isinstance(value, np.ndarray):
        return Encoded(_ARRAY_START.pack(_ARRAY, _KINDS[value.dtype], len(value)) + value.tobytes())
    number = np.asarray(value)
    return Encoded(struct.pack("<I", _KINDS[number.dtype]) + number.tobytes())


class Cursor:
    """Reads a header from its start. No count or length is believed before the file has shown that many bytes."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self._file, self._file_size = file, file_size
        self._data = bytearray()
        self._strings = self._inner_arrays = 0
        self.position = 0

    def check_room(self, size: int) -> None:
        if self.position + size > self._file_size:
            raise DamagedError("is truncated or damaged: its GGUF header runs past the end of the file")
        if self.position + size > LONGEST_HEADER:
            raise DamagedError(f"is damaged, or has a GGUF header over the limit of {LONGEST_HEADER // 10**6} MB")

    def take(self, size: int) -> bytearray:
        self.check_room(size)
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            self._data += self._file.read(max(self.position - len(self._data), _READ_BYTES))
            if self.position > len(self._data):
                raise DamagedError("became shorter while it was being read")
        return self._data[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def name(self) -> str:
        """A key, or a tensor's name."""
        length = self.integer(8)
        if length > _LONGEST_NAME:
            raise DamagedError(f"is damaged: it claims a name of {length} bytes, and the limit is {_LONGEST_NAME}")
        data = self.take(length)
        try:
            return data.decode()
        except UnicodeDecodeError:
            text = shortened(data.decode(errors="backslashreplace"))
            raise DamagedError(f"is damaged: the name {text} is not UTF-8") from None

    def value(self) -> Value:
        start, kind = self.position, self.integer(4)
        if kind == _STRING:
            return self._read_strings(1)[0]
        if kind != _ARRAY:
            (number,) = self._read_numbers(kind, 1)
            return bool(number) if kind == _BOOL else number
        items = self._read_array(depth=1)
        return Encoded(self._data[start : self.position]) if items is None else items

    def _read_array(self, depth: int) -> list[str] | NDArray[Any] | None:
        """None for an array of arrays, which is only checked."""
        kind, count = self.integer(4), self.integer(8)
        if kind == _STRING:
            return self._read_strings(count)
        if kind != _ARRAY:
            return self._read_numbers(kind, count)
        self._inner_arrays += count
        if depth >= _DEEPEST_NESTING or self._inner_arrays > _MOST_INNER_ARRAYS:
            raise DamagedError(
                f"has nested arrays over the limit of {_DEEPEST_NESTING} levels, or {_MOST_INNER_ARRAYS:,} in all"
            )
        for _ in range(count):
            self._read_array(depth + 1)
        return None

    def _read_numbers(self, kind: int, count: int) -> NDArray[Any]:
        if kind not in _NUMBERS:
            raise DamagedError(f"is damaged: its metadata has a value of the unknown type {kind}")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _read_strings(self, count: int) -> list[str]:
        self.check_room(count * _LENGTH.size)
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise DamagedError(f"has more than {_MOST_STRINGS:,} strings in its metadata, which is the limit")
        strings: list[str] = []
        while len(strings) < count:
            # This reads more of the file where it must, and checks the length.
            strings.append(self.take(self.integer(8)).decode("utf-8", _ANY_BYTES))
            self._add_buffered_strings(strings, count)
        return strings

    def _add_buffered_strings(self, strings: list[str], count: int) -> None:
        """The quick way, for the strings that are in memory already. A vocabulary has up to a million."""
        data, position, length_at = self._data, self.position, _LENGTH.unpack_from
        available = min(len(data), LONGEST_HEADER)
        for _ in range(count - len(strings)):
            start = position + _LENGTH.size
            if start > available or (end := start + length_at(data, position)[0]) > available:
                break
            strings.append(data[start:end].decode("utf-8", _ANY_BYTES))
            position = end
        self.position = position
