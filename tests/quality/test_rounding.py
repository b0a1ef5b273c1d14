"""The kernel of error-compensated rounding, beside GPTQ as its paper states it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._quality import rounding
from tests import oracle
from tests.api.harness import BACKENDS, covering, only, record
from tests.oracle.blocks import _terms

SCHEMES = (*oracle.SCHEMES, *oracle.FITTED, oracle.Scheme("int4", (1, 24), "bfloat16"))


def problem(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(4 * columns, 24)) @ random.normal(size=(24, columns)) / 3
    inputs = (inputs + random.normal(size=inputs.shape)) * random.lognormal(0, 0.7, columns)
    return (0.02 * random.standard_t(5, (rows, columns))).astype(np.float32), inputs.T @ inputs / len(inputs)


def nearest_finder(q):
    """A function that gives a column's nearest values, by trying every code under the scales of `q`."""
    element = oracle.get_scheme(q.scheme).element
    table = element.table[np.isfinite(element.table) & (element.table >= -127 if element.is_integer else True)]
    scale, offset, zero_point = (np.broadcast_to(term, q.shape).astype(np.float64) for term in _terms(q))

    def nearest(column, wanted):
        choices = (table - zero_point[:, column, None]) * scale[:, column, None] + offset[:, column, None]
        return choices[np.arange(len(wanted)), np.abs(choices - wanted[:, None]).argmin(1)]

    return nearest


def gptq(weight, moments, nearest):
    """With the inverse of H, in float64; and then a sweep of coordinate descent."""
    order = np.argsort(-moments.diagonal(), kind="stable")
    upper = np.linalg.cholesky(np.linalg.inv(moments[np.ix_(order, order)])).T
    work, result = weight[:, order].astype(np.float64), np.empty(weight.shape)
    for place, column in enumerate(order):
        result[:, column] = nearest(column, work[:, place])
        work[:, place:] -= np.outer((work[:, place] - result[:, column]) / upper[place, place], upper[place, place:])
    for column in order:
        step = (weight - result) @ moments[column] / moments[column, column]
        result[:, column] = nearest(column, result[:, column] + step)
    return result, upper.diagonal()[np.argsort(order)] ** -2


def rounded(weight, moments, scheme, device="cpu", dtype=torch.float32):
    factors = rounding.factored(torch.tensor(moments, dtype=torch.float32, device=device))
    return rounding.rounded(
        torch.tensor(weight, device=device), nc.get_scheme(record(scheme)), factors, dtype, None
    ), factors


def loss(weight, values, moments):
    return np.einsum("rc,cd,rd->r", weight - values, moments, weight - values, optimize=True)


@covering(
    {"cpu": len(SCHEMES), "cpu-haswell": 3, "model-sm_90": 3, "cuda": len(SCHEMES)},
    scheme=SCHEMES,
    shape=((64, 256), (133, 328)),
)
def test_it_is_gptq(backend, scheme, shape):
    weight, moments = problem(*shape)
    carrier = backend if backend.name == "cuda" else BACKENDS["cpu-torch"]
    q, factors = rounded(weight, moments, scheme, carrier.device)
    q, importance = carrier.fetch(q)._replace(scheme=scheme), factors.importance.cpu().numpy()
    expected, expected_importance = gptq(weight, moments, nearest_finder(q))
    np.testing.assert_allclose(importance, expected_importance, rtol=2e-3)
    searched = oracle.quantize(weight, scheme, importance=importance)
    oracle.assert_same(q.scales, searched.scales)
    # One value within float32's error of a midpoint sends the rest of its row another way.
    values = oracle.dequantize(q)
    assert np.isclose(values, expected, rtol=1e-5, atol=1e-7).all(axis=1).mean() > 0.85
    assert loss(weight, values, moments).sum() == pytest.approx(loss(weight, expected, moments).sum(), rel=0.02)
    assert loss(weight, values, moments).sum() < 0.7 * loss(weight, oracle.dequantize(searched), moments).sum()


@only("cpu-torch", "cuda")
def test_bfloat16_between_panels_loses_nothing(backend):
    weight, moments = problem(133, 328)
    results = (rounded(weight, moments, "nvfp4", backend.device, dtype)[0] for dtype in (torch.float32, torch.bfloat16))
    exact, quick = (loss(weight, backend.get(nc.dequantize(q)), moments).sum() for q in results)
    assert quick == pytest.approx(exact, rel=0.02)


@settings(max_examples=20)
@given(rows=st.integers(1, 70), columns=st.integers(1, 150), seed=st.integers(0, 2**32))
def test_uncorrelated_columns_are_rounded_to_nearest(rows, columns, seed):
    weight, moments = problem(rows, columns, seed)
    q, factors = rounded(weight, np.diag(moments.diagonal()), "q4_1")
    expected = oracle.quantize(weight, "q4_1", importance=factors.importance.numpy())
    oracle.assert_same(q.data.numpy(), expected.data)


def test_a_matrix_that_is_not_positive_definite_has_no_factors():
    assert rounding.factored(torch.tensor([[1.0, 2.0], [2.0, 1.0]])) is None
