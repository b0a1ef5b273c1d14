"""nc.save_file and nc.load_file."""

import json
import os
import sys

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._api.quantized import arrays_of, unchecked_quantized
from narrowcast._spec.schemes import FittedScheme
from tests import oracle
from tests.api import harness
from tests.api.test_process import run_script
from tests.checkpoint import files
from tests.checkpoint.files import assert_same, weights

SCHEMES = [
    *nc.SCHEMES.values(),
    nc.Scheme(nc.FloatFormat(2, 2, specials="finite", bias=0, name="mine"), (4, 8), "float16"),
    nc.Scheme(nc.IntFormat(3), None, "e4m3", two_level=True),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_quantized_arrays_come_back_and_convert(path, decoded, scheme):
    saved = {str(shape): nc.quantize(weights(*shape), scheme) for shape in [(2, 5, 37), (150,), (0, 32)]}
    nc.save_file(saved, path)
    loaded, wide = nc.load_file(path), decoded(path)
    assert loaded.keys() == saved.keys()
    for name, q in saved.items():
        assert (loaded[name].scheme, loaded[name].shape) == (scheme, q.shape)
        assert loaded[name].tensor_scale == q.tensor_scale
        assert_same(loaded[name].data, q.data)
        assert_same(loaded[name].scales, q.scales)
        assert_same(wide[name], nc.dequantize(q))


def asymmetric(zero_point):
    """A Quantized of int8 with a zero point for each 16 values, and the values that it stands for."""
    codes = files.random_bytes(4, 32)
    scales = np.abs(weights(4, 2, dtype=np.float32))
    points = (files.random_bytes(4, 2, below=20).view(np.int8) - 10).astype(zero_point)
    scheme = FittedScheme("int8", (1, 16), "float32", zero_point=zero_point)
    held_points = points.view(np.uint8) if zero_point == "int8" else points
    q = unchecked_quantized(scheme, (4, 32), {"data": codes, "scales": scales, "zero_points": held_points})
    values = (codes.view(np.int8) - files.spread(points, 1, 16, (4, 32))) * files.spread(scales, 1, 16, (4, 32))
    return q, values


@pytest.mark.parametrize("zero_point", ["float32", "float16", "int8"])
def test_a_scheme_with_a_further_part_comes_back_and_converts(tmp_path, path, decoded, zero_point):
    q, values = asymmetric(zero_point)
    nc.save_file({"a.weight": q}, path)
    assert files.read(path).keys() == {"a.weight:data", "a.weight:scales", "a.weight:zero_points"}
    assert_same(decoded(path)["a.weight"], values)

    kept = tmp_path / "kept.safetensors"
    report = nc.convert(path, kept, to="bf16", overrides={"*": "keep"})
    assert (report["layout"], report["tensors"]["a.weight"]["action"]) == ("narrowcast", "keep codes")
    for file in (path, kept):
        loaded = nc.load_file(file)["a.weight"]
        assert (loaded.scheme, loaded.shape) == (q.scheme, q.shape)
        assert arrays_of(loaded).keys() == arrays_of(q).keys()
        for name, array in arrays_of(q).items():
            assert_same(getattr(loaded, name), array)


def test_another_tools_zero_points_are_decoded_and_loaded_but_not_kept(path, converted, decoded):
    q, values = asymmetric("int8")
    codes, points = q.data.view(np.int8), q.zero_points.view(np.int8)
    files.save_file({"a.weight": codes, "a.weight_scale": q.scales, "a.weight_zero_point": points}, path)
    assert_same(decoded(path)["a.weight"], values)
    assert_same(nc.dequantize(nc.load_file(path)["a.weight"]), values)
    with pytest.raises(nc.CheckpointError, match="cannot be kept as it is"):
        converted(path, "bf16", overrides={"*": "keep"})


def test_plain_arrays_are_ordinary_safetensors(path):
    saved = {
        "strided": weights(4, 6).T[::2],
        "swapped": np.arange(3, dtype=">i4"),
        "0-d": np.float32(2),
        "": np.zeros(0),
    }
    saved |= {"fp8": weights(3, 3, dtype=files.E4M3), "a.weight_scale": np.ones(2, bool), "a.qweight": np.arange(2)}
    nc.save_file(saved, path, metadata={"note": "é"})
    for loaded in (nc.load_file(path), files.read(path)):
        assert loaded.keys() == saved.keys()
        for name, array in saved.items():
            assert_same(loaded[name], np.asarray(array, array.dtype.newbyteorder("=")))


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e3m2fn", "int4", "uint2", "float8_e3m4"])
def test_arrays_of_any_narrow_dtype(path, dtype):
    saved = {str(shape): oracle.cast(np.asarray(weights(*shape) * 40), dtype) for shape in [(3, 5), (2, 8), ()]}
    nc.save_file(saved, path)
    for name, array in nc.load_file(path).items():
        assert_same(array, saved[name])


def test_torch_and_jax_arrays(path):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    x = weights(4, 32)
    tensor = torch.from_numpy(x.astype(np.float32)).bfloat16()
    nc.save_file({"t": tensor.T.requires_grad_(), "q": nc.quantize(tensor, "nvfp4"), "j": jnp.asarray(x)}, path)
    loaded = nc.load_file(path)
    assert_same(loaded["t"], x.T)
    assert_same(loaded["j"], x)
    assert_same(loaded["q"].data, oracle.quantize(x, "nvfp4").data)


def test_a_missing_folder_is_named_by_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/a\.safetensors"):
        nc.save_file({"a": np.ones(1)}, tmp_path / "absent" / "a.safetensors")


def test_load_file_reads_other_layouts(source, converted):
    name = "model.layers.0.mlp.up_proj.weight"
    for to in ("mxfp4", "fp8_tensor", "int4_group", "nvfp4"):
        output = converted(source, to)
        values = nc.dequantize(nc.load_file(output / "model.safetensors")[name])
        np.testing.assert_allclose(values, files.read(converted(output, "f32"))[name], rtol=3e-7)


def version_one(path, version=1, shape=(1, 3)):
    scheme = {"element": "float4_e2m1fn", "block": [1, 16], "scale": "float8_e4m3fn", "two_level": True}
    record = {"version": version, "tensors": {"w": {"shape": shape, "scheme": scheme}}}
    parts = {"w:data": np.uint8([[0xA1, 0x07]]), "w:scales": np.uint8([[0x40]]), "w:tensor_scale": np.array(3, "f")}
    files.save_file(parts, path, {"narrowcast": json.dumps(record)})
    return path


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"version": 2}, "newer narrowcast"), ({"shape": (1, 64)}, "w:data must be U8"), ({"shape": ()}, "metadata")],
)
def test_metadata_is_checked(path, fields, message):
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_file(version_one(path, **fields))


