"""The float operations of users' kernels. `evaluate` runs a kernel's own function on NumPy arrays."""

import math
import operator

import numpy as np

from tests.oracle.elements import cast

_LN2_PARTS = {
    "float32": (355 / 512, -2.1219444005469057e-4),
    "float64": (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
}
_TAYLOR_DEGREES = {"float32": 7, "float64": 13}


@np.errstate(all="ignore")
def row_sum(x):
    """Adjacent pairs are added until one value is left. An odd one out goes up a level as it is."""
    while (length := x.shape[-1]) > 1:
        x = np.concatenate([x[..., 0 : length - 1 : 2] + x[..., 1::2], x[..., length - length % 2 :]], axis=-1)
    return x if length else np.zeros((*x.shape[:-1], 1), x.dtype)


@np.errstate(all="ignore")
def row_maximum(x):
    """NaN wins, and +0 is above -0."""
    if x.dtype.kind != "f":
        return x.max(axis=-1, keepdims=True)
    largest = x.max(axis=-1, keepdims=True, initial=-np.inf)
    return np.where(np.signbit(x).all(axis=-1, keepdims=True), -np.abs(largest), np.abs(largest))


@np.errstate(all="ignore")
def exp(x):
    """2^n times a Taylor polynomial in x - n ln 2, with every step rounded to the type of `x`."""
    number = x.dtype.type
    high, low = map(number, _LN2_PARTS[x.dtype.name])
    x = np.clip(x, number(-800), number(800))
    n = np.rint(x * number(1 / math.log(2)))
    rest = x - n * high - n * low
    series = np.zeros_like(x)
    for power in reversed(range(2, _TAYLOR_DEGREES[x.dtype.name] + 1)):
        series = series * rest + number(1 / math.factorial(power))
    return np.ldexp(number(1) + (rest + rest * rest * series), np.nan_to_num(n).astype(np.int32))


def _promoted(*operands):
    """As arrays of float32, or of float64 if an operand other than a Python number has that type."""
    is_double = any(isinstance(each, Operand) and each.array.dtype == np.float64 for each in operands)
    arrays = [each.array if isinstance(each, Operand) else np.array(each, np.float64) for each in operands]
    return [array.astype(np.float64 if is_double else np.float32) for array in arrays]


def _method(function):
    return lambda *operands: Operand(function(*_promoted(*operands)))


def _reflected(function):
    return _method(lambda right, left: function(left, right))


class Operand:
    """An array with the methods of a traced float."""

    def __init__(self, array):
        self.array = np.asarray(array)

    def to(self, dtype, **options):
        return Operand(cast(self.array, dtype, **options))

    def select(self, chosen, otherwise):
        return Operand(np.where(self.array, *_promoted(chosen, otherwise)))

    sum = _method(lambda x: row_sum(x) if x.ndim else x)
    max = _method(lambda x: row_maximum(x) if x.ndim else x)
    sqrt, exp = _method(np.sqrt), _method(exp)
    __neg__, __abs__ = _method(operator.neg), _method(np.abs)
    __lt__, __gt__ = _method(operator.lt), _method(operator.gt)
    __add__, __radd__ = _method(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _method(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _method(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _method(operator.truediv), _reflected(operator.truediv)


@np.errstate(all="ignore")
def evaluate(function, *arguments):
    """What `nc.kernel(function)` returns. Each result must depend on an array that has an axis."""
    shape = np.broadcast_shapes(*(each.shape for each in arguments if isinstance(each, np.ndarray)))

    def operand(argument):
        if isinstance(argument, int | float) and not isinstance(argument, bool):
            return Operand(np.float32(argument))
        if not isinstance(argument, np.ndarray):
            return argument
        is_vector = argument.ndim == 1 and argument.shape == shape[-1:]
        return Operand(np.broadcast_to(argument, shape) if is_vector else argument)

    returned = function(*map(operand, arguments))
    if isinstance(returned, tuple):
        return tuple(each.array.copy() for each in returned)
    return returned.array.copy()
