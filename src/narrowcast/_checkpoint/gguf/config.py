"""From GGUF metadata, whoever wrote it, back to a model's settings and its config.json."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.gguf_values import Value
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.json_documents import parse_object
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.families import ARCHITECTURES, Family, families_of
from narrowcast._checkpoint.gguf.metadata import (
    AS_LONG_AS_HEAD,
    ATTENTION_FACTOR,
    EMBEDDING,
    EXTRAS_KEY,
    HEAD,
    ROPE_DIVISORS,
    SCALING_KEYS,
    SCALING_TYPE,
    architecture_of,
    file_kind,
    keys_of,
    model_value,
)
from narrowcast._checkpoint.gguf.rope import likely_llama3_scalings, yarn_attention_factor
from narrowcast._checkpoint.gguf.settings import WINDOW_KEYS, Settings, assumed_query_scalar, read_settings
from narrowcast._errors import CheckpointError

_YARN_BETAS = ("beta_fast", "beta_slow")
_USUAL_ROPE_THETA = 10_000.0

_OWN_NAMES = (
    "so narrowcast does not know its Hugging Face form: convert it to a .gguf or .safetensors file, which keeps GGUF's "
    "names, or compare it with one"
)


def structure_from(metadata: Mapping[str, Value], entries: Mapping[str, Entry], place: str) -> Settings:
    """As `settings_from`, but with no rotary scaling. That is enough to name the tensors, and refuses fewer files."""
    return read_settings(_unscaled_config(metadata, entries, place), place)


def settings_from(metadata: Mapping[str, Value], entries: Mapping[str, Entry], place: str) -> Settings:
    """The reverse of `model_metadata`, for files from other tools too."""
    config = {**_unscaled_config(metadata, entries, place), "rope_scaling": _scaling(metadata)}
    settings = read_settings(config, place)
    for key in AS_LONG_AS_HEAD:
        if model_value(metadata, key) not in (None, settings["head_dim"]):
            raise CheckpointError(f"{place} has a {key} unlike its heads' length, which transformers cannot express")
    if settings.rope_type == "yarn":
        scaling = settings["rope_scaling"]
        scaling |= _yarn_options(metadata, scaling["factor"], place)
    elif model_value(metadata, ATTENTION_FACTOR) not in (None, 1):
        raise CheckpointError(f"{place} has a {ATTENTION_FACTOR} without YaRN, which transformers cannot express")
    if ROPE_DIVISORS in entries:
        return _with_llama3_scaling(config, entries[ROPE_DIVISORS], _extras(metadata, place).get("rope_scaling"))
    return settings


def _extras(metadata: Mapping[str, Value], place: str) -> dict[str, Any]:
    text = metadata.get(EXTRAS_KEY)
    return parse_object(text, f"{place}: the {EXTRAS_KEY} metadata") if isinstance(text, str) else {}


def _unscaled_config(metadata: Mapping[str, Value], entries: Mapping[str, Entry], place: str) -> dict[str, Any]:
    extras = _extras(metadata, place)
    family = _family(metadata, extras.get("model_type"), place)
    if EMBEDDING not in entries or len(entries[EMBEDDING].shape) != 2:
        raise CheckpointError(f"{place} lacks the matrix {EMBEDDING}, {_OWN_NAMES}")
    config = {setting: model_value(metadata, key) for setting, (key, _) in keys_of(family).items()}
    config |= {
        **_llama_cpp_defaults(config),
        **family.required,
        "model_type": family.model_type,
        "vocab_size": entries[EMBEDDING].shape[0],
        "tie_word_embeddings": HEAD not in entries,
    }
    if not family.has_local_layers:
        config |= {key: extras.get(key) for key in WINDOW_KEYS}
    elif not config["sliding_window"]:
        config |= {"sliding_window": config["max_position_embeddings"], "sliding_window_pattern": 1}
    elif isinstance(are_local := config["sliding_window_pattern"], list):
        types = ["sliding_attention" if is_local else "full_attention" for is_local in are_local]
        config |= {"layer_types": types, "sliding_window_pattern": None}
    if "query_pre_attn_scalar" in family.defaults:
        assumed = assumed_query_scalar(read_settings(config, place).values)
        config["query_pre_attn_scalar"] = extras.get("query_pre_attn_scalar", assumed)
    return config


def _llama_cpp_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """What llama.cpp assumes for the settings that are None. transformers would assume otherwise."""

    def ratio(above: str, below: str) -> int | None:
        are_counts = type(config[above]) is int and type(config[below]) is int and config[below] > 0
        return config[above] // config[below] if are_counts else None

    defaults = {
        "rope_theta": _USUAL_ROPE_THETA,
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": ratio("hidden_size", "num_attention_heads"),
        "moe_intermediate_size": ratio("intermediate_size", "num_experts_per_tok"),
    }
    return {setting: value for setting, value in defaults.items() if config[setting] is None}


def _family(metadata: Mapping[str, Value], model_type: Any, place: str) -> Family:
    architecture = architecture_of(metadata)
    if file_kind(metadata) == "adapter":
        raise CheckpointError(f"{place} is an adapter and not a whole model, {_OWN_NAMES}")
    families = families_of(architecture)
    if not families:
        known = ", ".join(ARCHITECTURES)
        raise CheckpointError(
            f"{place} is of the architecture {shortened(architecture)}, none of {known}, {_OWN_NAMES}"
        )
    if model_value(metadata, "expert_count") and not families[0].has_experts:
        raise CheckpointError(f"{place} is a {architecture} model with experts, as Mixtral is, {_OWN_NAMES}")
    return next((family for family in families if family.model_type == model_type), families[0])


def _scaling(metadata: Mapping[str, Value]) -> dict[str, Any] | None:
    numbers = {setting: model_value(metadata, key) for setting, (key, _) in SCALING_KEYS.items()}
    numbers["factor"] = numbers["factor"] or model_value(metadata, "rope.scale_linear")
    kind = model_value(metadata, SCALING_TYPE) or "linear"
    if kind == "none" or not numbers["factor"]:
        return None
    return {"rope_type": kind, **{key: value for key, value in numbers.items() if value is not None}}


def _yarn_options(metadata: Mapping[str, Value], factor: float, place: str) -> dict[str, float]:
    """llama.cpp ignores the two betas, which `read_settings` therefore refuses. But the original model had them."""
    options = {}
    keys = {"attention_factor": ATTENTION_FACTOR, **{beta: f"rope.scaling.yarn_{beta}" for beta in _YARN_BETAS}}
    for setting, key in keys.items():
        if (value := model_value(metadata, key)) is None:
            continue
        if type(value) is not float or not 0 < value < math.inf:
            raise CheckpointError(f"{place}: its {key} must be a positive float")
        options[setting] = value * yarn_attention_factor(factor) if key == ATTENTION_FACTOR else value
    return options


def _with_llama3_scaling(config: dict[str, Any], entry: Entry, recorded: Any) -> Settings:
    """The file has only the outcome of the scaling, so the settings are guessed, and then checked against it."""
    plain = read_settings(config, entry.path)
    if entry.dtype == "float32" and entry.shape == (plain["head_dim"] // 2,) and not plain.rope_type:
        divisors = read_whole(entry).view(np.float32)
        guesses = likely_llama3_scalings(divisors, plain["rope_theta"]) if np.isfinite(divisors).all() else []
        for scaling in (recorded, *guesses):
            with contextlib.suppress(CheckpointError):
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
    # A file may have only some of these biases. transformers makes the others zero.
    for name, weight in family.layer.items():
        if weight.is_optional and f"blk.0.{weight.gguf}" in entries:
            config["mlp_bias" if name.startswith("mlp.") else "attention_bias"] = True
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        number = int(token) if isinstance(token, np.integer) else -1
        config[f"{ours}_token_id"] = number if 0 <= number < settings["vocab_size"] else None
    stored = entries[EMBEDDING].dtype
    config["dtype"] = stored if stored in ("float32", "float16") else "bfloat16"
    # transformers takes a config with no version for one of its old ones, and warns of a fault in Mistral's tokenizer.
    return {**config, "transformers_version": "5.0.0"}
