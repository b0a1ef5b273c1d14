"""Which type each tensor of a GGUF file gets. Where llama-quantize has a target, these are its choices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast._checkpoint.containers.gguf_types import PLAIN_TYPES, TENSOR_TYPES
from narrowcast._checkpoint.containers.gguf_values import Value
from narrowcast._checkpoint.gguf.families import families_of
from narrowcast._checkpoint.gguf.metadata import EMBEDDING, HEAD, architecture_of, model_value
from narrowcast._checkpoint.gguf.storage import scale_name


class Mix(NamedTuple):
    type: str
    """What most tensors get."""
    file_type: int
    """Its value in `enum llama_ftype`."""


MIXES = {
    "float32": Mix("float32", 0),
    "float16": Mix("float16", 1),
    "bfloat16": Mix("bfloat16", 32),
    "q8_0": Mix("q8_0", 7),
    "q6_k": Mix("q6_k", 18),
    "q5_k_m": Mix("q5_k", 17),
    "q5_k_s": Mix("q5_k", 16),
    "q5_k": Mix("q5_k", 16),
    "q5_1": Mix("q5_1", 9),
    "q5_0": Mix("q5_0", 8),
    "q4_k_m": Mix("q4_k", 15),
    "q4_k_s": Mix("q4_k", 14),
    "q4_k": Mix("q4_k", 14),
    "q4_1": Mix("q4_1", 3),
    "q4_0": Mix("q4_0", 2),
    "iq4_nl": Mix("iq4_nl", 25),
    "iq4_xs": Mix("iq4_xs", 30),
    "q3_k_l": Mix("q3_k", 13),
    "q3_k_m": Mix("q3_k", 12),
    "q3_k_s": Mix("q3_k", 11),
    "q3_k": Mix("q3_k", 11),
    "q2_k": Mix("q2_k", 10),
    "nvfp4": Mix("nvfp4", 39),
    "mxfp4": Mix("mxfp4", 38),
    "mxfp4_moe": Mix("mxfp4", 38),
}
"""Everything that `--to` takes for a GGUF file."""

IN_PLACE_OF_FP4 = "q4_k"
"""It has the size of NVFP4, and needs no tensor scale."""

_FALLBACKS = {
    **{"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
    **{"iq4_xs": "iq4_nl", "nvfp4": "q5_0"},
}
"""For rows that are no whole number of a type's blocks. Each has blocks of 32."""

# A LoRA adapter's two factors are named after the weight that they change.
_WEIGHTS = ("weight", "weight.lora_a", "weight.lora_b")
# Norms, routers, small gates, tables of positions and convolutions. Some of llama.cpp's operators take only floats.
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|engram_gate\.|altup|laurel|per_layer_model_proj|(^|\.)hc_"
    r"|^position_embd\.|^token_types\.|\.position_embd|attn_rel_b\.|\.rel_pos|\.patch_embd|\.patch_merger"
    r"|ssm_conv1d|shortconv\.conv\.|conv2d_spatial\.|conv_dw|^a\.conv1d\.|indexer\.[qk]_proj\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd|^a\.gen\.wav\.quant\."
)
# The weights beside which llama.cpp looks for a tensor scale. It refuses a file that has a tensor which it did not.
_TAKES_SCALE = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps|_shexp)?)\.weight")
_ATTENTION_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
_EMBEDDINGS = (EMBEDDING, "per_layer_token_embd.weight")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    is_matrix = any(length > 1 for length in shape[:-1]) and 0 not in shape
    return is_matrix and name.endswith(_WEIGHTS) and not _NEVER_QUANTIZED.search(name)


def fitting_type(type: str, shape: tuple[int, ...]) -> str:
    """The type, or the one that stands in for it at this width."""
    for candidate in (type, _FALLBACKS.get(type, type)):
        if shape[-1] % TENSOR_TYPES[candidate].length == 0:
            return candidate
    return "float16"


