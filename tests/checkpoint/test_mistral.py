"""Folders in Mistral's own format: consolidated.safetensors, described by params.json."""

import json

import pytest

import narrowcast as nc
from tests.checkpoint import engine_model, files
from tests.checkpoint.files import read, weights

PARAMS = {"dim": 128, "n_layers": 1, "head_dim": 64, "n_heads": 2, "n_kv_heads": 2, "vocab_size": 40}
LINEARS = [*(f"attention.w{x}" for x in "qkvo"), *(f"feed_forward.w{x}" for x in "123")]


@pytest.fixture
def mistral(tmp_path):
    tensors = {f"layers.0.{name}.weight": weights(128, 128, seed=seed) for seed, name in enumerate(LINEARS)}
    tensors |= {"tok_embeddings.weight": weights(40, 128), "output.weight": weights(40, 128)}
    (tmp_path / "mistral").mkdir()
    files.save_file(tensors, tmp_path / "mistral" / "consolidated.safetensors")
    (tmp_path / "mistral" / "params.json").write_text(json.dumps(PARAMS))
    return tmp_path / "mistral"


def params_of(folder):
    return json.loads((folder / "params.json").read_text())


@pytest.mark.parametrize("lone", [False, True])
def test_params_describe_the_output_and_lose_that_again(mistral, converted, lone):
    output = converted(mistral / "consolidated.safetensors" if lone else mistral, "fp8", runtime="vllm")
    assert {path.name for path in output.iterdir()} == {
        *("consolidated.safetensors", "params.json", "README.md", "narrowcast.json")
    }
    params = params_of(output)
    assert params.pop("quantization_config")["quant_method"] == "compressed-tensors"
    assert params == PARAMS and not converted.report["left_wide"]
    assert [converted.report["runtimes"][name]["loads"] for name in ("vllm", "transformers")] == [True, False]
    back = converted(output, "bf16")
    assert params_of(back) == PARAMS
    assert 0.01 < nc.compare(mistral, back)["relative_error"] < 0.03


@pytest.mark.parametrize("to", ["nvfp4", "fp8_channel", "int4_group"])
def test_rows_that_vllm_reorders_are_not_quantized_where_it_would_get_them_wrong(mistral, converted, to):
    output = converted(mistral, to)
    assert set(converted.report["left_wide"]) == {f"layers.0.attention.w{x}.weight" for x in "qkv"}
    assert "layers.0.feed_forward.w1.weight_scale" in read(output)
    config = params_of(output)["quantization_config"]
    for layer, is_scaled in (("self_attn.qkv_proj", False), ("self_attn.o_proj", True), ("mlp.gate_up_proj", True)):
        assert bool(engine_model.weights_of(config, f"model.layers.0.{layer}", "vllm")) == is_scaled
    assert engine_model.is_ignored(config, "lm_head")
