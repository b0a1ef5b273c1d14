"""`linear` beside the oracle, over schemes, dtypes and shapes. Nearly every case compiles a kernel."""

import numpy as np
import pytest

from tests import oracle
from tests.api.harness import covering, only
from tests.api.products import (
    DTYPES,
    FEW_ROWS,
    MANY_ROWS,
    NAMED,
    check_each_column,
    check_linear,
    check_weight,
    random_bias,
)
from tests.oracle.inputs import normal
from tests.oracle.weights import OWN_BLOCKS, OWN_ELEMENTS, WITH_ZERO_POINTS, random_weight

OWN = (*OWN_ELEMENTS, *OWN_BLOCKS, *WITH_ZERO_POINTS)
BIASES = (None, *DTYPES)
# Whole tiles; whole blocks, but not whole tiles; rows that end inside a block; and rows that end inside a byte.
SHAPES = ((64, 1024), (144, 384), (37, 1120), (133, 600), (21, 331))


@covering(
    {
        "cpu": 39,
        "cpu-haswell": 13,
        "cpu-portable": 5,
        "cpu-nehalem": 3,
        "cpu-large": 2,
        "cpu-torch": 3,
        "cuda": 52,
        "cuda-portable": 13,
        "cuda-large": 3,
        "cuda-cupy": 4,
        "model-sm_80": 2,
        "model-sm_90": 4,
        "model-sm_100a": 3,
    },
    scheme=NAMED,
    dtype=DTYPES,
    rows=FEW_ROWS,
    shape=SHAPES,
    bias=BIASES,
)
def test_named_schemes(backend, scheme, dtype, rows, shape, bias):
    check_weight(backend, random_weight(scheme, shape), dtype, rows, bias)


@covering(
    {"cpu": len(OWN), "cpu-haswell": 10, "cpu-nehalem": 2, "cuda": 2 * len(OWN), "cuda-portable": 6, "model-sm_90": 4},
    scheme=OWN,
    dtype=DTYPES,
    rows=FEW_ROWS,
    shape=SHAPES,
    bias=BIASES,
)
def test_own_schemes(backend, scheme, dtype, rows, shape, bias):
    check_weight(backend, random_weight(scheme, shape), dtype, rows, bias)


@covering(
    {"cpu": 15, "cpu-haswell": 4, "cuda": 30, "model-sm_90": 2},
    rows=(*FEW_ROWS, 33, 64, 65, 128, 130, MANY_ROWS),
    dtype=DTYPES,
    scheme=("nvfp4", "mxfp8"),
)
def test_each_number_of_rows(backend, rows, dtype, scheme):
    check_weight(backend, random_weight(scheme, (80, 512)), dtype, rows, dtype)


@covering(
    {"cpu": 18, "cpu-torch": 9, "cuda": 18, "cuda-cupy": 4},
    scheme=(*NAMED, OWN_ELEMENTS[7], OWN_BLOCKS[4], OWN_BLOCKS[7], *WITH_ZERO_POINTS[:2]),
    dtype=DTYPES,
    shape=SHAPES,
    bias=BIASES,
)
def test_many_rows(backend, scheme, dtype, shape, bias):
    check_weight(backend, random_weight(scheme, shape), dtype, MANY_ROWS, bias)


@covering(
    {"cpu": 7, "cpu-torch": 7, "cuda": 14, "cuda-cupy": 3},
    scheme=("nvfp4", "fp8_block", "fp8_tensor", OWN_BLOCKS[4], OWN_BLOCKS[7], OWN_BLOCKS[12], WITH_ZERO_POINTS[3]),
    swizzled=(False, True),
    dtype=DTYPES,
    bias=BIASES,
)
@pytest.mark.usefixtures("small_strips")
def test_many_rows_and_many_strips(backend, scheme, swizzled, dtype, bias):
    weight = random_weight(scheme, (1100, 96), swizzled=swizzled and scheme != "fp8_tensor")
    check_weight(backend, weight, dtype, MANY_ROWS, bias)


@covering(
    {"cpu": 6, "cpu-haswell": 3, "cuda": 12, "model-sm_90": 1},
    scheme=("nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8", "int4_group", OWN_ELEMENTS[8]),
    dtype=DTYPES,
    rows=(1, 8, 16),
)
def test_one_hot_rows_give_each_value_of_the_weight(backend, scheme, dtype, rows):
    shape = (16, 256) if backend.name.startswith("model") else (48, 1152)
    check_each_column(backend, random_weight(scheme, shape), dtype, rows)


