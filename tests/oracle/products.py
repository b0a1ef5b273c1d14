"""`linear`, whose sums may be taken in any order. So the oracle gives an interval for each result, and not its bits."""

import math
from typing import NamedTuple

import numpy as np

from tests.oracle.blocks import Quantized, dequantize
from tests.oracle.formats import FORMATS, Format, values

_EPSILONS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-16}


class Product(NamedTuple):
    exact: np.ndarray
    """In float64, whose own error is far below the bound."""
    bound: np.ndarray
    """How far from `exact` a result may be."""
    format: Format


@np.errstate(all="ignore")
def linear(x, weight, bias=None):
    """`weight` is a Quantized, or a matrix of its values."""
    format = FORMATS[x.dtype.name]
    weight = values(dequantize(weight) if isinstance(weight, Quantized) else weight)
    shape = (*x.shape[:-1], len(weight))
    x = values(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    bias = np.zeros(len(weight)) if bias is None else values(bias)

    finite_x, finite_weight, finite_bias = (np.where(np.isfinite(each), each, 0) for each in (x, weight, bias))
    exact = finite_x @ finite_weight.T + finite_bias
    magnitude = np.abs(finite_x) @ np.abs(finite_weight).T + np.abs(finite_bias)
    cancels = magnitude > np.abs(exact) * (1 + 2.0**-30)
    overflows = magnitude > FORMATS["float32"].max
    assert not (cancels & overflows).any(), "a float32 sum of these terms overflows in some orders only"

    if not all(np.isfinite(each).all() for each in (x, weight, bias)):
        # BLAS may skip a zero, and so miss that zero times infinity is NaN.
        exact = np.einsum("mk,nk->mn", x, weight) + bias
    bound = 4 * _EPSILONS[format.name] * magnitude + 2.0 ** (1 - format.bias)
    return Product(exact.reshape(shape), bound.reshape(shape), format)


@np.errstate(all="ignore")
def assert_close(actual, expected):
    """Assert that each result is within its bound, and is NaN or infinite just where it should be."""
    exact, bound, format = expected
    assert isinstance(actual, np.ndarray), f"got a {type(actual)}"
    assert (actual.dtype, actual.shape) == (format.dtype, exact.shape), (
        f"got {actual.dtype}{actual.shape}, expected {format}{exact.shape}"
    )
    got = values(actual)
    is_right = np.abs(got - exact) <= bound
    is_right |= np.isnan(got) & np.isnan(exact)
    is_right |= (got == np.inf) & (exact + bound > format.max)
    is_right |= (got == -np.inf) & (exact - bound < -format.max)
    wrong = np.argwhere(~is_right)
    if len(wrong):
        lines = [f"{len(wrong)} of {got.size} results are wrong, in shape {got.shape}"]
        for index in map(tuple, wrong[:: math.ceil(len(wrong) / 6)].tolist()):
            lines.append(f"  at {index}: got {got[index]:.9g}, expected {exact[index]:.9g} within {bound[index]:.3g}")
        raise AssertionError("\n".join(lines))
