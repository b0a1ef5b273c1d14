"""Writing schemes: the bytes against the oracle, whatever the size of a window."""

from pathlib import Path

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._checkpoint import comparison
from narrowcast._checkpoint.convert import kept_codes, shard, transfer
from narrowcast._checkpoint.tensors import windows
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import BF16, RULES, assert_same, config_of, read, weights, write


@pytest.mark.parametrize("scheme", nc.SCHEMES)
def test_our_layout_holds_the_oracles_bytes(tmp_path, converted, decoded, scheme):
    x = weights(130, 200)
    output = converted(write(tmp_path / "source", {"a.weight": x}), scheme, layout="narrowcast")
    report, stored, expected = (
        converted.report,
        read(output),
        oracle.quantize(x, scheme, rule=RULES.get(scheme, "best")),
    )
    assert_same(stored["a.weight:data"], expected.data)
    assert_same(stored["a.weight:scales"], expected.scales)
    assert_same(decoded(output)["a.weight"], oracle.dequantize(expected))
    assert report["relative_error"] == pytest.approx(files.relative_error(x, oracle.dequantize(expected)), rel=1e-4)


@pytest.mark.parametrize(("scheme", "most"), [("nvfp4", 0.0820), ("mxfp4", 0.1137)])
def test_the_error_of_the_search_on_a_real_model(smollm2, converted, scheme, most):
    output = converted(smollm2, scheme, rule="best")
    source, stored = read(Path(converted.report["source"])), read(output)
    names, error, signal = [name for name in source if name.endswith("_proj.weight")], 0, 0
    for name in names:
        scales = stored[f"{name}_scale"].astype(np.float32)
        scales = scales / stored[f"{name}_global_scale"] if scheme == "nvfp4" else np.exp2(scales - 127)
        values = files.fp4_values(stored[f"{name}_packed"]).reshape(*scales.shape, -1) * scales[..., None]
        exact = source[name].astype(np.float32).reshape(values.shape)
        error, signal = error + float(np.square(values - exact).sum()), signal + float(np.square(exact).sum())
    assert len(names) == 210
    assert np.sqrt(error / signal) <= most
    assert converted.report["relative_error"] == pytest.approx(np.sqrt(error / signal), rel=1e-4)


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e30])
@pytest.mark.parametrize("to", ["mxfp4", "f16"])
def test_the_reported_error_holds_where_squares_leave_float32(tmp_path, converted, decoded, to, size):
    x = weights(9, 96, dtype=np.float32) * np.float32(size if to == "mxfp4" else min(size, 1))
    output = converted(write(tmp_path / "source", {"a.weight": x}), to)
    reported = converted.report["relative_error"]
    assert reported == pytest.approx(files.relative_error(x, decoded(output)["a.weight"]), rel=1e-5)


def test_compressed_tensors_nvfp4(tmp_path, converted, decoded):
    x = weights(8, 64, dtype=np.float32)
    x[3, 5] = -0.75
    output = converted(write(tmp_path / "source", {"a.weight": x}), "nvfp4", rule="amax")
    stored, expected = read(output), oracle.quantize(x, "nvfp4", tensor_scale=np.float32(1) / np.float32(3584))
    assert_same(stored["a.weight_global_scale"], np.float32([3584]))
    assert_same(stored["a.weight_packed"], expected.data)
    assert_same(stored["a.weight_scale"], expected.scales.view(files.E4M3))
    scales = stored["a.weight_scale"].astype(np.float32) / np.float32(3584)
    assert_same(decoded(output)["a.weight"], files.fp4_values(expected.data) * scales.repeat(16, 1))


@pytest.mark.parametrize("largest", [0, 2.0**-140, 3e38])
@pytest.mark.parametrize("layout", ["compressed-tensors", "narrowcast"])
def test_extreme_tensors_stay_finite(tmp_path, converted, decoded, layout, largest):
    x = np.full((2, 16), largest, np.float32)
    result = decoded(converted(write(tmp_path / "source", {"a.weight": x}), "nvfp4", layout=layout))
    np.testing.assert_allclose(result["a.weight"], x, rtol=1e-6, atol=2.0**-126)


@pytest.mark.parametrize(("dtype", "expected"), [("bfloat16", BF16), ("float16", np.float16), ("float32", np.float32)])
def test_float_scales_are_chosen_in_the_models_dtype(tmp_path, converted, dtype, expected):
    x = weights(8, 256)
    stored = read(converted(write(tmp_path / "source", {"a.weight": x}, {"dtype": dtype}), "fp8_channel"))
    scales = (np.abs(x.astype(np.float32)).max(1, keepdims=True) / np.float32(448)).astype(expected)
    assert_same(stored["a.weight_scale"], scales)
    assert_same(stored["a.weight"], oracle.cast(x.astype(np.float32) / scales.astype(np.float32), "e4m3"))


def test_fused_layers_share_a_tensor_scale_across_shards(tmp_path, converted):
    sizes = {"0.gate_proj": 1, "0.up_proj": 2, "0.down_proj": 4, "1.gate_proj": 8}
    sizes |= {"0.q_proj": 1, "0.k_proj": 16, "0.v_proj": 2}
    source = write(tmp_path / "source", {f"{n}.weight": np.full((4, 16), s, BF16) for n, s in sizes.items()}, shards=3)
    stored = read(converted(source, "nvfp4"))
    assert [2688 / stored[f"{name}.weight_global_scale"][0] for name in sizes] == [2, 2, 4, 8, 16, 16, 16]


