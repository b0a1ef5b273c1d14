"""Process-wide settings: the thread count, and the environment variables that choose instructions."""

import os
import re
import threading
from collections.abc import Callable

from narrowcast._spec.numbers import checked_integer

IMPORTING_PROCESS = os.getpid()
MOST_THREADS = 1024

native: bool
cpu: str | None
threads: int

on_reload: list[Callable[[], object]] = []
"""Each cache that depends on the environment adds the function that empties it."""


class _ThreadSettings(threading.local):
    alone = False
    """Set by a thread that is already one of several at work, so that its calls ask no others for help."""


this_thread = _ThreadSettings()


def reload() -> None:
    """Read the environment again. Reading it on every call would cost more than a small conversion."""
    global native, cpu
    native = os.environ.get("NARROWCAST_NATIVE") != "0"
    cpu = os.environ.get("NARROWCAST_CPU") or None
    for empty in on_reload:
        empty()


def _default_threads() -> int:
    # OpenMP allows a list, with one count for each level of nesting.
    if asked := re.match(r"\s*0*([1-9][0-9]*)\s*(,|$)", os.environ.get("OMP_NUM_THREADS", "")):
        return int(asked[1])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_num_threads(n: int) -> None:
    """Set how many threads a CPU call may use. Results do not depend on it."""
    global threads
    threads = checked_integer("n", n, 1, MOST_THREADS)


def get_num_threads() -> int:
    """How many threads a CPU call may use: at first `OMP_NUM_THREADS`, else the cores this process may use."""
    return threads


threads = min(_default_threads(), MOST_THREADS)
reload()
