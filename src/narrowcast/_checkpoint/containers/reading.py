"""Reading a file of any container: its header, and then any rectangle of an entry."""

from io import FileIO
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from narrowcast._checkpoint.containers.safetensors import Entry

Array: TypeAlias = NDArray[Any]

_PIECE_BYTES = 1 << 20
_CHEAPER_TO_SKIP_BYTES = 1 << 15


def read_bytes(entry: Entry, row_bytes: int, rows: range, columns: range) -> Array:
    """A rectangle of the entry's bytes, taken as rows of `row_bytes`.

    Files are read and never mapped: mapped pages count as the process's memory, and a file that shrinks kills it.
    """
    result = np.empty((len(rows), len(columns)), np.uint8)
    start = entry.offset + rows.start * row_bytes
    assert entry.stamp
    with entry.stamp.reading() as file:
        if len(columns) == row_bytes:
            _fill(file, entry, start, result)
        elif row_bytes > _CHEAPER_TO_SKIP_BYTES:
            for index, row in enumerate(result):
                _fill(file, entry, start + index * row_bytes + columns.start, row)
        else:
            band = np.empty((_PIECE_BYTES // row_bytes, row_bytes), np.uint8)
            for index in range(0, len(rows), len(band)):
                whole_rows = band[: len(rows) - index]
                _fill(file, entry, start + index * row_bytes, whole_rows)
                result[index : index + len(band)] = whole_rows[:, columns.start : columns.stop]
    return result


def read_items(entry: Entry, row_items: int, rows: range, columns: range) -> Array:
    """As `read_bytes`, counted in the entry's own items, which must be whole bytes."""
    size = entry.bits // 8
    return read_bytes(entry, row_items * size, rows, range(columns.start * size, columns.stop * size)).view(
        entry.tagged_dtype
    )


def read_whole(entry: Entry) -> Array:
    """All of the entry's bytes, as one row."""
    return read_bytes(entry, entry.nbytes, range(1), range(entry.nbytes)).reshape(-1)


def _fill(file: FileIO, entry: Entry, position: int, buffer: Array) -> None:
    file.seek(position)
    rest = buffer.reshape(-1).data
    while rest:
        count = file.readinto(rest)
        if not count:
            raise entry.fault("ends early: the file changed while it was being read")
        rest = rest[count:]
