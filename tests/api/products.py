"""What the tests of `linear` share."""

import math

import numpy as np

import narrowcast as nc
from tests import oracle
from tests.api.harness import dense
from tests.oracle.inputs import normal

DTYPES = ("float32", "float16", "bfloat16")
NAMED = tuple(oracle.SCHEMES)
FEW_ROWS = (1, 2, 3, 5, 8, 9, 16, 17, 32)
MANY_ROWS = 300
"""More than the fused kernels take, where the array library has a quick product of its own."""


def check_linear(backend, x, weight, bias=None):
    """Assert that the call is within its bound of the oracle's product. Returns the result."""
    result = backend.call("linear", x, weight, bias)
    oracle.assert_close(result, oracle.linear(dense(x), dense(weight), dense(bias)))
    return result


def random_bias(backend, length, dtype):
    """None for no dtype. float32 stands in for one that the back end's arrays lack."""
    if dtype is None:
        return None
    return normal(length, dtype if backend.holds(dtype) else "float32", seed=2)


def hot_columns(calls, rows, columns, dtype):
    """An `x` for each call. Each column is nonzero in one row of one of them, and the rows share the columns evenly."""
    random = np.random.default_rng(3)
    x = np.zeros((calls * rows, columns), oracle.get_format(dtype).dtype)
    factors = random.uniform(1, 2, columns) * random.choice([-1, 1], columns)
    x[random.permutation(max(columns, len(x)))[:columns] % len(x), np.arange(columns)] = oracle.cast(factors, dtype)
    return x.reshape(calls, rows, columns)


def check_each_column(backend, weight, dtype, rows, bias=None, most_calls=math.inf):
    """One-hot rows over every column, or as few hot columns to a row as `most_calls` allows.

    The bound grows with the number of terms, so a dense `x` can hide a term that is lost or comes from a wrong lane.
    """
    columns = weight.shape[-1]
    inputs = hot_columns(min(math.ceil(columns / rows), most_calls), rows, columns, dtype)
    placed = backend.translate(weight), backend.translate(bias)
    results = [backend.get(nc.linear(backend.put(x), *placed)) for x in inputs]
    oracle.assert_close(np.stack(results), oracle.linear(inputs, dense(weight), bias))


def check_weight(backend, weight, dtype, rows, bias_dtype=None):
    """A dense `x`, and then sparse ones. They all run the same kernel."""
    outputs, columns = weight.shape
    bias = random_bias(backend, outputs, bias_dtype)
    check_linear(backend, normal((rows, columns), dtype, seed=1), weight, bias)
    most_calls = 4 if backend.name.startswith("model") else 32
    check_each_column(backend, weight, dtype, rows, None if bias is None else np.zeros_like(bias), most_calls)
