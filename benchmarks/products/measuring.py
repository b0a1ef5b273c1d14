"""Checks and times the cases of a job, which share a contender and a weight."""

import itertools
import traceback
from contextlib import ExitStack
from typing import NamedTuple

import torch
from threadpoolctl import threadpool_limits

import narrowcast as nc
from benchmarks.products import cases as names
from benchmarks.products import clocks, operands
from benchmarks.products.cases import SMALL_LAYER, Case
from benchmarks.products.contenders import Ours, TorchInt4, Wide
from benchmarks.products.ggml_peer import Ggml
from benchmarks.products.humming_peer import Humming
from benchmarks.products.reading import Reading
from benchmarks.products.rotation import copies_of
from benchmarks.timing import Bench

SMALL_ROUNDS = 100
_CONTENDERS = {
    names.OURS: Ours,
    names.WIDE: Wide,
    names.READING: Reading,
    names.HUMMING: Humming,
    names.TORCH_INT4: TorchInt4,
}


class Job(NamedTuple):
    cases: list[Case]
    rotation_bytes: int
    ggml: str | None = None
    is_rehearsal: bool = False
    """A rehearsal makes each call once, to compile it."""


def _contender(job, weight, cleanup):
    name = job.cases[0].contender
    if name in _CONTENDERS:
        return _CONTENDERS[name](weight, job.cases)
    ggml = Ggml(weight, job.cases, job.ggml, repack=name == names.REPACKED_GGML)
    cleanup.callback(ggml.close)
    return ggml


def _use_threads(case):
    if case.is_gpu:
        return
    nc.set_num_threads(case.threads)
    torch.set_num_threads(case.threads)
    if case.x == names.NUMPY:
        threadpool_limits(case.threads, user_api="blas")


def _check(contender, result, x, weight):
    if isinstance(contender, Reading):
        contender.check(result)
        return {}
    return {"error": operands.check_product(result, x, weight)}


def _seconds(case, calls, turns):
    if case.layer == SMALL_LAYER:
        return Bench(operands.device_of(case), 1, "cpu").seconds_in_turns(calls[:1], SMALL_ROUNDS)[0]
    if case.is_gpu:
        return clocks.gpu_seconds(calls, case.rows)
    return clocks.cpu_seconds(lambda: calls[next(turns)])


def _figures(job):
    with ExitStack() as cleanup:
        weight = operands.weight_of(job.cases[0])
        contender = _contender(job, weight, cleanup)
        is_rotated = not job.is_rehearsal and job.cases[0].layer != SMALL_LAYER
        copies = copies_of(contender.arrays, job.rotation_bytes if is_rotated else 0)
        size = sum(array.nbytes for array in contender.arrays.values())
        # The cases share one cycle. Starting it again would reach copies that are still in the cache.
        turns = itertools.cycle(range(len(copies)))
        for case in job.cases:
            try:
                _use_threads(case)
                x = operands.x_of(case)
                calls = [contender.bind(copy, x) for copy in copies]
                checked = _check(contender, calls[next(turns)](), x, weight)
                timed = {} if job.is_rehearsal else {"seconds": _seconds(case, calls, turns)}
                yield {**timed, "bytes": size, **checked}
            except Exception:
                yield {"failure": traceback.format_exc(limit=-3)}


def measure(job):
    """For each case, its figures or its failure."""
    try:
        figures = list(_figures(job))
    except Exception:
        figures = [{"failure": traceback.format_exc(limit=-3)}] * len(job.cases)
    if job.cases[0].is_gpu:
        # This raises if the job has left CUDA unusable, and the process is then replaced.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return figures
