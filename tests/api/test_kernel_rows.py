"""Reductions, broadcasting, `sqrt` and `exp` in users' kernels."""

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import BACKENDS, HOST, LIBRARIES, STOCHASTIC, assert_same, matrix, only
from tests.api.kernel_functions import FUNCTIONS, arguments_for, evaluated
from tests.api.layouts import lay_out
from tests.api.test_user_kernels import EVERY_KIND, integers
from tests.oracle.inputs import exp_arguments, normal, random_patterns, with_neighbours
from tests.oracle.kernels import row_maximum, row_sum

# The lengths of one group mostly share a kernel.
LENGTHS = {
    "1-9": range(1, 10),
    "17-32": range(17, 33),
    "33-64": (33, 47, 63, 64),
    "129-256": (129, 130, 191, 192, 193, 255, 256),
    "513-1024": range(513, 1025, 73),
    "4096": (4095, 4096, 4097),
    "16384": (11_008, 14_336, 16_383),
    "65536": (2**16 - 1, 2**16, 2**16 + 1, 100_003),
    "million": (2**20 + 77,),
}


def check(backend, function, *arguments):
    backend.check_into_dirty_out(evaluated(function, *arguments), nc.kernel(function), *arguments)


def spread(shape, dtype):
    """Magnitudes so far apart that any other order of addition gives another sum."""
    random = np.random.default_rng(shape)
    return oracle.cast(random.normal(size=shape) * 2.0 ** random.integers(-12, 12, shape), dtype)


def sum_and_maximum(x):
    return x.sum(), x.max()


@matrix(on=("cpu", "cuda"), lengths=LENGTHS, cover=("lengths",))
def test_rows_of_every_length(backend, lengths):
    for length in LENGTHS[lengths]:
        check(backend, sum_and_maximum, spread((3 if length > 5000 else 37, length), "float32"))


@matrix(
    lengths=list(LENGTHS)[1:-1],
    source=oracle.WIDE,
    layout=("dense", "sliced", "transposed"),
    thin=0.06,
)
def test_the_order_of_a_sum_is_the_same_for_any_type_and_layout(backend, lengths, source, layout):
    for length in LENGTHS[lengths][-2:]:
        x = lay_out(spread((2, 5, length), source), layout)
        if backend.name == "webgpu" and source == "float64":
            with pytest.raises(nc.BackendError, match="no float64 arithmetic"):
                backend.run(nc.kernel(sum_and_maximum), x)
        else:
            check(backend, sum_and_maximum, x)


def test_a_sum_is_a_tree_of_adjacent_pairs():
    big, total = 2.0**24, nc.kernel(lambda x: x.sum())
    # From left to right the first would be big, and with its halves added as vectors the second would be 2.
    assert total(np.float32([[big, 0, 1, 1, 0], [big, 1, -big, 1, 0], [1, 0, 1, 0, big]])).tolist() == [
        [big + 2],
        [1],
        [big + 2],
    ]


@only(*EVERY_KIND)
def test_special_values_in_every_place(backend):
    length, rows = 45, []
    tiny, huge = 1e-45, 3e38
    pairs = [(-0.0, -0.0), (0.0, -0.0), (-0.0, -1), (-1, -2), (np.nan, 1), (-np.nan, np.inf), (-np.inf, np.inf)]
    for special, others in [*pairs, (np.inf, 1), (-np.inf, -np.inf), (-tiny, -2 * tiny), (tiny, 0), (-huge, huge)]:
        rows.append(np.where(np.eye(length), special, others))
    check(backend, sum_and_maximum, np.float32(rows))


@matrix(on=EVERY_KIND, source=("bool", "int8", "int32", "uint32", "int64", "uint64"))
def test_integer_rows_wrap(backend, source):
    x = integers(source).reshape(13, 77)
    x[0] = x.min()
    wide = x.astype(source if x.itemsize >= 4 else "int32")
    assert_same(backend.call(nc.kernel(sum_and_maximum), x), (row_sum(wide), row_maximum(wide)))


@matrix(
    name=list(FUNCTIONS)[1:],
    shape=((70,), (5, 1), (2, 9, 203), (8, 4096), (2, 70_001)),
    source=oracle.WIDE[:3],
    thin=0.15,
)
def test_norms_and_softmax(backend, name, shape, source):
    backend.require(oracle.get_format("bfloat16" if name == "layer_norm" else source).dtype)
    check(backend, FUNCTIONS[name], *arguments_for(normal(shape, source, 3)))


