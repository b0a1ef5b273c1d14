"""Tiny random language models with tokenizers, and their predictions as transformers alone computes them."""

import torch
import transformers

from tests.gguf import models as families
from tests.vocabulary.tokenizers import VOCABULARY_SIZE, write_tokenizer

_SIZES = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_DENSE = {**_SIZES, "intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 64}
_EXPERTS = {**_DENSE, "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "small": ("llama", {**_DENSE, "num_hidden_layers": 3, "max_position_embeddings": 64}),
    "gpt2": ("gpt2", {**_SIZES, "n_positions": 64}),
    "gpt_neox": ("gpt_neox", {**_SIZES, "intermediate_size": 128}),
    "bloom": ("bloom", _SIZES),
    "mamba": ("mamba", {**_SIZES, "time_step_rank": 32, "state_size": 16, "expand": 1}),
    "shared keys": (
        "gemma4_text",
        {
            **_DENSE,
            **{
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
            **{"global_head_dim": 64, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY_SIZE},
        },
    ),
    "odd widths": (
        "llama",
        {**_DENSE, "hidden_size": 576, "num_hidden_layers": 1, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "mixtral": ("mixtral", _EXPERTS),
    "gpt_oss": ("gpt_oss", _EXPERTS),
    "llama4": ("llama4_text", {**_EXPERTS, "intermediate_size_mlp": 128, "pad_token_id": 0}),
}
"""Those of tests/gguf are here too."""


def save(name, folder, change=None):
    """`change` may edit the model first."""
    if name not in MODELS:
        return families.save(name, folder)
    model_type, settings = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * (0.04 if parameter.ndim > 1 else 0.1)
            if parameter.ndim == 1 and key.endswith("weight"):
                # As in a trained model, some channels are far larger than the rest.
                parameter *= (torch.randn_like(parameter) * 0.7).exp() * 0.6
        if change:
            change(model)
    model.bfloat16().save_pretrained(folder)
    return write_tokenizer("smollm2", folder)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def runs_of(folder, text, count, length):
    """The first runs of a text, for a tokenizer that adds no token of its own. They overlap by one token."""
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text.read_text(encoding="utf-8")).input_ids)
    return ids[: count * length + 1].unfold(0, length + 1, length)


def log_probabilities(model, runs):
    return model(runs[:, :-1]).logits.double().log_softmax(-1)


def kl(first, second):
    return float((first.exp() * (first - second)).sum(-1).mean())
