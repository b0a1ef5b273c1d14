"""`linear` at the ends of each range, and with NaN and infinity in each of its arguments."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from tests import oracle
from tests.api.harness import Backend, covering
from tests.api.products import DTYPES, MANY_ROWS, check_linear
from tests.oracle.inputs import normal
from tests.oracle.weights import (
    OWN_ELEMENTS,
    WITH_ZERO_POINTS,
    random_codes,
    random_scales,
    random_weight,
    scaled_weight,
)

SHAPES = ((48, 384), (21, 331))
ROWS = (1, 4, 16, MANY_ROWS)
NOT_FINITE = (np.nan, np.inf, -np.inf)


class Case(NamedTuple):
    """The arguments that choose a kernel. Each situation below varies only the values, so they share that kernel."""

    scheme: oracle.Scheme
    dtype: str
    rows: int
    shape: tuple

    def choose(self, wide, float16):
        """The first, for the dtypes that have the range of float32."""
        return float16 if self.dtype == "float16" else wide

    def sparse(self, magnitude=1.0):
        """An `x` with six terms to a row, which keeps the bound tight. They are from `magnitude` to twice that."""
        random = np.random.default_rng(4)
        x = np.zeros((self.rows, self.shape[1]))
        for row in x:
            row[random.choice(len(row), 6, replace=False)] = random.uniform(1, 1.99, 6) * random.choice([-1, 1], 6)
        return oracle.cast(x * magnitude, self.dtype)

    def dense(self):
        return normal((self.rows, self.shape[1]), self.dtype)

    def weight(self, largest=4.0):
        return random_weight(self.scheme, self.shape, largest=largest)

    def scales(self, largest=4.0):
        return random_scales(self.scheme, self.shape, largest)

    def scaled_by(self, scales):
        return scaled_weight(self.scheme, random_codes(self.scheme.element, self.shape), scales)

    def check(self, backend, x, weight, bias=None):
        bias = np.zeros(self.shape[0], np.float32) if bias is None else bias
        return oracle.values(check_linear(backend, x, weight, bias))


def tiny_weights_and_huge_x(backend, case):
    case.check(backend, case.sparse(case.choose(2.0**100, 2.0**13)), case.weight(case.choose(2.0**-100, 2.0**-21)))


def huge_weights_and_tiny_x(backend, case):
    case.check(backend, case.sparse(case.choose(2.0**-100, 2.0**-13)), case.weight(case.choose(2.0**100, 2.0**24)))


def the_largest_x(backend, case):
    """Its products with unscaled codes would overflow."""
    case.check(backend, case.sparse(case.choose(2.0**127, 2.0**15)), case.weight(2.0**-8))


def subnormal_x(backend, case):
    case.check(backend, case.sparse(case.choose(2.0**-130, 2.0**-18)), case.weight(case.choose(2.0**60, 2.0**12)))


def the_least_scales(backend, case):
    case.check(backend, case.sparse(case.choose(2.0**110, 2.0**14)), case.weight(case.scheme.element.max * 2.0**-125))


def subnormal_weights(backend, case):
    case.check(backend, case.sparse(case.choose(2.0**110, 2.0**14)), case.weight(2.0**-127))


def the_largest_scales(backend, case):
    """`dequantize` saturates many of these products."""
    weight = case.scaled_by(case.scales(case.scheme.element.max * 2.0**129).clip(max=2.0**127))
    case.check(backend, case.sparse(case.choose(2.0**-100, 2.0**-14)), weight)


def scales_far_apart(backend, case):
    scales = case.scales()
    for least, most in ((-16, 0), case.choose((-90, 90), (-20, 12))):
        powers = np.random.default_rng(5).integers(least, most + 1, scales.shape)
        case.check(backend, case.sparse(), case.scaled_by(scales * 2.0**powers))


def zero_and_negative_scales(backend, case):
    scales = case.scales()
    # E8M0 has no sign, and stores zero as its least value.
    factors = (0, 1) if case.scheme.scale.kind == "e8m0" else (0, -1, 1)
    for shift in range(len(factors)):
        case.check(backend, case.sparse(), case.scaled_by(scales * np.resize(np.roll(factors, shift), scales.shape)))


def results_past_the_range(backend, case):
    """Each row of `x` has one term. Two that overflow float32 could cancel to NaN."""
    weight, x = case.weight(256), np.zeros((case.rows, case.shape[1]))
    largest_first = np.argsort(-np.abs(oracle.dequantize(weight)).max(axis=0))
    x[np.arange(case.rows), largest_first[: case.rows]] = case.choose(2.0**126, 2.0**14)
    result = case.check(backend, oracle.cast(x, case.dtype), weight)
    assert np.isinf(result).any()


def a_bias_that_brings_the_sum_back_into_range(backend, case):
    """In float16. The other dtypes have no room for such a sum, so theirs is only large."""
    x, weight = np.repeat(case.sparse(2.0**14)[:1], case.rows, axis=0), case.weight(32)
    bias = -oracle.linear(x[0], weight).exact.astype(np.float32)
    assert np.abs(bias).max() > 2**16
    assert np.isfinite(case.check(backend, x, weight, bias)).all()


def scales_that_are_not_finite(backend, case):
    specials = NOT_FINITE if case.scheme.scale.is_wide else (np.nan,)
    for special, place, x in itertools.product(specials, (0, -1), (case.dense(), case.sparse())):
        scales = case.scales()
        scales.flat[place] = special
        assert not np.isfinite(case.check(backend, x, case.scaled_by(scales))).all()


def x_that_is_not_finite(backend, case):
    """The first and last columns lie beside the neighbouring rows, which a tail must not take in."""
    for special, column in itertools.product(NOT_FINITE, (0, 77, -1)):
        x = case.dense()
        x[case.rows // 2, column] = special
        result = case.check(backend, x, case.weight())
        assert (~np.isfinite(result)).sum() == case.shape[0]


def infinities_of_both_signs_in_x(backend, case):
    x = case.dense()
    x[-1, [5, 300]] = np.inf, -np.inf
    result = case.check(backend, x, case.weight())
    assert np.isnan(result).any() and np.isinf(result).any()


def infinite_x_and_tiny_weights(backend, case):
    """A weight that was rounded to zero would give NaN."""
    x = case.dense()
    x[0, 40] = np.inf
    assert np.isinf(case.check(backend, x, case.weight(2.0**-60))).any()


def a_bias_that_is_not_finite(backend, case):
    bias = normal(case.shape[0])
    bias[[0, 9, -1]] = NOT_FINITE
    assert (~np.isfinite(case.check(backend, case.dense(), case.weight(), bias))).sum() == 3 * case.rows


SITUATIONS = (
    tiny_weights_and_huge_x,
    huge_weights_and_tiny_x,
    the_largest_x,
    subnormal_x,
    the_least_scales,
    subnormal_weights,
    the_largest_scales,
    scales_far_apart,
    zero_and_negative_scales,
    results_past_the_range,
    a_bias_that_brings_the_sum_back_into_range,
    scales_that_are_not_finite,
    x_that_is_not_finite,
    infinities_of_both_signs_in_x,
    infinite_x_and_tiny_weights,
    a_bias_that_is_not_finite,
)
# The scales of these reach across all of float32's range.
SCHEMES = ("nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8", "fp8_block", "int8_channel", "int4_group")


@pytest.mark.parametrize("situation", SITUATIONS, ids=lambda situation: situation.__name__)
@covering(
    {"cpu": 15, "cpu-haswell": 4, "cpu-torch": 4, "cuda": 36, "cuda-portable": 3, "cuda-cupy": 2, "model-sm_90": 3},
    scheme=(*SCHEMES, OWN_ELEMENTS[14], WITH_ZERO_POINTS[1]),
    dtype=DTYPES,
    rows=ROWS,
    shape=SHAPES,
)
def test_extreme_values(backend, scheme, dtype, rows, shape, situation):
    situation(backend, Case(oracle.get_scheme(scheme), dtype, rows, shape))


@covering({"cpu": 3, "cpu-haswell": 1, "cuda": 6}, dtype=DTYPES, rows=ROWS)
def test_any_tensor_scale(backend, dtype, rows):
    case = Case(oracle.get_scheme("nvfp4"), dtype, rows, SHAPES[0])
    limit = case.choose(2.0**120, 2.0**14)
    for tensor_scale in (0.0, -0.01, 2.0**-135, 2.0**-60, 2.0**60, 2.0**118, 2.0**125, *NOT_FINITE):
        weight = case.weight()._replace(tensor_scale=np.array(tensor_scale, np.float32))
        inverse = 1 / abs(tensor_scale) / 2**12 if 0 < abs(tensor_scale) < np.inf else 1
        case.check(backend, case.sparse(np.clip(inverse, 1 / limit, limit)), weight)


@covering(
    {"cpu": 8, "cpu-haswell": 3, "cpu-portable": 1, "cuda": 16, "cuda-portable": 2, "model-sm_90": 1},
    scheme=("mxfp8", "mxfp8_e5m2", "fp8_channel", *(OWN_ELEMENTS[index] for index in (2, 4, 11, 12, 13))),
    dtype=DTYPES,
    rows=ROWS,
    shape=SHAPES,
)
def test_codes_that_are_not_finite(backend, scheme, dtype, rows, shape):
    case = Case(oracle.get_scheme(scheme), dtype, rows, shape)
    codes, specials = random_codes(case.scheme.element, shape), np.flatnonzero(~np.isfinite(case.scheme.element.table))
    # Every other row has one, so that a code which leaks into a neighbour shows.
    spoiled = range(1, shape[0], 2)
    for row, code, column in zip(spoiled, itertools.cycle(specials), itertools.cycle((0, -1, 33, 130, 255))):
        codes[row, column] = code
    weight = scaled_weight(case.scheme, codes, case.scales())
    for x in (case.dense(), case.sparse()):
        assert (~np.isfinite(case.check(backend, x, weight))).sum() == rows * len(spoiled)


@pytest.mark.parametrize("situation", SITUATIONS, ids=lambda situation: situation.__name__)
@covering({"cpu-torch": 2}, scheme=("mxint8", "fp8_block"), shape=SHAPES)
def test_extreme_values_where_torch_multiplies_in_bfloat16(backend, scheme, shape, situation, monkeypatch):
    """It is made to, even on a processor that has no instructions for that."""
    monkeypatch.setattr("narrowcast._arrays.torch.HostLibrary.multiplies_quickly", lambda *_: True)
    with Backend("fresh plans", 0, environment={"NARROWCAST_NATIVE": "1"}).selected():
        situation(backend, Case(oracle.get_scheme(scheme), "bfloat16", 40, shape))
