"""The weighted search, beside the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from tests import oracle
from tests.api.harness import HOST, assert_same, covering, only
from tests.api.layouts import lay_out
from tests.oracle import Scheme
from tests.oracle.inputs import hard_blocks, normal

SCHEMES = (
    *("nvfp4", "mxfp4", "mxfp8", "int4_group", "int8_channel", "fp8_block", "fp8_tensor"),
    *("uint4_group", "uint4_affine", "nf4", "q4_0", "q4_k", "q6_k"),
    Scheme("e5m2", (1, 24), "float16"),
    Scheme("int4", (1, 512), "bfloat16"),
    Scheme("int4", (8, 16), "float16"),
)
SHAPES = ((24, 1024), (2, 9, 384), (21, 331), (40, 5), (700,))
COUNTS = {"cpu": 24, "cpu-haswell": 4, "cpu-torch": 1, "webgpu": 4, "model-sm_90": 4, "cuda": 48, "cuda-large": 8}


def importances(columns):
    """Ordinary ones, ones with zeros, and ones whose products with an error would overflow or vanish."""
    random = np.random.default_rng(columns)
    usual = random.lognormal(0, 2, columns).astype(np.float32)
    yield usual
    yield usual * (random.random(columns) < 0.1)
    yield np.ldexp(usual / usual.max(), np.arange(columns, dtype=np.int32) // 128 % 2 * 260 - 133)


@covering(
    {**COUNTS, "cuda-cupy": 2},
    scheme=SCHEMES,
    shape=SHAPES,
    dtype=("float32", "bfloat16", "float16"),
    layout=("dense", "dense", "transposed"),
)
def test_quantize(backend, scheme, shape, dtype, layout):
    for x in (normal(shape, dtype, 0.02), hard_blocks(shape, scheme, dtype)):
        for importance in importances(shape[-1]):
            backend.check("quantize", lay_out(x, layout) if x.ndim > 1 else x, scheme, importance=importance)


@covering({"cpu": 4, "webgpu": 1, "cuda": 8}, scheme=SCHEMES, axis=(-1, -2))
def test_fake_quantize_along_either_axis(backend, scheme, axis):
    x = normal((96, 160), "float32", 0.02)
    backend.check("fake_quantize", x, scheme, axis=axis, importance=next(importances(x.shape[axis])))


@pytest.mark.parametrize("scheme", ["nvfp4", "q4_k"])
def test_equal_importance_is_the_best_rule(scheme):
    x = normal((24, 1024), "float32", 0.02)
    weighted = HOST.call("quantize", x, scheme, importance=np.full(1024, 8, np.float32))
    assert_same(weighted, oracle.quantize(x, scheme, rule="best"))


@settings(max_examples=25)
@given(scheme=st.sampled_from(["nvfp4", "int8_channel"]), seed=st.integers(0, 2**32))
def test_no_row_has_more_weighted_error_than_under_the_best_rule(scheme, seed):
    random = np.random.default_rng(seed)
    x, importance = random.standard_t(4, (24, 1024)).astype(np.float32), random.lognormal(0, 2, 1024).astype(np.float32)
    weighted, plain = (
        np.square(nc.fake_quantize(x, scheme, rule="best", importance=each) - x.astype(np.float64)) @ importance
        for each in (importance, None)
    )
    assert (weighted <= plain * (1 + 1e-5)).all() and weighted.sum() < plain.sum()


def test_in_a_kernel():
    x, gains = normal((24, 96), "float32"), np.linspace(0.1, 4, 96, dtype=np.float32)
    kernel = nc.kernel(lambda x, gains: nc.quantize(x * gains, "nvfp4", importance=gains * gains))
    assert_same(HOST.call(kernel, x, gains), oracle.quantize(x * gains, "nvfp4", importance=gains * gains))
    with pytest.raises(ValueError, match="vectors as long as the last axis"):
        kernel(x, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"importance": np.ones(31, np.float32)}, "each of the 32 columns, and it has 31"),
        ({"importance": np.ones(32, np.float32), "axis": 0}, "each of the 4 columns"),
        ({"importance": np.ones((4, 32), np.float32)}, "must be a vector"),
        ({"importance": np.ones(32)}, "must be float32, not float64"),
        ({"importance": 1.0}, "must be a float32 array"),
        ({"importance": np.float32([1] * 31 + [-1])}, "column 31 is -1"),
        ({"importance": np.float32([np.nan] * 32)}, "column 0 is nan"),
        ({"importance": np.ones(32, np.float32), "rule": "floor"}, "where importance is given"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nc.quantize(np.ones((4, 32), np.float32), "mxfp4", **options)


def test_a_strided_importance_and_an_empty_array():
    x, importance = normal((24, 1024), "float32", 0.02), next(importances(2048))[::2]
    assert_same(
        HOST.fetch(nc.quantize(x, "nvfp4", importance=importance)), oracle.quantize(x, "nvfp4", importance=importance)
    )
    assert nc.quantize(x[:0], "nvfp4", importance=importance).shape == (0, 1024)


@only("cuda")
@pytest.mark.parametrize("scheme", ["int4_group", "q4_1"])
def test_a_gpu_gives_a_nan_scale_for_a_bad_importance(backend, scheme):
    x, importance = normal((4, 512), "float32"), np.ones(512, np.float32)
    importance[[0, 128, 256, 384]] = -1, np.nan, np.inf, -0.0
    values = backend.call("fake_quantize", x, scheme, importance=importance)
    assert np.isnan(values[:, [0, 128, 256]]).all() and np.isfinite(values[:, 384:]).all()


def test_torch_compiles_it():
    torch = pytest.importorskip("torch")
    x, importance = normal((24, 1024), "float32", 0.02), next(importances(1024))
    compiled = torch.compile(
        lambda x, each: nc.fake_quantize(x, "nvfp4", importance=each), fullgraph=True, backend="aot_eager"
    )
    values = compiled(torch.from_numpy(x), torch.from_numpy(importance))
    oracle.assert_same(values.numpy(), oracle.fake_quantize(x, "nvfp4", importance=importance))
