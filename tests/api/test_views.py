"""Every call on arrays that are not contiguous."""

import contextlib
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._arrays.adoption import adopt_view
from proofs.commands import run
from tests import oracle
from tests.api.harness import HOST, LIBRARIES, STOCHASTIC, assert_same, expect, matrix, only
from tests.api.kernel_functions import FUNCTIONS, arguments_for, evaluated, quantizing
from tests.api.layouts import COPIED, LAYOUTS, READ_IN_PLACE, lay_out
from tests.oracle.inputs import hard_blocks, normal, random_bytes

VIEWS = [*READ_IN_PLACE, *COPIED]
# A regular shape is cut into whole steps, and compiles to another kernel than a ragged one.
SHAPES = {"regular": (2, 256, 256), "ragged": (2, 3, 37, 75)}
# The name of a call, the type of its first argument, and its other arguments.
ELEMENT_CALLS = {
    "cast": ("cast", "float32", ("float16",), {}),
    "cast_double": ("cast", "float64", ("float32",), {}),
    "encode": ("encode", "float16", ("e4m3",), {"scale": 0.3, "rounding": STOCHASTIC}),
    "encode_packed": ("encode", "float32", ("e3m2",), {"packing": "lsb", "rounding": STOCHASTIC}),
    "round": ("round", "float16", ("e2m1",), {"rounding": STOCHASTIC}),
    "decode": ("decode", "uint8", ("e4m3",), {}),
    "decode_packed": ("decode", "uint8", ("e2m3",), {"packing": "msb", "dtype": "float16"}),
    "decode_words": ("decode", "int32", ("int4",), {"packing": "interleaved", "dtype": "float16"}),
    "transcode": ("transcode", "uint8", ("e2m1", "e3m2"), {"source_packing": "lsb", "packing": "lsb"}),
    "pack": ("pack", "uint8", (3,), {}),
    "unpack": ("unpack", "uint8", (4,), {}),
}
SCHEMES = ("mxfp8", "mxfp6_e3m2", "nvfp4", "int4_group", "fp8_block", "fp8_channel", "fp8_tensor")


def sample(dtype, shape):
    if dtype in oracle.WIDE:
        return normal(shape, dtype, 3)
    return random_bytes((*shape[:-1], shape[-1] * np.dtype(dtype).itemsize)).view(dtype)


@contextlib.contextmanager
def copying_only_if_needed(backend, layout):
    """Fail if the library copies a view that kernels can read. WebGPU has to copy every array to its device."""
    library, _, _ = adopt_view(backend.put(np.zeros(1)))
    with mock.patch.object(library, "copy", wraps=library.copy) as copy:
        yield
    # A broadcast column has neither contiguous rows nor, in every shape, contiguous columns.
    if layout in READ_IN_PLACE and layout != "broadcast_columns" and backend.name != "webgpu":
        assert not copy.called
    if layout == "stepped" and backend.name != "webgpu":
        assert copy.called


def check(backend, layout, call, *arguments, **options):
    expected = expect(call, *arguments, **options)
    with copying_only_if_needed(backend, layout):
        backend.check_into_dirty_out(expected, call, *arguments, **options)


@matrix(kind=ELEMENT_CALLS, layout=VIEWS, shape=SHAPES, thin=0.25)
def test_element_calls(backend, kind, layout, shape):
    call, dtype, arguments, options = ELEMENT_CALLS[kind]
    check(backend, layout, call, lay_out(sample(dtype, SHAPES[shape]), layout), *arguments, **options)


@matrix(on=("cpu", "cuda"), layout=VIEWS, cover=("layout",))
def test_each_layout_in_every_rank(backend, layout):
    for shape in [(70,), (1, 70), (70, 1), (9, 70), (3, 1, 70), (3, 9, 70), (2, 3, 9, 70), (2, 2, 3, 9, 70)]:
        backend.check("encode", lay_out(normal(shape), layout), "e4m3", rounding=STOCHASTIC)


@only("cpu", "cuda", "model-sm_90")
def test_a_transposed_matrix_that_is_broadcast_to_a_batch(backend):
    backend.check("quantize", lay_out(normal((3, 64, 32)), "broadcast_batch"), "mxfp8", axis=-2)


@only("cpu", "cuda", "model-sm_90")
def test_transposed_views_in_steps_of_one_row_and_of_odd_widths(backend):
    q = oracle.quantize(normal((3, 37, 75)), "fp8_tensor")
    backend.check("dequantize", q._replace(data=lay_out(q.data, "transposed")))
    for block in [(3, 128), (1, 24)]:
        backend.check("fake_quantize", normal((75, 37)), oracle.Scheme("e4m3", block, "e8m0"), axis=0)


