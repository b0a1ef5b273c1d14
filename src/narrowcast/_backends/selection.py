"""The table of back ends, and which of them serves a call. Each is imported when it is first asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from narrowcast import _settings
from narrowcast._backends.base import Backend
from narrowcast._backends.cpu.memory_limits import require_room
from narrowcast._backends.device import HOST, Device
from narrowcast._backends.locking import tracing_lock
from narrowcast._backends.shutdown import stop_threads_at_exit
from narrowcast._errors import BackendError

_LLVM_BYTES = 200 * 2**20

stop_threads_at_exit()


def _load_cpu(device: Device) -> Backend[Any]:
    try:
        from narrowcast._backends.cpu.backend import cpu_backend
    except (OSError, MemoryError):
        # llvmlite reports a library that does not fit as one that it cannot find.
        require_room(_LLVM_BYTES, "load LLVM")
        raise
    return cpu_backend(_settings.cpu, _settings.native)


def _load_cuda(device: Device) -> Backend[Any]:
    from narrowcast._backends.cuda.backend import cuda_backend

    return cuda_backend(device.ordinal, _settings.native)


def _load_webgpu(device: Device) -> Backend[Any]:
    from narrowcast._backends.webgpu.backend import webgpu_backend

    return webgpu_backend()


class _Choice(NamedTuple):
    device_kind: str
    """Where its arrays must be."""
    load: Callable[[Device], Backend[Any]]


_CHOICES = {
    "cpu": _Choice("cpu", _load_cpu),
    "cuda": _Choice("cuda", _load_cuda),
    "webgpu": _Choice("cpu", _load_webgpu),
}
"""The first one for a kind of device is that kind's default."""

BACKENDS = tuple(_CHOICES)
DEVICE_KINDS = tuple(choice.device_kind for choice in _CHOICES.values())
"""The adapters refuse an array that is anywhere else."""


def select_backend(name: str | None, device: Device) -> Backend[Any]:
    """The back end that was named, or the default for the arrays' device."""
    if name is None:
        name = BACKENDS[DEVICE_KINDS.index(device.kind)]
    elif name not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, not {name!r}")
    choice = _CHOICES[name]
    if choice.device_kind != device.kind:
        where = "the host" if device == HOST else f"a {device.kind.upper()} device"
        wanted = "the host" if choice.device_kind == HOST.kind else "the GPU"
        raise BackendError(
            f"backend={name!r} cannot run on an array on {where}: move the array to {wanted}, or leave backend out"
        )
    with tracing_lock:
        return choice.load(device)
