"""The families of models that go between Hugging Face and GGUF. A new family is one record in FAMILIES."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Weight(NamedTuple):
    gguf: str
    """Its name in GGUF. In a layer, that comes after `blk.N.`."""
    axes: str
    """The names of its axes' lengths, as `Settings.sizes` has them, with spaces between."""
    is_optional: bool = False
    is_rotated: bool = False
    """Whether llama.cpp's rotary embedding pairs other rows of it than transformers' does."""


# These are keyed by what follows `layers.N.` in Hugging Face's names. `{}` stands for an expert's number.
_ATTENTION = {
    "input_layernorm.weight": Weight("attn_norm.weight", "hidden"),
    "self_attn.q_proj.weight": Weight("attn_q.weight", "queries hidden"),
    "self_attn.k_proj.weight": Weight("attn_k.weight", "keys hidden"),
    "self_attn.v_proj.weight": Weight("attn_v.weight", "keys hidden"),
    "self_attn.o_proj.weight": Weight("attn_output.weight", "hidden queries"),
    "post_attention_layernorm.weight": Weight("ffn_norm.weight", "hidden"),
}
_MLP = {
    "mlp.gate_proj.weight": Weight("ffn_gate.weight", "inner hidden"),
    "mlp.up_proj.weight": Weight("ffn_up.weight", "inner hidden"),
    "mlp.down_proj.weight": Weight("ffn_down.weight", "hidden inner"),
}
_EXPERTS = {
    "mlp.gate.weight": Weight("ffn_gate_inp.weight", "experts hidden"),
    "mlp.experts.{}.gate_proj.weight": Weight("ffn_gate_exps.weight", "expert_inner hidden"),
    "mlp.experts.{}.up_proj.weight": Weight("ffn_up_exps.weight", "expert_inner hidden"),
    "mlp.experts.{}.down_proj.weight": Weight("ffn_down_exps.weight", "hidden expert_inner"),
}
_HEAD_NORMS = {
    "self_attn.q_norm.weight": Weight("attn_q_norm.weight", "head"),
    "self_attn.k_norm.weight": Weight("attn_k_norm.weight", "head"),
}
_QWEN2_BIASES = {
    "self_attn.q_proj.bias": Weight("attn_q.bias", "queries"),
    "self_attn.k_proj.bias": Weight("attn_k.bias", "keys"),
    "self_attn.v_proj.bias": Weight("attn_v.bias", "keys"),
}
_LLAMA_LAYER = {
    **_ATTENTION,
    **_MLP,
    "self_attn.q_proj.weight": Weight("attn_q.weight", "queries hidden", is_rotated=True),
    "self_attn.k_proj.weight": Weight("attn_k.weight", "keys hidden", is_rotated=True),
    "self_attn.q_proj.bias": Weight("attn_q.bias", "queries", is_optional=True, is_rotated=True),
    "self_attn.k_proj.bias": Weight("attn_k.bias", "keys", is_optional=True, is_rotated=True),
    "self_attn.v_proj.bias": Weight("attn_v.bias", "keys", is_optional=True),
    "self_attn.o_proj.bias": Weight("attn_output.bias", "hidden", is_optional=True),
    "mlp.gate_proj.bias": Weight("ffn_gate.bias", "inner", is_optional=True),
    "mlp.up_proj.bias": Weight("ffn_up.bias", "inner", is_optional=True),
    "mlp.down_proj.bias": Weight("ffn_down.bias", "hidden", is_optional=True),
}
_GEMMA_LAYER = {
    **_ATTENTION,
    **_HEAD_NORMS,
    **_MLP,
    "post_attention_layernorm.weight": Weight("post_attention_norm.weight", "hidden"),
    "pre_feedforward_layernorm.weight": Weight("ffn_norm.weight", "hidden"),
    "post_feedforward_layernorm.weight": Weight("post_ffw_norm.weight", "hidden"),
}

EXPERT_STACKS = {
    "mlp.experts.gate_up_proj": ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    "mlp.experts.down_proj": ("mlp.experts.{}.down_proj.weight",),
}
"""The other way in which transformers stores experts: in stacks, each of whose matrices joins these."""

_ROPE_TYPES = ("default", "dynamic", "linear", "yarn")
_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "use_sliding_window": False}


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    architecture: str
    """llama.cpp's name for it. Of the families that share one, a GGUF from elsewhere is taken for the first."""
    layer: Mapping[str, Weight]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent, beyond COMMON_DEFAULTS."""
    required: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    """Settings of which llama.cpp runs only this value. It is the default too, unless `defaults` has another."""
    rope_types: tuple[str, ...] = _ROPE_TYPES
    norm_shift: float = 0.0
    """What the model adds to its norms' weights as it runs. llama.cpp expects them with that added."""
    has_local_layers: bool = False
    """Whether llama.cpp gives most of its layers a sliding window, and a rotary base of their own."""
    scales_feed_forward: bool = True
    """Whether llama.cpp b9222 applies NVFP4's tensor scales in the feed-forward layers. Later releases do for all."""
    wrapper_type: str | None = None
    """The model_type of a multimodal model whose text_config is of this family."""

    @property
    def has_experts(self) -> bool:
        return any("{}" in name for name in self.layer)


COMMON_DEFAULTS = {"rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}

FAMILIES = (
    Family(
        "llama",
        "LlamaForCausalLM",
        "llama",
        _LLAMA_LAYER,
        {"max_position_embeddings": 2048},
        rope_types=(*_ROPE_TYPES, "llama3"),
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        "llama",
        _LLAMA_LAYER,
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        rope_types=(*_ROPE_TYPES, "llama3"),
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        "qwen2",
        {**_ATTENTION, **_QWEN2_BIASES, **_MLP},
        {**_QWEN_DEFAULTS, "max_window_layers": 28},
        scales_feed_forward=False,
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        "qwen3",
        {**_ATTENTION, **_HEAD_NORMS, **_MLP},
        {**_QWEN_DEFAULTS, "max_window_layers": 28, "head_dim": 128},
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        "qwen3moe",
        {**_ATTENTION, **_HEAD_NORMS, **_EXPERTS},
        {**_QWEN_DEFAULTS, "num_key_value_heads": 4, "norm_topk_prob": False},
        {"hidden_act": "silu", "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        "gemma3",
        _GEMMA_LAYER,
        # The published multimodal configs leave most of these out.
        {
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "rope_theta": 1_000_000.0,
            "rope_local_base_freq": 10_000.0,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
        {
            "hidden_activation": "gelu_pytorch_tanh",
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        rope_types=("default", "linear"),
        norm_shift=1.0,
        has_local_layers=True,
        scales_feed_forward=False,
        wrapper_type="gemma3",
    ),
)

ARCHITECTURES = tuple(dict.fromkeys(family.architecture for family in FAMILIES))

TWO_STEPS = (
    "make a GGUF file with llama.cpp's convert_hf_to_gguf.py, and give that file to narrowcast convert "
    "(if the model is quantized, convert it --to bf16 first)"
)


def families_of(architecture: str) -> list[Family]:
    """A file that does not say which of them it is counts as the first."""
    return [family for family in FAMILIES if family.architecture == architecture]
