"""Inputs. They are made once as bytes, so that every library is timed on the same memory."""

import functools
import math

import ml_dtypes
import numpy as np
import torch
from huggingface_hub import hf_hub_download

import narrowcast as nc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH = 4096
TENSOR_SCALE = 2.0**-9


@functools.cache
def linear_weights():
    tensors = nc.load_file(hf_hub_download(MODEL, "model.safetensors"))
    return [weight for name, weight in sorted(tensors.items()) if name.endswith("_proj.weight")]


@functools.cache
def _sample(kind):
    """An odd length, so that repeats do not line up with blocks or rows."""
    if kind == "weights":
        return np.concatenate([weight.ravel() for weight in linear_weights()[:14]]).astype(np.float32)[: 2**22 - 3]
    normal = np.random.default_rng(0).standard_normal(2**22 - 3, np.float32)
    return normal * np.float32(2.0**-128) if kind == "subnormal" else normal


@functools.lru_cache(maxsize=4)
def _flat(device, size, dtype, kind):
    sample = nc.cast(_sample(kind), dtype)
    if device == "cpu":
        return np.resize(sample, size)
    return as_torch(sample[:size]).to(device).repeat(-(-size // len(sample)))[:size]


def values(bench, shape, dtype, kind="normal"):
    """A NumPy array on the host, or a torch tensor on the GPU."""
    size = math.prod(shape)
    # Rounded up to a power of two, so that arrays of about one size share their memory.
    flat = _flat(bench.device, 2 ** (size - 1).bit_length(), nc.get_format(dtype).name, kind)
    return flat[:size].reshape(shape)


def large(bench, dtype="bf16", kind="normal", width=WIDTH):
    return values(bench, (bench.size // width, width), dtype, kind)


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def as_torch(array):
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def typed(codes, format):
    """Unpacked codes as an array of their format's dtype."""
    name = nc.get_format(format).name
    return codes.view(getattr(torch, name) if isinstance(codes, torch.Tensor) else numpy_dtype(name))
