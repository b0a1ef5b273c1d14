"""`axis`, `swizzled` and `out`, of `quantize` and `fake_quantize`."""

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import LIBRARIES, STOCHASTIC, assert_same, expect, matrix, only
from tests.api.test_blocks import RULES, takes
from tests.oracle import SCHEMES, WIDE, Scheme
from tests.oracle.inputs import hard_blocks, normal

ODD_SCHEMES = (
    Scheme("e4m3", (32, 1), "e8m0"),
    Scheme("e2m3", (1, 24), "e8m0"),
    Scheme("e2m1", (16, 16), "e4m3", two_level=True),
    Scheme("e4m3", (128, 128), "e8m0"),
    Scheme("int4", (3, 20), "float16"),
    Scheme("int8", (-1, 1), "float32"),
    Scheme("e3m2", None, "e8m0"),
)
EVERY_SCHEME = (*SCHEMES, *ODD_SCHEMES)
WITH_MANY_SCALES = [scheme for scheme in EVERY_SCHEME if oracle.get_scheme(scheme).block]
SHAPES = {"regular": (256, 512), "ragged": (2, 131, 203)}


def blocks_down_columns(shape, scheme, dtype, **options):
    """Hard blocks for `axis=-2`."""
    *batch, rows, columns = shape
    return hard_blocks((*batch, columns, rows), scheme, dtype, **options).swapaxes(-1, -2).copy()


def check(backend, call, *arguments, **options):
    backend.check_into_dirty_out(expect(call, *arguments, **options), call, *arguments, **options)


@matrix(scheme=EVERY_SCHEME, rule=RULES, shape=SHAPES, source=WIDE[:3], where=takes, thin=0.06)
def test_quantize_down_columns(backend, scheme, rule, shape, source):
    for moderate in (False, True):
        x = blocks_down_columns(SHAPES[shape], scheme, source, moderate=moderate)
        backend.check("quantize", x, scheme, rule=rule, axis=-2)


@matrix(on=("cpu", "cuda"), scheme=EVERY_SCHEME, cover=("scheme",))
def test_each_scheme_down_columns_with_stochastic_rounding(backend, scheme):
    x = blocks_down_columns(SHAPES["ragged"], scheme, "bfloat16", moderate=True, seed=3)
    swizzled = scheme in WITH_MANY_SCALES
    check(backend, "quantize", x, scheme, rounding=STOCHASTIC, axis=1, swizzled=swizzled)


@matrix(scheme=EVERY_SCHEME, axis=(-1, -2), shape=SHAPES, source=WIDE, rounding=(None, STOCHASTIC), thin=0.03)
def test_fake_quantize_keeps_the_shape(backend, scheme, axis, shape, source, rounding):
    make = hard_blocks if axis == -1 else blocks_down_columns
    x = make(SHAPES[shape], scheme, source, moderate=True, seed=3)
    check(backend, "fake_quantize", x, scheme, axis=axis, rounding=rounding)


@matrix(call=("quantize", "fake_quantize"), shape=((2, 64), (5, 21), (128, 1)), thin=0.5)
def test_best_searches_a_whole_small_array_in_the_swapped_order(backend, call, shape):
    for seed in range(8):
        backend.check(call, normal(shape, seed=seed), Scheme("int4", None, "float32"), rule="best", axis=0)


@matrix(on=("cpu", "cuda", "cuda-cupy"), scheme=("nvfp4", "fp8_channel", "fp8_block"), thin=0.6)
def test_any_rank_and_empty_arrays(backend, scheme):
    for shape in [(1, 1), (1, 70), (70, 1), (2, 1, 3, 2, 40), (0, 32), (3, 0), (0, 4, 32)]:
        check(backend, "quantize", normal(shape), scheme, axis=len(shape) - 2, swizzled=True)
    for shape in [(70,), (0,)]:
        check(backend, "quantize", normal(shape), scheme, axis=0, swizzled=True)


@matrix(scheme=WITH_MANY_SCALES, shape=SHAPES, rule=(None, "best"), source=WIDE[:3], thin=0.08)
def test_swizzled_scales_and_their_padding(backend, scheme, shape, rule, source):
    x = hard_blocks(SHAPES[shape], scheme, source, moderate=True)
    check(backend, "quantize", x, scheme, rule=rule, swizzled=True)
    backend.check("dequantize", expect("quantize", x, scheme, rule=rule, swizzled=True))


