"""How the arguments of `linear` may lie in memory, its `out`, and what it refuses."""

import sys
import tracemalloc

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._api.quantized import arrays_of, unchecked_quantized
from proofs.commands import run
from tests import oracle
from tests.api.harness import BACKENDS, HOST, covering, only
from tests.api.layouts import LAYOUTS, lay_out
from tests.api.products import DTYPES, MANY_ROWS, check_linear
from tests.oracle.inputs import normal
from tests.oracle.weights import WITH_ZERO_POINTS, random_weight

SHAPE = (80, 512)
WEIGHT, X, BIAS = random_weight("nvfp4", SHAPE), normal((8, 512), "float16"), normal(80, "float16", seed=2)
ROWS = (1, 8, MANY_ROWS)
LIBRARIES = only("cpu", "cpu-torch", "cuda", "cuda-cupy")
COUNTS = {"cpu": len(LAYOUTS), "cpu-torch": 4, "cuda": len(LAYOUTS), "cuda-cupy": 3}


def sparse(shape, dtype="float16"):
    """Few terms keep the bound tight."""
    x = normal(shape, dtype, seed=1)
    x[np.random.default_rng(0).random(shape) > 1 / 16] = 0
    return x


@covering(COUNTS, layout=tuple(LAYOUTS), leading=((1,), (2, 4), (3, 100)))
def test_strided_x_and_bias(backend, layout, leading):
    check_linear(backend, lay_out(sparse((*leading, SHAPE[1])), layout), WEIGHT, lay_out(BIAS, layout))


@covering(COUNTS, layout=tuple(LAYOUTS), rows=ROWS, parts=("data", "scales", "data+scales"))
def test_strided_parts_of_a_weight(backend, layout, rows, parts):
    weight = WEIGHT._replace(**{name: lay_out(getattr(WEIGHT, name), layout) for name in parts.split("+")})
    check_linear(backend, sparse((rows, SHAPE[1])), weight, BIAS)


@covering(
    {"cpu": 4, "cpu-torch": 2, "cuda": 8, "cuda-cupy": 1, "model-sm_90": 1},
    scheme=("nvfp4", "mxfp6_e3m2", "fp8_tensor", "int8_channel"),
    rows=ROWS,
    columns=(512, 331),
)
def test_views_of_rows(backend, scheme, rows, columns):
    weight, x = random_weight(scheme, (40, columns)), sparse((rows, columns))
    placed, values = backend.translate(weight), oracle.dequantize(weight)
    indices = [slice(3, 9), slice(None, None, 2), slice(39, None)]
    if backend.name == "cpu":
        indices.append(slice(None, None, -1))
    for index in indices:
        oracle.assert_close(backend.call("linear", x, placed[index]), oracle.linear(x, values[index]))


@covering({"cpu": 3, "cuda": 3}, rows=ROWS, swizzled=(False, True))
def test_a_view_of_one_expert(backend, rows, swizzled):
    experts, x = random_weight("mxfp4", (3, 150, 96), swizzled=swizzled), sparse((rows, 96))
    placed, values = backend.translate(experts), oracle.dequantize(experts)
    for index in (1, (2, slice(128, None))):
        oracle.assert_close(backend.call("linear", x, placed[index]), oracle.linear(x, values[index]))


@covering(
    {"cpu": 3, "cpu-haswell": 1, "cuda": 8, "model-sm_90": 2},
    scheme=("nvfp4", "int4_group", "mxfp8", WITH_ZERO_POINTS[1]),
    rows=ROWS,
    dtype=DTYPES,
)
def test_each_array_in_turn_is_unaligned(backend, scheme, rows, dtype):
    """The aligned call comes first, so the others find its plan."""
    weight, x = random_weight(scheme, SHAPE), sparse((rows, SHAPE[1]), dtype)
    expected, scheme = oracle.linear(x, weight, BIAS), backend.translate(weight).scheme
    parts = {name: part for name, part in weight._asdict().items() if isinstance(part, np.ndarray)}
    arrays = {"x": x, "bias": BIAS, "out": np.empty((rows, SHAPE[0]), x.dtype), **parts}
    for shifted in (None, *arrays):
        placed = {
            name: backend.put_in_buffer(array, array.itemsize * (name == shifted), 0)[0]
            for name, array in arrays.items()
        }
        q = unchecked_quantized(scheme, SHAPE, {name: placed[name] for name in parts})
        oracle.assert_close(backend.get(nc.linear(placed["x"], q, placed["bias"], out=placed["out"])), expected)


@pytest.mark.parametrize("rows", ROWS)
def test_numpy_arrays_at_odd_addresses_and_read_only(rows):
    x, bias = (HOST.put_in_buffer(array, 1, 0)[0] for array in (sparse((rows, SHAPE[1])), BIAS))
    q = HOST.translate(WEIGHT)
    for array in (x, bias, *arrays_of(q).values()):
        array.flags.writeable = False
    oracle.assert_close(nc.linear(x, q, bias), oracle.linear(x, WEIGHT, bias))