def takes_tensor_scale(name: str, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether llama.cpp has a place for this weight's NVFP4 tensor scale, among the tensors of `shapes`."""
    # Some releases add a feed-forward layer's bias before they apply its scale.
    has_bias = ".ffn_" in name and scale_name(name, "bias") in shapes
    return bool(_TAKES_SCALE.fullmatch(name)) and not has_bias and scale_name(name) not in shapes


def ignores_tensor_scale(name: str, architecture: str) -> bool:
    """Whether llama.cpp is known to load this weight's tensor scale, and then to compute without it."""
    return ".ffn_" in name and any(not family.scales_feed_forward for family in families_of(architecture))


class _Place(NamedTuple):
    """A tensor's place among those of its kind."""

    number: int
    total: int

    def is_in_first(self, fraction: int) -> bool:
        return self.number < self.total // fraction

    @property
    def is_sensitive(self) -> bool:
        """The first and last eighth of the layers, and every third between."""
        is_at_an_end = self.is_in_first(8) or self.number >= 7 * self.total // 8
        return is_at_an_end or (self.number - self.total // 8) % 3 == 2


def mixed_types(mix: str, shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, Value]) -> dict[str, str]:
    """The type for each tensor that is quantized by default, before `fitting_type`. `shapes` has all the tensors."""

    def count(key: str) -> int:
        value = model_value(metadata, key)
        first_layer = value[0] if isinstance(value, list) and value else value
        return first_layer if type(first_layer) is int else 0

    base = MIXES[mix].type
    names = sorted((name for name in shapes if is_quantizable(name, shapes[name])), key=lambda n: (_layer_of(n), n))
    if base in PLAIN_TYPES:
        return dict.fromkeys(names, base)
    architecture, layers, heads = architecture_of(metadata), count("block_count"), count("attention.head_count")
    heads_per_key = heads // (count("attention.head_count_kv") or heads or 1)
    is_70b = _LAYERS_OF_70B.get(architecture) == layers and (architecture != "llama" or heads_per_key > 1)
    rules = _Rules(mix, base, architecture == "falcon", is_70b, count("expert_count"), heads_per_key)
    values = _numbered([name for name in names if name.endswith(_ATTENTION_VALUES)])
    downs = _numbered([name for name in names if "ffn_down" in name])
    types = {}
    for name in names:
        if name == HEAD or (name in _EMBEDDINGS and HEAD not in shapes):
            types[name] = rules.head(shapes[name])
        elif mix == "mxfp4_moe":
            types[name] = "mxfp4" if len(shapes[name]) > 2 and shapes[name][-3] > 1 else "q8_0"
        elif base == "nvfp4":
            is_scaled = takes_tensor_scale(name, shapes) and not ignores_tensor_scale(name, architecture)
            types[name] = base if is_scaled else IN_PLACE_OF_FP4
        elif base == "mxfp4":
            types[name] = IN_PLACE_OF_FP4 if name in _EMBEDDINGS else base
        elif name in values:
            types[name] = rules.attention_values(_Place(values[name], len(values)))
        elif name in downs:
            # A layer with experts may have several such tensors.
            types[name] = rules.down(_Place(_layer_of(name) if rules.experts > 1 else downs[name], layers))
        else:
            types[name] = rules.other(name)
    return types


def _layer_of(name: str) -> int:
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def _numbered(names: list[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


@dataclass(frozen=True)
class _Rules:
    """Where a mix spends more bits."""

    mix: str
    base: str
    is_falcon: bool
    is_70b: bool
    experts: int
    heads_per_key: int

    def head(self, shape: tuple[int, ...]) -> str:
        needs_8_bits = self.is_falcon or self.mix in ("q8_0", "mxfp4_moe") or shape[-1] % TENSOR_TYPES["q6_k"].length
        return "q8_0" if needs_8_bits else "q6_k"

    def attention_values(self, place: _Place) -> str:
        # With eight experts, or in a 70B model, these are a small share of the file.
        if self.experts == 8:
            return "q8_0"
        type = self._usual_attention_values(place)
        return "q5_k" if self.is_70b and type in ("q3_k", "q4_k") else type

    def _usual_attention_values(self, place: _Place) -> str:
        match self.mix:
            case "q2_k":
                return "q4_k" if self.heads_per_key >= 4 else "q3_k"
            case "q3_k_m":
                return "q5_k" if place.number < 2 else "q4_k"
            case "q3_k_l":
                return "q5_k"
            case "iq4_nl" | "iq4_xs" if self.heads_per_key >= 4:
                return "q5_k"
            case "q4_k_s" if place.number < 4:
                return "q5_k"
            case "q4_k_m" | "q5_k_m" if place.is_sensitive:
                return "q6_k"
        return self.base

    def down(self, place: _Place) -> str:
        match self.mix:
            case "q2_k":
                return "q3_k"
            case "q3_k_m" if place.is_in_first(16):
                return "q5_k"
            case "q3_k_m" if place.is_sensitive or not self.is_falcon:
                return "q4_k"
            case "q3_k_l":
                return "q4_k" if self.is_falcon else "q5_k"
            case "iq4_nl" | "iq4_xs" if place.is_in_first(8):
                return "q5_k"
            case "q4_k_s" if place.is_in_first(8) and not self.is_falcon:
                return "q5_k"
            case "q4_k_m" if place.is_sensitive and self.is_falcon and not place.is_in_first(16):
                return "q5_k"
            case "q4_k_m" | "q5_k_m" if place.is_sensitive:
                return "q6_k"
        return self.base

    def other(self, name: str) -> str:
        if name.endswith("attn_k.weight") and self.experts == 8:
            return "q8_0"
        if not name.endswith("attn_output.weight"):
            return self.base
        if self.is_falcon:
            return "q4_k" if self.mix == "q3_k_l" else self.base
        if self.experts == 8:
            is_raised = self.base in ("q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs") and self.mix != "q3_k_l"
            return "q5_k" if is_raised else self.base
        return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(self.mix, self.base)
