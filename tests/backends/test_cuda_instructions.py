"""NVRTC compiles the kernels for each architecture, and the intended instructions are in them. No GPU is needed."""

import re

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc
from narrowcast._backends.cuda.compiler import compile_source, kernel_source
from tests.backends.recording import cuda_schedule, lowered_kernels

pytest.importorskip("cuda.bindings")

BLACKWELL = ("sm_100a", "sm_120a")
WITH_FP8 = ("sm_90", *BLACKWELL)
EVERY = ("sm_80", *WITH_FP8)
F32, F16, BF16, CODES = (
    np.zeros((256, 256), dtype) for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.uint8)
)
NARROW_INSTRUCTION = re.compile(r"cvt\.[a-z0-9.]*(e\dm\d|\.s8\.f32)")
CASES = {
    # a call, an instruction, and the architectures that should use it
    "f32 to e4m3": (lambda: nc.encode(F32, "e4m3"), "cvt.rn.satfinite.e4m3x2.f32", WITH_FP8),
    "f16 to e5m2": (lambda: nc.encode(F16, "e5m2"), "cvt.rn.satfinite.e5m2x2.f16x2", WITH_FP8),
    "e4m3 to f16": (lambda: nc.decode(CODES, "e4m3", dtype="f16"), "cvt.rn.f16x2.e4m3x2", WITH_FP8),
    "f32 to int8": (lambda: nc.encode(F32, "int8"), "cvt.rni.sat.s8.f32", EVERY),
    "f32 to e3m2": (lambda: nc.encode(F32, "e3m2", packing="msb"), "cvt.rn.satfinite.e3m2x2.f32", BLACKWELL),
    "e2m3 to f16": (lambda: nc.decode(CODES, "e2m3", dtype="f16"), "cvt.rn.f16x2.e2m3x2", BLACKWELL),
    "e2m1 to f32": (lambda: nc.decode(CODES, "e2m1", packing="lsb"), "cvt.rn.f16x2.e2m1x2", BLACKWELL),
    "f32 to e8m0": (lambda: nc.encode(F32, "e8m0"), "cvt.rp.satfinite.ue8m0x2.f32", BLACKWELL),
    "e8m0 to bf16": (lambda: nc.decode(CODES, "e8m0", dtype="bf16"), "cvt.rn.bf16x2.ue8m0x2", BLACKWELL),
    "mxfp4": (lambda: nc.quantize(BF16, "mxfp4"), "cvt.rn.satfinite.e2m1x2.f32", BLACKWELL),
    "nvfp4": (lambda: nc.quantize(BF16, "nvfp4"), "cvt.rn.satfinite.e2m1x2.f32", BLACKWELL),
    "fp8_block": (lambda: nc.quantize(BF16, "fp8_block"), "cvt.rn.satfinite.e4m3x2.f32", WITH_FP8),
}


def ptx(call, architecture, native=True):
    sources = [kernel_source(kernel) for kernel in lowered_kernels(cuda_schedule(architecture, native), call)]
    # Given a real architecture, NVRTC assembles too, so an instruction that it lacks is an error.
    return "".join(compile_source(source, architecture, "PTX").decode() for source in sources)


@pytest.mark.parametrize("architecture", EVERY)
@pytest.mark.parametrize("case", CASES)
def test_an_instruction_is_used_where_it_exists(case, architecture):
    call, instruction, architectures = CASES[case]
    assert (instruction in ptx(call, architecture)) == (architecture in architectures)


@pytest.mark.parametrize("case", ["f32 to e4m3", "f32 to int8", "e2m1 to f32", "e8m0 to bf16"])
def test_the_portable_codec_has_no_narrow_instruction(case):
    assert NARROW_INSTRUCTION.search(ptx(CASES[case][0], "sm_100a"))
    assert not NARROW_INSTRUCTION.search(ptx(CASES[case][0], "sm_100a", native=False))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_portable_decoding_works_on_whole_words(dtype):
    text = ptx(lambda: nc.decode(CODES, "e4m3", dtype=dtype), "sm_80")
    assert re.search(rf"(mul|fma)\.rn\.{dtype}x2", text)
    assert ".f32" not in text


def test_whole_steps_move_sixteen_bytes_at_a_time():
    accesses = re.findall(r"\b(?:ld|st)\.(?:global|local)\S*", ptx(CASES["f32 to e4m3"][0], "sm_90"))
    assert accesses and all(re.search(r"global.*\.(v4\..32|v2\..64)$", access) for access in accesses)
