"""The weights and activations of a case, and the result that every contender must give."""

from functools import lru_cache

import torch

import narrowcast as nc
from benchmarks.data import as_torch, values
from benchmarks.products.cases import SCHEMES
from benchmarks.timing import Bench

MOST_ERROR = 0.02
"""Of a result, in relative norm. ggml rounds x to int8, which costs under 0.01. One wrong lane in 32 costs 0.25."""


def device_of(case):
    return "cuda" if case.is_gpu else "cpu"


def dtype_of(case):
    return getattr(torch, case.x.split()[1])


def _normal_weight(device, shape):
    return as_torch(values(Bench(device, 1, "cpu"), shape, "bf16"))


@lru_cache(maxsize=1)
def _quantized(device, shape, scheme):
    return nc.quantize(_normal_weight(device, shape), SCHEMES[scheme])


def weight_of(case):
    """A Quantized, or for the wide product a tensor."""
    if case.scheme is None:
        return _normal_weight(device_of(case), case.shape).to(dtype_of(case))
    return _quantized(device_of(case), case.shape, case.scheme)


def x_of(case):
    generator = torch.Generator(device_of(case)).manual_seed(0)
    return torch.randn(case.rows, case.shape[1], generator=generator, device=device_of(case), dtype=dtype_of(case))


def _sample(length):
    """Every index of a short axis. Of a long one, the first, the last, and some at an odd step between."""
    return [*range(0, length, length // 64 | 1), length - 1]


@lru_cache(maxsize=1)
def _sampled_weight(weight):
    wide = nc.dequantize(weight, dtype="bf16") if isinstance(weight, nc.Quantized) else weight
    return wide[_sample(len(wide))].double()


def check_product(result, x, weight):
    """Raise unless a sample of the result is the product with the dequantized weight. It returns the error."""
    result = torch.as_tensor(result)
    if result.shape != (len(x), weight.shape[0]):
        raise ValueError(f"the result has shape {tuple(result.shape)}")
    rows, columns = _sample(len(x)), _sample(weight.shape[0])
    expected = x[rows].double() @ _sampled_weight(weight).T
    error = float((result[rows][:, columns].double() - expected).norm() / expected.norm())
    if not error <= MOST_ERROR:
        raise ValueError(f"the result is not the product: its relative error is {error:.3g}")
    return error
