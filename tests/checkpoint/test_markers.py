"""Markers of quantization in headers, configs, side files and names: read rightly, refused, or removed."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import narrowcast as nc
from narrowcast._checkpoint.layouts.checkpoint import read_checkpoint
from narrowcast._checkpoint.sources.markers import remove_markers, without_markers
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._checkpoint.tensors.windows import Window
from tests.checkpoint.files import E4M3, assert_same, fp4_values, fp8_codes, random_bytes, read, weights, write

KEY = "_quantization_metadata"
ONE = np.array(1, np.float32)
FP8 = {"a.weight": fp8_codes(8, 32), "a.weight_scale": np.array(0.3, np.float32)}
NVFP4 = {"a.weight": random_bytes(128, 64), "a.weight_scale": np.ones((128, 8), E4M3), "a.weight_scale_2": ONE}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def comfy(options, **fields):
    return {KEY: json.dumps({"format_version": "1.0", "layers": {"a": options}, **fields})}


def make(folder, tensors, metadata=None, documents=None):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata)
    for name, document in (documents or {}).items():
        (folder / name).write_text(json.dumps(document))
    return folder


def from_kitchen(tmp_path, format, shape):
    """A file that comfy-kitchen encoded, and the values that it decodes."""
    torch = pytest.importorskip("torch")
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    from safetensors.torch import save_file

    weight, path = torch.from_numpy(weights(*shape, dtype=np.float32)), tmp_path / "comfy.safetensors"
    if format == "nvfp4":
        tensor_scale = weight.abs().max() / 2688
        codes, scales = kitchen.quantize_nvfp4(weight, tensor_scale)
        expected = kitchen.dequantize_nvfp4(codes, tensor_scale, scales, torch.float32)
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": tensor_scale}
    else:
        codes, scales = kitchen.quantize_mxfp8(weight)
        expected = kitchen.dequantize_mxfp8(codes, scales, torch.float32)
        tensors = {"weight": codes, "weight_scale": scales.view(torch.uint8)}
    save_file({f"model.diffusion_model.a.{name}": x for name, x in tensors.items()}, path, comfy({"format": format}))
    return path, expected.numpy()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(128, 128), (400, 352)])
def test_comfyui_blocks_decode_as_comfy_kitchen_does(tmp_path, converted, decoded, format, shape):
    path, expected = from_kitchen(tmp_path, format, shape)
    (result,) = decoded(path).values()
    assert_same(result, expected)

    (tensor,) = read_checkpoint(open_model(path)).tensors.values()
    window = Window(0, range(shape[0] // 3, shape[0] - 5), range(83, shape[1] - 1))
    assert_same(tensor.values(window, False), expected[shape[0] // 3 : -5, 83:-1])

    (result,) = decoded(converted(path, format)).values()
    np.testing.assert_allclose(result, expected, rtol=3e-7)


def test_load_file_reads_comfyui_blocks(tmp_path):
    path, expected = from_kitchen(tmp_path, "nvfp4", (128, 128))
    (quantized,) = nc.load_file(path).values()
    np.testing.assert_allclose(nc.dequantize(quantized), expected, rtol=3e-7)


@pytest.mark.parametrize(
    "metadata",
    [
        comfy("float8_e4m3fn"),
        comfy({"format": "float8_e4m3fn", "full_precision_matrix_mult": True, "convrot": False}),
        {**comfy({"format": "float8_e4m3fn"}), "quantization_config": json.dumps({**MODELOPT, "quant_algo": "FP8"})},
        {"quantization": "fp8_e4m3fn", "quantized_by": "someone", "ss_quantize": "yes"},
    ],
)
def test_fp8_with_markers_that_are_understood(tmp_path, decoded, metadata):
    result = decoded(make(tmp_path / "source", {**FP8, "a.input_scale": ONE}, metadata))
    assert list(result) == ["a.weight"]
    assert_same(result["a.weight"], FP8["a.weight"].astype(np.float32) * FP8["a.weight_scale"])


def test_modelopt_scales_that_fill_no_tiles_cannot_be_swizzled(tmp_path, decoded):
    tensors = {**NVFP4, "a.weight": random_bytes(100, 64), "a.weight_scale": np.ones((100, 8), E4M3)}
    source = make(tmp_path / "source", tensors, {**comfy("nvfp4"), "quantization_config": json.dumps(MODELOPT)})
    assert_same(decoded(source)["a.weight"], fp4_values(tensors["a.weight"]))


def config(**fields):
    return {"config.json": fields}


def compressed(**fields):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **fields}}
    return config(quantization_config={"quant_method": "compressed-tensors", "config_groups": {"g": group}})


INT8 = {"a.weight": random_bytes(8, 32).view(np.int8), "a.weight_scale": np.ones(8, np.float16)}
CAST = {"a.weight": FP8["a.weight"]}


@pytest.mark.parametrize(
    ("tensors", "metadata", "documents", "message"),
    [
        (FP8, comfy({"format": "float8_new"}), None, "the format float8_new for a"),
        (INT8, comfy({"format": "int8_tensorwise", "convrot": True}), None, "the option convrot"),
        (NVFP4, comfy({"format": "nvfp4", "group_size": 32}), None, "the option group_size"),
        (FP8, comfy("float8_e4m3fn", format_version="2.0"), None, "format_version 2.0"),
        (FP8, comfy("float8_e4m3fn", rotation="hadamard"), None, "the option rotation"),
        (FP8, comfy("nvfp4"), None, "declares it as nvfp4"),
        (FP8, {KEY: "{"}, None, "not valid JSON"),
        (FP8, {KEY: '{"layers": []}'}, None, "no table of layers"),
        (NVFP4, comfy("nvfp4", layers={}), None, "gives no format"),
        ({**NVFP4, "a.bias": weights(100)}, comfy("nvfp4"), None, "with padding"),
        (NVFP4, comfy({"format": "nvfp4", "orig_shape": [128, 100]}), None, "with padding"),
        (NVFP4, comfy({"format": "nvfp4", "orig_shape": [128, "120"]}), None, "with padding"),
        ({**NVFP4, "a.weight_scale": np.ones((128, 7), E4M3)}, comfy("nvfp4"), None, "ComfyUI's scales must be"),
        (NVFP4, {"quantization_config": json.dumps(MODELOPT)}, None, "whether its scales are swizzled"),
        (NVFP4, {KEY: json.dumps(MODELOPT)}, None, "whether its scales are swizzled"),
        (NVFP4, comfy("nvfp4"), config(quantization_config=MODELOPT), "whether its scales are swizzled"),
        ({**NVFP4, "a.weight": random_bytes(112, 64)}, None, None, "does not fit a weight"),
        (NVFP4, None, config(quantization_config={**MODELOPT, "swap_weight_nibbles": True}), "swap_weight_nibbles"),
        (NVFP4, None, {"hf_quant_config.json": {"quantization": {"scale_layout": "swizzled"}}}, "scale_layout"),
        (NVFP4, {"quantization": "nvfp4"}, None, "the header key quantization = nvfp4"),
        (FP8, {"quant_format": "mxfp8"}, None, "the header key quant_format"),
        (CAST, {"mytool.quantization_info": "{}"}, None, "the header key mytool.quantization_info"),
        (CAST, {"a.weight": '{"_type": "Float8Tensor", "_data": {}}'}, None, "torchao"),
        (CAST, {"quantization_config": '{"method": "svdquant"}'}, None, "svdquant"),
        (CAST, {"config": '{"quantization_config": {"quant_method": "sdnq"}}'}, None, "sdnq"),
        ({"a.weight": np.ones((4, 4), np.uint32)}, {"format": "mlx"}, None, "MLX"),
        ({"a.in_proj_weight": np.ones((4, 4), np.uint32)}, {"format": "mlx"}, None, "MLX"),
        (CAST, None, config(quantization={"bits": 4, "group_size": 64}), "scale is missing from this mlx checkpoint"),
        (CAST, None, config(quantize="gptq"), "quantize = gptq"),
        (CAST, None, config(quant_config={"kind": "new"}), "quant_config = "),
        (INT8, None, config(quantization_bit=4), "quantization_bit = 4"),
        (INT8, None, {"quantize_config.json": {"bits": 4}}, "quantize_config.json"),
        (INT8, None, {"quantization_map.json": {}}, "Quanto"),
        (FP8, None, compressed(sub_block_structure=[1, 8]), "sub_block_structure"),
        (FP8, None, compressed(strategy="spiral"), "strategy = spiral"),
        ({**FP8, "scaled_fp8": np.zeros(2, E4M3)}, None, compressed(), "ComfyUI's scaled FP8"),
        ({**CAST, "a.scale_input": ONE}, None, None, "ComfyUI's scaled FP8"),
        ({"a.W_q": random_bytes(8, 8)}, None, None, "HQQ"),
        ({"a.W_q": weights(8, 8), "a.view_as_float": np.array(True)}, None, None, "HQQ"),
        ({**INT8, "a.quant_bias": ONE}, None, None, "ModelSlim"),
        ({"a.wscales": ONE}, None, None, "Nunchaku"),
        ({**CAST, "a.w_scale": ONE}, None, None, "a.w_scale is part of a quantization of a.weight"),
        ({**CAST, "a.weight.block_scale": ONE}, None, None, "a.weight.block_scale is part"),
        ({**INT8, "a.weight_offset": ONE}, None, None, "a.weight_offset is part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_marker_that_is_not_understood_is_refused(tmp_path, tensors, metadata, documents, message):
    source = make(tmp_path / "source", tensors, metadata, documents)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(source, tmp_path / "out", to="bf16")


CODEC = {
    **{"num_quantizers": 8, "quantization_dim": 4, "quantization": "rvq", "quantize": True, "quant_mode": False},
    **{"quant_config": {"bits": 14}, "quantizer_config": {"codebook_size": 16}, "quantization_bit": 0},
}


def test_models_that_quantize_their_latents_are_ordinary(tmp_path, converted, decoded):
    names = ("quantize.embedding.weight", "quant_conv.weight", "quantizer.codevectors", "quantizer.weight_proj.weight")
    tensors = {name: weights(32, 32) for name in (*names, "mlp.weight", "mlp.scale", "vq.codebook")}
    source = write(tmp_path / "source", {**tensors, "position_ids": np.zeros((1, 4), np.int64)}, CODEC)
    assert decoded(source).keys() == decoded(converted(source, "fp8_channel")).keys() == {*tensors, "position_ids"}
    kept = dict(CODEC)
    remove_markers(kept)
    assert kept == CODEC


@pytest.mark.parametrize("name", ["W_q", "attention.W_q", "mlp.scale_input", "vq.quant_bias"])
def test_a_float_parameter_with_a_common_name_is_ordinary(tmp_path, decoded, name):
    tensors = {name: weights(8, 8, dtype=np.float32), "mlp.weight": weights(8, 8)}
    assert_same(decoded(write(tmp_path / "source", tensors))[name], tensors[name])


def test_markers_beside_wide_weights_are_leftovers(tmp_path, converted):
    stale = {"quantize_config.json": {"bits": 4}, "recipe.yaml": {}}
    converted(make(tmp_path / "source", {"a.weight": weights(8, 8)}, comfy("nvfp4"), stale), "f32")
    assert converted.report["left_out_files"] == list(stale)


def test_a_file_of_the_first_release_opens_with_its_sources_stale_key(tmp_path, source, decoded):
    path = tmp_path / "narrow.safetensors"
    nc.convert(source / "model.safetensors", path, to="nvfp4")
    expected = decoded(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(read(path), path, metadata | {"quantization": "fp8_scaled"})
    for name, values in decoded(path).items():
        assert_same(values, expected[name])


def with_stale_marker(folder, metadata, fields):
    """As the first release copied it from a source that had been decoded to bf16 before."""
    path, config_path = folder / "model.safetensors", folder / "config.json"
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    save_file(read(path), path, metadata)
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | fields))
    return folder


STALE_MARKERS = [
    ({}, {"quantization": {"bits": 4, "group_size": 64}}),
    ({}, {"text_config": {"quantization": {"bits": 4, "group_size": 64}}}),
    ({}, {"quantize": "gptq"}),
    ({}, {"quantization_bit": 4}),
    ({"quantization": "fp8_scaled"}, {}),
    ({"a.weight": '{"_type": "Float8Tensor"}'}, {}),
]


@pytest.mark.parametrize("layout", ["narrowcast", "compressed-tensors"])
@pytest.mark.parametrize(("metadata", "fields"), STALE_MARKERS)
def test_a_folder_of_the_first_release_opens_with_a_stale_marker(source, converted, decoded, layout, metadata, fields):
    folder = converted(source, "nvfp4", layout=layout)
    expected = decoded(folder)
    (folder / "narrowcast.json").unlink()
    result = decoded(with_stale_marker(folder, metadata, fields))
    assert result.keys() == expected.keys()
    for name, values in result.items():
        assert_same(values, expected[name])


@pytest.mark.parametrize(("metadata", "fields"), STALE_MARKERS)
def test_a_marker_added_to_a_later_releases_folder_is_refused(source, converted, metadata, fields):
    folder = with_stale_marker(converted(source, "nvfp4"), metadata, fields)
    with pytest.raises(nc.CheckpointError, match="which cannot be read"):
        converted(folder, "bf16")


def test_stale_header_keys_are_dropped():
    kept = {"format": "pt", "modelspec.title": "quantized", "ss_quantize": "1", "quantize.embedding.weight": "tied"}
    stale = (
        KEY,
        "quantization_config",
        "quantized_by",
        "narrowcast.origins",
        "modelspec.hash_sha256",
        "sshs_model_hash",
    )
    torchao = {"tensor_names": '["a"]', "a": '{"_type": "Tensor"}'}
    embedded = {"config": '{"layers": 2, "quantization_config": {}}'}
    assert without_markers(kept | dict.fromkeys(stale, "1") | torchao | embedded) == kept | {"config": '{"layers": 2}'}
    assert without_markers({"config": "free text"}) == {"config": "free text"}


def test_stale_config_keys_are_dropped():
    fields = {"dim": 4, "quantization": {"qformat_weight": "fp8_e4m3"}, "quantization_bit": 8}
    fields["text_config"] = {"quantization_config": MODELOPT, "compression_config": None}
    remove_markers(fields)
    assert fields == {"dim": 4, "text_config": {}}
