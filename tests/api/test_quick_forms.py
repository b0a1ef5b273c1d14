"""Inputs at the edges of the codecs' quicker forms: where one hands over to another, or might round twice."""

import itertools

import numpy as np

import narrowcast as nc
from tests import oracle
from tests.api.harness import matrix, only
from tests.oracle.inputs import every_code

# Haswell stands for the processors that are slow over subnormals.
EACH_FORM = ("cpu", "cpu-large", "cpu-haswell", "cuda", "cuda-large", "model-sm_90")
BFLOAT16 = oracle.get_format("bfloat16").dtype
MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])


@only(*EACH_FORM)
def test_nvfp4_quotients_within_an_ulp_of_a_midpoint(backend):
    """The float32 quotient decides, so a value just past a midpoint may still count as a tie."""
    for value, midpoint in itertools.product([1, 129 / 128, 137 / 128, 3 / 2, 211 / 128, 255 / 128], MIDPOINTS[:4]):
        for ulps in range(-2, 3):
            tensor_scale = (np.float32(value / midpoint).view(np.int32) + np.int32(ulps)).view(np.float32)
            # With its largest value at 6, the block's own scale is 1.
            block = np.array([6, 0, *MIDPOINTS, *-MIDPOINTS]) * tensor_scale
            backend.check("quantize", np.tile(block, 32).astype(BFLOAT16), "nvfp4", tensor_scale=float(tensor_scale))


def _blocks_of_every_size(dtype):
    """Rows that are tiny, ordinary or huge, or change between them, with some values far under their neighbours."""
    random = np.random.default_rng(0)
    rows = np.repeat([-149, -133, -128, -124, -112, -95, -60, -50, 0, 48, 52, 92, 124], 2)[:, None, None]
    exponents = np.where(random.random((len(rows), 4, 1)) < 0.2, random.integers(-149, 124, (len(rows), 4, 1)), rows)
    drops = np.where(random.random((len(rows), 4, 128)) < 0.2, random.integers(0, 160, (len(rows), 4, 128)), 0)
    values = np.ldexp(random.standard_normal(drops.shape), exponents - drops)
    return oracle.cast(values.reshape(len(rows), -1), dtype)


@matrix(
    on=EACH_FORM,
    thin=3,
    cover=("scheme",),
    scheme=("nvfp4", "mxfp8", "fp8_group", "int4_group"),
    source=("bfloat16", "float32"),
    options=({}, {"rule": "best"}, {"rounding": oracle.Stochastic(5, 2**16 - 700)}),
)
def test_tiny_and_huge_blocks_side_by_side(backend, scheme, source, options):
    x = _blocks_of_every_size(source)
    for given in [{"tensor_scale": 2.0**power} for power in (-117, -45, 0, 117)] if scheme == "nvfp4" else [{}]:
        backend.check("quantize", x, scheme, **options, **given)


@matrix(on=EACH_FORM, thin=20, dtype=("float32", "bfloat16"))
def test_subnormal_products_round_once(backend, dtype):
    random = np.random.default_rng(0)
    scales = np.ldexp(random.uniform(1, 2, (256, 2)), random.integers(-149, -112, (256, 2)))
    scales = (scales * random.choice([-1, 1], scales.shape)).astype(np.float32)
    scales[::16, 1] = [0, 1, 2.0**40, 2.0**60, 3e38, np.inf, np.nan, -0.0] * 2
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    backend.check("dequantize", oracle.Quantized(codes, scales, "fp8_group", codes.shape, None), dtype=dtype)


@matrix(on=EACH_FORM, thin=5, format=("e4m3", "e5m2fnuz", "e2m1", "int4"))
def test_every_bfloat16_rounds_stochastically(backend, format):
    """The offsets put a carry out of the index's low 16 bits, and then out of its low 32, in the middle of a step."""
    for offset in (2**16 - 16390, 2**32 - 16391):
        backend.check("encode", every_code("bf16"), format, rounding=oracle.Stochastic(9, offset))


@only(*EACH_FORM)
def test_zeros_over_a_divisor_that_underflows_to_zero(backend):
    scheme = nc.Scheme(nc.FloatFormat(2, 4, specials="ieee", bias=114), (1, 16), "e4m3", two_level=True)
    q = backend.call("quantize", np.zeros((1, 16), np.float32), scheme, tensor_scale=1e-18)
    assert q.scales.view(np.uint8).tolist() == [[0x7E]]
