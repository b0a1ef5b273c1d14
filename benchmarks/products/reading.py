"""The floor: reading a weight's bytes once. They are summed, so that no read can be left out."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.products.contenders import parts_of

WORDS_AT_ONCE = 4096
"""What one GPU program sums. The CPU's loop also needs a multiple of it."""


@cache
def _cpu_sum():
    compiler = [os.environ.get("CC", "cc"), "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "reading.so")
        subprocess.run([*compiler, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        function = ctypes.CDLL(library).sum_words
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


class Reading:
    def __init__(self, weight, cases):
        data = torch.cat([part.reshape(-1).view(torch.uint8) for part in parts_of(weight).values()])
        padding = data.new_zeros(-len(data) % (4 * WORDS_AT_ONCE))
        self.arrays = {"words": torch.cat([data, padding]).view(torch.int32)}

    def bind(self, copy, x):
        words = copy["words"]
        if not words.is_cuda:
            return partial(_cpu_sum(), words.data_ptr(), len(words), torch.get_num_threads())
        from benchmarks.products.reading_kernel import sum_words

        return partial(sum_words, words, words.new_empty(len(words) // WORDS_AT_ONCE), WORDS_AT_ONCE)

    def check(self, sums):
        difference = int(torch.as_tensor(sums).sum()) - int(self.arrays["words"].sum(dtype=torch.int32))
        if difference % 2**32:
            raise ValueError("the sum is wrong, so not every word was read once")