@matrix(left=("sliced", "transposed", "stepped"), right=("dense", "transposed_sliced", "broadcast_rows"), thin=0.5)
def test_codes_equal_of_two_layouts(backend, left, right):
    a, b = (random_bytes(SHAPES["ragged"], seed) & 0x83 for seed in (1, 2))
    backend.check("codes_equal", lay_out(a, left), lay_out(b, right), "e4m3")


@matrix(layout=("sliced", "permuted", "transposed", "transposed_permuted", "reversed_rows"), shape=SHAPES, thin=0.6)
def test_the_first_overflow_is_the_first_in_the_view(backend, layout, shape):
    x = normal(SHAPES[shape])
    # In a transposed or permuted array, the second of these comes first in memory.
    x[0, ..., 20, 50], x[0, ..., 21, 3], x[-1, ..., 0, 0] = 1000, np.nan, -2000
    error = backend.check("encode", lay_out(x, layout), "e4m3", overflow="raise")
    assert error.index[-2:] == (20, 50) and error.value == 1000


@matrix(on=LIBRARIES, layout=("sliced", "transposed"))
def test_an_overflow_in_a_view_of_packed_codes(backend, layout):
    x = np.ones((40, 72), np.float32)
    x[7, 33], x[8, 1] = 28, -28
    codes = lay_out(oracle.encode(x, "e3m2", packing="lsb"), layout)
    assert backend.check("transcode", codes, "e3m2", "e2m1", source_packing="lsb", overflow="raise").index == (7, 33)


@matrix(
    call=("quantize", "fake_quantize"), scheme=SCHEMES, layout=VIEWS, shape=SHAPES, source=oracle.WIDE[:3], thin=0.04
)
def test_quantize(backend, call, scheme, layout, shape, source):
    x = lay_out(hard_blocks(SHAPES[shape], scheme, source, moderate=True, seed=3), layout)
    check(backend, layout, call, x, scheme, rounding=STOCHASTIC)


@matrix(scheme=SCHEMES, layout=VIEWS, shape=SHAPES, parts=("data", "scales", "both"), thin=0.05)
def test_dequantize(backend, scheme, layout, shape, parts):
    q = oracle.quantize(hard_blocks(SHAPES[shape], scheme, "float32", moderate=True, seed=3), scheme)
    names = ("data", "scales") if parts == "both" else (parts,)
    q = q._replace(**{name: lay_out(getattr(q, name), layout) for name in names})
    # Scales may have an axis of length 1, or none, and whether they are copied then depends on the scheme.
    check(backend, layout if parts == "data" else None, "dequantize", q, dtype="float16")


@matrix(name=("affine", "rms_norm"), layout=VIEWS, other=("dense", "transposed"), shape=SHAPES, thin=0.12)
def test_kernels(backend, name, layout, other, shape):
    def function(x, y, vector, column):
        return FUNCTIONS[name](x, y, vector, column) - y

    x, y, vector, column = arguments_for(normal(SHAPES[shape], "float16"))
    arguments = lay_out(x, layout), lay_out(y, other), vector, column
    with copying_only_if_needed(backend, layout):
        backend.check_into_dirty_out(evaluated(function, *arguments), nc.kernel(function), *arguments)


@matrix(on=("cpu", "cpu-torch", "cuda", "cuda-cupy"), layout=("sliced", "transposed", "stepped"), cover=("layout",))
def test_swizzle(backend, layout):
    backend.check("swizzle_scales", lay_out(random_bytes((2, 130, 7)), layout))


@only(*LIBRARIES)
def test_out_may_not_lie_among_the_rows_of_a_view(backend):
    x = normal((64, 64))
    placed = backend.put(x)
    with pytest.raises(ValueError, match="overlap"):
        nc.round(placed[:, :32], "e4m3", out=placed[:32].reshape(64, 32), **backend.options)
    with pytest.raises(ValueError, match="overlap"):
        nc.round(placed.T, "e4m3", out=placed, **backend.options)
    oracle.assert_same(backend.get(placed), x)


@only(*LIBRARIES)
def test_views_of_one_shape_do_not_share_strides(backend):
    x = normal((40, 64))
    for layout in ("sliced", "sliced_aligned", "dense", "transposed", "transposed_sliced", "sliced"):
        backend.check("encode", lay_out(x, layout), "e4m3")


@only("cpu", "cpu-haswell", "webgpu")
def test_numpy_views_whose_rows_overlap_or_start_at_any_byte(backend):
    records = np.zeros(40, [("flag", "u1"), ("row", "f4", 70)])
    records["row"] = normal((40, 70))
    windows = np.lib.stride_tricks.sliding_window_view(normal(109), 70)
    for view in (records["row"], records["row"].T, windows, windows.T):
        assert_same(nc.encode(view, "e4m3", **backend.options), oracle.encode(view.copy(), "e4m3"))
        expected = oracle.quantize(view.copy(), "mxfp8")
        assert_same(backend.fetch(nc.quantize(view, "mxfp8", **backend.options)), expected)


