"""The oracle of `linear`, on cases small enough to work out by hand, and that its comparison can fail."""

import numpy as np
import pytest

from tests import oracle
from tests.api.products import hot_columns
from tests.oracle.weights import assemble

# Its values are 1, -2, 3 and 0, 12, -12.
WEIGHT = assemble(oracle.Scheme("int4", (1, -1), "float32"), np.uint8([[1, 14, 3], [0, 3, 13]]), [[1], [4]])


def test_the_product_and_its_bound():
    exact, bound, _ = oracle.linear(np.float16([2, 1, -1]), WEIGHT, np.float32([1, -8]))
    assert exact.tolist() == [-2, 16]
    assert bound.tolist() == [8 * 2**-9 + 2**-14, 32 * 2**-9 + 2**-14]


def test_the_padding_of_a_weight_is_ones():
    assert WEIGHT.data.tolist() == [[0xE1, 0xF3], [0x30, 0xFD]]


def test_zero_points_are_subtracted_before_scaling():
    scheme = oracle.Scheme("int4", (1, 2), "float16", zero_point="float32")
    weight = assemble(scheme, np.uint8([[1, 15, 7]]), [[2, 3]], zero_points=np.array([[1, -2]]))
    assert oracle.dequantize(weight).tolist() == [[0, -4, 27]]


@pytest.mark.parametrize(
    ("x", "right", "wrong"),
    [
        ([2, 1, -1], [-3, 24.03], [[-3, 24.07], [-3.02, 24], [np.nan, 24], [-3, np.inf]]),
        ([np.inf, 1, 1], [np.inf, np.nan], [[np.inf, 0], [np.nan, np.nan], [-np.inf, np.nan], [65504, np.nan]]),
        ([0, -6000, 0], [12000, -np.inf], [[12000, -65504], [12000, np.inf], [12000, np.nan]]),
    ],
)
def test_a_wrong_result_is_found(x, right, wrong):
    expected = oracle.linear(np.float16(x), WEIGHT)
    oracle.assert_close(np.float16(right), expected)
    for result in wrong:
        with pytest.raises(AssertionError, match="1 of 2 results are wrong"):
            oracle.assert_close(np.float16(result), expected)
    with pytest.raises(AssertionError, match="got float32"):
        oracle.assert_close(np.float32(right), expected)


def test_a_sum_that_depends_on_its_order_is_refused():
    with pytest.raises(AssertionError, match="in some orders only"):
        oracle.linear(np.float32([0, 1e38, 1e38]), WEIGHT)


@pytest.mark.parametrize(("calls", "rows", "most"), [(34, 3, 1), (1, 300, 1), (4, 5, 5)])
def test_each_column_is_hot_once(calls, rows, most):
    is_hot = hot_columns(calls, rows, 100, "float16").reshape(-1, 100) != 0
    assert (is_hot.sum(axis=0) == 1).all() and is_hot.sum(axis=1).max() == most