@pytest.mark.parametrize(
    ("tensors", "options", "error"),
    [
        ({1: np.ones(1)}, {}, TypeError),
        ({"a": np.array(["text"])}, {}, TypeError),
        ([np.ones(1)], {}, TypeError),
        ({"a": np.ones(1)}, {"metadata": {"a": 1}}, TypeError),
        ({"a": np.ones(1)}, {"metadata": "text"}, TypeError),
        ({"a": np.ones(1)}, {"metadata": {"narrowcast": ""}}, ValueError),
        ({"__metadata__": np.ones(1)}, {}, ValueError),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, tensors, options, error):
    path.write_text("old")
    with pytest.raises(error):
        nc.save_file(tensors, path, **options)
    assert files.contents(path.parent) == {path.name: b"old"}


def test_a_refusal_names_the_tensor_or_the_path(path):
    with pytest.raises(TypeError, match=r"'optimizer'.*not dict"):
        nc.save_file({"a": np.ones(1), "optimizer": {}}, path)
    with pytest.raises(ValueError, match="is a folder"):
        nc.save_file({}, path.parent)
    with pytest.raises(TypeError, match="path must be"):
        nc.load_file(None)


@pytest.mark.parametrize("part", ["data", "scales", "tensor_scale"])
@pytest.mark.parametrize("length", [2, 4096])
def test_a_part_that_was_resized_in_place_is_refused_as_dequantize_refuses_it(path, part, length):
    q = nc.quantize(weights(4, 32), "nvfp4")
    q = nc.Quantized(q.data.copy(), q.scales.copy(), scheme=q.scheme, shape=q.shape, tensor_scale=q.tensor_scale.copy())
    getattr(q, part).resize(length, refcheck=False)
    with pytest.raises(ValueError, match=f"{part} must have shape") as expected:
        nc.dequantize(q)
    with pytest.raises(ValueError) as refusal:
        nc.save_file({"w": q, "next": np.ones(9999)}, path)
    assert str(refusal.value) == f"tensor 'w': {expected.value}"
    assert not os.listdir(path.parent)


def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="a pipe"):
        nc.save_file({"a": np.ones(1)}, path)
    assert path.is_fifo()


