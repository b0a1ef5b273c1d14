"""torch, on the CPU and on CUDA."""

import ctypes
import functools
import math
import mmap
import operator
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from narrowcast import _settings
from narrowcast._arrays.library import Adopted, Adopter, Array, Library, QuickClaim, Shape, Strip, decline
from narrowcast._backends.base import Team
from narrowcast._backends.device import Device
from narrowcast._backends.selection import DEVICE_KINDS
from narrowcast._errors import BackendError
from narrowcast._kernels.views import View
from narrowcast._spec.dtypes import dtype_name

# The helpers of torch's own generated code. Each takes under half the time of its public equivalent.
_guards = torch._C._dynamo.guards
_LIFT_OF_X = 2.0**8
_HUGE_BYTES = 2**22
OUT_WITH_GRADIENT = "out cannot be used while a gradient is recorded: leave it out, or call under torch.no_grad()"


def _kind_of(torch_device: Any) -> str:
    # torch's build for ROCm calls AMD's GPUs "cuda".
    return "rocm" if torch_device.type == "cuda" and torch.version.hip else torch_device.type


class TorchLibrary(Library):
    name = "torch"

    def __init__(self, torch_device: Any) -> None:
        self._torch_device = torch_device
        self.device = Device(_kind_of(torch_device), torch_device.index or 0)

    address = staticmethod(torch.Tensor.data_ptr)

    def dtype(self, name: str) -> Any:
        # torch names integers of under 8 bits, but cannot compute with them or print them.
        return None if name.endswith(("int2", "int4")) else getattr(torch, name, None)

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        return functools.partial(torch.empty, shape, dtype=dtype, device=self._torch_device)

    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        return torch.full(shape, value, dtype=dtype, device=self._torch_device)

    def copy(self, array: Array) -> Array:
        array = array.detach().resolve_neg()
        # torch cannot copy every one-byte dtype.
        plain = array.view(torch.uint8) if array.itemsize == 1 else array
        return plain.clone(memory_format=torch.contiguous_format).view(array.dtype)

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.permute(axes)

    def multiply(self, x: Array, strips: Iterable[Strip], bias: Array | None, out: Array) -> None:
        # Autocast leaves alone a call that is given `out`.
        with torch.no_grad():
            for rows, values, lift in strips:
                columns = out[:, rows]
                if bias is None:
                    torch.addmm(columns, x, values.T, beta=0, alpha=1 / lift, out=columns)
                else:
                    torch.addmm(bias[rows], x, values.T, alpha=1 / lift, out=columns)

    def read(self, array: Array, start: int, size: int) -> bytes:
        flat = array.detach().as_strided((array.numel(),), (1,)).view(torch.uint8)
        return bytes(flat[start : start + size].tolist())

    def claim(self, out: Array) -> None:
        if not out.is_contiguous() or out.is_neg():
            raise ValueError("out must be contiguous")
        if out._is_zerotensor():
            raise ValueError("out is a ZeroTensor, which has no memory to write to: pass its .clone()")
        if out.requires_grad and torch.is_grad_enabled():
            raise ValueError(OUT_WITH_GRADIENT)
        torch.autograd.graph.increment_version(out)

    def byte_strides(self, array: Array) -> Shape:
        itemsize = array.itemsize
        return tuple([stride * itemsize for stride in array.stride()])

    def overlaps(self, out: Array, array: Array) -> bool:
        return not array._is_zerotensor() and super().overlaps(out, array)

    def quick_claim(self, models: Sequence[Array]) -> QuickClaim:
        if any(model.requires_grad for model in models):
            return decline
        # It compares the class, device, dtype, shape and strides, and flags such as "negated". It keeps no tensor.
        are_alike = _guards.TensorGuards(*models, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        sizes, tensor_type = [model.nbytes for model in models], torch.Tensor
        increment_version = torch._C._increment_version

        def claim(outs: Sequence[Any], inputs: Sequence[Any]) -> bool:
            if not are_alike(*outs):
                return False
            spans = []
            for given in inputs:
                if given is not None and isinstance(given, tensor_type):
                    start = given.data_ptr()
                    spans.append((start, start + (given.nbytes if given.is_contiguous() else _extent(given))))
            for position, out in enumerate(outs):
                start, storage = out.data_ptr(), out.untyped_storage()
                end = start + sizes[position]
                if end > storage.data_ptr() + storage.nbytes():
                    return False
                for other_start, other_end in spans:
                    if start < other_end and other_start < end:
                        return False
                spans.append((start, end))
            increment_version(outs)
            return True

        return claim

    def from_host(self, array: np.ndarray[Any, Any]) -> Array:
        return torch.from_numpy(array.copy())

    def to_host(self, array: Array) -> Array:
        return array.cpu().resolve_conj()


class HostLibrary(TorchLibrary):
    def team(self) -> Team | None:
        start, size = _start_of_team(), torch.get_num_threads()
        # GNU's OpenMP hangs in a process that was forked after it had started its threads.
        return Team(start, size) if start and size > 1 and os.getpid() == _settings.IMPORTING_PROCESS else None

    def multiplies_quickly(self, dtype: Any) -> bool:
        return dtype is torch.bfloat16 and bool(torch.cpu._is_avx512_bf16_supported())

    def multiply(self, x: Array, strips: Iterable[Strip], bias: Array | None, out: Array) -> None:
        if x.dtype is torch.bfloat16:
            # The processor's bfloat16 instructions treat subnormals as zero, so x is lifted clear of them too.
            x = x.detach() * _LIFT_OF_X
            strips = (strip._replace(lift=strip.lift * _LIFT_OF_X) for strip in strips)
        super().multiply(x, strips, bias, out)

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        allocate = functools.partial(_guards._empty_strided_cpu, *_sizes_and_strides(shape), dtype)
        if hasattr(mmap, "MADV_HUGEPAGE") and math.prod(shape) * dtype.itemsize >= _HUGE_BYTES:
            return functools.partial(_with_huge_pages, allocate)
        return allocate


class CudaLibrary(TorchLibrary):
    def __init__(self, torch_device: Any) -> None:
        super().__init__(torch_device)
        # What torch's own generated kernels call. `torch.cuda.current_stream` costs as much as a launch.
        self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, self.device.ordinal)  # type: ignore[method-assign]

    def multiplies_quickly(self, dtype: Any) -> bool:
        oldest = {torch.float16: (7, 0), torch.bfloat16: (8, 0)}.get(dtype)
        return oldest is not None and torch.cuda.get_device_capability(self._torch_device) >= oldest

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        on_current_device = functools.partial(_guards._empty_strided_cuda, *_sizes_and_strides(shape), dtype)
        if torch.cuda.device_count() == 1:
            return on_current_device
        on_own_device = super().allocator(shape, dtype)
        current_ordinal, ordinal = torch._C._cuda_getDevice, self.device.ordinal
        return lambda: on_current_device() if current_ordinal() == ordinal else on_own_device()


