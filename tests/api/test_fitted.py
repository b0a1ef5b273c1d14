"""Schemes whose scales are fitted, beside the oracle."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._spec.serialization import read_scheme, scheme_from_record, scheme_record, spell_scheme
from tests import oracle
from tests.api.harness import HOST, STOCHASTIC, assert_same, covering, only
from tests.api.kernel_functions import arguments_for, evaluated, quantizing, rms_norm
from tests.api.layouts import LAYOUTS, lay_out
from tests.api.products import DTYPES, FEW_ROWS, MANY_ROWS, check_linear, check_weight
from tests.oracle.inputs import hard_blocks, normal
from tests.oracle.weights import random_weight

FITTED = tuple(oracle.FITTED)
RULES = (None, "best")
# Whole super blocks; whole blocks only; rows that end inside a block and a byte; and rows shorter than a block.
SHAPES = ((24, 1024), (2, 9, 384), (21, 331), (40, 5))
FEW = {"cpu-large": 4, "cpu-portable": 3, "cpu-nehalem": 2, "cpu-torch": 2, "cuda-large": 6, "cuda-cupy": 2}


def inputs(shape, scheme, dtype):
    """Ordinary blocks, hard ones, and ones that lie to one side of zero or are constant."""
    yield normal(shape, dtype, 0.02)
    yield hard_blocks(shape, scheme, dtype, moderate=True)
    yield hard_blocks(shape, scheme, dtype)
    rows = normal((*shape[:-1], 1), seed=2)
    yield oracle.cast(normal(shape, deviation=0.1) * (rows > 0) + 3 * normal(rows.shape, seed=3), dtype)


@covering(
    {"cpu": 30, "cpu-haswell": 8, "webgpu": 4, "cuda": 45, "model-sm_90": 4, **FEW},
    scheme=FITTED,
    rule=RULES,
    dtype=DTYPES,
    shape=SHAPES,
)
def test_quantize(backend, scheme, rule, dtype, shape):
    for x in inputs(shape, scheme, dtype):
        backend.check_into_dirty_out(oracle.quantize(x, scheme, rule=rule), "quantize", x, scheme, rule=rule)


@covering({"cpu": 15, "webgpu": 1, "cuda": 15, "model-sm_80": 1}, scheme=FITTED, dtype=DTYPES, shape=SHAPES)
def test_fake_quantize(backend, scheme, dtype, shape):
    for x in inputs(shape, scheme, dtype):
        backend.check("fake_quantize", x, scheme)


@covering(
    {"cpu": 30, "cpu-haswell": 8, "webgpu": 8, "cuda": 45, "model-sm_90": 4, **FEW},
    scheme=FITTED,
    dtype=DTYPES,
    shape=SHAPES,
    swizzled=(False, False, True),
)
def test_any_bytes_are_decoded(backend, scheme, dtype, shape, swizzled):
    q, random = random_weight(scheme, shape, swizzled=swizzled), np.random.default_rng(0)
    backend.check("dequantize", q, dtype=dtype)
    arrays = {name: array for name, array in q._asdict().items() if isinstance(array, np.ndarray)}
    noise = {name: np.frombuffer(random.bytes(array.nbytes), array.dtype) for name, array in arrays.items()}
    noisy = q._replace(**{name: noise[name].reshape(array.shape) for name, array in arrays.items()})
    backend.check("dequantize", noisy, dtype=dtype)


@covering(
    {"cpu": 15, "cuda": 20, "model-sm_90": 2},
    scheme=FITTED,
    layout=tuple(LAYOUTS),
    options=({"axis": -2}, {"swizzled": True}, {}),
    shape=((288, 512), (2, 37, 203)),
)
def test_views_and_options(backend, scheme, layout, options, shape):
    backend.check("quantize", lay_out(hard_blocks(shape, scheme, "float16", moderate=True), layout), scheme, **options)


@covering({"cpu": 4, "cuda": 6}, scheme=("uint4_group", "q4_1", "q8_0", "q3_k"), shape=SHAPES)
def test_stochastic_rounding(backend, scheme, shape):
    backend.check("quantize", normal(shape), scheme, rounding=STOCHASTIC)


@covering({"cpu": 3, "cuda": 6}, scheme=("q4_k", "nf4", "uint4_group"), shape=((8, 512), (2, 37, 203)))
def test_in_a_users_kernel(backend, scheme, shape):
    arguments = arguments_for(normal(shape, "float16"))
    expected = oracle.quantize(evaluated(rms_norm, *arguments), scheme)
    backend.check_into_dirty_out(expected, quantizing(rms_norm), *arguments, scheme=scheme)


@covering(
    {"cpu": 30, "cpu-haswell": 8, "cpu-nehalem": 2, "cpu-portable": 2, "cuda": 60, "model-sm_90": 6},
    scheme=FITTED,
    rows=(1, *FEW_ROWS),
    dtype=DTYPES,
    shape=((64, 1024), (144, 384), (37, 1120), (21, 331)),
    swizzled=(False, False, True),
)
def test_linear(backend, scheme, rows, dtype, shape, swizzled):
    check_weight(backend, random_weight(scheme, shape, swizzled=swizzled), dtype, rows, "float32")


@covering({"cpu": 3, "cpu-torch": 3, "cuda": 6}, scheme=("q4_k", "nf4", "uint4_affine"), dtype=DTYPES)
def test_linear_with_many_rows(backend, scheme, dtype):
    check_weight(backend, random_weight(scheme, (37, 600)), dtype, MANY_ROWS)


@covering({"cpu": 8, "cuda": 15, "model-sm_80": 2}, scheme=FITTED, rows=(1, 3))
def test_linear_with_extreme_weights(backend, scheme, rows):
    values = np.concatenate([hard_blocks((1, 32), scheme, "float32", seed=seed) for seed in range(48)])
    # With a small x, no order of summation overflows.
    check_linear(backend, normal((rows, 32), deviation=2.0**-8), oracle.quantize(values, scheme))


@pytest.mark.parametrize("scheme", FITTED)
@pytest.mark.parametrize("shape", [(0,), (0, 300), (3, 0)], ids=str)
def test_empty_arrays(scheme, shape):
    q = HOST.check("quantize", np.zeros(shape, np.float32), scheme)
    HOST.check("dequantize", q._replace(scheme=scheme))


@pytest.mark.parametrize("scheme", FITTED)
def test_it_survives_a_pickle_a_file_and_an_index(scheme, tmp_path):
    x = normal((2, 3, 300))
    expected, record = oracle.quantize(x, scheme), nc.get_scheme(scheme)
    q = HOST.translate(expected)
    nc.save_file({"weight": q}, tmp_path / "file.safetensors")
    for again in (pickle.loads(pickle.dumps(q)), nc.load_file(tmp_path / "file.safetensors")["weight"]):
        assert_same(HOST.fetch(again), expected)
    assert_same(HOST.fetch(q[1, 1:]), oracle.quantize(x[1, 1:], scheme))
    assert scheme_from_record(json.loads(json.dumps(scheme_record(record)))) == record
    assert read_scheme(spell_scheme(record)) == pickle.loads(pickle.dumps(record)) == record
    assert repr(q).startswith(f"<Quantized {scheme} ")


def test_a_fitted_scheme_differs_from_a_users_with_the_same_formats():
    assert nc.get_scheme("q4_0") != nc.Scheme("int4", (1, 32), "float16")


@given(
    st.sampled_from(("q4_0", "q4_1", "q4_k", "q6_k", "nf4", "uint4_group")), st.integers(0, 2**32), st.integers(-8, 8)
)
def test_values_stay_within_two_steps(scheme, seed, power):
    """By the definition of a step alone: this shares nothing with the search."""
    x = np.random.default_rng(seed).uniform(-1, 1, (3, 256)).astype(np.float32) * np.float32(2.0**power)
    step = 2 * 2.0**power / (2 ** oracle.FITTED[scheme].element.bits - 1)
    assert np.abs(nc.fake_quantize(x, scheme) - x).max() <= 2 * step


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k", "uint4_group"])
def test_the_largest_values_stay_finite_and_close(scheme):
    x = np.tile(np.float16([65504, -65504, 30000, 1]), 64)
    assert np.abs(nc.fake_quantize(x, scheme).astype(np.float32) - x).max() < 65504 / 6


@pytest.mark.parametrize(
    ("words", "scheme", "options"),
    [
        ("rule must be .*'fit', 'best'", "q4_0", {"rule": "amax"}),
        ("rounding must be 'nearest' or a Stochastic", "q4_k", {"rounding": "up"}),
        ("rounding must be 'nearest' for", "nf4", {"rounding": nc.Stochastic(1)}),
        ("tensor_scale is for two-level", "q4_k", {"tensor_scale": 1.0}),
    ],
)
def test_options_that_do_not_apply(words, scheme, options):
    with pytest.raises(ValueError, match=words):
        nc.quantize(np.ones(64), scheme, **options)


def test_a_table_is_no_format_of_its_own():
    with pytest.raises(TypeError, match="only inside its scheme"):
        nc.encode(np.ones(4), nc.get_scheme("nf4").element)


@only("webgpu")
def test_webgpu_binds_every_array_of_nested_offsets(backend):
    backend.check("quantize", normal((3, 600), "float16"), "q4_k", rounding=STOCHASTIC)
