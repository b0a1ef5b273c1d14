"""Running kernels on host arrays through wgpu."""

import ctypes
import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from narrowcast._backends.base import Backend, Memory, Operands, Run, picker
from narrowcast._backends.locking import tracing_lock
from narrowcast._backends.webgpu.bindings import Range, Reach, rebased
from narrowcast._backends.webgpu.printer import GRID_WIDTH, WORKGROUP_SIZE, kernel_source, used_buffers
from narrowcast._backends.webgpu.schedule import WebGpuSchedule
from narrowcast._backends.webgpu.target import WGSL
from narrowcast._errors import BackendError
from narrowcast._ir.memory import Kernel
from narrowcast._kernels.tiling import Tiling
from narrowcast._kernels.views import View
from narrowcast._kernels.work import Launch, Work
from narrowcast._lowering.pipeline import lower_kernel
from narrowcast._spec.numbers import ceiling_divide

_BINDING_SIZE = 2**27
"""What every WebGPU device allows."""
Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class ComputePipeline(NamedTuple):
    handle: Any
    uses: Mapping[str, str]


@functools.cache
def _device() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise BackendError("backend='webgpu' needs wgpu: install narrowcast[webgpu]") from error
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance").request_device_sync()
    except RuntimeError as error:
        advice = "install a GPU driver, or Mesa's software Vulkan (mesa-vulkan-drivers)"
        raise BackendError(f"WebGPU found no adapter: {advice} ({error})") from error


def _elements_at(address: int, array: Any, view: View | None) -> np.ndarray[Any, Any]:
    """An array of any library on the host, as a NumPy array of the same memory."""
    size = view.extent if view else array.nbytes
    memory = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
    if view is None or view.is_one_row:
        return memory
    return np.ndarray(view.shape, f"u{view.itemsize}", memory, strides=view.strides)


class WebGpuBackend(Backend[ComputePipeline]):
    def __init__(self, binding_size: int = _BINDING_SIZE) -> None:
        super().__init__(WebGpuSchedule(binding_size))
        self._binding_size = binding_size
        self._reach = functools.cache(lambda work, tiling: Reach(work.kernel(tiling)))

    def lowered(self, work: Work, tiling: Tiling) -> Kernel:
        with tracing_lock:
            return lower_kernel(rebased(work.kernel(tiling)), WGSL)

    def source(self, kernel: Kernel) -> str:
        return kernel_source(kernel)

    def compile(self, kernel: Kernel) -> ComputePipeline:
        if len(used_buffers(kernel)) > (most := _device().limits["max-storage-buffers-per-shader-stage"] - 1):
            raise BackendError(f"this WebGPU device binds {most} arrays at most: split the kernel, or use the CPU")
        stage = {"module": _device().create_shader_module(code=self.source(kernel)), "entry_point": "main"}
        return ComputePipeline(_device().create_compute_pipeline(layout="auto", compute=stage), used_buffers(kernel))

    def prepare(self, launch: Launch, memory: Memory) -> Run:
        pipeline = self.program(launch.work, launch.tiling)
        with tracing_lock:
            reach = self._reach(launch.work, launch.tiling)
        dispatches = list(
            self._dispatches(
                reach, (0, launch.items - 1), dict(zip(launch.tiling.numbers, launch.geometry, strict=True))
            )
        )
        arrays, numbers = picker(launch.work.buffers), picker(launch.work.numbers)

        def run(operands: Operands) -> None:
            given = zip(launch.work.buffers, arrays(operands), strict=True)
            places = {name: _elements_at(memory.address(array), array, launch.views.get(name)) for name, array in given}
            # The device gets a dense copy of each view.
            buffers = {name: np.ascontiguousarray(place).reshape(-1).view(np.uint8) for name, place in places.items()}
            # An input that is also the result must outlive the zeroing.
            written = [buffers[name] for name, use in pipeline.uses.items() if use == "store"]
            for name, use in pipeline.uses.items():
                if use == "load" and any(np.may_share_memory(buffers[name], result) for result in written):
                    buffers[name] = buffers[name].copy()
            for result in written:
                result.fill(0)
            for items, spans in dispatches:
                starts = {name: spans.get(name, (0, 0))[0] // 16 * 16 for name in buffers}
                views = {name: buffers[name][starts[name] : spans[name][1] + 1] for name in pipeline.uses}
                values = (items[1] - items[0] + 1, items[0], *starts.values(), *launch.geometry, *numbers(operands))
                with tracing_lock:
                    self._dispatch(pipeline, values, views)
            for name in launch.views:
                if pipeline.uses.get(name) == "store":
                    places[name][...] = buffers[name].view(places[name].dtype).reshape(places[name].shape)

        return run

    def _dispatches(
        self, reach: Reach, items: Range, numbers: Mapping[str, int]
    ) -> Iterator[tuple[Range, dict[str, Range]]]:
        spans, (first, last) = reach(items, numbers), items
        if all(end - start + 32 <= self._binding_size for start, end in spans.values()):
            yield items, spans
        elif first == last:
            raise BackendError(f"a block spans more than WebGPU's {self._binding_size} bytes to a binding: use the CPU")
        else:
            yield from self._dispatches(reach, (first, (first + last) // 2), numbers)
            yield from self._dispatches(reach, ((first + last) // 2 + 1, last), numbers)

    @staticmethod
    def _dispatch(pipeline: ComputePipeline, numbers: Sequence[int], views: Mapping[str, Bytes]) -> None:
        device = _device()
        packed = np.frombuffer(struct.pack(f"<{len(numbers)}Q", *numbers), np.uint8)
        buffers = [
            device.create_buffer_with_data(data=view, usage="STORAGE|COPY_SRC") for view in (packed, *views.values())
        ]
        entries = [{"binding": binding, "resource": {"buffer": buffer}} for binding, buffer in enumerate(buffers)]
        encoder = device.create_command_encoder()
        computing = encoder.begin_compute_pass()
        computing.set_pipeline(pipeline.handle)
        computing.set_bind_group(
            0, device.create_bind_group(layout=pipeline.handle.get_bind_group_layout(0), entries=entries)
        )
        groups = ceiling_divide(numbers[0], WORKGROUP_SIZE)
        computing.dispatch_workgroups(min(groups, GRID_WIDTH), ceiling_divide(groups, GRID_WIDTH))
        computing.end()
        device.queue.submit([encoder.finish()])
        for (name, view), buffer in zip(views.items(), buffers[1:], strict=True):
            if pipeline.uses[name] != "load":
                view[:] = np.frombuffer(device.queue.read_buffer(buffer), np.uint8, len(view))
        for buffer in buffers:
            buffer.destroy()


@functools.cache
def webgpu_backend() -> WebGpuBackend:
    _device()
    return WebGpuBackend()