@only("cpu", "cpu-torch", "cuda")
@pytest.mark.parametrize("rows", [8, MANY_ROWS])
def test_parts_in_their_own_dtypes(backend, rows):
    weight, x = random_weight("mxfp8", SHAPE), sparse((rows, SHAPE[1]))
    data, scales = (
        weight.data.view(oracle.get_format("e4m3").dtype),
        weight.scales.view(oracle.get_format("e8m0").dtype),
    )
    oracle.assert_close(backend.call("linear", x, weight._replace(data=data, scales=scales)), oracle.linear(x, weight))


@covering({"cpu": 6, "cpu-torch": 3, "cuda": 6, "cuda-cupy": 2}, rows=ROWS, shape=(SHAPE, (21, 331)), dtype=DTYPES)
def test_out_is_filled_whatever_it_held(backend, rows, shape, dtype):
    arguments = normal((rows, shape[1]), dtype), random_weight("nvfp4", shape), normal(shape[0], dtype)
    backend.check_into_dirty_out(check_linear(backend, *arguments), "linear", *arguments)
    nans = backend.put(oracle.cast(np.full((rows, shape[0]), np.nan), dtype))
    backend.run_into(nans, "linear", *arguments)
    oracle.assert_close(backend.get(nans), oracle.linear(*arguments))


@LIBRARIES
@pytest.mark.parametrize("rows", [8, MANY_ROWS])
def test_the_inputs_are_not_changed_and_the_weight_is_not_remembered(backend, rows):
    x, other = sparse((rows, SHAPE[1])), random_weight("nvfp4", SHAPE, largest=9, seed=1)
    placed, q, bias = map(backend.translate, (x, WEIGHT, BIAS))
    first = nc.linear(placed, q, bias)
    for array, original in ((placed, x), (bias, BIAS), (q.data, WEIGHT.data), (q.scales, WEIGHT.scales)):
        oracle.assert_same(backend.get(array), original)
    for name, array in arrays_of(q).items():
        array[...] = backend.put(getattr(other, name))
    oracle.assert_close(backend.get(nc.linear(placed, q, bias)), oracle.linear(x, other, BIAS))
    oracle.assert_close(backend.get(first), oracle.linear(x, WEIGHT, BIAS))


