"""A model's settings as GGUF metadata, and back as config.json."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_values import Value
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.json_documents import parse_object
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.families import ARCHITECTURES, FAMILIES, Family
from narrowcast._checkpoint.gguf.settings import Settings, assumed_query_scalar, read_settings
from narrowcast._errors import CheckpointError

ARCHITECTURE_KEY = "general.architecture"
EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

_EXTRAS_KEY = "narrowcast.config"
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
_SCALING_KEYS: dict[str, tuple[str, type[np.generic]]] = {
    "factor": ("rope.scaling.factor", np.float32),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", np.uint32),
}
_SCALING_TYPE = "rope.scaling.type"
_AS_LONG_AS_HEAD = ("attention.value_length", "rope.dimension_count")

# Every Llama 3 has these. Only its factor varies.
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def _keys_of(family: Family) -> dict[str, tuple[str, type[np.generic]]]:
    return _KEYS | _LOCAL_KEYS if family.has_local_layers else _KEYS


def model_metadata(settings: Settings, name: str) -> dict[str, Value]:
    family = settings.family
    own: dict[str, Value] = {
        key: type(settings[setting]) for setting, (key, type) in _keys_of(family).items() if setting in settings.values
    }
    own |= dict.fromkeys(_AS_LONG_AS_HEAD, np.uint32(settings["head_dim"]))
    extras = {key: settings[key] for key in ("sliding_window", "query_pre_attn_scalar") if key in settings.values}
    scaling = settings["rope_scaling"]
    if settings.rope_type == "llama3":
        extras["rope_scaling"] = scaling
    elif scaling:
        own[_SCALING_TYPE] = scaling["rope_type"]
        own |= {key: type(scaling[setting]) for setting, (key, type) in _SCALING_KEYS.items() if setting in scaling}
    return {
        ARCHITECTURE_KEY: family.architecture,
        "general.type": "model",
        "general.name": name,
        **{f"{family.architecture}.{key}": value for key, value in own.items()},
        _EXTRAS_KEY: json.dumps({"model_type": family.model_type, **extras}),
    }


def architecture_of(metadata: Mapping[str, Value]) -> str:
    name = metadata.get(ARCHITECTURE_KEY)
    return name if isinstance(name, str) else "none"


def model_value(metadata: Mapping[str, Value], key: str) -> Any:
    """The architecture's own setting, as JSON would hold it. None if it is absent."""
    value = metadata.get(f"{architecture_of(metadata)}.{key}")
    if isinstance(value, np.floating):
        # The shortest decimal that gives this float32: 1e-05, and not 9.99999974e-06.
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value.tolist() if isinstance(value, np.ndarray) else value


def settings_from(metadata: Mapping[str, Value], entries: Mapping[str, Entry], place: str) -> Settings:
    """The reverse of `model_metadata`, for files from other tools too."""
    text = metadata.get(_EXTRAS_KEY)
    extras = parse_object(text, f"{place}: the {_EXTRAS_KEY} metadata") if isinstance(text, str) else {}
    family = _family(architecture_of(metadata), extras.get("model_type"), place)
    if EMBEDDING not in entries or len(entries[EMBEDDING].shape) != 2:
        raise CheckpointError(f"{place} lacks the matrix {EMBEDDING}")
    config = {setting: model_value(metadata, key) for setting, (key, _) in _keys_of(family).items()}
    config |= {
        **family.required,
        "model_type": family.model_type,
        "vocab_size": entries[EMBEDDING].shape[0],
        "tie_word_embeddings": HEAD not in entries,
        "rope_scaling": _scaling(metadata),
    }
    if family.has_local_layers and not config["sliding_window"]:
        config |= {"sliding_window": config["max_position_embeddings"], "sliding_window_pattern": 1}
    elif not family.has_local_layers:
        config["sliding_window"] = extras.get("sliding_window")
    if "query_pre_attn_scalar" in family.defaults:
        assumed = assumed_query_scalar(read_settings(config, place).values)
        config["query_pre_attn_scalar"] = extras.get("query_pre_attn_scalar", assumed)
    settings = read_settings(config, place)
    for key in _AS_LONG_AS_HEAD:
        if model_value(metadata, key) not in (None, settings["head_dim"]):
            raise CheckpointError(f"{place} has a {key} unlike its heads' length, which transformers cannot express")
    if ROPE_DIVISORS in entries:
        return _with_llama3_scaling(config, entries[ROPE_DIVISORS], extras.get("rope_scaling"))
    return settings


def _family(architecture: str, model_type: Any, place: str) -> Family:
    families = [family for family in FAMILIES if family.architecture == architecture]
    if not families:
        raise CheckpointError(
            f"{place} is of the architecture {shortened(architecture)}, and narrowcast knows Hugging Face's form only "
            f"of {', '.join(ARCHITECTURES)}: any other goes only to a .gguf or .safetensors file, with GGUF's names"
        )
    return next((family for family in families if family.model_type == model_type), families[0])


def _scaling(metadata: Mapping[str, Value]) -> dict[str, Any] | None:
    numbers = {setting: model_value(metadata, key) for setting, (key, _) in _SCALING_KEYS.items()}
    numbers["factor"] = numbers["factor"] or model_value(metadata, "rope.scale_linear")
    kind = model_value(metadata, _SCALING_TYPE) or "linear"
    if kind == "none" or (kind == "linear" and not numbers["factor"]):
        return None
    further = {
        "attention_factor": model_value(metadata, "rope.scaling.yarn_attn_factor"),
        "beta_fast": model_value(metadata, "rope.scaling.yarn_beta_fast"),
        "beta_slow": model_value(metadata, "rope.scaling.yarn_beta_slow"),
    }
    return {"rope_type": kind, **{key: value for key, value in (numbers | further).items() if value is not None}}


def _with_llama3_scaling(config: dict[str, Any], entry: Entry, recorded: Any) -> Settings:
    """The file has only the outcome of the scaling, so the settings are guessed, and then checked against it."""
    settings = read_settings(config, entry.path)
    if entry.dtype == "float32" and entry.shape == (settings["head_dim"] // 2,) and not settings.rope_type:
        divisors = read_whole(entry).view(np.float32)
        scaling = recorded if isinstance(recorded, dict) else {**_LLAMA3, "factor": float(divisors.max())}
        settings = read_settings({**config, "rope_scaling": scaling}, entry.path)
        if settings.rope_type == "llama3" and np.allclose(settings.rope_divisors(), divisors, rtol=1e-4):
            return settings
    raise entry.fault("is not Llama 3's scaling of the rotary frequencies, so config.json cannot express it")


def config_of(settings: Settings, metadata: Mapping[str, Value], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The config.json of a GGUF file."""
    family = settings.family
    config = {"architectures": [family.class_name], "model_type": family.model_type, **family.required}
    config |= settings.values
    if "query_pre_attn_scalar" in config and config["query_pre_attn_scalar"].is_integer():
        config["query_pre_attn_scalar"] = int(config["query_pre_attn_scalar"])
    for setting, name in (("attention_bias", "blk.0.attn_output.bias"), ("mlp_bias", "blk.0.ffn_up.bias")):
        if name in entries:
            config[setting] = True
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        number = int(token) if isinstance(token, np.integer) else -1
        config[f"{ours}_token_id"] = number if 0 <= number < settings["vocab_size"] else None
    stored = entries[EMBEDDING].dtype
    config["dtype"] = stored if stored in ("float32", "float16") else "bfloat16"
    # transformers takes a config with no version for one of its old ones, and warns of a fault in Mistral's tokenizer.
    return {**config, "transformers_version": "5.0.0"}
