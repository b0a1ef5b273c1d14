"""The machines that kernels are printed for. None of them has to be here."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from narrowcast._backends.cpu.backend import CpuBackend
from narrowcast._backends.cpu.compiler import assembly, named_processor
from narrowcast._backends.cuda.compiler import compile_source, kernel_source
from narrowcast._backends.webgpu.backend import WebGpuBackend
from tests.backends.recording import Recorder, cuda_schedule

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


class Target(NamedTuple):
    backend: Callable
    """Makes a back end that can plan, lower and print."""
    machine_code: Callable[[str], bytes] | None
    """Compiles a printed kernel. None if only a driver can."""


def _cpu(triple, name, native=True):
    # Finding a processor's features compiles a probe for each.
    processor = functools.cache(lambda: named_processor(triple, name, native))

    def machine_code(source):
        text = assembly(source, processor())
        # The comments name the IR's blocks.
        return re.sub(r"\s*(# |// ).*", "", text).encode()

    return Target(lambda: CpuBackend(processor()), machine_code)


class _CudaWithoutDriver(Recorder):
    def source(self, kernel):
        return kernel_source(kernel)


def _cuda(architecture, native=True):
    return Target(
        lambda: _CudaWithoutDriver(cuda_schedule(architecture, native)),
        lambda source: compile_source(source, architecture, "PTX"),
    )


TARGETS = {
    "avx512-vbmi": _cpu(_X86, "sapphirerapids"),
    "avx512": _cpu(_X86, "cascadelake"),
    "avx2": _cpu(_X86, "haswell"),
    "avx2-portable": _cpu(_X86, "haswell", native=False),
    "sse4": _cpu(_X86, "nehalem"),
    "neon": _cpu(_ARM, "generic"),
    "sm_80": _cuda("sm_80"),
    "sm_90": _cuda("sm_90"),
    "sm_90-portable": _cuda("sm_90", native=False),
    "sm_100a": _cuda("sm_100a"),
    "webgpu": Target(WebGpuBackend, None),
}
