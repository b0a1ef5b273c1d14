"""A model's config.json, checked, and with its defaults and its several spellings settled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.families import COMMON_DEFAULTS, FAMILIES, TWO_STEPS, Family
from narrowcast._checkpoint.gguf.rope import llama3_divisors, yarn_attention_factor
from narrowcast._errors import CheckpointError

_COUNTS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_EXPERT_COUNTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_LOCAL_COUNTS = ("sliding_window", "sliding_window_pattern")

_ROPE_NUMBERS = {
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
"""What each kind of scaling needs. "dynamic" changes nothing within the model's own context, so it counts as none."""

# llama.cpp has no setting in a file for these, and runs only these values.
_FIXED_ROPE = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}

WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
"""The settings of a sliding window that llama.cpp lacks."""

_LARGEST_FLOAT32 = 3e38
_LARGEST_HEAD = 1 << 16
_GEMMA_27B_LAYERS = 62


@dataclass(frozen=True)
class Settings:
    family: Family
    values: Mapping[str, Any]
    """Under the keys of config.json, in the older spelling, which every release of transformers reads."""

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The lengths of the weights' axes."""
        return {
            "vocabulary": self["vocab_size"],
            "hidden": self["hidden_size"],
            "inner": self["intermediate_size"],
            "head": self["head_dim"],
            "queries": self["num_attention_heads"] * self["head_dim"],
            "keys": self["num_key_value_heads"] * self["head_dim"],
            "experts": self.values.get("num_experts", 0),
            "expert_inner": self.values.get("moe_intermediate_size", 0),
        }

    @property
    def rope_type(self) -> str | None:
        return self["rope_scaling"] and str(self["rope_scaling"]["rope_type"])

    @property
    def query_factor(self) -> float:
        """What the queries' norm must be multiplied by, since llama.cpp has no setting for the attention's scale."""
        if "query_pre_attn_scalar" not in self.values:
            return 1.0
        return math.sqrt(assumed_query_scalar(self.values) / self["query_pre_attn_scalar"])

    def rope_divisors(self) -> tuple[float, ...]:
        return tuple(llama3_divisors(self["rope_scaling"], self["rope_theta"], self["head_dim"]).tolist())