@only("cpu", "cuda")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_small_view_that_spans_more_than_2_to_the_32_bytes(backend, is_transposed):
    x, pitch = normal((40, 64)), 27_600_000
    # Pages that are never touched take no host memory.
    whole = np.zeros((40, pitch), np.float32) if backend is HOST else backend.torch.empty(40, pitch, device="cuda")
    view = whole[:, :64]
    view[...] = backend.put(x)
    view, x = (view.T, x.T.copy()) if is_transposed else (view, x)
    assert_same(backend.fetch(nc.encode(view, "e4m3")), oracle.encode(x, "e4m3"))
    assert_same(backend.fetch(nc.quantize(view, "nvfp4")), oracle.quantize(x, "nvfp4"))
    assert_same(backend.fetch(nc.kernel(lambda x: x.sum())(view)), evaluated(lambda x: x.sum(), x))


@matrix(on=("cpu", "cuda"), layout=("sliced_aligned", "transposed"), cover=("layout",))
def test_views_that_are_large_enough_for_threads(backend, layout):
    x = lay_out(np.resize(normal(10_007, "bfloat16"), (1100, 1088)), layout)
    backend.check("quantize", x, "nvfp4", swizzled=True)
    function = FUNCTIONS["rms_norm"]
    arguments = x, *arguments_for(x.view)[1:]
    assert_same(backend.call(nc.kernel(function), *arguments), evaluated(function, *arguments))


@matrix(source=("float8_e5m2", "int8", "int32", "float64"), layout=("sliced", "transposed"), shape=SHAPES, thin=0.3)
def test_quantize_elements_of_every_size(backend, source, layout, shape):
    x = normal(SHAPES[shape], "float64" if source == "int32" else source, 50).astype(source)
    check(backend, layout, "quantize", lay_out(x, layout), "mxfp4")


@matrix(layout=("sliced", "permuted", "transposed", "broadcast_rows"), reduces=(False, True), thin=0.5)
def test_stochastic_rounding_in_a_kernel_counts_positions_in_the_view(backend, layout, reduces):
    def function(x, rounding):
        return (x / x.max() if reduces else x).to("float16", rounding=rounding)

    x = lay_out(normal(SHAPES["ragged"]), layout)
    assert_same(backend.call(nc.kernel(function), x, STOCHASTIC), evaluated(function, x, STOCHASTIC))


@pytest.mark.parametrize("layout", ["sliced", "transposed"])
def test_nothing_full_sized_is_allocated(layout):
    x = np.resize(normal(4099, "float16"), (1024, 1024))
    view = lay_out(x, layout).view
    kernel = nc.kernel(lambda x: nc.quantize(x / x.max(), "mxfp8", axis=0))
    calls = [
        lambda out=None: nc.encode(view, "e4m3", out=out),
        lambda out=None: nc.quantize(view, "nvfp4", swizzled=True, out=out),
        lambda out=None: nc.fake_quantize(view, "fp8_channel", axis=0, out=out),
        lambda out=None: kernel(view, out=out),
    ]
    for call in calls:
        out = call()
        tracemalloc.start()
        try:
            call(out)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < x.size // 16


def check_between_guard_pages():
    from proofs.fences import fencing

    x = normal((2, 37, 75), "float16")
    kernel = quantizing(FUNCTIONS["rms_norm"])
    for at_end in (True, False):
        with fencing(HOST, at_end):
            for layout in ("permuted", "transposed", "broadcast_batch"):
                view, *others = lay_out(x, layout), *arguments_for(x)[1:]
                HOST.check("encode", view, "e3m2", packing="lsb")
                HOST.check("quantize", view, "nvfp4", axis=-2, swizzled=True)
                expected = oracle.quantize(evaluated(FUNCTIONS["rms_norm"], view, *others), "mxfp8", swizzled=True)
                assert_same(HOST.call(kernel, view, *others, scheme="mxfp8", swizzled=True), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="this system has no mprotect")
def test_no_byte_outside_a_view_is_touched():
    # A stray access ends the process, so this is another one.
    run(sys.executable, "-c", "from tests.api import test_views; test_views.check_between_guard_pages()")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_keeps_the_values(layout):
    x = normal((2, 3, 4, 5))
    view = lay_out(x, layout).view
    kept = tuple(slice(-1, None) if stride == 0 else slice(None) for stride in view.strides)
    assert (view == x[kept]).all() and view.flags.c_contiguous == (layout == "dense")
