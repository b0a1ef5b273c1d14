"""The oracle itself, against rational arithmetic and against other libraries."""

import bisect
import math
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from tests import oracle
from tests.oracle import inputs, kernels

FLOATS = [name for name in oracle.FORMATS if name.startswith(("float", "bfloat")) and name != "float8_e8m0fnu"]


def test_it_does_not_import_the_library():
    script = "import sys, tests.oracle.inputs; sys.exit('narrowcast' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def by_fractions(x, format, points, rounding, random):
    """One finite value, saturated, by a search among the format's magnitudes."""
    magnitude = abs(Fraction(x))
    if format.kind == "e8m0" and x < format.min:
        return format.min
    below = bisect.bisect_right(points, magnitude) - 1
    if below < len(points) - 1:
        part = (magnitude - points[below]) / (points[below + 1] - points[below])
        below += {
            "nearest": part > Fraction(1, 2) or (part == Fraction(1, 2) and (below % 2 == 1 or format.kind == "e8m0")),
            "nearest_away": part >= Fraction(1, 2),
            "zero": False,
            "up": part > 0 and x > 0,
            "down": part > 0 and x < 0,
            "stochastic": math.floor(part * 2**16) + random >= 2**16,
        }[str(rounding)]
    return min(max(math.copysign(points[below], x), format.min), format.max)


@pytest.mark.parametrize("format", [*oracle.NARROW, *inputs.USER_FORMATS], ids=str)
def test_rounding_equals_rational_arithmetic(format):
    format = oracle.get_format(format)
    magnitudes = inputs.grid(format)
    points = [Fraction(point) for point in magnitudes]
    x = inputs.hard_values("float64", format)
    near = x[(np.abs(x) > magnitudes[1] / 4) & (np.abs(x) < magnitudes[-1])]
    x = np.concatenate([near[:250], x[np.isfinite(x)][:30], [5e-324, -5e-324, 1e308]])
    stochastic = oracle.Stochastic(5, 9)
    randoms = oracle.random_bits(stochastic, x.size).tolist()
    for rounding in (*oracle.ROUNDINGS, stochastic):
        expected = [by_fractions(value, format, points, rounding, r) for value, r in zip(x, randoms, strict=True)]
        assert format.table[oracle.encode(x, format, rounding=rounding)].tolist() == expected


@pytest.mark.parametrize("name", oracle.NARROW)
def test_tables_equal_ml_dtypes(name):
    format = oracle.FORMATS[name]
    oracle.assert_same(format.table, np.arange(2**format.bits, dtype=np.uint8).view(format.dtype).astype(np.float64))


@pytest.mark.parametrize("name", FLOATS[:-1])
def test_nearest_equals_ml_dtypes_and_numpy(name):
    format = oracle.FORMATS[name]
    # ml_dtypes is given float32, from which it rounds once.
    x = inputs.hard_values("float64" if name in ("float16", "float32") else "float32", name)
    x = x[~np.isnan(x)]
    with np.errstate(all="ignore"):
        expected = x.astype(format.dtype).astype(np.float64)
    oracle.assert_same(oracle.values(oracle.cast(x, name, overflow="nonfinite" if format.has_nan else None)), expected)