def assumed_query_scalar(values: Mapping[str, Any]) -> int:
    """The query_pre_attn_scalar with which llama.cpp runs Gemma 3. It knows the 27B model by its number of layers."""
    if values["num_hidden_layers"] == _GEMMA_27B_LAYERS:
        return int(values["hidden_size"] // values["num_attention_heads"])
    return int(values["head_dim"])


def read_settings(config: Mapping[str, Any] | None, place: str) -> Settings:
    """Raises CheckpointError for a model that llama.cpp would not run as transformers does. `place` names the model."""
    family, given = _family_and_section(config or {}, place)
    defaults = {**COMMON_DEFAULTS, **family.required, **family.defaults}
    # Null leaves a setting to its default, except that it turns a sliding window off.
    section = defaults | {key: value for key, value in given.items() if value is not None or key == "sliding_window"}
    for key, value in family.required.items():
        _require(section, key, value, place)
    section.setdefault("num_key_value_heads", section.get("num_attention_heads"))
    section.setdefault("num_experts", section.get("num_local_experts"))
    if "head_dim" not in section:
        section["head_dim"] = _count(section, "hidden_size", place) // _count(section, "num_attention_heads", place)
    counts = (*_COUNTS, *(_EXPERT_COUNTS if family.has_experts else ()))
    values: dict[str, Any] = {key: _count(section, key, place) for key in counts}
    if values["head_dim"] % 2 or values["head_dim"] > _LARGEST_HEAD:
        raise CheckpointError(f"{place}: the config's head_dim must be even, and at most {_LARGEST_HEAD}")
    values["rms_norm_eps"] = _number(section, "rms_norm_eps", place)
    values["tie_word_embeddings"] = bool((config or {}).get("tie_word_embeddings", section["tie_word_embeddings"]))
    values |= _rope(family, section | values, place)
    if family.has_local_layers:
        values |= _local_layers(section, place)
    elif "sliding_window" in family.defaults:
        values |= _window(family, section | values, place)
    return Settings(family, values)


def _family_and_section(config: Mapping[str, Any], place: str) -> tuple[Family, Mapping[str, Any]]:
    model_type = config.get("model_type")
    for family in FAMILIES:
        if model_type == family.model_type:
            return family, config
        if model_type and model_type == family.wrapper_type and isinstance(config.get("text_config"), dict):
            return family, config["text_config"]
    known = ", ".join(family.model_type for family in FAMILIES)
    what = (
        f"is of the architecture {shortened(str(model_type))}" if model_type else "has no config.json with a model_type"
    )
    raise CheckpointError(f"{place} {what}, and narrowcast writes GGUF in one step only for {known}: {TWO_STEPS}")


def _require(section: Mapping[str, Any], key: str, value: Any, place: str) -> None:
    if section.get(key) not in (value, None):
        instead = "would ignore it" if value is None else f"would run it as {value!r}"
        raise CheckpointError(
            f"{place}: the config's {key} is {shortened(repr(section[key]))}, and llama.cpp {instead}"
        )


def _count(section: Mapping[str, Any], key: str, place: str) -> int:
    value = section.get(key)
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 < value < 2**32:
        raise CheckpointError(f"{place}: the config's {key} must be a positive integer, not {shortened(repr(value))}")
    return value


def _number(section: Mapping[str, Any], key: str, place: str) -> float:
    value: Any = section.get(key)
    if type(value) not in (int, float) or not 1 / _LARGEST_FLOAT32 < value < _LARGEST_FLOAT32:
        raise CheckpointError(f"{place}: the config's {key} must be a positive number, not {shortened(repr(value))}")
    return float(value)


def _rope_parameters(section: Mapping[str, Any], layer_type: str, place: str) -> dict[str, Any]:
    """transformers 5 has them all under `rope_parameters`, and for Gemma under each type of layer in that."""
    parameters = section.get("rope_parameters") or {}
    if isinstance(parameters, dict) and parameters.keys() & {"full_attention", "sliding_attention"}:
        parameters = parameters.get(layer_type) or {}
    elif layer_type == "sliding_attention":
        parameters = {}
    scaling = (section.get("rope_scaling") if layer_type == "full_attention" else None) or {}
    if not (isinstance(parameters, dict) and isinstance(scaling, dict)):
        raise CheckpointError(f"{place}: the config's rope_parameters and rope_scaling must be JSON objects")
    merged = {**parameters, **scaling}
    kinds = (each.get(key) for each in (scaling, parameters) for key in ("rope_type", "type"))
    return {**merged, "rope_type": next(filter(None, kinds), "default")}


def _rope(family: Family, section: Mapping[str, Any], place: str) -> dict[str, Any]:
    rope = {
        "rope_theta": section["rope_theta"],
        "partial_rotary_factor": section.get("partial_rotary_factor"),
        "original_max_position_embeddings": section["max_position_embeddings"],
        **_rope_parameters(section, "full_attention", place),
    }
    # This one counts for more beside the rope's parameters than among them.
    if "original_max_position_embeddings" in section:
        rope["original_max_position_embeddings"] = section["original_max_position_embeddings"]
    kind = rope["rope_type"]
    if kind not in family.rope_types:
        raise CheckpointError(f"{place} has the rope type {shortened(str(kind))}, which is not written: {TWO_STEPS}")
    for key, value in _FIXED_ROPE.items():
        _require(rope, key, value, place)
    if kind == "yarn" and rope.get("factor") is None:
        rope["factor"] = section["max_position_embeddings"] / _count(rope, "original_max_position_embeddings", place)
    scaling = {
        key: _count(rope, key, place) if key.endswith("embeddings") else _number(rope, key, place)
        for key in _ROPE_NUMBERS.get(kind, ())
    }
    if kind == "yarn":
        scaling |= _yarn_attention(rope, scaling["factor"], place)
    elif kind == "llama3" and scaling["low_freq_factor"] > scaling["high_freq_factor"]:
        raise CheckpointError(f"{place}: the config's low_freq_factor must not be above its high_freq_factor")
    theta = _number(rope, "rope_theta", place)
    return {"rope_theta": theta, "rope_scaling": {"rope_type": kind, **scaling} if scaling else None}


def _yarn_attention(rope: Mapping[str, Any], factor: float, place: str) -> dict[str, float]:
    """The attention_factor, if the config sets one in either of the two ways."""
    if rope.get("attention_factor") is not None:
        return {"attention_factor": _number(rope, "attention_factor", place)}
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (
            yarn_attention_factor(factor, _number(rope, key, place)) for key in ("mscale", "mscale_all_dim")
        )
        return {"attention_factor": above / below}
    return {}


def _window(family: Family, section: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Mistral's or Qwen's sliding window. It is None unless some layer uses it."""
    is_used = section["sliding_window"] and (
        section.get("use_sliding_window") or "use_sliding_window" not in family.defaults
    )
    if is_used and "max_window_layers" in family.defaults:
        types, first = section.get("layer_types"), section["max_window_layers"]
        if isinstance(types, list):
            is_used = "sliding_attention" in types
        elif type(first) is int:
            is_used = first < section["num_hidden_layers"]
    if not is_used:
        return {"sliding_window": None}
    given = {key: section[key] for key in WINDOW_KEYS if key in section}
    return {**given, "sliding_window": _count(section, "sliding_window", place)}


def _local_layers(section: Mapping[str, Any], place: str) -> dict[str, Any]:
    rope = {"rope_theta": section["rope_local_base_freq"], **_rope_parameters(section, "sliding_attention", place)}
    _require(rope, "rope_type", "default", place)
    values: dict[str, Any] = {key: _count(section, key, place) for key in _LOCAL_COUNTS}
    values["rope_local_base_freq"] = _number(rope, "rope_theta", place)
    values["query_pre_attn_scalar"] = _number(section, "query_pre_attn_scalar", place)
    if section.get("final_logit_softcapping"):
        values["final_logit_softcapping"] = _number(section, "final_logit_softcapping", place)
    if "layer_types" in section:
        values["sliding_window_pattern"] = _period(section["layer_types"], values["sliding_window_pattern"], place)
    return values


def _period(layer_types: Any, usual: int, place: str) -> int:
    """llama.cpp makes every so-manyth layer global, and the others local."""
    if isinstance(layer_types, list):
        are_global = [layer_type == "full_attention" for layer_type in layer_types]
        period = are_global.index(True) + 1 if any(are_global) else max(usual, len(are_global) + 1)
        if are_global == [number % period == 0 for number in range(1, len(are_global) + 1)]:
            return period
    raise CheckpointError(f"{place}: llama.cpp needs the config's layer_types to have full attention at even intervals")
