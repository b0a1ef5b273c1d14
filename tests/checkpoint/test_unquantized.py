"""What must not be quantized: towers, layers that engines build unquantized, values that need float32, and adapters."""

import re

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._checkpoint.models.architectures import table
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from tests.checkpoint import engine_model, files
from tests.checkpoint.files import BF16, assert_same, config_of, fp8_codes, quantized_config, read, weights, write


def changed(report):
    return {name for name, tensor in report["tensors"].items() if tensor["action"] != "copy"}


@pytest.mark.parametrize("runtime", [None, "vllm", "sglang", "transformers"])
@pytest.mark.parametrize(
    ("model_type", "module"),
    [
        ("qwen3_vl", "model.visual.blocks.0.attn.qkv"),
        ("qwen3_vl", "model.visual.merger.linear_fc1"),
        ("gemma3", "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"),
        ("llama4", "vision_model.model.layers.0.mlp.fc1"),
        ("voxtral", "audio_tower.layers.0.fc1"),
        ("deepseek_v32", "model.layers.0.self_attn.indexer.weights_proj"),
        ("novel", "multi_modal_projector.linear_1"),
    ],
)
def test_towers_are_not_quantized_and_are_ignored(tmp_path, converted, model_type, module, runtime):
    tensors = files.llama() | {f"{module}.weight": weights(128, 128)}
    output = converted(write(tmp_path / "source", tensors, {"model_type": model_type}), "nvfp4", runtime=runtime)
    assert list(converted.report["left_wide"]) == [f"{module}.weight"]
    assert_same(read(output)[f"{module}.weight"], weights(128, 128))
    config = config_of(output)["quantization_config"]
    assert module in config["ignore"] and engine_model.is_ignored(config, f"wrapper.{module}")
    assert engine_model.weights_of(config, "model.layers.0.self_attn.qkv_proj", "vllm")


def test_an_unquantized_layer_with_a_fused_name_does_not_hide_the_language_models(tmp_path, converted):
    tensors = files.llama() | {"visual.blocks.0.mlp.gate_up_proj.weight": weights(128, 128)}
    config = config_of(converted(write(tmp_path / "source", tensors), "nvfp4"))["quantization_config"]
    assert engine_model.weights_of(config, "model.layers.0.mlp.gate_up_proj", "sglang")


def test_a_tower_that_is_named_is_converted_and_the_report_says_what_follows(tmp_path, converted):
    tower = "model.visual.blocks.0.attn.qkv.weight"
    source = write(tmp_path / "source", files.llama() | {tower: weights(128, 128)}, {"model_type": "qwen3_vl"})
    converted(source, "nvfp4", overrides={"*.attn.*": "fp8_channel"})
    assert tower in changed(converted.report) and converted.report["runtimes"]["sglang"]["loads"] is False
    converted(source, "nvfp4", overrides={"*attn.*": "fp8_channel"})
    assert tower not in changed(converted.report)
    with pytest.raises(nc.CheckpointError, match=r"may build visual without quantization.*without --only"):
        converted(source, "nvfp4", only="*visual*", runtime="sglang")


@pytest.mark.parametrize("others", [{}, {"text_model.layers.0.fc1.weight": weights(8, 32), "logit_scale": weights(1)}])
def test_a_tower_that_is_the_model_is_converted(tmp_path, converted, others):
    name = "vision_model.layers.0.fc1.weight"
    converted(write(tmp_path / "source", {name: weights(8, 32), **others}, {"model_type": "clip"}), "nvfp4")
    assert name in changed(converted.report)


def test_a_layer_that_loads_only_in_fp8_is_not_quantized_in_other_schemes(tmp_path, converted):
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    source = write(tmp_path / "source", files.llama() | {name: weights(128, 128)}, {"model_type": "deepseek_v3"})
    for to, runtime, is_not_quantized in (
        ("nvfp4", "sglang", True),
        ("nvfp4", "vllm", False),
        ("fp8_block", "sglang", False),
    ):
        converted(source, to, runtime=runtime)
        assert (name in converted.report["left_wide"]) == is_not_quantized


CLOSE = np.linspace(6.82, 7.06, 256, dtype=np.float32)


@pytest.mark.parametrize("to", ["bf16", "f16"])
@pytest.mark.parametrize(
    "ending",
    ["mlp.gate.e_score_correction_bias", "mlp.expert_bias", "ffn.gate.bias", "mixer.A_log", "attn.novel_offsets"],
)
def test_values_that_need_float32_keep_it(tmp_path, converted, to, ending):
    name, norm = f"model.layers.0.{ending}", "model.norm.weight"
    tensors = {"a.weight": fp8_codes(8, 32), "a.weight_scale_inv": np.float32([[2]]), name: CLOSE, norm: CLOSE}
    source = write(tmp_path / "source", tensors, quantized_config("fp8", weight_block_size=[128, 128]))
    for options in ({}, {"only": "*"}, {"overrides": {"model.*": to}}):
        stored = read(converted(source, to, **options))
        assert_same(stored[name], CLOSE)
        assert stored[norm].itemsize == 2
    assert_same(read(converted(source, "e4m3", only="model.*"))[name], CLOSE)
    assert read(converted(source, to, overrides={name: to}))[name].itemsize == 2


@pytest.mark.parametrize("has_config", [True, False])
def test_an_adapter_is_refused_under_a_scheme(tmp_path, converted, has_config):
    tensors = {f"base_model.model.q_proj.lora_{side}.weight": weights(32, 32, dtype="f") for side in "AB"}
    (tmp_path / "adapter").mkdir()
    files.save_file(tensors, tmp_path / "adapter" / "adapter_model.safetensors")
    if has_config:
        (tmp_path / "adapter" / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for options in ({"to": "fp8_channel"}, {"to": "bf16", "overrides": {"*lora_A*": "nvfp4"}}):
        with pytest.raises(nc.CheckpointError, match="is an adapter"):
            converted(tmp_path / "adapter", **options)
    assert {x.dtype for x in read(converted(tmp_path / "adapter", "bf16")).values()} == {np.dtype(BF16)}


def test_peft_loads_an_adapter_in_a_wide_format(tmp_path, converted):
    peft = pytest.importorskip("peft")
    from tests.checkpoint.models import tiny

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny("llama"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(tiny("llama"), converted(tmp_path / "adapter", "bf16"))
    for name, expected in peft.get_peft_model_state_dict(adapted).items():
        assert loaded.state_dict()[name.replace(".weight", ".default.weight")].equal(expected.bfloat16().float())


def test_the_architecture_table_has_only_the_keys_that_it_explains():
    from importlib.resources import files as package_files

    text = package_files("narrowcast._checkpoint.models").joinpath("architectures.toml").read_text()
    explained = set(re.findall(r"^# ([\w.]+)  ", text, re.MULTILINE))
    for name, entry in table().items():
        assert set(entry.get("runtimes", ())) <= RUNTIMES.keys(), name
        for key, value in entry.items():
            if key in RUNTIMES:
                assert all({f"RUNTIME.{inner}", f"{key}.{inner}"} & explained for inner in value), name
            else:
                assert key in explained, name
