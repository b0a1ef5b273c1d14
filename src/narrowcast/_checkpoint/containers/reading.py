"""Reading a file of any container: its header, and then any rectangle of an entry."""

import itertools
from collections.abc import Sequence
from io import FileIO
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from narrowcast._checkpoint.containers.base import Container, Entry, Header
from narrowcast._checkpoint.containers.table import CONTAINERS, DEFAULT_CONTAINER, container_by_suffix
from narrowcast._checkpoint.containers.unreadable import unreadable_message
from narrowcast._checkpoint.disk.stamps import check_unchanged, stamp
from narrowcast._errors import CheckpointError

Array: TypeAlias = NDArray[Any]

_SIGNATURE_BYTES = 512
_BAND_BYTES = 1 << 20
_CHEAPER_TO_SKIP_BYTES = 1 << 15
"""Of rows that are longer than this, only the wanted columns are read."""


def read_header(path: str) -> Header:
    version = stamp(path)
    try:
        with version.reading() as raw, open(raw.fileno(), "rb", closefd=False) as file:
            container = _container_of(path, file.read(_SIGNATURE_BYTES), version.status.size)
            file.seek(0)
            return container.read_header(file, version)
    except CheckpointError:
        # A file that is being replaced looks damaged. If so, report the change instead.
        check_unchanged([version])
        raise


def _container_of(path: str, start: bytes, file_size: int) -> Container:
    for container in CONTAINERS:
        if container.recognises(start, file_size):
            return container
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` in its repository")
    if message := unreadable_message(path, start):
        raise CheckpointError(message)
    # The file is damaged, and its container can say how.
    return container_by_suffix(path) or DEFAULT_CONTAINER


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
            band = np.empty((_BAND_BYTES // row_bytes, row_bytes), np.uint8)
            for index in range(0, len(rows), len(band)):
                whole_rows = band[: len(rows) - index]
                _fill(file, entry, start + index * row_bytes, whole_rows)
                result[index : index + len(band)] = whole_rows[:, columns.start : columns.stop]
    return result


def read_items(entry: Entry, row_items: int, rows: range, columns: range) -> Array:
    """As `read_bytes`, counted in the entry's own items, which must be whole bytes."""
    size = entry.bits // 8
    byte_columns = range(columns.start * size, columns.stop * size)
    return read_bytes(entry, row_items * size, rows, byte_columns).view(entry.tagged_dtype)


def read_whole(entry: Entry) -> Array:
    """All of the entry's bytes, as one row."""
    return read_bytes(entry, entry.nbytes, range(1), range(entry.nbytes)).reshape(-1)


def read_each(entries: Sequence[Entry]) -> Array:
    """A row of bytes for each entry. All have one size."""
    result = np.empty((len(entries), entries[0].nbytes), np.uint8)
    for version, run in itertools.groupby(zip(entries, result, strict=True), lambda pair: pair[0].stamp):
        assert version
        with version.reading() as file:
            for entry, row in run:
                _fill(file, entry, entry.offset, row)
    return result


def _fill(file: FileIO, entry: Entry, position: int, buffer: Array) -> None:
    file.seek(position)
    rest = buffer.reshape(-1).data
    while rest:
        count = file.readinto(rest)
        if not count:
            raise entry.fault("ends early: the file changed while it was being read")
        rest = rest[count:]