class MetaLibrary(TorchLibrary):
    """Shapes and dtypes alone. A call on these makes its checks and its empty results, and launches nothing."""

    def overlaps(self, out: Array, array: Array) -> bool:
        return False

    def quick_claim(self, models: Sequence[Array]) -> QuickClaim:
        return decline


@functools.cache
def _start_of_team() -> int | None:
    """Looking in torch's own module finds the OpenMP that it uses, among several that may be loaded."""
    if sys.platform != "linux":
        return None
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def _sizes_and_strides(shape: Shape) -> tuple[Shape, Shape]:
    """Those that `torch.empty` gives. Its strides count elements, and take an empty axis for one of length 1."""
    return tuple(shape), View.dense([max(length, 1) for length in shape], 1).strides


def _with_huge_pages(allocate: Callable[[], Array]) -> Array:
    """As NumPy does and torch does not. Faulting in small pages takes several times as long as converting."""
    tensor = allocate()
    start = tensor.data_ptr()
    skipped = -start % mmap.PAGESIZE
    _madvise()(start + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


_HOST, _META = HostLibrary(torch.device("cpu")), MetaLibrary(torch.device("meta"))


@functools.cache
def _library_on(torch_device: Any) -> TorchLibrary:
    if torch_device.type == "meta":
        return _META
    _check_device(torch_device)
    return CudaLibrary(torch_device) if torch_device.type == "cuda" else TorchLibrary(torch_device)


@functools.cache
def _library_on_gpu(ordinal: int) -> TorchLibrary:
    return _library_on(torch.device("cuda", ordinal))


def _check_device(torch_device: Any) -> None:
    kind = _kind_of(torch_device)
    if kind in DEVICE_KINDS or kind == "meta":
        return
    if kind == "rocm":
        raise BackendError("ROCm tensors have no back end: call .cpu(), or build on `narrowcast emit hip`")
    raise BackendError(f"tensors on {kind} have no back end: call .cpu() first")


def check_tensor(tensor: Array) -> None:
    if isinstance(tensor, torch.masked.MaskedTensor):
        raise TypeError("a MaskedTensor may have masked elements, which a kernel cannot skip: pass its .to_tensor(0)")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("sparse and nested tensors are not supported: call .to_dense(), or convert .values()")
    _check_device(tensor.device)


def _extent(tensor: Array) -> int:
    """The bytes from a view's first element to the end of its last."""
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return (last + 1) * tensor.itemsize  # type: ignore[no-any-return]


def check_storage_size(tensor: Array, storage: Any) -> None:
    """A tensor keeps its shape when its storage is shrunk, which is how FSDP frees a parameter."""
    span = tensor.nbytes if tensor.is_contiguous() else _extent(tensor)
    needed = tensor.storage_offset() * tensor.itemsize + span
    if span and needed > storage.nbytes():
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, and has {storage.nbytes()}: "
            "its storage was freed or resized"
        )


