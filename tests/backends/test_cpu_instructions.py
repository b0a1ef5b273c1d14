"""Each kind of processor gets vector code of its own width."""

import re

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc
from narrowcast._backends.cpu.compiler import assembly, named_processor
from narrowcast._backends.cpu.printer import LlvmPrinter
from narrowcast._backends.cpu.schedule import CpuSchedule
from tests.backends.recording import lowered_kernels

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("triple", "name", "subtraction", "lookup"),
    [
        (X86, "znver4", r"vpsubusw.*zmm", r"vperm[it]?2?b.*zmm"),
        (X86, "skylake-avx512", r"vpsubusw.*zmm", r"vpshufb.*zmm"),
        (X86, "haswell", r"vpsubusw.*ymm", r"vpshufb.*ymm"),
        (X86, "nehalem", r"psubusw.*xmm", r"pshufb.*xmm"),
        (ARM, "neoverse-n1", r"uqsub.*\.8h", r"tbl.*\.16b"),
    ],
)
def test_bfloat16_stays_in_short_lanes(triple, name, subtraction, lookup):
    processor = named_processor(triple, name)

    def compiled(call):
        (kernel,) = lowered_kernels(CpuSchedule(processor), call)
        return assembly(LlvmPrinter(kernel, processor).module("kernel"), processor)

    assert re.search(subtraction, compiled(lambda: nc.encode(np.zeros(4096, ml_dtypes.bfloat16), "e4m3")))
    assert re.search(lookup, compiled(lambda: nc.decode(np.zeros(4096, np.uint8), "e3m2", dtype="bf16")))
