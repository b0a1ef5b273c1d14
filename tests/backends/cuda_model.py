"""The CUDA back end's own source, run on the host with each PTX instruction modelled.

It shows that lanes, words, thread groups and tails are wired rightly for architectures that are not at hand. It
cannot show that a GPU does what the model does.
"""

import ctypes
import functools
import math
import re
import struct
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from narrowcast._backends.base import Backend
from narrowcast._backends.cuda.compiler import kernel_source, packaged_source
from narrowcast._backends.cuda.linear import schedule as linear_schedule
from narrowcast._backends.cuda.linear.source import linear_source
from narrowcast._backends.cuda.schedule import CudaSchedule
from narrowcast._backends.cuda.target import cuda_target

_HEADER = Path(__file__).with_name("cuda_model.hpp")
_PRODUCT_HEADER = Path(__file__).with_name("cuda_model_linear.hpp")
_ASSEMBLY = re.compile(r'asm\("(.*?)" : "=\w"\((\w+)\) : (.*)\);')
# An instruction, and its value. A to D are its operands, in the order in which PTX takes them.
_MODELS = {
    r"prmt\.b32": "prmt(A, B, C)",
    r"rcp\.approx\.ftz\.f32": "rough_quotient(A)",
    r"cvt\.rn\.satfinite\.(e\dm\d)x2\.f32 low,": (
        r"\1.encode(C, true) << 24 | \1.encode(D, true) << 16 | \1.encode(A, true) << 8 | \1.encode(B, true)"
    ),
    r"^fma\.rn\.(b?f16)x2": (
        r"\1.encode(\1.decode(A >> 16) * \1.decode(B >> 16) + \1.decode(C >> 16)) << 16"
        r" | \1.encode(\1.decode(A) * \1.decode(B) + \1.decode(C))"
    ),
    r"ones, %2;": (
        "bf16.encode(bf16.decode(A >> 16) + bf16.decode(B >> 16)) << 16 | bf16.encode(bf16.decode(A) + bf16.decode(B))"
    ),
    r"cvt\.f32\.f16": "f16.decode(A)",
    r"cvt\.rni\.sat\.s8\.f32": "s8(A)",
    r"cvt\.rn\.(b?f16)x2\.f32": r"\1.encode(A) << 16 | \1.encode(B)",
    r"cvt\.rn\.satfinite\.e2m1x2\.f32": "e2m1.encode(A, true) << 4 | e2m1.encode(B, true)",
    r"cvt\.rn\.satfinite\.(e\dm\d)x2\.f32": r"\1.encode(A, true) << 8 | \1.encode(B, true)",
    r"cvt\.rn\.satfinite\.(e\dm\d)x2\.f16x2": (
        r"\1.encode(f16.decode(A >> 16), true) << 8 | \1.encode(f16.decode(A), true)"
    ),
    r"cvt\.rn\.f16x2\.e2m1x2": "f16.encode(e2m1.decode(A >> 4)) << 16 | f16.encode(e2m1.decode(A))",
    r"cvt\.rn\.f16x2\.(e\dm\d)x2": r"f16.encode(\1.decode(A >> 8)) << 16 | f16.encode(\1.decode(A))",
    r"cvt\.r([zp])\.satfinite\.ue8m0x2\.f32": r"ue8m0(A, '\1' == 'p') << 8 | ue8m0(B, '\1' == 'p')",
    r"cvt\.rn\.bf16x2\.ue8m0x2": "from_ue8m0(A >> 8) << 16 | from_ue8m0(A & 255)",
    r"(min|max)\.u16x2": r"\1(A >> 16, B >> 16) << 16 | \1(A & 65535, B & 65535)",
    r"add\.rn\.(b?f16)x2": (
        r"\1.encode(\1.decode(A >> 16) + \1.decode(B >> 16)) << 16 | \1.encode(\1.decode(A) + \1.decode(B))"
    ),
    r"(?:mul|fma)\.rn\.(b?f16)x2": (
        r"\1.encode(\1.decode(A >> 16) * \1.decode(B >> 16)) << 16 | \1.encode(\1.decode(A) * \1.decode(B))"
    ),
}
_LAUNCHER = """
static const Arguments* given;
extern "C" void launch(const Arguments* arguments, u32 blocks, u32 count) {{
    given = arguments, meets = {meets};
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        run_block([] {{ {name}(*given); finished[threadIdx.x] = true; }}, count);
}}
"""
_PRODUCT_LAUNCHER = """
static const Arguments* given;
extern "C" void launch(const Arguments* arguments, u32 x, u32 y, u32 z) {
    given = arguments, gridDim = {x, y, z};
    for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
            for (u32 first = 0; first < x; first += SPLITS)
                run_cluster([] { narrowcast_linear(*given); }, first);
}
"""
_MACHINES = {
    # With so few multiprocessors, small matrices are cut as large ones are on a GPU.
    "sm_80": linear_schedule.Machine(80, 2, 99 * 1024, has_warpgroups=False),
    "sm_90": linear_schedule.Machine(90, 2, 227 * 1024, has_warpgroups=True),
    "sm_100a": linear_schedule.Machine(100, 4, 227 * 1024, has_warpgroups=False),
}


