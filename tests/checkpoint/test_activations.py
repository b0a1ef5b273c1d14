"""A conversion that keeps the codes keeps the source's other settings, and its scales for them."""

import json

import numpy as np
import pytest

from tests.checkpoint import files
from tests.checkpoint.files import E4M3, assert_same, config_of, fp8_codes, quantized_config, read, weights, write

ATTENTION = "model.layers.0.self_attn"
OUTPUT, UNQUANTIZED = f"{ATTENTION}.o_proj", "model.layers.0.mlp.down_proj.weight"
STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def settings(folder):
    config = config_of(folder)["quantization_config"]
    return [group["input_activations"] for group in config["config_groups"].values()], config["kv_cache_scheme"]


@pytest.mark.parametrize("to", ["fp8_channel", "fp8_block", "int8_channel", "mxfp8"])
def test_dynamic_activations_are_kept_unless_turned_off(source, converted, decoded, to):
    first = converted(source, to, runtime="vllm")
    assert settings(first)[0][0]["dynamic"] is True
    again = converted(first, to)
    assert config_of(again) == config_of(first)
    assert files.read_raw(again) == files.read_raw(first)
    weight_only = converted(first, to, activations="none")
    assert files.read_raw(weight_only) == files.read_raw(converted(source, to))
    assert settings(weight_only) == ([None], None)


def test_new_codes_drop_the_setting_and_say_so(source, converted):
    output = converted(converted(source, "fp8_channel", activations="dynamic"), "nvfp4")
    assert settings(output) == ([None], None)
    assert "the source quantizes activations and the output does not" in converted.report["warnings"][0]


def test_deepseeks_dynamic_activations_become_groups(source, converted):
    (inputs,), _ = settings(converted(converted(source, "fp8_block", layout="deepseek"), "fp8_block"))
    assert (inputs["strategy"], inputs["group_size"], inputs["dynamic"]) == ("group", 128, True)


@pytest.fixture
def calibrated(tmp_path):
    tensors = {
        f"{OUTPUT}.weight": fp8_codes(128, 128),
        f"{OUTPUT}.weight_scale": np.float32([2]),
        UNQUANTIZED: weights(128, 128),
    }
    tensors |= {f"{OUTPUT}.input_scale": np.float32([3])}
    tensors |= {f"{ATTENTION}.k_scale": np.float32([4]), f"{ATTENTION}.v_scale": np.float32([5])}
    group = {"targets": ["Linear"], "weights": STATIC, "input_activations": STATIC}
    fields = {"config_groups": {"g": group}, "kv_cache_scheme": STATIC, "ignore": [UNQUANTIZED.removesuffix(".weight")]}
    return write(tmp_path / "calibrated", tensors, quantized_config("compressed-tensors", **fields), shards=2)


@pytest.mark.parametrize("runtime", [None, "vllm"])
def test_static_scales_the_cache_and_unquantized_layers_are_kept(calibrated, converted, runtime):
    output = converted(calibrated, "fp8_tensor", runtime=runtime)
    assert files.read_raw(output) == files.read_raw(calibrated)
    assert settings(output) == ([STATIC], STATIC)
    assert not converted.report["warnings"]


def test_static_scales_survive_another_layout(calibrated, converted):
    other = converted(calibrated, "fp8_tensor", layout="deepseek")
    assert config_of(other)["quantization_config"]["activation_scheme"] == "static"
    back = converted(other, "fp8_tensor")
    assert files.read_raw(back) == files.read_raw(calibrated)
    assert settings(back)[0][0].items() >= STATIC.items() <= settings(back)[1].items()


def test_scales_with_no_place_or_no_use_are_dropped(calibrated, converted):
    for options in ({"to": "fp8_tensor", "layout": "narrowcast"}, {"to": "nvfp4"}, {"to": "bf16"}):
        assert not any(name.endswith(("input_scale", "k_scale")) for name in read(converted(calibrated, **options)))
        assert any("are dropped" in warning for warning in converted.report["warnings"])
    stored = read(converted(calibrated, "fp8_tensor", activations="dynamic"))
    assert f"{OUTPUT}.input_scale" not in stored and f"{ATTENTION}.k_scale" in stored


@pytest.mark.parametrize(
    ("options", "is_copied"),
    [
        ({"to": "fp8_tensor"}, True),
        ({"to": "nvfp4", "runtime": "vllm"}, True),
        ({"to": "nvfp4"}, False),
        ({"to": "fp8_tensor", "only": "*_proj.weight"}, False),
        ({"to": "fp8_tensor", "overrides": {UNQUANTIZED: "fp8_channel"}}, False),
    ],
    ids=str,
)
def test_what_the_source_did_not_quantize(calibrated, converted, options, is_copied):
    converted(calibrated, **options)
    assert (converted.report["tensors"][UNQUANTIZED]["action"] == "copy") == is_copied


def test_modelopts_scales_take_the_names_and_sense_of_compressed_tensors(tmp_path, converted):
    tensors = {f"{OUTPUT}.weight": files.random_bytes(8, 32), f"{OUTPUT}.weight_scale": np.ones((8, 4), E4M3)}
    tensors |= {f"{OUTPUT}.weight_scale_2": np.float32(0.5), f"{OUTPUT}.input_scale": np.float32(0.125)}
    tensors |= {f"{ATTENTION}.k_proj.k_scale": np.float32(4), f"{ATTENTION}.v_proj.v_scale": np.float32(5)}
    source = write(tmp_path / "source", tensors)
    description = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (source / "hf_quant_config.json").write_text(json.dumps(description))
    output = converted(source, "nvfp4", runtime="vllm")
    for name, value in ((f"{OUTPUT}.input_global_scale", 8), (f"{ATTENTION}.k_scale", 4), (f"{ATTENTION}.v_scale", 5)):
        assert_same(read(output)[name], np.float32([value]))
    (inputs,), kv_cache = settings(output)
    assert (inputs["num_bits"], inputs["dynamic"], kv_cache["num_bits"]) == (4, "local", 8)
    assert files.read_raw(converted(output, "nvfp4")) == files.read_raw(output)
