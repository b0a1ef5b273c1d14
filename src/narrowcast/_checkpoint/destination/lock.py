"""Letting one conversion at a time, of any thread or process, use a staging folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from narrowcast._errors import CheckpointError

_holders: dict[tuple[int, str], object] = {}
"""By process and folder. A forked child inherits the entries, and must not take them for its own."""


@contextmanager
def locked(folder: Path, destination: Path) -> Iterator[None]:
    """Make the folder and hold it. Afterwards it is removed, if the block has left it empty."""
    busy = CheckpointError(f"another conversion is writing {destination}")
    path = folder / "lock"
    with _among_threads(folder, busy), ExitStack() as stack:
        try:
            with suppress(FileExistsError):
                folder.mkdir()
            file = stack.enter_context(FileIO(path, "a"))
            # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
            is_ours = _try_lock(file) and os.path.samestat(os.fstat(file.fileno()), path.stat())
        except FileNotFoundError:
            is_ours = False
        if not is_ours:
            raise busy
        try:
            yield
        finally:
            if sys.platform == "win32":
                # Windows deletes no open file. So this must close first, and the next holder's file is safe.
                file.close()
            with suppress(OSError):
                path.unlink()
                file.close()
                folder.rmdir()


@contextmanager
def _among_threads(folder: Path, busy: CheckpointError) -> Iterator[None]:
    """A POSIX lock belongs to the whole process, which loses it when any thread closes the file."""
    key, claim = (os.getpid(), os.path.normcase(folder)), object()
    if _holders.setdefault(key, claim) is not claim:
        raise busy
    try:
        yield
    finally:
        del _holders[key]


def _try_lock(file: FileIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock's, this lock is not held on by forked workers that outlive a killed run.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass  # Some cluster file systems have no locks.
    return True
