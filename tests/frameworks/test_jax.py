"""JAX arrays go in, and come back as JAX arrays."""

import pickle

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import Backend, assert_same
from tests.api.products import DTYPES, MANY_ROWS, check_linear
from tests.api.test_process import run_script
from tests.frameworks.calls import assert_all_right, call_all
from tests.oracle.inputs import normal
from tests.oracle.weights import random_weight

jax = pytest.importorskip("jax")
X = normal((5, 37))


class Jax(Backend):
    def __init__(self, device):
        super().__init__("jax", 1)
        self.device = device

    def put(self, array):
        return jax.device_put(array, self.device)

    def get(self, array):
        assert isinstance(array, jax.Array) and array.devices() == {self.device}
        return np.asarray(array)


@pytest.fixture(params=["cpu", "cuda", "cuda-adapter-on-cpu"])
def arrays(request, monkeypatch):
    if request.param == "cuda":
        if jax.default_backend() != "gpu":
            pytest.skip("JAX finds no GPU")
        return Jax(jax.devices()[0])
    device = jax.devices("cpu")[0]
    if request.param != "cpu":
        from narrowcast._arrays import jax as adapter
        from narrowcast._backends.device import HOST

        library = adapter.DeviceLibrary(device, HOST)
        monkeypatch.setattr(adapter, "_library", lambda device: library)
    return Jax(device)


@pytest.fixture
def host():
    return Jax(jax.devices("cpu")[0])


def test_every_call(arrays):
    placed = arrays.put(X)
    assert_all_right(arrays, call_all(nc, placed), X)
    oracle.assert_same(arrays.get(placed), X)


def test_shapes_scalars_and_range_errors(arrays):
    for x in (np.array(1.3, np.float32), normal((0, 3))):
        arrays.check("round", x, "e4m3", scale=np.array(0.3, np.float32))
    arrays.check("quantize", normal((2, 0)), "fp8_channel")
    arrays.check("quantize", normal((3, 37), "bfloat16"), "nvfp4", tensor_scale=np.array(0.5, np.float32))
    assert arrays.check("encode", X * 20, "e3m2", scale=np.array(0.5, np.float32), overflow="raise").value


def test_a_column_major_array(arrays):
    from jax.experimental.layout import Format, Layout

    placed = arrays.put(X)
    columns = jax.device_put(placed, Format(Layout((1, 0)), placed.sharding))
    oracle.assert_same(arrays.get(nc.encode(columns, "e4m3")), oracle.encode(X, "e4m3"))


def test_out_is_refused(arrays):
    with pytest.raises(ValueError, match="out cannot be used with JAX"):
        nc.round(arrays.put(X), "e4m3", out=arrays.put(X))


def test_float64_is_never_narrowed_in_silence(arrays):
    codes = oracle.encode(X, "e4m3")
    with pytest.raises(TypeError, match="jax_enable_x64"):
        arrays.run("decode", codes, "e4m3", dtype="float64")
    with jax.enable_x64(True):
        arrays.check("decode", codes, "e4m3", dtype="float64")


def test_a_quantized_is_saved_and_pickled(arrays, tmp_path):
    q, expected = arrays.run("quantize", X, "nvfp4"), oracle.quantize(X, "nvfp4")
    nc.save_file({"q": q}, tmp_path / "q.safetensors")
    # JAX unpickles onto its default device, which the CPU's stand-in adapter could not read if it were a GPU.
    with jax.default_device(arrays.device):
        unpickled = pickle.loads(pickle.dumps(q))
    for again in (nc.load_file(tmp_path / "q.safetensors")["q"], unpickled):
        oracle.assert_same(np.asarray(nc.dequantize(again)), oracle.dequantize(expected))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int4"])
def test_narrow_dtypes_on_the_host(host, dtype):
    host.check("cast", host.check("cast", X, dtype), "float16")


@pytest.mark.parametrize(("scheme", "parts"), [("nvfp4", 3), ("q4_k", 5)])
def test_a_quantized_is_a_pytree(host, scheme, parts):
    q = host.run("quantize", X, scheme)
    assert len(jax.tree.leaves(q)) == parts
    assert_same(host.fetch(jax.jit(lambda q: q)(q)), oracle.quantize(X, scheme))


def test_a_tracer_is_refused_and_the_advice_works(host):
    def convert(x):
        return nc.round(x, "e4m3")

    for transform in (jax.jit, jax.vmap, jax.jacfwd):
        with pytest.raises(TypeError, match="pure_callback"):
            transform(convert)(host.put(X))
    result = jax.jit(lambda x: jax.pure_callback(lambda x: convert(np.asarray(x)), x, x))(host.put(X))
    oracle.assert_same(host.get(result), oracle.round(X, "e4m3"))


def test_a_sharded_array_is_refused_and_its_shards_stay_where_they_are():
    script = """
        import jax, numpy as np
        import narrowcast as nc
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
        x = jax.device_put(np.ones(4, np.float32), sharding)
        try:
            nc.encode(x, "e4m3")
        except ValueError as error:
            print("addressable_shards" in str(error))
        print([nc.encode(shard.data, "e4m3").device.id for shard in x.addressable_shards])
    """
    assert run_script(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split("\n") == ["True", "[0, 1]"]


def test_swizzled_scales_stay_so_through_jit(host):
    expected = oracle.quantize(X, "nvfp4", axis=0, swizzled=True)
    q = jax.jit(lambda q: q)(host.run("quantize", X, "nvfp4", axis=0, swizzled=True))
    assert_same(host.fetch((q, nc.dequantize(q))), (expected, oracle.dequantize(expected)))


@pytest.mark.usefixtures("small_strips")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("leading", [(), (2, 4), (MANY_ROWS,), (0,)], ids=str)
def test_linear(arrays, leading, dtype):
    check_linear(arrays, normal((*leading, 512), dtype), random_weight("nvfp4", (80, 512)), normal(80, dtype))


def test_linear_takes_no_out_and_no_tracer(host):
    x, q = host.put(normal((8, 512))), host.translate(random_weight("nvfp4", (80, 512)))
    with pytest.raises((TypeError, ValueError), match="out"):
        nc.linear(x, q, out=host.put(np.zeros((8, 80), np.float32)))
    with pytest.raises(TypeError, match="jit"):
        jax.jit(lambda x: nc.linear(x, q))(x)
    with pytest.raises((TypeError, ValueError), match="weight"):
        nc.linear(normal((8, 512)), q)
