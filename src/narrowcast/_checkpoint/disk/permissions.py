"""Keeping a new file as private as the one that it replaces."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, group and owner of `old`, if there is such a file. Of a link, its target's are taken."""
    # Windows has access lists in place of modes, and a new file inherits its folder's.
    if sys.platform == "win32" or not old.is_file():
        return
    status = old.stat()
    mode = status.st_mode & 0o777
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
    if new.stat().st_gid != status.st_gid:
        # What one group was allowed must not pass to another, which gets only what everyone has.
        mode = (mode & ~stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
    # FAT and some network file systems have no modes, and only root may give a file away.
    with suppress(OSError):
        new.chmod(mode)
        os.chown(new, status.st_uid, -1)


def restrict_like(folder: Path, private: Iterable[Path]) -> None:
    """Shut out of `folder` whoever cannot read all of the `private` files and folders."""
    own = folder.stat()
    mode = stat.S_IMODE(own.st_mode)
    for status in (path.stat() for path in private if path.exists()):
        if not status.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
            if not status.st_mode & stat.S_IRGRP or status.st_gid != own.st_gid:
                mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(own.st_mode):
        with suppress(OSError):  # As above, the file system may have no modes.
            folder.chmod(mode)
