"""How everything is timed, and the copy that it is measured against."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch._inductor.config

import narrowcast as nc

ROUNDS = 5
LEAST_ROUND = 0.02


@dataclass
class Bench:
    device: str
    threads: int
    processor: str

    def __post_init__(self):
        nc.set_num_threads(self.threads)
        torch.set_num_threads(self.threads)
        # torch.compile builds the thread count into its code. Without this, its cache on disk hands out code that was
        # built for another count.
        torch._inductor.config.cpp.threads = self.threads

    @property
    def is_gpu(self):
        return self.device == "cuda"

    @property
    def label(self):
        if self.is_gpu:
            return torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0]
        return f"{self.processor} x{self.threads}"

    @property
    def size(self):
        """Elements in a large array: far more than the caches hold."""
        return 2**26 if not self.is_gpu and self.threads < 4 else 2**28

    def _time(self, call, times):
        wait = torch.cuda.synchronize if self.is_gpu else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(times):
            call()
        wait()
        return (time.perf_counter() - start) / times

    def seconds(self, call):
        """The best of several rounds, each long enough to hide the clock, after a call that compiles."""
        call()
        once = self._time(call, 1)
        if once > 0.3:
            return once
        return min(self._time(call, max(1, int(LEAST_ROUND / once))) for _ in range(ROUNDS))

    @cached_property
    def copy_rate(self):
        """Bytes read plus written per second by the faster of torch's copy and, on the host, the C library's."""
        source = torch.randint(256, (2**20,), dtype=torch.uint8, device=self.device).repeat(4 * self.size >> 20)
        target = torch.empty_like(source)
        seconds = self.seconds(lambda: target.copy_(source))
        if not self.is_gpu:
            parts = [np.array_split(tensor.numpy(), self.threads) for tensor in (target, source)]
            with ThreadPoolExecutor(self.threads) as pool:
                seconds = min(seconds, self.seconds(lambda: list(pool.map(np.copyto, *parts))))
        return 2 * source.nbytes / seconds
