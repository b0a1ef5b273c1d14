"""Figures about host arrays, each from one pass at memory speed. Checkpoint conversion reports them."""

import math
from typing import Any

import numpy as np

from narrowcast._api.arguments import value_type
from narrowcast._api.plans import cached, prepare
from narrowcast._api.quantize_runs import largest_of_all
from narrowcast._api.quantized import Quantized
from narrowcast._api.swizzle import unswizzled_arrays
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.library import Array, Shape
from narrowcast._arrays.numpy import NUMPY
from narrowcast._backends.base import Run
from narrowcast._backends.cuts import Arrays
from narrowcast._backends.device import HOST
from narrowcast._backends.selection import select_backend
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.blocks.grid import arrange
from narrowcast._kernels.blocks.maxima import TensorScale
from narrowcast._kernels.blocks.sources import ArraySource
from narrowcast._kernels.blocks.squared_norms import SquaredNorms
from narrowcast._spec.formats import FLOAT32, Format
from narrowcast._spec.numbers import float32_bits
from narrowcast._spec.schemes import Scheme


@cached
def _plan_largest(held: Any, shape: Shape, finite: bool) -> Run:
    backend = select_backend("cpu", HOST)
    launch = largest_of_all(backend.schedule, ArraySource(value_type(held)), shape, {}, "largest", finite)
    return prepare(backend, NUMPY, launch)


def largest_magnitude(x: Array, finite: bool = True) -> float:
    """As a float32. With `finite`, NaN and infinity are passed over; without, they win."""
    source, largest = adopt(x)[1], np.zeros((), np.float32)
    if source.size:
        _plan_largest(source.dtype, source.shape, finite)({"source": source, "largest": largest})
    return float(largest)


@cached
def _plan_tensor_scale(scheme: Scheme) -> Run:
    backend = select_backend("cpu", HOST)
    return prepare(backend, NUMPY, backend.schedule.elementwise(TensorScale(scheme), ()))


def tensor_scale_for(largest: float, scheme: Scheme) -> np.float32:
    """The tensor scale that `quantize` gives an array whose largest finite magnitude is `largest`."""
    scale = np.zeros((), np.float32)
    _plan_tensor_scale(scheme)({"largest": np.array(float32_bits(largest), np.uint32), "tensor_scale": scale})
    return np.float32(scale)


@cached
def _plan_norms(reference: Any, other: Any, shape: Shape, precision: Format) -> tuple[int, Run]:
    """`other` is a dtype, or the scheme of a Quantized."""
    backend, type = select_backend("cpu", HOST), value_type(reference)
    if isinstance(other, Scheme):
        matrices, block = arrange(other, shape)
        decoding = Dequantize(other, block, FLOAT32)
        launch = backend.schedule.dequantize(decoding, Arrays(matrices, {}))
        launch = launch._replace(work=SquaredNorms(type, decoding, precision))
    else:
        work = SquaredNorms(type, value_type(other), precision)
        launch = backend.schedule.squared_norms(work, math.prod(shape))
    return launch.items, prepare(backend, NUMPY, launch)


def squared_norms(a: Array, b: Array | Quantized, precision: Format) -> tuple[float, float]:
    """The sums of (b - a)^2 and of a^2, the same for any number of threads. A Quantized is decoded on the way."""
    if a.shape != b.shape:
        raise ValueError(f"a and b must have equal shapes, not {a.shape} and {b.shape}")
    held, arrays = (b.scheme, unswizzled_arrays(b)) if isinstance(b, Quantized) else (b.dtype, {"other": b})
    items, run = _plan_norms(a.dtype, held, a.shape, precision)
    sums = np.zeros((items, 2), precision.name)
    inputs = {name: adopt(array)[1] for name, array in {"reference": a, **arrays}.items()}
    run({**inputs, "sums": sums})
    return float(sums[:, 0].sum(dtype=np.float64)), float(sums[:, 1].sum(dtype=np.float64))