@pytest.mark.parametrize(("rows", "share"), [(1, 1 / 64), (MANY_ROWS, 1 / 4)])
def test_no_copy_of_the_weight_is_made(rows, share):
    """`share` is of the weight in float32. Its codes alone are an eighth."""
    outputs, columns = 2**15, 2**11
    data, scales = np.full((outputs, columns // 2), 0x22, np.uint8), np.full((outputs, columns // 32), 127, np.uint8)
    q = nc.Quantized(data, scales, scheme="mxfp4", shape=(outputs, columns))
    x, out = np.ones((rows, columns), np.float32), np.zeros((rows, outputs), np.float32)
    nc.linear(x[:1], q)
    tracemalloc.start()
    try:
        nc.linear(x, q, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (out == columns).all()
    assert peak < share * 4 * outputs * columns


@LIBRARIES
@pytest.mark.parametrize("rows", [8, MANY_ROWS])
def test_an_out_that_overlaps_an_input_is_refused(backend, rows):
    size = rows * SHAPE[0] * 2
    arrays = {"x": sparse((rows, SHAPE[1])), "bias": BIAS, **arrays_of(HOST.translate(WEIGHT))}
    for name, array in arrays.items():
        placed = {each: backend.put(arrays[each]) for each in arrays}
        placed[name], buffer = backend.put_in_buffer(array, 0, size)
        # Only the last two bytes of the input are shared.
        out = backend.reinterpret(buffer[array.nbytes - 2 :][:size], X.dtype, (rows, SHAPE[0]))
        x, bias = placed.pop("x"), placed.pop("bias")
        with pytest.raises(ValueError, match="overlap"):
            nc.linear(x, nc.Quantized(**placed, scheme="nvfp4", shape=SHAPE), bias, out=out)


@LIBRARIES
def test_x_cannot_be_its_own_out(backend):
    x = backend.put(normal((8, 64), "float16"))
    with pytest.raises(ValueError, match="overlap"):
        nc.linear(x, backend.translate(random_weight("nvfp4", (64, 64))), out=x)


MISTAKES = {
    "x too narrow": ({"x": X[:, :-1]}, ValueError, "511"),
    "x transposed": ({"x": X.T}, ValueError, "512"),
    "x a scalar": ({"x": np.array(1, np.float16)}, ValueError, r"\bx\b"),
    "x empty and too narrow": ({"x": X[:0, :-1]}, ValueError, "511"),
    "x in float64": ({"x": X.astype(np.float64)}, TypeError, "float64"),
    "x in integers": ({"x": X.astype(np.int32)}, TypeError, "int32"),
    "x in codes": ({"x": X.astype(np.uint8)}, TypeError, "uint8"),
    "x quantized": ({"x": WEIGHT}, TypeError, "Quantized"),
    "weight wide": ({"weight": normal(SHAPE)}, TypeError, "Quantized"),
    "weight missing": ({"weight": None}, TypeError, "Quantized"),
    "weight a vector": ({"weight": random_weight("nvfp4", (512,))}, ValueError, "weight"),
    "weight a batch": ({"weight": random_weight("nvfp4", (2, *SHAPE))}, ValueError, "weight"),
    "bias too short": ({"bias": BIAS[:-1]}, ValueError, "bias"),
    "bias of one value": ({"bias": BIAS[:1]}, ValueError, "bias"),
    "bias a matrix": ({"bias": BIAS[None]}, ValueError, "bias"),
    "bias in float64": ({"bias": BIAS.astype(np.float64)}, TypeError, "bias"),
    "bias in integers": ({"bias": BIAS.astype(np.int32)}, TypeError, "bias"),
    "bias a number": ({"bias": 1.0}, (TypeError, ValueError), "bias"),
    "out too small": ({"out": np.zeros((8, 79), np.float16)}, ValueError, "out"),
    "out flat": ({"out": np.zeros(640, np.float16)}, ValueError, "out"),
    "out in float32": ({"out": np.zeros((8, 80), np.float32)}, ValueError, "out"),
    "out with gaps": ({"out": lay_out(np.zeros((8, 80), np.float16), "sliced")}, ValueError, "contiguous"),
    "out a list": ({"out": []}, TypeError, "out"),
    "backend unknown": ({"backend": "abacus"}, ValueError, "backend"),
    "backend webgpu": ({"backend": "webgpu"}, nc.BackendError, "backend"),
}


@LIBRARIES
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(backend, mistake):
    changes, error, text = MISTAKES[mistake]
    right = {"x": X, "weight": WEIGHT, "bias": BIAS}
    # A plan for the right call must not let the wrong one through.
    check_linear(backend, *right.values())
    arguments = {name: backend.translate(value) for name, value in (right | changes).items()}
    with pytest.raises(error, match=text):
        nc.linear(**arguments)


def test_a_read_only_out_is_refused():
    out = np.zeros((8, 80), np.float16)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out"):
        HOST.run_into(out, "linear", X, WEIGHT)
    assert not out.any()


@LIBRARIES
def test_only_the_back_end_of_the_device_may_be_named(backend):
    own, other = ("cuda", "cpu") if backend.name.startswith("cuda") else ("cpu", "cuda")
    oracle.assert_close(backend.call("linear", X, WEIGHT, BIAS, backend=own), oracle.linear(X, WEIGHT, BIAS))
    with pytest.raises(nc.BackendError, match=other):
        backend.run("linear", X, WEIGHT, BIAS, backend=other)


@pytest.mark.parametrize("stray", ["x", "weight", "bias", "out"])
@pytest.mark.parametrize(
    ("backend", "other"),
    [("cpu-torch", "cpu"), ("cuda", "cpu"), ("cuda", "cpu-torch"), ("cuda-cupy", "cpu"), ("cuda-cupy", "cuda")],
    indirect=["backend"],
)
def test_devices_and_libraries_are_never_mixed(backend, other, stray):
    if BACKENDS[other].absence:
        pytest.skip(BACKENDS[other].absence)
    arguments = {"x": X, "weight": WEIGHT, "bias": BIAS, "out": np.zeros((8, 80), np.float16)}
    for usual, unusual in ((backend, BACKENDS[other]), (BACKENDS[other], backend)):
        nc.linear(**{name: usual.translate(value) for name, value in arguments.items()})
        placed = {name: (unusual if name == stray else usual).translate(value) for name, value in arguments.items()}
        with pytest.raises((TypeError, ValueError), match="weight" if stray == "x" else stray):
            nc.linear(**placed)


@only("cpu-torch", "cuda")
def test_a_part_that_has_shrunk_is_refused(backend):
    x, q = backend.put(X), backend.translate(WEIGHT)
    nc.linear(x, q)
    q.scales.resize_(79, 32)
    with pytest.raises(ValueError, match="scales must have shape"):
        nc.linear(x, q)


def check_between_guard_pages():
    from proofs import fences, workload

    for at_end in (True, False):
        with fences.fencing(HOST, at_end):
            for shape in ((1, 1), (3, 65), (17, 331), (16, 256), (5, 544)):
                workload.products(HOST, shape, ("nvfp4", "mxfp6_e3m2", "fp8_block"))


@pytest.mark.skipif(sys.platform == "win32", reason="this system has no mprotect")
@only("cpu", "cpu-haswell")
def test_no_byte_outside_an_array_is_touched(backend):
    # A stray access ends the process, so this is another one.
    script = "from tests.api import test_linear_arrays; test_linear_arrays.check_between_guard_pages()"
    run(sys.executable, "-X", "faulthandler", "-c", script)
