"""Copies of a weight. A call takes the next copy, which the others have pushed out of the cache since its last use."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch

ALIGNMENT = 4096


def default_bytes(device):
    """Several times the last cache, since a cache may keep a part of a cycle that it cannot hold whole."""
    if device == "gpu":
        return 5 * torch.cuda.get_device_properties(0).L2_cache_size
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    kibibytes = [int(file.read_text().strip().removesuffix("K")) for file in files]
    return max(2**28, 4 * 1024 * max(kibibytes, default=0))


@cache
def _host_memory(size):
    """Kept, because touching fresh pages takes longer than the timing. NumPy asks for huge pages, for all alike."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % ALIGNMENT :])


def _memory(device, size, least_bytes):
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    # The last copy runs past `least_bytes`. Pages that no weight reaches are never touched, and cost nothing.
    return _host_memory(max(size, least_bytes + 2**29))


def _bytes_of(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def _fill(copies, arrays):
    pairs = [(_bytes_of(copy[name]), _bytes_of(array)) for copy in copies for name, array in arrays.items()]
    if pairs[0][0].is_cuda:
        for target, source in pairs:
            target.copy_(source)
        return
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda pair: np.copyto(pair[0].numpy(), pair[1].numpy()), pairs))


def copies_of(arrays, least_bytes):
    """Two or more dicts like `arrays`, with `least_bytes` in all. On the host, they last until the next call."""
    offsets, stride = {}, 0
    for name, array in arrays.items():
        offsets[name] = stride
        stride += array.nbytes + -array.nbytes % ALIGNMENT
    count = max(2, least_bytes // sum(array.nbytes for array in arrays.values()) + 1)
    memory = _memory(next(iter(arrays.values())).device, count * stride, least_bytes)

    def place(index, name):
        array, start = arrays[name], index * stride + offsets[name]
        return memory[start : start + array.nbytes].view(array.dtype).view(array.shape)

    copies = [{name: place(index, name) for name in arrays} for index in range(count)]
    _fill(copies, arrays)
    return copies
