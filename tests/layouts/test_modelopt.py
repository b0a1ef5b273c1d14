"""ModelOpt's layout, and MXFP8 under its other names. ModelOpt is not among the test tools, so its formulas judge."""

import json

import numpy as np
import pytest

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.checks import actions, assert_reads_as, assert_values

UP = "model.layers.0.mlp.up_proj"
K = "model.layers.0.self_attn.k_proj"


def modelopt_values(tensors, module):
    """By its published formulas."""
    codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
    if codes.dtype == np.uint8:
        return files.fp4_values(codes) * (scales.astype(np.float32) * tensors[f"{module}.weight_scale_2"]).repeat(16, 1)
    if scales.dtype == np.uint8:
        return codes.astype(np.float32) * np.ldexp(np.float32(1), scales.astype(int) - 127).repeat(32, 1)
    return codes.astype(np.float32) * scales.reshape(-1, 1)


@pytest.mark.parametrize(
    ("scheme", "algorithm", "scales", "vllm_loads"),
    [
        ("nvfp4", "W4A16_NVFP4", {"weight_scale": ["F8_E4M3", [256, 8]], "weight_scale_2": ["F32", []]}, True),
        ("mxfp8", "MXFP8", {"weight_scale": ["U8", [256, 4]]}, True),
        ("fp8_channel", "FP8_PER_CHANNEL_PER_TOKEN", {"weight_scale": ["F32", [256]]}, True),
        ("fp8_tensor", "FP8", {"weight_scale": ["F32", []]}, False),
    ],
)
def test_what_we_write(tmp_path, source, converted, decoded, scheme, algorithm, scales, vllm_loads):
    output = converted(source, scheme, layout="modelopt", skip="*.o_proj.weight")
    assert converted.report["runtimes"]["vllm"]["loads"] is vllm_loads
    stored = files.read_raw(output)
    found = {name: [x["dtype"], x["shape"]] for name, x in stored.items() if name.startswith(f"{UP}.weight_")}
    assert found == {f"{UP}.{name}": form for name, form in scales.items()}
    expected = {f"{UP}.weight": modelopt_values(files.read(output), UP)}
    assert files.relative_error(files.llama()[f"{UP}.weight"], expected[f"{UP}.weight"]) < 0.1
    assert_reads_as(output, expected, decoded, "modelopt")

    side = json.loads((output / "hf_quant_config.json").read_text())["quantization"]
    description = files.config_of(output)["quantization_config"]
    assert side["quant_algo"] == description["quant_algo"] == algorithm
    assert side["exclude_modules"] == description["ignore"]
    assert {"lm_head", "model.layers.0.self_attn.o_proj"} < set(description["ignore"])
    (output / "config.json").write_text(json.dumps(files.CONFIG))
    assert_values(decoded(output), expected)

    # Another tool's lone file of whole tiles is refused, as its scales may be swizzled.
    nc.convert(source / "model.safetensors", tmp_path / "lone.safetensors", to=scheme, layout="modelopt")
    assert_values(decoded(tmp_path / "lone.safetensors"), expected)


def test_a_mix_names_each_layers_algorithm(source, converted, decoded):
    output = converted(source, "nvfp4", layout="modelopt", overrides={"*.self_attn.*": "fp8_channel"})
    description = files.config_of(output)["quantization_config"]
    assert description["quant_algo"] == "MIXED_PRECISION"
    assert description["quantized_layers"][UP] == {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    assert description["quantized_layers"][K] == {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    assert_values(decoded(output), {f"{x}.weight": modelopt_values(files.read(output), x) for x in (UP, K)})


@pytest.fixture
def calibrated(tmp_path):
    tensors = {
        f"{K}.weight": files.random_bytes(32, 32),
        f"{K}.weight_scale": files.random_bytes(32, 4, below=127).view(files.E4M3),
        **{
            f"{K}.{name}": np.array(x, "f4")
            for name, x in {"weight_scale_2": 0.25, "input_scale": 4, "k_scale": 3}.items()
        },
    }
    return files.write(tmp_path / "source", tensors, files.quantized_config("modelopt", quant_algo="NVFP4"))


def test_codes_and_calibration_survive_compressed_tensors(calibrated, converted):
    between = converted(calibrated, "nvfp4")
    assert files.read(between)[f"{K}.input_global_scale"] == 0.25
    back = converted(between, "nvfp4", layout="modelopt")
    assert files.read_raw(back) == files.read_raw(calibrated)
    side = json.loads((back / "hf_quant_config.json").read_text())["quantization"]
    assert (side["quant_algo"], side["kv_cache_quant_algo"]) == ("NVFP4", "FP8")


def test_codes_and_input_scales_survive_comfyui(calibrated, converted, decoded):
    between = converted(calibrated, "nvfp4", layout="comfyui")
    assert actions(converted.report) == {"keep codes"}
    assert_values(decoded(between), {f"{K}.weight": modelopt_values(files.read(calibrated), K)})
    expected = files.read_raw(calibrated)
    del expected[f"{K}.k_scale"]
    assert files.read_raw(converted(between, "nvfp4", layout="modelopt")) == expected


@pytest.mark.parametrize(
    ("scale_name", "fields"),
    [
        ("weight_scale_inv", {"quant_method": "mxfp8"}),
        ("weight_scale_inv", {"quant_method": "MXFP8"}),
        ("weight_scale_inv", {"quant_method": "fp8"}),
        ("weight_scale_inv", {}),
        ("weight_scale", {"quant_method": "mxfp8", "weight_block_size": [1, 32], "activation_scheme": "dynamic"}),
        ("weight_scale_inv", {"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}),
        ("weight_scale", {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
        ("weight_scale", {"quant_method": "modelopt_mxfp8", "quant_algo": "MXFP8"}),
    ],
)
def test_mxfp8_under_its_other_names(tmp_path, converted, decoded, scale_name, fields):
    codes, scales = files.fp8_codes(8, 96), files.random_bytes(8, 3, below=20) + 110
    expected = {"a.weight": modelopt_values({"a.weight": codes, "a.weight_scale": scales}, "a")}
    source = files.write(
        tmp_path / "source", {"a.weight": codes, f"a.{scale_name}": scales}, {"quantization_config": fields}
    )
    assert list(nc.inspect(source)["formats"]) == ["mxfp8"]
    assert_values(decoded(source), expected)
    output = converted(source, "mxfp8")
    assert actions(converted.report) == {"keep codes"}
    assert_values(decoded(output), expected)


def test_fp8_tiles_with_four_axes_of_scales(tmp_path, decoded):
    codes, scales = files.fp8_codes(256, 384), files.weights(2, 3, dtype=np.float32)
    tensors = {"a.weight": codes, "a.weight_scale": scales.reshape(2, 1, 3, 1)}
    source = files.write(tmp_path / "source", tensors, files.quantized_config("modelopt", quant_algo="fp8_pb_wo"))
    assert_values(decoded(source), {"a.weight": codes.astype(np.float32) * files.spread(scales, 128, 128, codes.shape)})
