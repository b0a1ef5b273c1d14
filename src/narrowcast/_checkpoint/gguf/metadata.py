"""A model's settings as GGUF metadata."""

import json
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from narrowcast._checkpoint.containers.gguf_values import Value
from narrowcast._checkpoint.gguf.families import Family, families_of
from narrowcast._checkpoint.gguf.rope import yarn_attention_factor
from narrowcast._checkpoint.gguf.settings import WINDOW_KEYS, Settings

ARCHITECTURE_KEY = "general.architecture"
EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

EXTRAS_KEY = "narrowcast.config"
"""JSON, with the settings for which GGUF has no key. llama.cpp passes over it, and the way back needs it."""

# Each setting's key, which follows the architecture's name and a dot, and its type.
_KEYS: dict[str, tuple[str, type[np.generic]]] = {
    "num_hidden_layers": ("block_count", np.uint32),
    "max_position_embeddings": ("context_length", np.uint32),
    "vocab_size": ("vocab_size", np.uint32),
    "hidden_size": ("embedding_length", np.uint32),
    "intermediate_size": ("feed_forward_length", np.uint32),
    "num_attention_heads": ("attention.head_count", np.uint32),
    "num_key_value_heads": ("attention.head_count_kv", np.uint32),
    "head_dim": ("attention.key_length", np.uint32),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", np.float32),
    "rope_theta": ("rope.freq_base", np.float32),
    "num_experts": ("expert_count", np.uint32),
    "num_experts_per_tok": ("expert_used_count", np.uint32),
    "moe_intermediate_size": ("expert_feed_forward_length", np.uint32),
}
_LOCAL_KEYS: dict[str, tuple[str, type[np.generic]]] = {
    "sliding_window": ("attention.sliding_window", np.uint32),
    "sliding_window_pattern": ("attention.sliding_window_pattern", np.uint32),
    "rope_local_base_freq": ("rope.freq_base_swa", np.float32),
    "final_logit_softcapping": ("final_logit_softcapping", np.float32),
}
SCALING_KEYS: dict[str, tuple[str, type[np.generic]]] = {
    "factor": ("rope.scaling.factor", np.float32),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", np.uint32),
}
SCALING_TYPE = "rope.scaling.type"
ATTENTION_FACTOR = "rope.scaling.attn_factor"
"""llama.cpp multiplies YaRN's own factor by it. It ignores `yarn_attn_factor`, which its converter writes."""
AS_LONG_AS_HEAD = ("attention.value_length", "rope.dimension_count")


def keys_of(family: Family) -> dict[str, tuple[str, type[np.generic]]]:
    return _KEYS | _LOCAL_KEYS if family.has_local_layers else _KEYS


def model_metadata(settings: Settings, name: str) -> dict[str, Value]:
    family = settings.family
    own: dict[str, Value] = {
        key: type(settings[setting]) for setting, (key, type) in keys_of(family).items() if setting in settings.values
    }
    own |= dict.fromkeys(AS_LONG_AS_HEAD, np.uint32(settings["head_dim"]))
    extras = {key: settings[key] for key in (*WINDOW_KEYS, "query_pre_attn_scalar") if key in settings.values}
    if family is not families_of(family.architecture)[0]:
        extras["model_type"] = family.model_type
    scaling = settings["rope_scaling"]
    if settings.rope_type == "llama3":
        extras["rope_scaling"] = scaling
    elif scaling:
        own[SCALING_TYPE] = scaling["rope_type"]
        own |= {key: type(scaling[setting]) for setting, (key, type) in SCALING_KEYS.items() if setting in scaling}
        if "attention_factor" in scaling:
            own[ATTENTION_FACTOR] = np.float32(scaling["attention_factor"] / yarn_attention_factor(scaling["factor"]))
    return {
        ARCHITECTURE_KEY: family.architecture,
        "general.type": "model",
        "general.name": name,
        **{f"{family.architecture}.{key}": value for key, value in own.items()},
        **({EXTRAS_KEY: json.dumps(extras)} if extras else {}),
    }


def architecture_of(metadata: Mapping[str, Value]) -> str:
    name = metadata.get(ARCHITECTURE_KEY)
    return name if isinstance(name, str) else "none"


def file_kind(metadata: Mapping[str, Value]) -> Literal["model", "adapter", "projector"]:
    """A LoRA adapter, and the projector of a multimodal model, are loaded beside a model."""
    kind = metadata.get("general.type")
    if isinstance(kind, str) and kind == "adapter":
        return "adapter"
    return "projector" if architecture_of(metadata) == "clip" else "model"


def model_value(metadata: Mapping[str, Value], key: str) -> Any:
    """The architecture's own setting, as JSON would hold it. None if it is absent."""
    value = metadata.get(f"{architecture_of(metadata)}.{key}")
    if isinstance(value, np.floating):
        # The shortest decimal that gives this float32: 1e-05, and not 9.99999974e-06.
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value.tolist() if isinstance(value, np.ndarray) else value
