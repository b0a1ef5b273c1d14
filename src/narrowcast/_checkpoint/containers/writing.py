"""Writing a new file piece by piece, from many threads."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast._checkpoint.containers.base import Container, Entry
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.disk.flushing import flush, start_writeback
from narrowcast._checkpoint.disk.permissions import copy_permissions

_CHECKSUM_READ_BYTES = 1 << 20
_SMALL_PIECE_BYTES = 1 << 11
_MOST_HELD_PIECES = 1 << 12
_WRITEBACK_BYTES = 32 << 20


def _word_sum(position: int, data: Array) -> int:
    """What bytes at `position` add to the sum of a file's 64-bit words. Pieces can be summed in any order."""
    head = min(-position % 8, len(data))
    tail = head + (len(data) - head) // 8 * 8
    return (
        (int.from_bytes(data[:head].tobytes(), "little") << 8 * (position % 8))
        + int(data[head:tail].view("<u8").sum())
        + int.from_bytes(data[tail:].tobytes(), "little")
    )


def file_checksum(path: Path) -> int:
    """Equals what the file's `Writer.finish` returned, if all that was written reached the disk."""
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(_CHECKSUM_READ_BYTES), b"")
        return sum(_word_sum(0, np.frombuffer(piece, np.uint8)) for piece in pieces) % 2**64


class Writer:
    """Fills in a new file in any order. Each byte is written once at most, and the others are zero.

    Small pieces are held back, and written together with their neighbours.
    """

    def __init__(
        self, file: FileIO, container: Container, entries: Sequence[Entry], metadata: Mapping[str, Any]
    ) -> None:
        container.check_holds(entries)
        header, self._offsets, size = container.lay_out(entries, metadata)
        self._sizes = {entry.name: entry.nbytes for entry in entries}
        self._file = file
        self._lock = threading.Lock()
        self._held: list[tuple[int, bytes]] = []
        self._checksum = 0
        self._bytes_since_writeback = 0
        file.truncate(size)
        self._write(0, np.frombuffer(header, np.uint8))

    def write(self, entry: Entry, array: Array, start: int = 0) -> None:
        """Put the array's bytes `start` bytes into the entry."""
        size = self._sizes[entry.name]
        if not 0 <= start <= size - array.nbytes:
            raise ValueError(f"tensor {entry.name} has {size} bytes, so {array.nbytes} do not fit at byte {start}")
        position = self._offsets[entry.name] + start
        if array.nbytes > _SMALL_PIECE_BYTES:
            self._write(position, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            return
        with self._lock:
            self._held.append((position, array.tobytes()))
        if len(self._held) >= _MOST_HELD_PIECES:
            self._write_held()

    def write_rows(self, entry: Entry, array: Array, row_bytes: int, first_row: int, first_byte: int) -> None:
        """The reverse of `read_bytes`."""
        if array.nbytes == len(array) * row_bytes:
            self.write(entry, array, first_row * row_bytes)
        else:
            for index, row in enumerate(array, first_row):
                self.write(entry, row, index * row_bytes + first_byte)

    def finish(self) -> int:
        """Write what was held back, and return the file's checksum."""
        self._write_held()
        return self._checksum

    def _write_held(self) -> None:
        with self._lock:
            held, self._held = self._held, []
        runs: dict[int, bytearray] = {}
        start = end = -1
        for position, piece in sorted(held):
            if position != end:
                start = position
                runs[start] = bytearray()
            runs[start] += piece
            end = position + len(piece)
        for start, run in runs.items():
            self._write(start, np.frombuffer(run, np.uint8))

    def _write(self, position: int, data: Array) -> None:
        word_sum = _word_sum(position, data)
        rest = data.data
        with self._lock:
            self._checksum = (self._checksum + word_sum) % 2**64
            self._file.seek(position)
            while rest:
                rest = rest[self._file.write(rest) :]
            self._bytes_since_writeback += len(data)
            is_due = self._bytes_since_writeback >= _WRITEBACK_BYTES
            if is_due:
                self._bytes_since_writeback = 0
        if is_due:
            start_writeback(self._file.fileno())


@contextmanager
def writing(
    path: Path, container: Container, entries: Sequence[Entry], metadata: Mapping[str, Any], *, durable: bool = True
) -> Iterator[Writer]:
    """A Writer whose file takes the name `path`, and any old file's mode, only if the block ends without an error.

    If `durable`, the file and its name are then on the disk.
    """
    # A name of its own, because a cluster may run one task twice at once.
    unfinished = path.with_name(f".{os.urandom(8).hex()}.unfinished")
    # Whoever opens a file keeps their access when its mode changes, so it has to be private from the start.
    mode = 0o600 if path.is_file() else 0o666
    try:
        with FileIO(unfinished, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            writer = Writer(file, container, entries, metadata)
            yield writer
            writer.finish()
            copy_permissions(path, unfinished)
            if durable:
                os.fsync(file.fileno())
        unfinished.replace(path)
        if durable:
            flush(path.parent)
    except OSError as error:
        if str(error.filename) == str(unfinished):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        unfinished.unlink(missing_ok=True)