def adopt(tensor: Array) -> Adopted:
    """The usual tensor takes as few calls into torch as can show that nothing about it is unusual."""
    if tensor.is_cuda:
        library = _library_on_gpu(tensor.get_device())
    elif tensor.is_cpu:
        library = _HOST
    else:
        return _adopt_unusual(_library_on(tensor.device), tensor)
    try:
        storage = tensor.untyped_storage()
        if not (tensor.is_nested or tensor.is_neg()):
            room = storage.data_ptr() + storage.nbytes() - tensor.data_ptr()
            if tensor.is_contiguous():
                if tensor.nbytes <= room:
                    return library, tensor, None
            elif _extent(tensor) <= room:
                return library, tensor, library.byte_strides(tensor)
    except RuntimeError:
        # It has no memory of its own, as a sparse tensor has none.
        pass
    return _adopt_unusual(library, tensor)


def _adopt_unusual(library: TorchLibrary, tensor: Array) -> Adopted:
    if library is _META or tensor.layout is not torch.strided or tensor.is_nested:
        check_tensor(tensor)
        return library, tensor, None
    try:
        # The tensor's own `data_ptr` would not fail without memory: it gives the offset from address 0.
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:
        if tensor._is_zerotensor():
            # Autograd's stand-in for a gradient of zeros. Its copy holds real ones.
            return library, library.copy(tensor), None
        raise TypeError(
            "a tensor has no memory of its own: it belongs to a torch.func transform or a trace, so make the call there"
        ) from None
    check_storage_size(tensor, storage)
    if tensor.is_neg():
        return library, library.copy(tensor), None
    return library, tensor, None if tensor.is_contiguous() else library.byte_strides(tensor)


def _adopt_wrapper(tensor: Array) -> Adopted:
    check_tensor(tensor)
    if not tensor.is_meta:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own here: pass the plain tensor that it wraps")
    return _META, tensor, None


def adopter(kind: Any) -> Adopter:
    return adopt if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else _adopt_wrapper


def find_device(device: Any) -> Any:
    # `Tensor.to` would also take a dtype, and convert the codes to it.
    if not isinstance(device, (str, int, torch.device)):
        raise TypeError(f"device must be a torch.device, its name or its index, not {device!r}")
    return torch.device(device)


def move(tensor: Array, device: Any) -> Array:
    if tensor.dtype.itemsize > 1 or tensor.dtype == torch.uint8:
        return tensor.to(device)
    # torch cannot copy every one-byte dtype.
    return tensor.view(torch.uint8).to(device).view(tensor.dtype)


def from_numpy(array: Array, device: Any) -> Array:
    name = dtype_name(array.dtype)
    if (dtype := _HOST.dtype(name)) is None:
        raise TypeError(f"torch has no usable dtype for {name}")
    # torch takes none of ml_dtypes' types from NumPy.
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return tensor if device is None else move(tensor, device)
