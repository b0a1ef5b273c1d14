"""Stops daemon threads outside the compilers when the program ends.

Python does not wait for a daemon thread. One that is inside LLVM or NVRTC crashes when the C runtime destroys their
global objects. One that is inside torch or JAX aborts the process when it asks for the GIL again.
"""

import atexit
import sys
import threading
import time

from narrowcast import _settings
from narrowcast._backends.locking import tracing_lock

_LONGEST_WAIT = 30
"""Seconds. A user's kernel is traced under the lock, and its function might never return."""


class _AfterExitHandlers:
    """`atexit` lets go of its handlers' arguments after the last handler has run, while other threads still run.

    A handler would be too early: a later one may wait for a thread that has calls left to make.
    """

    def __del__(self) -> None:
        if threading.main_thread().is_alive():
            # This is not the end: multiprocessing drops the handlers that a forked child has inherited.
            return
        # Never released. This thread can still make calls, because the lock is reentrant.
        tracing_lock.acquire(timeout=_LONGEST_WAIT)
        # With no plan cached, every other thread's next call stops at the lock.
        _settings.reload()
        if threading.active_count() > 1 and ("torch" in sys.modules or "jax" in sys.modules):
            # Time for them to get there, in many turns, because a busy machine may stall them for a whole one.
            for _ in range(20):
                time.sleep(0.005)


def stop_threads_at_exit() -> None:
    atexit.register(lambda _: None, _AfterExitHandlers())
