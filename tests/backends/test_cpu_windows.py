"""Kernels compiled for Windows, on any system. `python -m proofs windows` runs them."""

import re

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc
from narrowcast._backends.cpu.compiler import assembly, named_processor
from narrowcast._backends.cpu.printer import LlvmPrinter
from narrowcast._backends.cpu.schedule import CpuSchedule
from tests.backends.recording import lowered_kernels

# On Windows, llvmlite adds "-elf" to the triple of code that it compiles into the process.
WINDOWS = "x86_64-pc-windows-msvc-elf"


@pytest.mark.parametrize("name", ["icelake-server", "cascadelake", "znver4"])
def test_the_stack_is_probed_before_any_branch(name):
    """The call of the probe overwrites r11, which LLVM may be using by then."""
    processor = named_processor(WINDOWS, name)
    x = np.empty(2**22, ml_dtypes.bfloat16)
    kernels = lowered_kernels(CpuSchedule(processor), lambda: nc.fake_quantize(x, "nvfp4", rule="best"))
    texts = [assembly(LlvmPrinter(kernel, processor).module("kernel"), processor) for kernel in kernels]
    before_probes = [text.partition("__chkstk")[0] for text in texts if "__chkstk" in text]
    assert before_probes, "no kernel here needs a page of stack any more: choose a larger one"
    for text in before_probes:
        assert not re.findall(r"^\tj\w+\t.*", text, re.MULTILINE)
