"""Functions for users' kernels. Each runs on traced values, and on the oracle's."""

import numpy as np

import narrowcast as nc
from tests import oracle
from tests.api.harness import dense


def identity(x, y, vector, column):
    return x


def affine(x, y, vector, column):
    return x * vector + column


def silu_gate(x, y, vector, column):
    return x / (1 + (-x).exp()) * y


def rms_norm(x, y, vector, column):
    return x * (1 / ((x * x).sum() / 100 + 1e-6).sqrt()) * vector


def layer_norm(x, y, vector, column):
    centred = (x + y) - (x + y).sum() / 100
    return (centred / ((centred * centred).sum() / 100 + 1e-5).sqrt() * vector + column).to("bf16")


def softmax(x, y, vector, column):
    powers = (x - x.max()).exp()
    return powers / powers.sum()


FUNCTIONS = {each.__name__: each for each in (identity, affine, silu_gate, rms_norm, layer_norm, softmax)}


def arguments_for(x, seed=0):
    """`x`, and the other three arguments of the functions above."""
    random = np.random.default_rng(seed)
    y = oracle.cast(random.normal(size=x.shape), x.dtype.name)
    vector, column = (random.uniform(0.5, 2, shape) for shape in (x.shape[-1], (*x.shape[:-1], 1)))
    return x, y, vector.astype(np.float16), column.astype(np.float32)


def evaluated(function, *arguments):
    return oracle.evaluate(function, *map(dense, arguments))


def quantizing(function):
    """A kernel that quantizes the function's value. Its keywords are those of `quantize`."""
    return nc.kernel(lambda *arguments, scheme, **options: nc.quantize(function(*arguments), scheme, **options))
