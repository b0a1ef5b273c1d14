"""Figures about host arrays, each from one pass at memory speed. Checkpoint conversion reports them."""

import math
from typing import Any

import numpy as np

from narrowcast._api.arguments import value_type
from narrowcast._api.block_plans import prepare_largest
from narrowcast._api.plans import planner, prepare
from narrowcast._api.quantized import Quantized, arrays_of
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.library import Array, Shape
from narrowcast._arrays.numpy import NUMPY
from narrowcast._backends.base import Run
from narrowcast._backends.selection import select_backend
from narrowcast._kernels import planning
from narrowcast._kernels.blocks import Dequantize, TensorScale
from narrowcast._kernels.statistics import SquaredNorms
from narrowcast._spec.formats import FLOAT32, Format
from narrowcast._spec.numbers import float32_bits
from narrowcast._spec.schemes import Scheme


@planner
def _plan_largest(held: Any, shape: Shape, finite: bool) -> Run:
    return prepare_largest(select_backend("cpu", None), NUMPY, value_type(held), shape, finite)


def largest_magnitude(x: Array, finite: bool = True) -> float:
    """As a float32. With `finite`, NaN and infinity are passed over; without, they win."""
    source, largest = adopt(x)[1], np.zeros((), np.float32)
    if source.size:
        _plan_largest(source.dtype, source.shape, finite)((source, largest), ())
    return float(largest)


@planner
def _plan_tensor_scale(scheme: Scheme) -> Run:
    backend = select_backend("cpu", None)
    return prepare(backend, NUMPY, planning.plan_elements(TensorScale(scheme), (), backend.machine))


def tensor_scale_for(largest: float, scheme: Scheme) -> np.float32:
    """The tensor scale that `quantize` gives an array whose largest finite magnitude is `largest`."""
    scale = np.zeros((), np.float32)
    _plan_tensor_scale(scheme)((np.array(float32_bits(largest), np.uint32), scale), ())
    return np.float32(scale)


@planner
def _plan_norms(reference: Any, other: Any, shape: Shape, precision: Format) -> tuple[int, Run]:
    """`other` is a dtype, or the scheme of a Quantized."""
    backend, type = select_backend("cpu", None), value_type(reference)
    if isinstance(other, Scheme):
        matrices, block = planning.arrange(other, shape)
        decoding = Dequantize(other, block, FLOAT32)
        launch = planning.plan_dequantize(decoding, matrices, backend.machine)
        launch = launch._replace(work=SquaredNorms(type, decoding, precision))
    else:
        work = SquaredNorms(type, value_type(other), precision)
        launch = planning.plan_squared_norms(work, math.prod(shape), backend.machine)
    return launch.items, prepare(backend, NUMPY, launch)


def squared_norms(a: Array, b: Array | Quantized, precision: Format) -> tuple[float, float]:
    """The sums of (b - a)^2 and of a^2, the same for any number of threads. A Quantized is decoded on the way."""
    if a.shape != b.shape:
        raise ValueError(f"a and b must have equal shapes, not {a.shape} and {b.shape}")
    held, arrays = (b.scheme, list(arrays_of(b).values())) if isinstance(b, Quantized) else (b.dtype, [b])
    items, run = _plan_norms(a.dtype, held, a.shape, precision)
    sums = np.zeros((items, 2), precision.name)
    run([*(adopt(array)[1] for array in (a, *arrays)), sums], ())
    return float(sums[:, 0].sum(dtype=np.float64)), float(sums[:, 1].sum(dtype=np.float64))
