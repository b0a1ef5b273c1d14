"""What each tensor of a model is, judged with no model code: from names, shapes and config.json."""

import re
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any

from narrowcast._checkpoint.models.architectures import Architecture
from narrowcast._checkpoint.sources.markers import config_sections
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format

DTYPE_KEYS = ("dtype", "torch_dtype")
TOWER_CONFIGS = ("vision_config", "audio_config")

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

# Stacked experts come in pairs: gate and up joined, then down.
_EXPERT_PAIRS = (
    ("gate_up_proj", "down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("fc1.weight", "fc2.weight"),
    ("mlp1_weight", "mlp2_weight"),
)

_SEPARATE_EXPERT = re.compile(r"((?:.*\.)?experts)\.\d+\.")

_MISTRAL_ENTRY = "params.json"
"""The architecture table's entry for models in Mistral's own format, which have no model_type."""


class Kind(Enum):
    """Whose config describes the model. The values read as the end of "this is ..."."""

    TRANSFORMERS = "a transformers model"
    DIFFUSERS = "a diffusers model"
    MISTRAL = "a model in Mistral's own format"
    ADAPTER = "an adapter, not a whole model"
    UNKNOWN = "a checkpoint with no config that names its model"


class Role(Enum):
    LINEAR = "linear"
    EXPERTS = "stacked experts"
    EMBEDDING = "embedding"
    HEAD = "output head"
    ROUTER = "router"
    OTHER = "other"


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def is_in_layer(name: str) -> bool:
    return bool(_NUMBERED.search(name))


class Model:
    def __init__(self, source: Source, tensors: Mapping[str, Tensor]) -> None:
        self.source = source
        self.tensors = tensors
        self._sections = config_sections(source.config)
        self._vocabulary_sizes = self.settings("vocab_size")
        self._roles: dict[str, Role] = {}
        config = source.config or {}
        classes = config.get("architectures") or [config.get("_class_name")]
        self.classes = [name for name in classes if isinstance(name, str)] if isinstance(classes, list) else []
        self.types = [str(name) for name in self.settings("model_type")]
        self.kind = self._kind()
        self.architecture = Architecture([_MISTRAL_ENTRY] if self.kind == Kind.MISTRAL else self.types, self.classes)

    def _kind(self) -> Kind:
        if self.source.is_adapter:
            return Kind.ADAPTER
        if self.source.config_name == "params.json":
            return Kind.MISTRAL
        if "_class_name" in (self.source.config or {}):
            return Kind.DIFFUSERS
        return Kind.TRANSFORMERS if self.types else Kind.UNKNOWN

    @property
    def name(self) -> str:
        """The architecture, for messages."""
        return next(iter([*self.types[:1], *self.classes]), "this model")

    def settings(self, *keys: str) -> list[Any]:
        return [section[key] for section in self._sections for key in keys if section.get(key) is not None]

    @cached_property
    def format(self) -> Format:
        """The wide format in which a loader will hold the model."""
        formats = {format.name: format for format in (BFLOAT16, FLOAT16, FLOAT32)}
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.format:
                sizes[tensor.format.name] += tensor.size
        names = [*map(str, self.settings(*DTYPE_KEYS)), *(name for name, _ in sizes.most_common())]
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
        in_layer = is_in_layer(module)
        if _HEAD.fullmatch(module) and (not in_layer or re.search("head|classifier", module)):
            return Role.HEAD
        if _EMBEDDING.fullmatch(last) or (not in_layer and tensor.shape[0] in self._vocabulary_sizes):
            return Role.EMBEDDING
        return Role.ROUTER if _ROUTER.fullmatch(module) else Role.LINEAR

    def is_tied(self, tensor: Tensor) -> bool:
        """Whether the loader makes this tensor serve as both the token embedding and the output head."""
        # transformers leaves the setting out of a config where it is true.
        settings = self.settings("tie_word_embeddings") or self.types
        return (
            any(settings)
            and self.role(tensor) in (Role.EMBEDDING, Role.HEAD)
            and (not self._vocabulary_sizes or tensor.shape[0] in self._vocabulary_sizes)
        )

    @cached_property
    def _has_conv1d(self) -> bool:
        return self.architecture.has("conv1d") or any(
            name.endswith("c_attn.weight") and tensor.shape[1:] == (3 * sum(tensor.shape[:1]),)
            for name, tensor in self.tensors.items()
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
        if self.architecture.has("transposed_experts"):
            return True
        matches = [size in self.settings("hidden_size") for size in tensor.shape[1:]]
        if sum(matches) == 1 and re.search(r"(gate|up|down)_proj", tensor.name):
            return matches[0] != ("down_proj" in tensor.name)
        return None

    def _order_of_pair(self, gate_up: str, down: str) -> bool | None:
        """Gate and up have twice as many outputs as down has inputs, which can hold in only one order."""
        match [self.tensors[name].shape for name in (gate_up, down) if name in self.tensors]:
            case [(_, first, second), (_, third, fourth)]:
                if (first, second) == (2 * fourth, third):
                    return False
                if (second, first) == (2 * third, fourth):
                    return True
        return None

    def separate_experts(self, tensor: Tensor) -> list[str] | None:
        """The names of the 2-D weights into which stacked experts can be cut, in order, if they are known."""
        parent, _, last = tensor.name.rpartition(".")
        numbered = self.architecture.has("numbered_experts")
        gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
        parts = {"gate_up_proj": (gate, up), "gate_proj": (gate,), "up_proj": (up,), "down_proj": (down,)}.get(last)
        transposed = self.is_transposed(tensor)
        # Models with biases, like gpt-oss, interleave gate and up, and the biases would have to be cut too.
        if not (parts and self.types) or transposed is None or f"{tensor.name}_bias" in self.tensors:
            return None
        if self.architecture.has("interleaved_experts") or tensor.shape[1 + transposed] % len(parts):
            return None
        return [f"{parent}.{expert}.{part}.weight" for expert in range(tensor.shape[0]) for part in parts]

    def experts_module(self, tensor: Tensor) -> str | None:
        """The module that holds all the experts of one layer, if the tensor is a weight of theirs."""
        role = self.role(tensor)
        if role == Role.EXPERTS:
            return module_of(tensor.name).rpartition(".")[0]
        match = _SEPARATE_EXPERT.match(tensor.name)
        return match[1] if match and role == Role.LINEAR else None

    def aliases(self, module: str) -> list[str]:
        """The other names that runtimes give a module. A quantization_config is matched against those."""
        renamed = (renamed_module(module, renames) for renames in self._renames)
        return [name for name in dict.fromkeys(renamed) if name != module]

    @cached_property
    def _renames(self) -> list[dict[str, str]]:
        return self.architecture.listed("renames")


def renamed_module(module: str, renames: Mapping[str, str]) -> str:
    """Replace runs of whole dotted parts, in order."""
    dotted = f".{module}."
    for old, new in renames.items():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:-1]
