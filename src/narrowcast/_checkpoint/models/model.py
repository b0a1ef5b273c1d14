"""What each tensor of a model is, judged with no model code: from names, shapes and config.json."""

import re
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any

from narrowcast._checkpoint.source import config_sections
from narrowcast._checkpoint.tensors import Tensor
from narrowcast._formats import BFLOAT16, FLOAT16, FLOAT32, Format

DTYPE_KEYS = ("dtype", "torch_dtype")

_EMBEDDING = re.compile(
    r".*embed.*|(.*_)?embs?(_.*)?|shared|wte|wpe|w|.*_tokens?|.*relative_attention_bias|codebook|reference_points"
    r"|query_feat|queries_features"
)
_HEAD = re.compile(
    r"(.*\.)?(\w*lm_head(\..*)?|embed_out|proj_out|output_projection|vocab_projector|classifier(\..*)?|score"
    r"|classification_head\..*|qa_outputs|cls\..*|head|output_layer)|output|fc"
)
_ROUTER = re.compile(r"(.*\.)?(gate|shared_experts?_gate|(\w+_)?router(\..*)?|gate\.wg)")
_NUMBERED = re.compile(r"(^|\.)\d+(\.|$)")
_EXPERTS = re.compile(r".*(experts|moe)\..*|.*\.mlp[12]_weight")

# Serving engines join these into one matrix, which can have only one tensor scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
)
_FUSED_WITH = {name: group[0] for group in _FUSED for name in group}

# Stacked experts come in pairs: gate and up joined, then down.
_EXPERT_PAIRS = (
    ("gate_up_proj", "down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("fc1.weight", "fc2.weight"),
    ("mlp1_weight", "mlp2_weight"),
)

# Model types, matched by their start.
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "aria", "openai_privacy_filter")
_NUMBERED_PROJECTIONS = ("mixtral", "phimoe", "minimax", "lfm2_moe", "kimi_linear", "deepseek_v4", "mistral_large4")
_TOUCH_WEIGHTS_ON_LOAD = ("t5", "falcon", "gpt_bigcode", "mamba", "modernbert")
_ONLY_STACKED_EXPERTS = (
    *("aria", "diffusion_gemma", "gemma4", "gpt_oss", "granitemoe", "hy_v4", "inkling", "lara_mini", "mistral4"),
    *("muse_spark", "openai_privacy_filter", "qwen3_vl_moe", "step3p7", "zaya"),
)


class Role(Enum):
    LINEAR = "linear"
    EXPERTS = "stacked experts"
    EMBEDDING = "embedding"
    HEAD = "output head"
    ROUTER = "router"
    OTHER = "other"


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_group(name: str) -> tuple[str, str]:
    """A key that the matrices of one fused layer share."""
    parent, _, last = module_of(name).rpartition(".")
    return (parent, _FUSED_WITH[last]) if last in _FUSED_WITH else (name, "")