def test_a_meta_tensor_has_nothing_to_save(path):
    empty = pytest.importorskip("torch").empty(3, 32, device="meta")
    for value in (empty, nc.quantize(empty, "mxfp4")):
        with pytest.raises(TypeError, match=r"'a'.*no values"):
            nc.save_file({"a": value}, path)
    assert not path.exists()


def test_complex_values_survive_a_byte_swap_and_a_lazy_conjugate(path):
    conjugate = pytest.importorskip("torch").tensor([1 - 2j]).conj()
    nc.save_file({"swapped": np.array([1 + 2j], ">c8"), "conjugate": conjugate}, path)
    assert [value.tolist() for value in nc.load_file(path).values()] == [[1 + 2j]] * 2


def test_any_metadata_that_is_saved_lets_the_file_load(path):
    nc.save_file({"a": np.ones(1)}, path, metadata={"quantization_config": "none"})
    assert nc.load_file(path)["a"].tolist() == [1]


def test_equal_formats_keep_their_own_names_in_files(tmp_path):
    for name in ("first", "second"):
        scheme = nc.Scheme(nc.FloatFormat(2, 1, specials="finite", name=name), (1, 16), "e4m3")
        nc.save_file({"a.weight": nc.quantize(np.ones((2, 16), np.float32), scheme)}, tmp_path / "a.safetensors")
        assert nc.load_file(tmp_path / "a.safetensors")["a.weight"].scheme.element.name == name
        report = nc.convert(tmp_path / "a.safetensors", tmp_path / name, to=scheme)
        assert report["target"].startswith(name) and report["tensors"]["a.weight"]["to"].startswith(name)


@harness.only("cpu", "cpu-torch", "cuda", "cuda-cupy")
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_group"])
def test_swizzled_scales_and_views_are_stored_in_their_plain_order(backend, path, scheme):
    x = weights(3, 130, 40, dtype=np.float32)
    scale = {"tensor_scale": 0.25} if scheme == "nvfp4" else {}
    plain, swizzled = (backend.translate(oracle.quantize(x, scheme, swizzled=each, **scale)) for each in (False, True))
    nc.save_file({"all": swizzled, "last rows": swizzled[1, 128:], "strided": plain[::2, 1::3]}, path)
    loaded = nc.load_file(path)
    for name, values in {"all": x, "last rows": x[1, 128:], "strided": x[::2, 1::3]}.items():
        harness.assert_same(harness.HOST.fetch(loaded[name]), oracle.quantize(values, scheme, **scale))


DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int8", "uint8"]
FLOAT16_SCALES = oracle.Scheme(oracle.get_format("int4"), (1, 8), oracle.get_format("float16"))


