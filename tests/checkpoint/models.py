"""Tiny random transformers models, and loading our output as a user would."""

import numpy as np
import pytest

from tests.checkpoint import files

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {
    **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 96},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64},
}
MOE = {**SMALL, "num_experts_per_tok": 2, "num_local_experts": 3}
MODELS = {
    "llama": ("llama", {**SMALL, "tie_word_embeddings": True}),
    "untied": ("llama", SMALL),
    "moe": ("qwen3_moe", {**MOE, "moe_intermediate_size": 128}),
    "stacked moe": ("qwen3_moe", {**MOE, "moe_intermediate_size": 128}),
    "mixtral": ("mixtral", MOE),
    "stacked mixtral": ("mixtral", MOE),
    "gpt-oss": ("gpt_oss", {**MOE, "intermediate_size": 128}),
    "bert": ("bert", SMALL),
    "modernbert": ("modernbert", {**SMALL, "pad_token_id": 0}),
}
TOKENS = torch.arange(3, 15)[None]


def auto_class(model_type):
    return transformers.AutoModelForMaskedLM if "bert" in model_type else transformers.AutoModelForCausalLM


def tiny(kind, **changes):
    model_type, fields = MODELS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**fields, **changes})
    return auto_class(model_type).from_config(config, dtype=torch.bfloat16).eval()


def saved(folder, kind):
    tiny(kind).save_pretrained(folder, save_original_format=not kind.startswith("stacked"))
    return folder


def loaded(folder, auto=None):
    """After one forward pass, which is when compressed-tensors decodes."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        config.quantization_config["dequantize"] = True
    auto = auto or auto_class(config.model_type)
    model, info = auto.from_pretrained(folder, config=config, output_loading_info=True)
    with torch.no_grad():
        return model, model(TOKENS)[0], info


def assert_loads_as_we_decode(output, converted):
    model, logits, info = loaded(output)
    assert not any(info.values())
    expected_model, expected_logits, _ = loaded(converted(output, "bf16"))
    actual = model.state_dict()
    for name, expected in expected_model.state_dict().items():
        assert torch.equal(actual[name], expected), name
    assert torch.equal(logits, expected_logits)
    return model


def run_line(line, variable="model"):
    """What a line from a report binds."""
    namespace = {}
    exec(line, namespace)
    return namespace[variable]


def assert_line_runs(report, converted):
    """The report's line gives the logits of the same checkpoint decoded to bfloat16."""
    assert report["runtimes"]["transformers"]["loads"] is True, report["runtimes"]["transformers"]
    model = run_line(report["load_lines"]["transformers"])
    with torch.no_grad():
        assert torch.equal(model(TOKENS)[0], loaded(converted(report["destination"], "bf16"))[1])


def save_in_deepseek_layout(folder):
    """A Qwen3 as its FP8 release is stored."""
    config = transformers.AutoConfig.for_model("qwen3", **SMALL)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = files.read(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        tensors[name] = files.fp8_codes(rows, columns)
        tensors[f"{name}_scale_inv"] = np.full((rows // 128, columns // 128), 1e-4, np.float32)
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    files.write(folder, tensors, files.config_of(folder) | {"quantization_config": quantization})
