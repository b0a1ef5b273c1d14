"""Making files and their names survive a power cut."""

import errno
import os
import sys
from pathlib import Path

# A folder may be writable and not readable, and some network file systems cannot flush one.
_CANNOT_FLUSH = (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


def flush(path: Path) -> None:
    """Wait until a file's bytes, or the names in a folder, are on the disk."""
    is_windows, is_folder = sys.platform == "win32", path.is_dir()
    if is_windows and is_folder:
        return
    try:
        # Windows flushes only a file that is open for writing.
        descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not (is_folder and error.errno in _CANNOT_FLUSH):
            raise


def start_writeback(descriptor: int) -> None:
    """Have the disk take a file's new bytes while the work goes on, so that little is left for `flush` to wait for."""
    # Linux answers this advice by starting to write the file's changed pages. It drops only those already written.
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def flush_tree(path: Path) -> None:
    """Flush a file, or a folder with all that it holds."""
    for inner in (*path.rglob("*"), path):
        flush(inner)
