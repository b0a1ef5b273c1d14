"""What is timed, and what each of our timings is compared with."""

from typing import NamedTuple

import narrowcast as nc
from benchmarks.schemes import PLAIN

LAYERS = ("4096x4096", "14336x4096", "4096x14336")
"""N x K: outputs by inputs."""
SMALL_LAYER = "256x256"
"""So small that a call from Python waits for nothing but Python."""

FITTED = ("uint4_group", "nf4", "q4_0", "q4_k", "q6_k", "q8_0")
"""One of each kind. Of the peers, only ggml is given these."""
_SCHEMES = {name: nc.SCHEMES[name] for name in (*PLAIN, *FITTED)}
# Humming and torch keep the scales of int4 in bfloat16, where `int4_group` has float32.
_SCHEMES["int4_group_bf16"] = nc.Scheme("int4", (1, 128), "bfloat16")
SCHEMES = dict(sorted(_SCHEMES.items(), key=lambda item: item[1].element.bits))
MAIN_SCHEMES = ("nvfp4", "fp8_channel")
"""The timings that take longest are made for these alone."""

BFLOAT16, FLOAT16, FLOAT32, NUMPY = "torch bfloat16", "torch float16", "torch float32", "NumPy float32"
"""The kinds of x."""

OURS, WIDE, READING = "narrowcast", "wide", "reading"
HUMMING, TORCH_INT4, GGML, REPACKED_GGML = "Humming", "torch int4", "ggml", "ggml repacked"

GPU = 0
"""The thread count of a case on the GPU."""


class Case(NamedTuple):
    """One timing. A wide product has no scheme."""

    contender: str
    scheme: str | None
    layer: str
    x: str
    threads: int
    rows: int

    @classmethod
    def of(cls, row):
        return cls(*(row[field] for field in cls._fields))

    @property
    def is_gpu(self):
        return self.threads == GPU

    @property
    def shape(self):
        return tuple(map(int, self.layer.split("x")))

    @property
    def bits(self):
        return SCHEMES[self.scheme].element.bits

    def __str__(self):
        threads = "" if self.is_gpu else f", threads {self.threads}"
        return f"{self.layer} {self.scheme or 'wide'}, {self.x}, rows {self.rows}{threads}"


def _our_gpu_cases(layer):
    for scheme in SCHEMES:
        for rows in (1, 8, 16, 32, 64, 256, 4096):
            yield Case(OURS, scheme, layer, BFLOAT16, GPU, rows)
    for scheme in MAIN_SCHEMES:
        for x in (FLOAT16, FLOAT32):
            for rows in (1, 16, 256):
                yield Case(OURS, scheme, layer, x, GPU, rows)


def _our_cpu_cases(layer, thread_counts):
    for scheme in SCHEMES:
        for threads in thread_counts:
            yield Case(OURS, scheme, layer, FLOAT32, threads, 1)
    for scheme in MAIN_SCHEMES:
        for x in (NUMPY, FLOAT32, BFLOAT16):
            for rows in (4, 16, 64, 512, 2048):
                yield Case(OURS, scheme, layer, x, max(thread_counts), rows)


def our_cases(device, thread_counts):
    for layer in LAYERS:
        yield from _our_gpu_cases(layer) if device == "gpu" else _our_cpu_cases(layer, thread_counts)
    if device == "gpu":
        for scheme in MAIN_SCHEMES:
            yield Case(OURS, scheme, SMALL_LAYER, BFLOAT16, GPU, 1)


def _gpu_rivals(ours):
    yield "reading", ours._replace(contender=READING, rows=1)
    if ours.scheme in FITTED:
        return
    # Humming's kernels for many rows take the longest to compile.
    if ours.rows <= 64 or ours.scheme in MAIN_SCHEMES:
        yield "Humming", ours._replace(contender=HUMMING)
    if ours.bits == 4:
        yield "torch int4", ours._replace(contender=TORCH_INT4, scheme="int4_group_bf16")


def _cpu_rivals(ours):
    yield "reading", ours._replace(contender=READING)
    yield "wide bfloat16", ours._replace(contender=WIDE, scheme=None, x=BFLOAT16)
    if ours.bits == 4 and ours.scheme not in FITTED:
        # The operator is made for bfloat16, and is much slower in float32.
        yield "torch int4", ours._replace(contender=TORCH_INT4, scheme="int4_group_bf16", x=BFLOAT16)
    if ours.scheme in ("mxfp4", "nvfp4", "q4_0", "q4_k", "q6_k", "q8_0"):
        yield "ggml", ours._replace(contender=GGML)
    if ours.scheme in ("mxfp4", "q4_0", "q4_k"):
        yield "ggml repacked", ours._replace(contender=REPACKED_GGML)


def rivals(ours):
    """The cases that one of ours is compared with, by name. Many of ours may share one."""
    found = {"wide": ours._replace(contender=WIDE, scheme=None)}
    if ours.is_gpu and ours.x == BFLOAT16 and ours.layer != SMALL_LAYER:
        found.update(_gpu_rivals(ours))
    if not ours.is_gpu and ours.rows == 1:
        found.update(_cpu_rivals(ours))
    return found