def _modelled(assembly):
    text, result, operands = assembly.groups()
    value = next(found.expand(model) for pattern, model in _MODELS.items() if (found := re.search(pattern + " ", text)))
    operands = dict(zip("ABCD", re.split(r'(?:^|, )"\w"', operands)[1:], strict=False))
    return f"{result} = {re.sub(r'[ABCD]', lambda name: operands[name[0]], value)};"


def _launcher(source, *options):
    # A GPU faults on a misaligned access, and a shift past the width differs between the two machines.
    checks = ["-fsanitize=alignment,shift-exponent", "-fsanitize-undefined-trap-on-error"]
    options = ["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fno-gnu-unique", *checks, *options]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["g++", *options, "-include", _HEADER, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(library)).launch


@functools.cache
def _product_launcher(layout, fit, target):
    source = linear_source(layout, fit, target)
    source = source.replace(packaged_source("linear/instructions.cuh"), _PRODUCT_HEADER.read_text())
    return _launcher(_ASSEMBLY.sub(_modelled, source) + _PRODUCT_LAUNCHER, f"-DSHARED_BYTES={layout.shared_bytes}")


class ModelledCuda(Backend):
    def source(self, kernel):
        source = _ASSEMBLY.sub(_modelled, kernel_source(kernel))
        return source + _LAUNCHER.format(name=kernel.name, meets=int("= thread_group_" in source))

    def compile(self, kernel):
        return _launcher(self.source(kernel))

    def fuses_product(self, product, rows, library_is_quick):
        # As with torch's bfloat16 on a GPU. Many rows would only repeat the same tiles, slowly.
        return linear_schedule.fuses(product, rows, _MACHINES[self.schedule.target.name], library_is_quick=True)

    def prepare_product(self, product, sizes, memory):
        target = self.schedule.target
        layout = linear_schedule.layout_for(product, sizes, _MACHINES[target.name])

        def run(operands):
            addresses = [memory.address(operands[name]) for name in product.buffers]
            start = _product_launcher(layout, layout.fit(sizes, math.gcd(16, *addresses) == 16), target)
            start(struct.pack(f"{len(addresses) + len(sizes)}Q", *addresses, *sizes), *layout.grid(sizes))

        return run

    def prepare(self, launch, memory):
        threads = launch.tiling.thread_block

        def run(operands):
            numbers = [operands[name] for name in launch.work.numbers]
            addresses = [memory.address(operands[name]) for name in launch.work.buffers]
            regular = launch.tiling.regular and all(address % 16 == 0 for address in addresses)
            fields = (launch.items, *addresses, *launch.geometry, *numbers)
            start = self.program(launch.work, replace(launch.tiling, regular=regular))
            thread_blocks = math.ceil(launch.items * launch.tiling.thread_group / threads)
            start(struct.pack(f"{len(fields)}Q", *fields), thread_blocks, threads)

        return run


@functools.cache
def modelled_cuda(architecture):
    return ModelledCuda(CudaSchedule(cuda_target(architecture)))
