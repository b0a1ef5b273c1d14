"""Telling whether a file is still the version that was first read."""

import functools
import os
import platform
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from typing import NamedTuple

from narrowcast._errors import CheckpointError

_SAMPLES = 64
_SAMPLE_BYTES = 4096


class _Status(NamedTuple):
    size: int
    modified: int
    changed: int
    """ctime. Unlike mtime, a program cannot set it back. It also moves with `attributes`."""
    inode: int
    attributes: tuple[int, ...]
    mount: tuple[str, int]


@dataclass(frozen=True, slots=True)
class Stamp:
    """One version of a file. It can be sent to another machine, and checked there."""

    path: str
    status: _Status
    sample: int
    """A checksum of pieces spread over the file, for where its times do not show a change."""

    @property
    def version(self) -> tuple[int, ...]:
        """Equal in two runs only if nothing has touched the file between them."""
        return self.status.size, self.status.modified, self.status.changed, self.status.inode, self.sample

    @contextmanager
    def reading(self) -> Iterator[FileIO]:
        """The open file. The block ends in an error unless all that it read was of this version."""
        try:
            file = FileIO(self.path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise CheckpointError(f"{self.path} was moved or deleted while it was being read") from None
        with file:
            yield file
            status = _status(file)
        if status != self.status and not _has_same_bytes(self, status):
            raise _changed(self)


def stamp(path: str | os.PathLike[str]) -> Stamp:
    """The file's present version. Take it before reading the file."""
    with FileIO(path) as file:
        status = _status(file)
        return Stamp(os.fspath(path), status, _sample(file, status.size))


def check_unchanged(stamps: Iterable[Stamp]) -> None:
    for earlier in stamps:
        with earlier.reading() as file:
            if _sample(file, earlier.status.size) != earlier.sample:
                raise _changed(earlier)


def _changed(earlier: Stamp) -> CheckpointError:
    return CheckpointError(f"{earlier.path} changed while it was being read: run again once nothing is writing it")


def _status(file: FileIO) -> _Status:
    # Of an open file, never of a path: NFS answers for a path from its cache.
    found = os.fstat(file.fileno())
    attributes = found.st_mode, found.st_nlink, found.st_uid, found.st_gid
    mount = platform.node(), found.st_dev
    return _Status(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino, attributes, mount)


def _sample(file: FileIO, size: int) -> int:
    checksum = 0
    for position in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
        file.seek(position)
        checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum


@functools.lru_cache(1024)
def _has_same_bytes(earlier: Stamp, now: _Status) -> bool:
    """Whether a status that differs from the stamp's has a harmless cause."""
    before = earlier.status
    if (now.size, now.modified) != (before.size, before.modified):
        return False
    # Another machine may make up its own inodes and ctimes. The one that took the stamp checks those at the end.
    if now.mount == before.mount and now.changed != before.changed:
        is_chmod_or_hard_link = now.inode == before.inode and now.attributes != before.attributes
        if not is_chmod_or_hard_link:
            return False
    return stamp(earlier.path).sample == earlier.sample