def test_tied_embeddings_stay_tied(source, converted):
    for options in ({}, {"only": "*"}):
        output = converted(source, "mxfp4", **options)
        assert_same(read(output)["model.embed_tokens.weight"], read(source)["model.embed_tokens.weight"])
        assert not any("lm_head" in name for name in read(output))
        assert "lm_head" in config_of(output)["quantization_config"]["ignore"]
    assert "tied" in converted.report["left_wide"]["model.embed_tokens.weight"]


def test_a_width_that_is_no_multiple_of_the_group_is_not_quantized(tmp_path, converted):
    tensors = {"layers.0.a.weight": weights(8, 128), "layers.0.b.weight": weights(8, 192)}
    source = write(tmp_path / "source", tensors)
    output = converted(source, "int4_group")
    assert (
        "192, is no multiple of the group size, 128 (--block 1x64" in converted.report["left_wide"]["layers.0.b.weight"]
    )
    assert "layers.0.b" in config_of(output)["quantization_config"]["ignore"]
    assert_same(read(output)["layers.0.b.weight"], tensors["layers.0.b.weight"])
    assert "layers.0.b.weight_packed" in read(converted(source, "int4_group", block=(1, 64)))


@pytest.mark.parametrize("config", [{"model_type": "gpt2"}, None])
def test_conv1d_weights(tmp_path, converted, decoded, config):
    tensors = {"h.0.attn.c_attn.weight": weights(32, 96), "h.0.attn.c_proj.weight": weights(32, 32)}
    source = write(tmp_path / "source", tensors, config)
    with pytest.raises(nc.CheckpointError, match=r"nothing to convert.*Conv1D.*--layout narrowcast"):
        converted(source, "mxfp4")
    for name, array in decoded(converted(source, "mxfp4", layout="narrowcast")).items():
        assert_same(array, oracle.dequantize(oracle.quantize(tensors[name].T, "mxfp4", rule="even")).T)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_tensor"])
def test_weights_that_are_not_finite_are_refused(tmp_path, scheme, bad):
    x = weights(4, 32, dtype=np.float64)
    x[3, 31] = bad
    source = write(tmp_path / "source", {"good.weight": weights(4, 32), "bad.weight": x})
    with pytest.raises(nc.CheckpointError, match=r"tensor bad.weight holds (NaN or infinite|weights beyond)"):
        nc.convert(source, tmp_path / "out", to=scheme)
    assert list(tmp_path.iterdir()) == [source]


def test_deepseek_tiles(tmp_path, converted):
    x = weights(192, 256)
    source = write(tmp_path / "source", {"a.weight": x})
    output, expected = converted(source, "fp8_block", layout="deepseek"), oracle.quantize(x, "fp8_block")
    assert_same(read(output)["a.weight"], expected.data.view(files.E4M3))
    assert_same(read(output)["a.weight_scale_inv"], expected.scales)
    assert config_of(output)["quantization_config"]["weight_block_size"] == [128, 128]
    assert "partial tiles" in converted.report["warnings"][0]

    output = converted(source, "fp8_block_ue8m0", layout="deepseek", rule="rceil")
    assert_same(read(output)["a.weight_scale_inv"], np.exp2(np.ceil(np.log2(expected.scales))))
    assert config_of(output)["quantization_config"]["scale_fmt"] == "ue8m0"


@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("nvfp4", {}),
        ("mxfp6_e2m3", {}),
        ("fp8_tensor", {}),
        ("fp8_channel", {}),
        ("fp8_block", {}),
        ("fp8_block", {"block": (3, 5), "layout": "deepseek"}),
        ("int4_group", {"block": (1, -1)}),
        ("mxfp8", {"block": (-1, 2), "rule": "floor"}),
        ("nvfp4", {"block": (50, 50)}),
        ("e2m1", {}),
    ],
    ids=str,
)
def test_the_size_of_a_window_changes_no_byte(tmp_path, monkeypatch, converted, to, options):
    tensors = {"wide.weight": weights(3, 3200), "tall.weight": weights(1100, 32), "square.weight": weights(160, 160)}
    tensors |= {"experts.gate_up_proj": weights(2, 64, 192), "experts.down_proj": weights(2, 96, 64)}
    source = write(tmp_path / "source", tensors, {"model_type": "llama4"})

    def outputs():
        first = converted(source, to, **options)
        others = [converted(first, "f32"), converted(first, "mxfp4"), converted(first, to, **options)]
        return [files.model_contents(folder) for folder in (first, *others)], comparison.compare(source, first)

    expected, error = outputs()
    monkeypatch.setattr(windows, "USUAL_VALUES", 600)
    for module in (transfer, shard):
        monkeypatch.setattr(module, "QUICK_VALUES", 600)
    for module in (windows, transfer, kept_codes, comparison):
        monkeypatch.setattr(module, "MOST_VALUES", 1000)
    actual, small_error = outputs()
    assert actual == expected
    assert small_error["tensors"] == pytest.approx(error["tensors"], rel=1e-4)


@pytest.mark.parametrize("length", [2**20, 2**23, 2**25 + 3])
@pytest.mark.parametrize("sides", [(1, 1), (1, 32)])
def test_a_long_row_is_cut_into_windows_of_the_usual_size(length, sides):
    sizes = [window.size for window in windows.windows(windows.Window(0, range(1), range(length)), sides)]
    assert (sum(sizes), max(sizes)) == (length, windows.USUAL_VALUES)
