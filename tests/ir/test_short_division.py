"""`divide_short_values` beside the machine's own division, for every pair of significands."""

import numpy as np

from narrowcast._codecs.division import divide_short_values
from narrowcast._ir.control import loop
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import constant, select
from tests.api.harness import only
from tests.ir.running import run

ONE = 0x3F800000


def place_among_bfloat16(quotients):
    """Even at a bfloat16, and odd between two."""
    return (quotients.raw >> 16) * 2 + (quotients.raw & 0xFFFF).minimum(1)


def mistakes(backend, divide):
    """For each divisor from 1 to 2, the number of bfloat16 dividends from 1 to 2 that come out in the wrong place."""
    # The model is slow, but its reciprocal is as rough as is allowed.
    stride = 1021 if backend.name.startswith("model") else 1
    divisors = np.arange(ONE + 2**23 - 1, ONE - 1, -stride, dtype=np.uint32)

    def count(step, divisors, result):
        floats = step.load(divisors).bitcast(F32)

        def try_dividend(turn, total):
            dividends = ((turn << 16) + ONE).bitcast(F32).spread_over(floats)
            is_right = place_among_bfloat16(divide(dividends, floats)).equals(place_among_bfloat16(dividends / floats))
            return [select(is_right, total, total + 1)]

        return [step.store(result, *loop(constant(128, U32), [floats.raw.like(0)], try_dividend))]

    return run(backend, count, divisors=divisors, result=np.ones_like(divisors))["result"]


@only("cpu-haswell", "cuda", "model-sm_90")
def test_every_quotient_is_in_its_place(backend):
    assert not mistakes(backend, divide_short_values).any()


@only("cpu-haswell", "cuda")
def test_a_plain_reciprocal_would_be_caught(backend):
    assert mistakes(backend, lambda dividends, divisors: dividends * divisors.rough_reciprocal()).any()