def save_samples(path, dtypes):
    x = np.abs(weights(2, 3, 40, dtype=np.float32)) * 50
    saved = {dtype: oracle.cast(x, dtype) for dtype in dtypes}
    saved |= {"0-d": np.array(3, np.int32), "empty": np.zeros((0, 3), np.float16), "bool": x > 1}
    schemes = {"nvfp4": "nvfp4", "fp8_tensor": "fp8_tensor", "float16 scales": FLOAT16_SCALES}
    saved |= {name: oracle.quantize(x, scheme) for name, scheme in schemes.items()}
    nc.save_file({name: harness.HOST.translate(value) for name, value in saved.items()}, path)
    return saved


@harness.only("cpu-torch", "cuda", "cuda-cupy")
def test_load_into_torch_or_cupy(backend, path):
    saved = save_samples(path, filter(backend.holds, DTYPES))
    options = {"library": "cupy"} if backend.name == "cuda-cupy" else {"library": "torch", "device": backend.device}
    loaded = nc.load_file(path, **options)
    assert loaded.keys() == saved.keys()
    for name, expected in saved.items():
        harness.assert_same(backend.fetch(loaded[name]), expected)
    assert_same(backend.get(nc.dequantize(loaded["nvfp4"])), oracle.dequantize(saved["nvfp4"]))


@pytest.mark.parametrize("device", [None, "cpu", "cpu:0"])
def test_load_into_jax(path, device):
    jax = pytest.importorskip("jax")
    saved = save_samples(path, DTYPES)
    loaded = nc.load_file(path, library="jax", device=device)
    leaves = jax.tree.leaves(loaded)
    assert {leaf.device for leaf in leaves} == {jax.devices(device and "cpu")[0]}
    for name, value in jax.tree.map(np.asarray, loaded).items():
        harness.assert_same(harness.HOST.fetch(value), saved[name])


def test_what_is_loaded_first_in_a_process_is_a_pytree(path):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    nc.save_file({"w": nc.quantize([1.0], "nvfp4")}, path)
    script = f"""
        import jax, narrowcast as nc
        from torch.utils import _pytree
        print(len(_pytree.tree_leaves(nc.load_file({str(path)!r}, library="torch"))))
        print(len(jax.tree.leaves(nc.load_file({str(path)!r}, library="jax", device="cpu"))))
    """
    assert run_script(script).split() == ["3", "3"]


def test_fp4_comes_back_to_torch_in_pairs(path):
    torch = pytest.importorskip("torch")
    codes = torch.from_numpy(files.random_bytes(3, 5))
    nc.save_file({"a": codes.view(torch.float4_e2m1fn_x2)}, path)
    loaded = nc.load_file(path, library="torch")["a"]
    assert loaded.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(loaded.view(torch.uint8), codes)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        ("float32", {"library": "pt"}, ValueError, "library must be one of 'numpy', 'torch'"),
        ("float32", {"device": "cuda"}, ValueError, "device must be 'cpu' for NumPy"),
        ("float32", {"library": "torch", "device": 1.5}, TypeError, "device must be a torch.device"),
        ("float32", {"library": "jax", "device": "cpu:99"}, ValueError, "JAX has no device 'cpu:99'"),
        ("float6_e3m2fn", {"library": "torch"}, TypeError, "'a': torch has no usable dtype for float6_e3m2fn"),
        ("float4_e2m1fn", {"library": "torch"}, TypeError, "'a': torch has no usable dtype for float4_e2m1fn"),
        ("float64", {"library": "jax"}, TypeError, "'a': .*jax_enable_x64"),
    ],
)
def test_a_load_that_cannot_be_done_says_why(path, dtype, options, error, message):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    nc.save_file({"a": oracle.cast(np.ones((2, 3)), dtype)}, path)
    with pytest.raises(error, match=message):
        nc.load_file(path, **options)


def test_a_library_that_is_not_installed_is_named(path, monkeypatch):
    nc.save_file({}, path)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ModuleNotFoundError, match="library='cupy' needs that package"):
        nc.load_file(path, library="cupy")
