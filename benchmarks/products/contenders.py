"""Ours, the wide product and torch's int4 operator.

A contender is made from a weight and the cases that will use it. It has:

    arrays            the tensors that a call reads, by name. They are copied many times over.
    bind(copy, x)     a call without arguments that multiplies x by one such copy.
"""

from functools import partial

import numpy as np
import torch

import narrowcast as nc
from benchmarks.products.cases import NUMPY
from narrowcast._spec.parts import PART_NAMES


def parts_of(weight):
    parts = {name: getattr(weight, name) for name in PART_NAMES}
    return {name: part for name, part in parts.items() if part is not None}


def offset_codes(weight):
    """Integer codes, still packed, as most kernels store them: the value plus half the range."""
    sign_bits = {4: 0x88, 8: 0x80}[weight.scheme.element.bits]
    return weight.data ^ sign_bits


class Ours:
    def __init__(self, weight, cases):
        self.arrays = parts_of(weight)
        self._quantized = partial(nc.Quantized, scheme=weight.scheme, shape=weight.shape)
        self._is_numpy = cases[0].x == NUMPY

    def bind(self, copy, x):
        if self._is_numpy:
            copy, x = {name: part.numpy() for name, part in copy.items()}, x.numpy()
        return partial(nc.linear, x, self._quantized(**copy))


class Wide:
    """The array library's own product, with the weight in x's dtype. On a GPU, that is cuBLAS."""

    def __init__(self, weight, cases):
        self.arrays = {"weight": weight}
        self._is_numpy = cases[0].x == NUMPY

    def bind(self, copy, x):
        if self._is_numpy:
            return partial(np.matmul, x.numpy(), copy["weight"].numpy().T)
        return partial(torch.nn.functional.linear, x, copy["weight"])


class TorchInt4:
    """Its weights are (code - 8) x scale + zero."""

    def __init__(self, weight, cases):
        codes = offset_codes(weight)
        if codes.is_cuda:
            high_nibble_first = codes << 4 | codes >> 4
            packed = torch.ops.aten._convert_weight_to_int4pack(high_nibble_first, 8)
            self._product = torch.ops.aten._weight_int4pack_mm
        else:
            packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nc.unpack(codes, 4).int(), 1)
            self._product = torch.ops.aten._weight_int4pack_mm_for_cpu
        scales = weight.scales.T
        self.arrays = {"packed": packed, "scales": torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()}
        self._group = weight.scheme.block[1]

    def bind(self, copy, x):
        return partial(self._product, x, copy["packed"], self._group, copy["scales"])
