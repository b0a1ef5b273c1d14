"""How everything is timed, and the copy that it is measured against."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import torch._inductor.config

import narrowcast as nc

ROUNDS = 5
LEAST_ROUND = 0.02
SMALL_CALLS = 100
"""How many small calls make one round, or one CUDA graph."""


@dataclass(frozen=True)
class Bench:
    device: str
    threads: int
    processor: str
    copy_rate: float = 1.0
    is_rehearsal: bool = False
    """A rehearsal makes each call once, to compile it. Its figures mean nothing."""

    def activate(self):
        nc.set_num_threads(self.threads)
        torch.set_num_threads(self.threads)
        # torch.compile builds the thread count into its code. Without this, its cache on disk hands out code that was
        # built for another count.
        torch._inductor.config.cpp.threads = self.threads

    @property
    def is_gpu(self):
        return self.device == "cuda"

    @property
    def is_one_thread(self):
        return not self.is_gpu and self.threads == 1

    @property
    def label(self):
        if self.is_gpu:
            return torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0]
        return f"{self.processor} x{self.threads}"

    @property
    def size(self):
        """Elements in a large array: far more than the caches hold."""
        return 2**26 if not self.is_gpu and self.threads < 4 else 2**28

    @property
    def cached_rows(self):
        """Rows of 4096 that, with their result, stay in the second-level cache."""
        return 2048 if self.is_gpu else 128 * self.threads

    def wait(self):
        if self.is_gpu:
            torch.cuda.synchronize()

    def _time(self, call, times):
        self.wait()
        start = time.perf_counter()
        for _ in range(times):
            call()
        self.wait()
        return (time.perf_counter() - start) / times

    def seconds(self, call):
        """The best of several rounds, each long enough to hide the clock, after a call that compiles."""
        first = self._time(call, 1)
        if self.is_rehearsal:
            return first
        once = self._time(call, 1)
        if once > 0.3:
            return once
        return min(self._time(call, max(1, int(LEAST_ROUND / once))) for _ in range(ROUNDS))

    def seconds_in_turns(self, calls, rounds):
        """The best round of each small call. They take turns, so that all meet the same disturbances."""
        first = [self._time(call, 1) for call in calls]
        if self.is_rehearsal:
            return first
        times = [[self._time(call, SMALL_CALLS) for call in calls] for _ in range(rounds)]
        return list(map(min, zip(*times, strict=True)))

    def device_seconds(self, call):
        """On a GPU, the time in a CUDA graph, which leaves Python out."""
        if self.is_rehearsal or not self.is_gpu:
            return self.seconds(call)
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(SMALL_CALLS):
                call()
        return self.seconds(graph.replay) / SMALL_CALLS


def copy_rate(bench):
    """Bytes read plus written per second by the faster of torch's copy and, on the host, the C library's."""
    source = torch.randint(256, (2**20,), dtype=torch.uint8, device=bench.device).repeat(4 * bench.size >> 20)
    target = torch.empty_like(source)
    seconds = bench.seconds(lambda: target.copy_(source))
    if not bench.is_gpu:
        parts = [np.array_split(tensor.numpy(), bench.threads) for tensor in (target, source)]
        with ThreadPoolExecutor(bench.threads) as pool:
            seconds = min(seconds, bench.seconds(lambda: list(pool.map(np.copyto, *parts))))
    return 2 * source.nbytes / seconds