class Model:
    def __init__(self, config: dict[str, Any] | None, tensors: Mapping[str, Tensor]) -> None:
        self._sections = config_sections(config)
        self._tensors = tensors
        self._types = [str(name) for name in self._settings("model_type")]
        self._vocabulary_sizes = self._settings("vocab_size")
        self._roles: dict[str, Role] = {}

    def _settings(self, *keys: str) -> list[Any]:
        return [section[key] for section in self._sections for key in keys if section.get(key) is not None]

    def _is_one_of(self, types: tuple[str, ...]) -> bool:
        return any(name.startswith(types) for name in self._types)

    @property
    def is_for_transformers(self) -> bool:
        return bool(self._types)

    @cached_property
    def format(self) -> Format:
        """The wide format in which a loader will hold the model."""
        formats = {format.name: format for format in (BFLOAT16, FLOAT16, FLOAT32)}
        sizes: Counter[str] = Counter()
        for tensor in self._tensors.values():
            if tensor.format:
                sizes[tensor.format.name] += tensor.size
        names = [*map(str, self._settings(*DTYPE_KEYS)), *(name for name, _ in sizes.most_common())]
        return next((formats[name] for name in names if name in formats), BFLOAT16)

    def role(self, tensor: Tensor) -> Role:
        if tensor.name not in self._roles:
            self._roles[tensor.name] = self._judge(tensor)
        return self._roles[tensor.name]

    def _judge(self, tensor: Tensor) -> Role:
        module = module_of(tensor.name)
        last = next((part for part in reversed(module.split(".")) if not part.isdigit()), "").lower()
        if tensor.format is None:
            return Role.OTHER
        if len(tensor.shape) == 3 and _EXPERTS.fullmatch(tensor.name) and not re.search("bias|norm|conv", last):
            return Role.EXPERTS
        if len(tensor.shape) != 2 or not tensor.name.endswith("weight") or "norm" in last:
            return Role.OTHER
        in_layer = bool(_NUMBERED.search(module))
        if _HEAD.fullmatch(module) and (not in_layer or re.search("head|classifier", module)):
            return Role.HEAD
        if _EMBEDDING.fullmatch(last) or (not in_layer and tensor.shape[0] in self._vocabulary_sizes):
            return Role.EMBEDDING
        return Role.ROUTER if _ROUTER.fullmatch(module) else Role.LINEAR

    def is_tied(self, tensor: Tensor) -> bool:
        """Whether the loader makes this tensor serve as both the token embedding and the output head."""
        # transformers leaves the setting out of a config where it is true.
        settings = self._settings("tie_word_embeddings") or self._types
        return (
            any(settings)
            and self.role(tensor) in (Role.EMBEDDING, Role.HEAD)
            and (not self._vocabulary_sizes or tensor.shape[0] in self._vocabulary_sizes)
        )

    @cached_property
    def _has_conv1d(self) -> bool:
        return self._is_one_of(_CONV1D_MODELS) or any(
            name.endswith("c_attn.weight") and tensor.shape[1:] == (3 * sum(tensor.shape[:1]),)
            for name, tensor in self._tensors.items()
        )

    def is_transposed(self, tensor: Tensor) -> bool | None:
        """Whether the tensor's last axes are (inputs, outputs), unlike a linear layer's. None if nothing tells."""
        if tensor.transposed:
            return True
        if len(tensor.shape) == 2:
            return module_of(tensor.name).endswith(("c_attn", "q_attn", "c_proj", "c_fc")) and self._has_conv1d
        if self.role(tensor) != Role.EXPERTS:
            return False
        for first, second in _EXPERT_PAIRS:
            if tensor.name.endswith((first, second)):
                stem = tensor.name.removesuffix(first if tensor.name.endswith(first) else second)
                if (order := self._order_of_pair(stem + first, stem + second)) is not None:
                    return order
        if self._is_one_of(_TRANSPOSED_EXPERTS):
            return True
        matches = [size in self._settings("hidden_size") for size in tensor.shape[1:]]
        if sum(matches) == 1 and re.search(r"(gate|up|down)_proj", tensor.name):
            return matches[0] != ("down_proj" in tensor.name)
        return None

    def _order_of_pair(self, gate_up: str, down: str) -> bool | None:
        """Gate and up have twice as many outputs as down has inputs, which can hold in only one order."""
        match [self._tensors[name].shape for name in (gate_up, down) if name in self._tensors]:
            case [(_, first, second), (_, third, fourth)]:
                if (first, second) == (2 * fourth, third):
                    return False
                if (second, first) == (2 * third, fourth):
                    return True
        return None

    def separate_experts(self, tensor: Tensor) -> list[str] | None:
        """The names of the 2-D weights into which stacked experts can be cut, in order, if they are known."""
        parent, _, last = tensor.name.rpartition(".")
        numbered = self._is_one_of(_NUMBERED_PROJECTIONS)
        gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        parts = {"gate_up_proj": (gate, up), "gate_proj": (gate,), "up_proj": (up,), "down_proj": (down,)}.get(last)
        transposed = self.is_transposed(tensor)
        # Models with biases, like gpt-oss, interleave gate and up, and the biases would have to be cut too.
        if not (parts and self._types) or transposed is None or f"{tensor.name}_bias" in self._tensors:
            return None
        if self.is_gpt_oss or tensor.shape[1 + transposed] % len(parts):
            return None
        return [f"{parent}.{expert}.{part}.weight" for expert in range(tensor.shape[0]) for part in parts]

    @property
    def is_gpt_oss(self) -> bool:
        return self._is_one_of(("gpt_oss",))

    @property
    def loads_only_stacked_experts(self) -> bool:
        return self._is_one_of(_ONLY_STACKED_EXPERTS)

    @property
    def touches_weights_on_load(self) -> bool:
        """Whether transformers is known to ask this model's linear layers for `weight`, which packed ones lack."""
        return any(name in _TOUCH_WEIGHTS_ON_LOAD for name in self._types)

    @property
    def has_expert_modules(self) -> bool:
        """Whether transformers swaps the stacks for linear modules, as it does for compressed-tensors alone."""
        return self._is_one_of(("llama4",))