@pytest.mark.parametrize("name", FLOATS[:-1])
def test_every_mode_equals_gfloat(name):
    gfloat = pytest.importorskip("gfloat")
    format = oracle.FORMATS[name]
    info = gfloat.FormatInfo(
        name,
        format.bits,
        format.mantissa_bits + 1,
        bias=format.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if format.kind == "ieee" else gfloat.Domain.Finite,
        has_nz=format.kind != "fnuz",
        num_high_nans={"ieee": 2**format.mantissa_bits - 1, "nan": 1}.get(format.kind, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )
    x = inputs.hard_values("float64", name)[:40000]
    x = x[(np.abs(x) < 1e200) & (np.abs(x) > 1e-200)]
    modes = ("TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative")
    for rounding, mode in zip(oracle.ROUNDINGS, modes, strict=True):
        for overflow in ("saturate", "nonfinite")[: 1 + format.has_nan]:
            expected = gfloat.round_ndarray(info, x, gfloat.RoundMode[mode], sat=overflow == "saturate")
            oracle.assert_same(oracle.values(oracle.cast(x, name, rounding=rounding, overflow=overflow)), expected, x)


def test_the_hash_equals_plain_integers_across_both_carries():
    def mix(v):
        v ^= v >> 16
        v = v * 0x21F0AAAD % 2**32
        v ^= v >> 15
        v = v * 0x735A2D97 % 2**32
        return v ^ v >> 15

    for seed, offset in [(0, 0), (-3, 2**32 - 4), (2**63 + 12345, 2**64 - 4)]:
        first = mix(seed % 2**32 ^ 0x9E3779B9)
        second = mix((seed >> 32) % 2**32 ^ first)
        indices = [(offset + index) % 2**64 for index in range(8)]
        expected = [mix((mix(index % 2**32 ^ first) + (index >> 32) + second) % 2**32) >> 16 for index in indices]
        assert oracle.random_bits(oracle.Stochastic(seed, offset), 8).tolist() == expected


@pytest.mark.parametrize("bits", range(1, 9))
def test_streams_equal_long_integers(bits):
    codes = inputs.random_bytes(21) % np.uint16(2**bits)
    length = -(-21 * bits // 8)
    lowest_first = sum(int(code) << index * bits for index, code in enumerate(codes))
    highest_first = sum(int(code) << 8 * length - (index + 1) * bits for index, code in enumerate(codes))
    for packing, stream in ("lsb", lowest_first.to_bytes(length, "little")), ("msb", highest_first.to_bytes(length)):
        packed = oracle.pack(codes.astype(np.uint8), bits, packing)
        assert packed.tobytes() == stream
        assert oracle.unpack(packed, bits, packing, count=21).tolist() == codes.tolist()


def test_interleaved_order():
    word = oracle.pack(np.arange(8, dtype=np.uint8), 4, "interleaved").view("<u4")
    assert word.tolist() == [0x75316420]
    assert oracle.unpack(word, 4, "interleaved").tolist() == list(range(8))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4", "mxint8"])
def test_mx_equals_gfloat(name):
    gfloat = pytest.importorskip("gfloat")
    formats = pytest.importorskip("gfloat.formats")
    info = getattr(formats, "format_info_" + {"mxfp8": "mxfp8_e4m3", "mxfp4": "mxfp4_e2m1"}.get(name, name))
    x = inputs.normal((8, 32), deviation=30)
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(np.float64)]
    assert oracle.dequantize(oracle.quantize(x, name)).tolist() == np.array(expected).tolist()


def test_tiles_equal_a_loop_over_slices():
    x = inputs.normal((2, 7, 11))
    q = oracle.quantize(x, oracle.Scheme("int8", (3, 4), "float32"))
    assert q.scales.shape == (2, 3, 3)
    for batch, row, column in np.ndindex(2, 3, 3):
        tile = np.s_[batch, 3 * row : 3 * row + 3, 4 * column : 4 * column + 4]
        scale = np.abs(x[tile]).max() / np.float32(127)
        assert q.scales[batch, row, column] == scale
        assert (q.data[tile].view(np.int8) == np.rint(x[tile] / scale)).all()
        assert (oracle.dequantize(q)[tile] == np.rint(x[tile] / scale) * scale).all()


def test_the_comparison_sees_signs_of_zero_and_narrow_nan_codes():
    oracle.assert_same(np.float32([np.nan]), -np.float32([np.nan]))
    nans = np.uint8([0x7F, 0xFF]).view(oracle.get_format("e4m3").dtype)
    for a, b in [(np.float32([0.0]), np.float32([-0.0])), (nans[:1], nans[1:]), (np.zeros(1), np.full(1, np.nan))]:
        with pytest.raises(AssertionError, match="differ"):
            oracle.assert_same(a, b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_is_within_2_ulp(dtype):
    x, limits = inputs.exp_arguments(dtype), np.finfo(dtype)
    results = kernels.exp(x)
    assert (np.isnan(results) == np.isnan(x)).all() and not np.signbit(results[~np.isnan(x)]).any()
    assert (results[x == 0] == 1).all() and (results[x > 1000] == np.inf).all() and (results[x < -1000] == 0).all()
    is_moderate = np.abs(x) <= 1000
    for argument, result in zip(x[is_moderate].tolist(), results[is_moderate].tolist(), strict=True):
        exact = Decimal(argument).exp()
        if exact > Decimal(float(limits.max)):
            assert result == math.inf
            continue
        exponent = math.frexp(max(float(exact), float(limits.tiny)))[1] - 1
        assert abs(Decimal(result) - exact) <= 2 * Decimal(2) ** (exponent - limits.nmant), argument


def test_a_row_sum_is_that_of_a_row_padded_with_negative_zeros():
    def by_halves(row):
        return row[0] if len(row) == 1 else by_halves(row[: len(row) // 2]) + by_halves(row[len(row) // 2 :])

    for length in range(1, 65):
        for row in (inputs.normal(length, seed=length), np.full(length, -0.0, np.float32)):
            padded = np.pad(row, (0, 64 - length), constant_values=-0.0)
            oracle.assert_same(kernels.row_sum(row), np.float32([by_halves(padded)]))
