"""Which back end serves a call. Each is imported when it is first asked for."""

from typing import Any

from narrowcast import _settings
from narrowcast._backends.base import Backend, tracing_lock
from narrowcast._backends.cpu.memory_limits import require_room
from narrowcast._backends.shutdown import stop_threads_at_exit
from narrowcast._errors import BackendError

BACKENDS = ("cpu", "cuda", "webgpu")
_LLVM_BYTES = 200 * 2**20

stop_threads_at_exit()


def select_backend(name: str | None, cuda_device: int | None) -> Backend[Any]:
    """The back end that was named, or that of the arrays' device: a CUDA ordinal, or None for the host."""
    if name is not None and name not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, not {name!r}")
    if name is not None and (name == "cuda") != (cuda_device is not None):
        where, move = ("on the host", "to the GPU") if name == "cuda" else ("on a CUDA device", "to the host")
        raise BackendError(
            f"backend={name!r} cannot run on an array {where}: move the array {move}, or leave backend out"
        )
    with tracing_lock:
        if cuda_device is not None:
            from narrowcast._backends.cuda.backend import cuda_backend

            return cuda_backend(cuda_device, _settings.native)
        if name == "webgpu":
            from narrowcast._backends.webgpu.backend import webgpu_backend

            return webgpu_backend()
        try:
            from narrowcast._backends.cpu.backend import cpu_backend
        except (OSError, MemoryError):
            # llvmlite reports a library that does not fit as one that it cannot find.
            require_room(_LLVM_BYTES, "load LLVM")
            raise
        return cpu_backend(_settings.cpu, _settings.native)