@matrix(scheme=("mxfp8", "nvfp4"), thin=0.5)
def test_padding_beside_each_edge_of_a_tile(backend, scheme):
    width = oracle.get_scheme(scheme).block[1]
    for rows in (1, 31, 33, 127, 128, 129):
        for blocks in (1, 3, 4, 5):
            check(backend, "quantize", normal((rows, blocks * width), "float16"), scheme, swizzled=True)


@only(*LIBRARIES)
def test_swizzled_scales_are_those_of_swizzle_scales(backend):
    x = normal((2, 130, 80))
    plain, swizzled = (backend.run("quantize", x, "nvfp4", swizzled=each) for each in (False, True))
    assert (plain.swizzled, swizzled.swizzled) == (False, True)
    oracle.assert_same(backend.get(swizzled.scales), backend.get(nc.swizzle_scales(plain.scales)))


@matrix(scheme=EVERY_SCHEME, shape=SHAPES, thin=0.2)
def test_out_is_filled_and_no_more(backend, scheme, shape):
    x = hard_blocks(SHAPES[shape], scheme, "float16", moderate=True)
    # The arrays of `out` are not aligned to a vector.
    backend.check_into_dirty_out(expect("quantize", x, scheme), "quantize", x, scheme, margin=260)


@only(*LIBRARIES)
def test_out_is_reused_with_its_own_tensor_scale(backend):
    first, second = normal((8, 64)), normal((8, 64), deviation=0.5, seed=1)
    q = backend.run("quantize", first, "nvfp4")
    backend.run_into(q, "quantize", second, "nvfp4", tensor_scale=q.tensor_scale)
    tensor_scale = oracle.quantize(first, "nvfp4").tensor_scale
    assert_same(backend.fetch(q), oracle.quantize(second, "nvfp4", tensor_scale=tensor_scale))
    backend.run_into(q, "quantize", second, "nvfp4")
    assert_same(backend.fetch(q), oracle.quantize(second, "nvfp4"))


@only("cpu", "webgpu", "cuda")
def test_a_tensor_scale_that_is_found_stays_in_range(backend):
    q = backend.check("quantize", np.full((1, 16), 3e38, np.float32), Scheme("int2", (1, 16), "e4m3", two_level=True))
    assert q.tensor_scale == 2.0**117


X = normal((8, 64))


def refuses(backend, kind, message, call, x, out, **options):
    """Assert that the call raises, and writes to neither `x` nor `out`."""
    before = _bytes_of(backend, x, out)
    with pytest.raises(kind, match=message):
        getattr(nc, call)(x, options.pop("scheme", "mxfp8"), out=out, **options, **backend.options)
    assert _bytes_of(backend, x, out) == before


def _bytes_of(backend, x, out):
    arrays = [x, out.data, out.scales] if isinstance(out, nc.Quantized) else [x, out]
    return [(array if type(array) is np.ndarray else backend.get(array)).tobytes() for array in arrays]


def other(backend, shape=X.shape, scheme="mxfp8", **options):
    return backend.translate(oracle.quantize(normal(shape, seed=1), scheme, **options))


@only(*LIBRARIES)
def test_an_out_of_another_kind_is_refused(backend):
    x = backend.put(X)
    refuses(backend, TypeError, "out must be a Quantized", "quantize", x, other(backend).data)
    refuses(
        backend, ValueError, "out must have the result's scheme", "quantize", x, other(backend, scheme="mxfp8_e5m2")
    )
    refuses(backend, ValueError, r"shape, \(8, 64\), not \(8, 32\)", "quantize", x, other(backend, (8, 32)))
    refuses(backend, ValueError, r"shape, \(64, 8\), not \(8, 64\)", "quantize", x, other(backend), axis=0)
    refuses(backend, ValueError, "swizzled=True", "quantize", x, other(backend), swizzled=True)
    refuses(backend, ValueError, "swizzled=False", "quantize", x, other(backend, swizzled=True))
    refuses(backend, TypeError, "out must be a .* array.*not Quantized", "fake_quantize", x, other(backend))
    refuses(backend, ValueError, "shape and dtype", "fake_quantize", x, backend.put(X.T), axis=0)
    refuses(backend, ValueError, "shape and dtype", "fake_quantize", x, backend.put(X.astype(np.float16)))


