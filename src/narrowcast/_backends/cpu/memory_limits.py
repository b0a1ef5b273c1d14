"""How much memory is left under `ulimit -v` and `ulimit -d`, which count what is reserved as well as what is used."""

import mmap
import sys
from pathlib import Path
from typing import NamedTuple

from narrowcast._errors import BackendError

_MEGABYTE = 2**20
_USUAL_STACK = 8 * _MEGABYTE
_THREAD_HEAP = 64 * _MEGABYTE
"""What glibc's malloc reserves for a new thread."""


class _Room(NamedTuple):
    free: int
    limit: int
    command: str


def _room() -> _Room | None:
    """Under the tighter limit. None if there is neither, or the system does not say what is in use."""
    if sys.platform != "linux":
        return None
    import resource

    rooms = []
    for kind, column, command in ((resource.RLIMIT_AS, 0, "ulimit -v"), (resource.RLIMIT_DATA, 5, "ulimit -d")):
        limit, usage = resource.getrlimit(kind)[0], Path("/proc/self/statm")
        if limit != resource.RLIM_INFINITY and usage.exists():
            used = int(usage.read_bytes().split()[column]) * mmap.PAGESIZE
            rooms.append(_Room(max(0, limit - used), limit, command))
    return min(rooms, default=None)


def require_room(size: int, purpose: str) -> None:
    room = _room()
    if room is not None and room.free < size:
        raise BackendError(
            f"too little memory to {purpose}: that takes up to {size // _MEGABYTE} MB, and {room.free // _MEGABYTE} MB "
            f"are left of the {room.limit // _MEGABYTE} MB that `{room.command}` allows. Raise the limit"
        )


def affordable_threads(wanted: int) -> int:
    """How many new threads, from none up to `wanted`, fit in a quarter of what is left. The rest is for arrays."""
    room = _room()
    if room is None:
        return wanted
    import resource

    stack = max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK)
    return min(wanted, room.free // 4 // (stack + _THREAD_HEAP))
