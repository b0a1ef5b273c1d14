"""Write each kernel's source, and how it would be launched, into a folder for each target."""

from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

import narrowcast as nc
from narrowcast._backends.cpu.backend import CpuBackend
from narrowcast._export.gpu_architectures import ARCHITECTURES
from proofs.kernels import cases
from proofs.kernels.targets import TARGETS
from tests.backends.recording import launches

HEADERS = "emit"
"""Stands for `nc.emit` among the targets. HIP has no kernels, only a header."""
NAMES = (*TARGETS, HEADERS)


def _kernels(target, pattern):
    backend = TARGETS[target].backend()
    for name, call in cases.calls(on_cpu=isinstance(backend, CpuBackend)).items():
        if pattern not in name:
            continue
        lines = []
        for number, launch in enumerate(launches(backend.schedule, call), 1):
            lines.append(f"{launch.items} items, geometry {tuple(launch.geometry)}\n")
            try:
                yield f"{name}.{number}.source", backend.source(backend.lowered(launch.work, launch.tiling))
            except nc.BackendError as refusal:
                lines.append(f"refused: {refusal}\n")
        yield f"{name}.launches", "".join(lines)


def _headers(pattern):
    for language in (*ARCHITECTURES, "wgsl"):
        if pattern in language:
            yield f"{language}.source", nc.emit(language)


def _write_target(target, folder, pattern):
    (folder / target).mkdir(parents=True)
    for name, text in _headers(pattern) if target == HEADERS else _kernels(target, pattern):
        (folder / target / name).write_text(text, encoding="utf-8")


def write(folder, targets, pattern):
    """`pattern` is a part of the names of the cases to write."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(_write_target, targets, repeat(folder), repeat(pattern)))


def read(folder):
    """What `write` wrote: each text, by its target and its file's name."""
    return {(path.parent.name, path.name): path.read_text(encoding="utf-8") for path in sorted(folder.glob("*/*"))}