@only("cpu-torch", "cuda", "cuda-cupy")
def test_an_out_of_another_library_is_refused(backend):
    x, on_host = backend.put(X), nc.quantize(-X, "mxfp8")
    refuses(backend, TypeError, r"out\.data must be a \w+ array", "quantize", x, on_host)
    refuses(backend, TypeError, r"out must be a \w+ array", "fake_quantize", x, -X)
    refuses(backend, TypeError, r"out\.data must be a NumPy array", "quantize", X, other(backend))


@only(*LIBRARIES)
def test_an_out_that_overlaps_or_is_not_contiguous_is_refused(backend):
    def quantized(data, scales):
        return nc.Quantized(data, scales, scheme="mxfp8", shape=X.shape)

    x, buffer = backend.put_in_buffer(X, 0, 0)
    q, wide = other(backend), other(backend, (8, 128))
    refuses(backend, ValueError, "overlap", "quantize", x, quantized(buffer[-512:].reshape(8, 64), q.scales))
    refuses(backend, ValueError, "overlap", "quantize", x, quantized(q.data, buffer[:16].reshape(8, 2)))
    refuses(backend, ValueError, "overlap", "quantize", x, quantized(q.data, q.data[7, 48:].reshape(8, 2)))
    refuses(backend, ValueError, "overlap", "fake_quantize", x, x)
    refuses(backend, ValueError, "contiguous", "quantize", x, quantized(wide.data[:, :64], q.scales))
    refuses(backend, ValueError, "contiguous", "quantize", x, quantized(q.data, wide.scales[:, :2]))
    refuses(backend, ValueError, "contiguous", "fake_quantize", x, backend.put(X.T).T)


@only("cpu")
@pytest.mark.parametrize("part", ["data", "scales", "tensor_scale"])
def test_a_read_only_out_is_refused(backend, part):
    out = other(backend, scheme="nvfp4")
    getattr(out, part).flags.writeable = False
    refuses(backend, ValueError, "writable", "quantize", X, out, scheme="nvfp4")


@only("cpu")
def test_an_out_in_the_other_byte_order_is_refused(backend):
    q, swapped = other(backend, scheme="fp8_channel"), np.dtype(np.float32).newbyteorder()
    out = nc.Quantized(q.data, q.scales.astype(swapped), scheme="fp8_channel", shape=X.shape)
    refuses(backend, ValueError, "byte order", "quantize", X, out, scheme="fp8_channel")
    refuses(backend, ValueError, "dtype", "fake_quantize", X, X.astype(swapped))


@only("cpu-torch", "cuda")
def test_an_out_that_changed_in_place_is_refused(backend):
    x, out = backend.put(X), other(backend)
    nc.quantize(x, "mxfp8", out=out)
    out.scales.resize_(4, 2)
    refuses(backend, ValueError, r"scales must have shape \(8, 2\)", "quantize", x, out)
    out.scales.data = backend.put(np.ones((8, 2), np.float32))
    refuses(backend, TypeError, "scales must be uint8", "quantize", x, out)


@only("cpu", "cpu-torch", "cuda")
@pytest.mark.parametrize("call", ["quantize", "fake_quantize"])
def test_a_wrong_axis_is_refused(backend, call):
    shape = (2, 8, 64)
    x, out = backend.put(normal(shape)), other(backend, shape) if call == "quantize" else backend.put(-normal(shape))
    # A plan for these must not be taken for the values below that equal them.
    for axis in (1, -1):
        backend.run(call, x, "mxfp8", axis=axis)
    for axis in (0, -3, 3, -4):
        refuses(backend, ValueError, rf"axis must be one of the last two.*not {axis}", call, x, out, axis=axis)
    for axis in (None, True, -1.0, "rows", (-1,)):
        refuses(backend, TypeError, "axis must be an integer", call, x, out, axis=axis)
    refuses(backend, ValueError, "axis must be -1", call, x[0, 0], out, axis=-2)


@only("cpu")
def test_a_wrong_swizzled_is_refused(backend):
    nc.quantize(X, "mxfp8", swizzled=True)
    for swizzled in (1, None, "yes"):
        refuses(backend, TypeError, "True or False", "quantize", X, other(backend, swizzled=True), swizzled=swizzled)
    out = other(backend, scheme="fp8_tensor")
    refuses(backend, ValueError, "a single one", "quantize", X, out, scheme="fp8_tensor", swizzled=True)
    plain = other(backend)
    with pytest.raises(ValueError, match=r"scales must have shape \(512,\)"):
        nc.Quantized(plain.data, plain.scales, scheme="mxfp8", shape=X.shape, swizzled=True)