@covering(
    {"cpu": 4, "cpu-haswell": 2, "cpu-torch": 1, "cuda": 8},
    scheme=("nvfp4", "mxfp6_e2m3", "fp8_block", "int4_group"),
    dtype=DTYPES,
    rows=(1, 3, 9, MANY_ROWS),
)
def test_ragged_weights(backend, scheme, dtype, rows):
    widths = (1, 2, 3, 7, 15, 16, 17, 31, 33, 63, 65, 127, 129, 255, 257, 511, 513)
    heights = (1, 2, 3, 7, 15, 16, 17, 31, 33, 65, 129)
    for number, columns in enumerate(widths):
        shape = heights[number % len(heights)], columns
        check_weight(backend, random_weight(scheme, shape, seed=number), dtype, rows, dtype)


@covering(
    {"cpu": 6, "cpu-haswell": 1, "cpu-torch": 2, "cuda": 10, "model-sm_100a": 1},
    scheme=("nvfp4", "mxfp8", "fp8_group", OWN_BLOCKS[4], OWN_BLOCKS[7], WITH_ZERO_POINTS[1]),
    rows=(1, 5, 16, MANY_ROWS),
    dtype=DTYPES,
    shape=((256, 512), (141, 331), (400, 96)),
)
def test_swizzled_scales(backend, scheme, rows, dtype, shape):
    check_weight(backend, random_weight(scheme, shape, swizzled=True), dtype, rows)


@only("cpu", "cpu-torch", "cuda", "cuda-cupy")
@pytest.mark.parametrize("leading", [(), (1, 1, 1), (2, 4), (4, 1, 2), (3, 100)], ids=str)
def test_leading_axes(backend, leading):
    x = normal((*leading, 512), "float16")
    check_linear(backend, x, random_weight("nvfp4", (80, 512)), normal(80, "float16"))


@only("cpu", "cpu-torch", "cuda", "cuda-cupy")
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_tensor", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [((0,), (5, 64)), ((2, 0), (5, 64)), ((3,), (0, 64)), ((), (0, 64)), ((MANY_ROWS,), (0, 64)), ((0,), (0, 0))],
    ids=str,
)
def test_an_empty_result(backend, scheme, leading, shape):
    x = normal((*leading, shape[1]), "float16")
    assert check_linear(backend, x, random_weight(scheme, shape), normal(shape[0])).size == 0


@only("cpu", "cpu-torch", "cuda", "cuda-cupy")
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_channel"])
@pytest.mark.parametrize("rows", [1, MANY_ROWS])
def test_a_sum_of_no_terms_is_the_bias(backend, scheme, rows):
    x, weight, bias = normal((rows, 0), "float16"), random_weight(scheme, (5, 0)), normal(5)
    backend.check_into_dirty_out(np.zeros((rows, 5), np.float16), "linear", x, weight)
    backend.check_into_dirty_out(np.tile(oracle.cast(bias, "float16"), (rows, 1)), "linear", x, weight, bias)


@covering({"cpu": 3, "cpu-haswell": 1, "cuda": 6}, dtype=DTYPES, rows=(1, 8), scheme=("nvfp4", "mxfp8"))
def test_long_sums_of_one_sign_lose_nothing(backend, dtype, rows, scheme):
    """Where nothing cancels, the bound is a share of the result. A sum kept in 16 bits would stall far below it."""
    columns = 2**15
    weight = oracle.quantize(np.abs(normal((16, columns))) / 64, scheme)._replace(scheme=scheme)
    x = oracle.cast(np.abs(normal((rows, columns), seed=1)), dtype)
    check_linear(backend, x, weight, random_bias(backend, 16, dtype))


@only("cpu", "cuda")
@pytest.mark.parametrize(("scheme", "dtype"), [("nvfp4", "bfloat16"), ("fp8_block", "float16")])
def test_a_layer_of_many_tiles(backend, scheme, dtype):
    shape = (4104, 4096) if backend.name == "cuda" else (1032, 2048)
    weight, bias = random_weight(scheme, shape, largest=1), normal(shape[0], dtype)
    placed, values = backend.translate(weight), oracle.dequantize(weight)
    for rows in (1, 16, MANY_ROWS):
        x = normal((rows, shape[1]), dtype)
        # Few terms keep the bound tight.
        x[np.random.default_rng(rows).random(x.shape) > 1 / 64] = 0
        oracle.assert_close(backend.call("linear", x, placed, bias), oracle.linear(x, values, bias))
