"""The one lock of the compiler."""

import os
import threading

tracing_lock = threading.RLock()
"""Held while tracing or compiling, since interning and LLVM's context are shared."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=tracing_lock.acquire, after_in_parent=tracing_lock.release, after_in_child=tracing_lock.release
    )
