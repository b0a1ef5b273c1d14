"""`linear` on schemes and shapes that nobody chose."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tests.api.harness import only
from tests.api.products import DTYPES, MANY_ROWS, check_linear, check_weight
from tests.oracle.inputs import normal
from tests.oracle.weights import random_weight

WEIGHT = random_weight("nvfp4", (80, 512))
seeds = st.integers(0, 2**32 - 1)


@st.composite
def elements(draw):
    """Their ranges are such that every scale format can keep the sums within float32's."""
    if draw(st.booleans()):
        return oracle.int_format(draw(st.integers(2, 8)), fraction_bits=draw(st.integers(-4, 8)))
    exponent_bits = draw(st.integers(1, 6))
    mantissa_bits = draw(st.integers(1, 7 - exponent_bits))
    specials = draw(st.sampled_from(["ieee", "nan", "fnuz", "finite"]))
    bias = 2**exponent_bits - draw(st.integers(-4, 12))
    return oracle.float_format(exponent_bits, mantissa_bits, specials, bias)


@st.composite
def weights(draw):
    element = draw(elements())
    unit = 8 // math.gcd(8, element.bits)
    columns = st.sampled_from([16, 32, 64, 128, -1]) | st.integers(1, 20).map(lambda units: units * unit)
    block = draw(st.tuples(st.sampled_from([1, 1, 1, 2, 5, 16, -1]), columns) | st.none())
    scale = draw(st.sampled_from(["e8m0", "e4m3", "float16", "bfloat16", "float32"]))
    scheme = oracle.Scheme(element, block, scale, two_level=scale == "e4m3" and draw(st.booleans()))
    shape = draw(st.integers(1, 70)), draw(st.sampled_from([128, 512]) | st.integers(1, 700))
    return random_weight(scheme, shape, swizzled=block is not None and draw(st.booleans()), seed=draw(seeds))


@only("cpu", "cuda")
@settings(max_examples=25)
@given(weights(), st.sampled_from(DTYPES), st.integers(1, 20) | st.integers(1, 140), st.sampled_from([None, *DTYPES]))
def test_any_weight_matches_the_oracle(backend, weight, dtype, rows, bias_dtype):
    check_weight(backend, weight, dtype, rows, bias_dtype)


@only("cpu", "cuda")
@settings(max_examples=15)
@given(st.integers(1, 200), st.integers(1, 1500), st.sampled_from([1, 8, MANY_ROWS]))
def test_any_shape_matches_the_oracle(backend, outputs, columns, rows):
    check_weight(backend, random_weight("nvfp4", (outputs, columns)), "float16", rows, "float16")


@only("cpu", "cuda")
@settings(max_examples=15)
@given(seeds, st.integers(0, 7))
def test_a_row_does_not_depend_on_the_others(backend, seed, row):
    x, others = normal((8, 512), "float16", seed=seed), normal((8, 512), "float16", deviation=100, seed=seed + 1)
    others[row] = x[row]
    oracle.assert_same(check_linear(backend, others, WEIGHT)[row], check_linear(backend, x, WEIGHT)[row])
