"""A kernel's CUDA source, and NVRTC. Neither needs a GPU or a driver."""

import functools
import importlib.resources
from collections.abc import Sequence
from typing import Any

from narrowcast._backends.c_printer import CPrinter
from narrowcast._errors import BackendError
from narrowcast._ir.memory import Kernel

INSTALL = "install narrowcast[cuda13], or narrowcast[cuda12] for a CUDA 12 driver"


@functools.cache
def packaged_source(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def arguments_structure(buffers: Sequence[str], numbers: Sequence[str], first: Sequence[str] = ()) -> str:
    """A kernel's one parameter. Each field has 64 bits."""
    fields = [*first, *(f"u8* {name};" for name in buffers), *(f"u32 {name}[2];" for name in numbers)]
    return f"struct Arguments {{ {' '.join(fields)} }};"


def kernel_source(kernel: Kernel) -> str:
    """Its arguments are the number of items, the buffers, then the numbers."""
    printer = CPrinter()
    printer.emit_loads(kernel.effects)
    printer.emit(kernel.effects)
    threads = kernel.thread_block
    return "\n".join(
        [
            f"constexpr unsigned THREAD_GROUP = {kernel.thread_group};",
            packaged_source("prelude.cuh"),
            *printer.instruction_functions("INLINE"),
            arguments_structure(kernel.buffers, kernel.numbers, first=["u64 items;"]),
            f'extern "C" __global__ void __launch_bounds__({threads}) {kernel.name}(const Arguments arguments) {{',
            f"    const u64 item = u64(blockIdx.x) * {threads // kernel.thread_group} + threadIdx.x / THREAD_GROUP;",
            "    const u32 thread_index = threadIdx.x % THREAD_GROUP;",
            "    if (item >= arguments.items) return;",
            *printer.lines,
            "}\n",
        ]
    )


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BackendError(f"the CUDA back end needs cuda-bindings and NVRTC: {INSTALL} ({error})") from error
    return nvrtc


def _known_capabilities() -> list[int]:
    """Compute capabilities as NVRTC numbers them: 90 is 9.0."""
    return list(_nvrtc().nvrtcGetSupportedArchs()[1])


def _check_not_dropped(capability: int) -> None:
    oldest = min(_known_capabilities())
    if capability < oldest:
        _, major, minor = _nvrtc().nvrtcVersion()
        raise BackendError(
            f"NVRTC {major}.{minor} compiles for sm_{oldest} and later, and this GPU is sm_{capability}: "
            "it needs an older NVRTC. narrowcast[cuda12] has one for sm_50 and later"
        )


def architecture_for(capability: int) -> str:
    """What to compile for: the GPU's own architecture, such as sm_90, if NVRTC knows it.

    Otherwise the newest virtual one before it, such as compute_90, whose PTX the driver compiles for any later GPU.
    """
    _check_not_dropped(capability)
    known = _known_capabilities()
    if capability not in known:
        return f"compute_{max(earlier for earlier in known if earlier < capability)}"
    # Blackwell's conversion instructions need the suffix, which ties the code to that one architecture.
    return f"sm_{capability}a" if capability >= 100 else f"sm_{capability}"


def compile_source(source: str, architecture: str, output: str | None = None) -> bytes:
    """Machine code, or the assembly if the architecture is a virtual one or `output` is "PTX"."""
    kind, _, number = architecture.partition("_")
    _check_not_dropped(int(number.rstrip("af")))
    output = output or ("PTX" if kind == "compute" else "CUBIN")
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"narrowcast.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return bytes(buffer)

    try:
        # A contracted multiply and add would round once where the other back ends round twice.
        options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = fetch("ProgramLog").decode(errors="replace").rstrip("\0\n")
            raise BackendError(f"NVRTC could not compile a kernel for {architecture}:\n{log}")
        return fetch(output)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