@matrix(shape=((70,), (70, 70), (2, 3, 70)), layout=("dense", "stepped"), thin=0.7)
def test_vectors_columns_and_reduced_values_broadcast(backend, shape, layout):
    def function(vector, column, x, gain):
        per_row = x.sum() * column + gain, vector.sum(), (x * vector).max(), column * 2, column.sum(), x.max().sum()
        return x * vector - column, vector + gain, vector * column, x - x.max() * gain.sum(), *per_row

    x, _, vector, column = arguments_for(normal(shape))
    check(backend, function, lay_out(vector, layout), lay_out(column, layout), x, np.array(0.3, np.float32))


def test_each_element_rounds_a_reduced_value_with_its_own_random_bits():
    x = normal((5, 70))
    expected = oracle.cast(np.broadcast_to(row_sum(x), x.shape), "float16", rounding=STOCHASTIC)
    kernel = nc.kernel(lambda x, seed: x.sum().to("float16", rounding=seed))
    assert_same(HOST.call(kernel, x, STOCHASTIC), expected)


@only(*LIBRARIES)
def test_empty_arrays(backend):
    for shape in [(0, 5), (2, 0, 5), (0, 0)]:
        check(backend, lambda x: (x / x.sum(), x.max()), normal(shape))
    for shape in [(0,), (3, 0)]:
        check(backend, lambda x: x / x.sum(), normal(shape))
        with pytest.raises(ValueError, match="the rows are empty"):
            backend.run(nc.kernel(sum_and_maximum), normal(shape))


@only(*LIBRARIES)
def test_a_0d_array_is_its_own_sum(backend):
    check(backend, sum_and_maximum, np.array(-2.5, np.float32))


def has_arithmetic(backend, source):
    return (backend.name, source) != ("webgpu", "float64")


@only(*(name for name in BACKENDS if name not in ("model-sm_80", "model-sm_100a")))
def test_sqrt_rounds_once(backend):
    for source in filter(lambda source: has_arithmetic(backend, source), ("float32", "float64")):
        roots = np.abs(normal(2000, source)).astype(np.longdouble)
        # The root of each of these lies close to a float, or to the midpoint of two.
        squares = np.concatenate([roots**2, (roots + np.spacing(roots.astype(source)) / 2) ** 2]).astype(np.float64)
        limits = np.finfo(source)
        specials = [0, np.inf, 1, 2, 4, limits.max, limits.tiny, limits.smallest_subnormal]
        subnormals = np.random.default_rng(0).uniform(0, limits.tiny, 1000)
        hard = with_neighbours(np.concatenate([squares, specials, subnormals]), source)
        check(backend, lambda x: x.sqrt(), np.concatenate([hard, random_patterns(5001, source)]))


@only(*(name for name in BACKENDS if name not in ("model-sm_80", "model-sm_100a")))
def test_exp_is_the_same_everywhere(backend):
    """tests/oracle/test_oracle.py shows that these bits are within 2 ulp."""
    for source in filter(lambda source: has_arithmetic(backend, source), ("float32", "float64")):
        check(backend, lambda x: x.exp(), exp_arguments(source))


@only("cpu", "webgpu", "cuda")
def test_sqrt_and_exp_of_other_types_are_float32(backend):
    def function(halves, counts):
        return halves.sqrt(), halves.exp(), counts.sqrt(), counts.exp()

    check(backend, function, random_patterns(256, "float16"), np.arange(-128, 128, dtype=np.int8))


X = np.ones((4, 6), np.float32)


@pytest.mark.parametrize("shape", [(4,), (1, 6), (6, 4), (1, 1), (1,), (2, 4, 6), (4, 0)], ids=str)
def test_other_shapes_do_not_broadcast(shape):
    with pytest.raises(ValueError, match=r"equal shapes.*a vector.*a column"):
        nc.kernel(lambda x, y: x + y)(X, np.ones(shape, np.float32))


def test_a_reduction_takes_no_axis():
    with pytest.raises(TypeError, match="axis"):
        nc.kernel(lambda x: x.sum(axis=0))(X)


def test_the_out_of_a_reduction_keeps_a_last_axis():
    out = np.zeros(4, np.float32)
    with pytest.raises(ValueError, match=r"shape and dtype, \(4, 1\)"):
        nc.kernel(lambda x: x.sum())(X, out=out)
    assert not out.any()
