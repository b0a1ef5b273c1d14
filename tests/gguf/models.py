"""Tiny random models of each family, and what transformers computes with them."""

import json

import torch
import transformers

from tests.vocabulary.tokenizers import VOCABULARY_SIZE, write_tokenizer

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back home to sleep for a while."

_SIZES = {
    **{"vocab_size": VOCABULARY_SIZE, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1000.0}
_GEMMA = {
    "head_dim": 64,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50_000.0},
    },
}
_USUAL_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8, "num_hidden_layers": 6}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# For each: its model_type, its tokenizer, and its settings.
MODELS = {
    "llama": ("llama", "llama2", {}),
    "llama with biases": ("llama", "smollm2", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": (
        "llama",
        "llama3",
        {"rope_parameters": {**_LLAMA3, "original_max_position_embeddings": 32, "rope_theta": 500_000.0}},
    ),
    "mistral": ("mistral", "mistral", {"head_dim": 128}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", "qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", "qwen3", _EXPERTS),
    "stacked qwen3_moe": ("qwen3_moe", "qwen3", _EXPERTS),
    "gemma3": ("gemma3_text", "gemma3", _GEMMA),
    "multimodal gemma3": ("gemma3", "gemma3", _USUAL_GEMMA),
}


def save(name, folder):
    model_type, tokenizer, settings = MODELS[name]
    settings = json.loads(json.dumps({**_SIZES, **settings}))
    if model_type == "gemma3":
        vision = {**_VISION, "image_size": 28, "patch_size": 14}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            # Norms start as ones and biases as zeros, which would hide a mix-up. Attention must not be flat either.
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.04)
    model.bfloat16().save_pretrained(folder, save_original_format=not name.startswith("stacked"))
    return write_tokenizer(tokenizer, folder)


def last_logits(folder, tokens, missing=0):
    """transformers must find every tensor but so many, and no others."""
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert len(faults.pop("missing_keys")) == missing and not any(faults.values()), faults
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -1].float().numpy()


def with_config(folder, copy, **changes):
    """A copy of a model, made of links, with other settings."""
    copy.mkdir()
    for path in folder.iterdir():
        if path.name != "config.json":
            (copy / path.name).symlink_to(path)
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return copy
