"""The size, device, repr and views of a Quantized."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._api.statistics import squared_norms
from tests import oracle
from tests.api.harness import BACKENDS, HOST, assert_same, only
from tests.oracle.inputs import normal

ARRAYS = only("cpu", "cpu-torch", "cuda", "cuda-cupy")
at = np.s_


def in_blocks(block):
    return oracle.Scheme(oracle.get_format("e2m1"), block, oracle.get_format("e8m0"))


def quantized(shape, scheme, swizzled=False):
    return oracle.quantize(normal(shape), scheme, swizzled=swizzled)


@ARRAYS
@pytest.mark.parametrize(
    ("scheme", "swizzled", "size"),
    [("nvfp4", False, 60 + 9 + 4), ("nvfp4", True, 60 + 512 + 4), ("fp8_tensor", False, 120 + 4)],
)
def test_size_device_and_repr(backend, scheme, swizzled, size):
    q = backend.translate(quantized((3, 40), scheme, swizzled))
    assert q.nbytes == size
    assert q.device == q.scales.device
    assert repr(q) == f"<Quantized {scheme} (3, 40){', swizzled' * swizzled}, on {q.data.device}, {size} bytes>"


def test_the_repr_spells_out_a_scheme_that_has_no_name():
    q = HOST.translate(quantized((4, 8), in_blocks((2, 8))))
    assert repr(q) == "<Quantized Scheme('float4_e2m1fn', (2, 8), 'float8_e8m0fnu') (4, 8), on cpu, 18 bytes>"


def test_the_repr_of_a_tree_with_other_leaves():
    pytree = pytest.importorskip("torch.utils._pytree")
    q = BACKENDS["cpu-torch"].translate(quantized((4, 32), "mxfp4"))
    for leaf in (None, 3):
        assert repr(pytree.tree_map(lambda _, leaf=leaf: leaf, q)).startswith("<Quantized mxfp4 (")


@ARRAYS
def test_to_its_own_device_copies_nothing(backend):
    q = backend.translate(quantized((3, 40), "nvfp4"))
    assert q.to(q.device) is q


@only("cuda", "cuda-cupy")
@pytest.mark.parametrize("swizzled", [False, True])
def test_to_the_host_and_back(backend, swizzled):
    expected = quantized((2, 3, 40), "nvfp4", swizzled)
    q = backend.translate(expected)
    host = HOST if backend.name == "cuda-cupy" else BACKENDS["cpu-torch"]
    assert_same(host.fetch(q.to("cpu")), expected)
    assert_same(backend.fetch(q.to("cuda:0")), expected)
    if backend.name == "cuda":
        assert_same(backend.fetch(q.to("cpu").to("cuda")), expected)


def test_torch_moves_every_part_and_takes_no_dtype():
    torch = pytest.importorskip("torch")
    q = BACKENDS["cpu-torch"].translate(quantized((3, 40), "nvfp4", swizzled=True))
    paired = nc.Quantized(**vars(q) | {"data": q.data.view(torch.float4_e2m1fn_x2)})
    moved = paired.to("meta")
    assert (moved.shape, moved.swizzled, moved.data.dtype) == ((3, 40), True, torch.float4_e2m1fn_x2)
    assert moved.data.is_meta and moved.scales.is_meta and moved.tensor_scale.is_meta
    with pytest.raises(TypeError, match=r"device must be a torch\.device"):
        q.to(torch.float16)


def test_numpy_has_only_the_host():
    with pytest.raises(ValueError, match="device must be 'cpu' for NumPy"):
        HOST.translate(quantized((3, 40), "nvfp4")).to("cuda")


def test_jax_arrays_move_and_are_indexed():
    jax = pytest.importorskip("jax")
    x = normal((2, 3, 40))
    q = nc.quantize(jax.numpy.asarray(x), "mxfp4")
    host = jax.devices("cpu")[0]
    for moved in (q.to("cpu"), q.to(host)):
        assert (moved.device, moved.scales.device, moved.nbytes) == (host, host, 120 + 12)
    for row in (q[1, -1], jax.jit(lambda q: q[1, -1])(q)):
        assert_same(HOST.fetch(jax.tree.map(np.asarray, row)), oracle.quantize(x[1, -1], "mxfp4"))
    with pytest.raises(IndexError, match="index 2 is out of range for axis 0"):
        q[2]
    with pytest.raises(TypeError, match=r"device must be a jax\.Device"):
        q.to(0)


VIEWS = [
    # scheme, shape, swizzled, index
    ("mxfp4", (3, 5, 37), False, at[-1]),
    ("mxfp4", (3, 5, 37), False, at[:, 2]),
    ("mxfp4", (3, 5, 37), False, at[np.int64(1), ::2, :]),
    ("mxfp4", (3, 5, 37), False, at[..., 1:-1, :]),
    ("mxfp4", (37,), False, at[...]),
    ("fp8_channel", (5, 37), False, at[3]),
    ("fp8_block", (2, 300, 37), False, at[:, 128:]),
    ("fp8_block", (2, 300, 37), False, at[1, -300:256]),
    ("fp8_block", (300, 37), False, at[7:7]),
    ("mxfp4", (3, 2, 130, 37), True, at[1:]),
    ("mxfp4", (3, 2, 130, 37), True, at[2, 1:, 128:]),
    ("mxfp4", (300, 200), True, at[128:256]),
    (in_blocks((2, 8)), (600, 40), True, at[256:]),
]


@ARRAYS
@pytest.mark.parametrize(("scheme", "shape", "swizzled", "index"), VIEWS, ids=str)
def test_a_view_holds_what_quantizing_those_values_gives(backend, scheme, shape, swizzled, index):
    x = normal(shape)
    view = backend.translate(oracle.quantize(x, scheme, swizzled=swizzled))[index]
    expected = oracle.quantize(x[index], scheme, swizzled=swizzled)
    assert type(view.shape) is tuple
    for again in (view, pickle.loads(pickle.dumps(view)), copy.deepcopy(view)):
        assert_same(backend.fetch(again), expected)
    oracle.assert_same(backend.get(nc.dequantize(view)), oracle.dequantize(expected))


ENDS = st.none() | st.sampled_from([0, 1, 2, 4, 128, 256, 258, 999, -1, -2, -130])
ITEMS = st.integers(-3, 2) | st.builds(slice, ENDS, ENDS, st.sampled_from([None, None, None, 1, 2, -1]))
SAMPLES = {}


@given(st.sampled_from([None, (1, 4), (2, 4), (-1, 4), (1, -1)]), st.booleans(), st.lists(ITEMS, max_size=3).map(tuple))
def test_any_index_gives_a_view_of_those_values_or_is_refused(block, swizzled, index):
    key = block, swizzled and block is not None
    if key not in SAMPLES:
        q = quantized((3, 3, 258, 6), in_blocks(block), key[1])
        SAMPLES[key] = HOST.translate(q), oracle.dequantize(q)
    q, values = SAMPLES[key]
    try:
        view = q[index]
    except ValueError:
        assert q.swizzled or (len(index) == 3 and block in ((2, 4), (-1, 4)))
        return
    checked = nc.Quantized(**vars(view))
    oracle.assert_same(oracle.dequantize(HOST.fetch(checked)._replace(scheme=in_blocks(block))), values[index])
    if view.data.size:
        assert np.shares_memory(view.data, q.data) and np.shares_memory(view.scales, q.scales)


@pytest.mark.parametrize(
    ("scheme", "swizzled", "index", "error", "message"),
    [
        ("mxfp4", False, at[2], IndexError, "index 2 is out of range for axis 0, whose length is 2"),
        ("mxfp4", False, at[0, -301], IndexError, "index -301 is out of range for axis 1"),
        ("mxfp4", False, at[0, 0, :, 0], IndexError, "too many indices"),
        ("mxfp4", False, at[..., 0, ...], IndexError, "only one ellipsis"),
        ("mxfp4", False, at[..., :32], ValueError, "last axis"),
        ("mxfp4", False, at[0, 0, 0], ValueError, "last axis"),
        ("mxfp4", False, at[[0, 1]], TypeError, "not a list"),
        ("mxfp4", False, at[np.array([0])], TypeError, "not a ndarray"),
        ("mxfp4", False, at[True], TypeError, "not a bool"),
        ("mxfp4", False, at[None], TypeError, "not a NoneType"),
        ("mxfp4", False, at[:1.5], TypeError, "not a float"),
        ("fp8_block", False, at[:, 64:], ValueError, "cut through blocks.*multiple of 128"),
        ("fp8_block", False, at[:, :200], ValueError, "cut through blocks.*multiple of 128"),
        ("fp8_block", False, at[:, ::128], ValueError, "cut through blocks.*multiple of 128"),
        ("fp8_block", False, at[0, 0], ValueError, "cut through blocks.*multiple of 128"),
        (in_blocks((-1, 8)), False, at[:, 0], ValueError, "blocks span the rows"),
        ("mxfp4", True, at[0, 32:], ValueError, "tiles of swizzled scales"),
        ("mxfp4", True, at[:, :128], ValueError, "would leave gaps"),
        ("mxfp4", True, at[::-1], ValueError, "no step"),
    ],
    ids=str,
)
def test_an_index_that_gives_no_view_says_why(scheme, swizzled, index, error, message):
    q = HOST.translate(quantized((2, 300, 64), scheme, swizzled))
    with pytest.raises(error, match=message):
        q[index]


def test_a_loop_takes_the_first_axis_or_fails_aloud():
    assert [each.shape for each in HOST.translate(quantized((3, 5, 8), "fp8_block"))] == [(5, 8)] * 3
    for shape in [(5, 8), (8,)]:
        with pytest.raises(ValueError):
            list(HOST.translate(quantized(shape, "fp8_block")))


def test_it_is_still_one_object_to_python_and_numpy():
    q = HOST.translate(quantized((0, 8), "mxfp4"))
    assert q
    assert np.array([q, q]).shape == (2,)


@ARRAYS
def test_quantizing_into_a_view_fills_that_part_alone(backend):
    before, x = normal((3, 5, 40)), normal((5, 40)) * 3
    q = backend.translate(oracle.quantize(before, "nvfp4", tensor_scale=0.5, swizzled=True))
    nc.quantize(backend.put(x), "nvfp4", tensor_scale=q.tensor_scale, swizzled=True, out=q[1])
    after = np.stack([before[0], x, before[2]])
    assert_same(backend.fetch(q), oracle.quantize(after, "nvfp4", tensor_scale=0.5, swizzled=True))


@pytest.mark.parametrize(("swizzled", "index"), [(True, at[1]), (False, at[:, 1::2])])
def test_norms_take_swizzled_scales_and_views(swizzled, index):
    x = normal((2, 5, 64))
    q = oracle.quantize(x, "mxfp4", swizzled=swizzled)
    wide = x[index].astype(np.float64)
    expected = np.sum((oracle.dequantize(q)[index] - wide) ** 2), np.sum(wide**2)
    assert squared_norms(x[index], HOST.translate(q)[index], nc.get_format("f64")) == pytest.approx(expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("scheme", "swizzled"), [("nvfp4", False), ("fp8_block", False), ("mxfp4", True)])
def test_torch_compiles_them(scheme, swizzled, dynamic):
    torch, backend = pytest.importorskip("torch"), BACKENDS["cpu-torch"]

    def function(q, matrix):
        view = q[matrix, 128:, ...].to(q.device)
        return view.data + 0, view.scales + 0, view.shape, view.nbytes, q.to("meta").scales

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows, matrix in [(140, -1), (300, 0)]:
        x = normal((2, rows, 40))
        scale = {"tensor_scale": 0.5} if scheme == "nvfp4" else {}
        q = backend.translate(oracle.quantize(x, scheme, swizzled=swizzled, **scale))
        data, scales, shape, size, moved = compiled(q, matrix)
        expected = oracle.quantize(x[matrix, 128:], scheme, swizzled=swizzled, **scale)
        oracle.assert_same(backend.get(data), expected.data)
        oracle.assert_same(backend.get(scales), expected.scales)
        assert (shape, size) == (expected.shape, expected.data.nbytes + expected.scales.nbytes + 4 * len(scale))
        assert moved.is_meta
