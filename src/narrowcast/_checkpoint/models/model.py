"""What each tensor of a model is, judged with no model code: from names, shapes and config.json."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any

from narrowcast._checkpoint.models.architectures import Architecture
from narrowcast._checkpoint.sources.markers import config_sections
from narrowcast._checkpoint.sources.side_files import ADAPTER_CONFIG_FILE, ADAPTER_FILE, MISTRAL_CONFIG_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format

DTYPE_KEYS = ("dtype", "torch_dtype")

_LAYER_NUMBER = re.compile(r"(^|\.)\d+(\.|$)")


class ModelKind(Enum):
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


def _last_name(module: str) -> str:
    """The last segment that is no number, in lower case."""
    for segment in reversed(module.split(".")):
        if not segment.isdigit():
            return segment.lower()
    return ""


def is_in_layer(name: str) -> bool:
    return bool(_LAYER_NUMBER.search(name))


def is_in_block(module: str) -> bool:
    """Whether a module lies inside a numbered one, as `blocks.0.qkv` does and `time_embed.0` does not."""
    return bool(re.search(r"\.\d+\.\D", f".{module}"))


class Model:
    def __init__(self, source: Source, tensors: Mapping[str, Tensor]) -> None:
        self.source = source
        self.tensors = tensors
        self._sections = config_sections(source.config)
        self._vocabulary_sizes = self.settings("vocab_size")
        self._roles: dict[str, Role] = {}
        self._experts_modules: dict[str, str | None] = {}
        config = source.config or {}
        classes = config.get("architectures") or [config.get("_class_name")]
        self.classes = [name for name in classes if isinstance(name, str)] if isinstance(classes, list) else []
        self.types = [str(name) for name in self.settings("model_type")]
        self._is_mistral = source.config_name == MISTRAL_CONFIG_FILE
        # Mistral's own format has no model_type, so the table has it under the name of its config.
        self.architecture = Architecture([MISTRAL_CONFIG_FILE] if self._is_mistral else self.types, self.classes)
        self.kind = self._kind()

    def _kind(self) -> ModelKind:
        if self._is_adapter():
            return ModelKind.ADAPTER
        if self._is_mistral:
            return ModelKind.MISTRAL
        if "_class_name" in (self.source.config or {}):
            return ModelKind.DIFFUSERS
        return ModelKind.TRANSFORMERS if self.types else ModelKind.UNKNOWN

    def _is_adapter(self) -> bool:
        """Whether this is a LoRA or its like: a change to some other model's weights."""
        source = self.source
        if source.folder and source.folder.has(ADAPTER_CONFIG_FILE) and ADAPTER_FILE in source.shards:
            return True
        pattern = re.compile(rf"[._]({'|'.join(self.architecture.listed('adapter_tensors'))})(\.|$)")
        modules = [name[: match.start()] for name in source.entries if (match := pattern.search(name))]
        if not modules:
            return False
        # A whole model may have adapters built in, as Phi-4-multimodal has. It has a config, and weights beside them.
        if source.config and 2 * len(modules) < len(source.entries):
            return False
        bases = (module + ending for module in modules for ending in (".weight", ".base_layer.weight"))
        return not any(name in source.entries for name in bases)

    @property
    def name(self) -> str:
        """The architecture, for messages."""
        names = self.types or self.classes
        return names[0] if names else "this model"

    @property
    def has_tower_config(self) -> bool:
        return any(self.settings(*self.architecture.listed("tower_configs")))

    @cached_property
    def has_numbered_blocks(self) -> bool:
        return any(is_in_block(module_of(name)) for name in self.tensors)

    @cached_property
    def is_from_mlx(self) -> bool:
        """Whether MLX wrote it, or it was written for MLX."""
        formats = [header.metadata.get("format") for header in self.source.shards.values()]
        return "mlx" in (self.source.quantization.get("quant_method"), *formats)

    @cached_property
    def changed_by_mlx(self) -> str | None:
        """A tensor that mlx-lm has renamed or reshaped in a way that reading does not undo."""
        if not self.is_from_mlx:
            return None
        endings = self.architecture.endings("own_tensors", "mlx")
        for name, tensor in self.tensors.items():
            # A depthwise convolution is (channels, 1, kernel) in torch, and (channels, kernel, 1) in MLX.
            has_channels_last = "conv" in name and tensor.shape[1:] in ((2, 1), (3, 1), (4, 1))
            if name.endswith(endings) or has_channels_last:
                return name
        return None

    def settings(self, *keys: str) -> list[Any]:
        """The values that the config, and those nested in it, have for these keys."""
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
            self._roles[tensor.name] = self._find_role(tensor)
        return self._roles[tensor.name]

    def _find_role(self, tensor: Tensor) -> Role:
        if tensor.format is None:
            return Role.OTHER
        matches, module = self.architecture.matches, module_of(tensor.name)
        last = _last_name(module)
        if len(tensor.shape) == 3 and matches("expert_stacks", tensor.name) and not matches("not_expert_stacks", last):
            return Role.EXPERTS
        if len(tensor.shape) != 2 or not tensor.name.endswith("weight") or matches("norms", last):
            return Role.OTHER
        in_layer = is_in_layer(module)
        if matches("heads", module) and (not in_layer or matches("numbered_heads", module)):
            return Role.HEAD
        if matches("embeddings", last) or (not in_layer and tensor.shape[0] in self._vocabulary_sizes):
            return Role.EMBEDDING
        return Role.ROUTER if matches("routers", module) else Role.LINEAR

    def spans_vocabulary(self, tensor: Tensor) -> bool:
        """Whether it is the token embedding or the output head of a language model."""
        return self.role(tensor) in (Role.EMBEDDING, Role.HEAD) and tensor.shape[0] in self._vocabulary_sizes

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
    def _conv1d_modules(self) -> tuple[str, ...]:
        """The endings of the modules that are Conv1D. Most models have none."""
        qkv_endings = self.architecture.endings("conv1d_qkv")
        shapes = [tensor.shape for name, tensor in self.tensors.items() if name.endswith(qkv_endings)]
        has_transposed_qkv = any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)
        if has_transposed_qkv or self.architecture.has("conv1d"):
            return self.architecture.endings("conv1d_modules")
        return ()

    def is_transposed(self, tensor: Tensor) -> bool | None:
        """Whether the tensor's last axes are (inputs, outputs), unlike a linear layer's. None if nothing tells."""
        if tensor.transposed:
            return True
        if len(tensor.shape) == 2:
            return module_of(tensor.name).endswith(self._conv1d_modules)
        if self.role(tensor) != Role.EXPERTS:
            return False
        for gate_up, down in self.architecture.listed("expert_pairs"):
            if tensor.name.endswith((gate_up, down)):
                stem = tensor.name.removesuffix(gate_up if tensor.name.endswith(gate_up) else down)
                if (order := self._order_of_pair(stem + gate_up, stem + down)) is not None:
                    return order
        if self.architecture.has("transposed_experts"):
            return True
        return self._order_by_hidden_size(tensor)

    def _order_by_hidden_size(self, stack: Tensor) -> bool | None:
        """The hidden size is the outputs of a down projection, and the inputs of any other."""
        first_is_hidden, second_is_hidden = (size in self.settings("hidden_size") for size in stack.shape[1:])
        is_projection = any(name in stack.name for name in self.architecture.mapped("stack_projections"))
        if first_is_hidden == second_is_hidden or not is_projection:
            return None
        is_down = any(name in stack.name for name in self.architecture.listed("down_projections"))
        return second_is_hidden if is_down else first_is_hidden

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
        projections = self.architecture.mapped("stack_projections").get(last)
        transposed = self.is_transposed(tensor)
        if not projections or not self.types or transposed is None:
            return None
        # Models with biases, like gpt-oss, interleave gate and up, and the biases would have to be cut too.
        if f"{tensor.name}_bias" in self.tensors or self.architecture.has("interleaved_experts"):
            return None
        outputs = tensor.shape[2] if transposed else tensor.shape[1]
        if outputs % len(projections):
            return None
        if self.architecture.has("numbered_experts"):
            numbered = self.architecture.mapped("numbered_projections")
            projections = [numbered[name] for name in projections]
        return [f"{parent}.{expert}.{name}.weight" for expert in range(tensor.shape[0]) for name in projections]

    def experts_module(self, tensor: Tensor) -> str | None:
        """The module that holds all the experts of one layer, if the tensor is a weight of theirs."""
        if tensor.name not in self._experts_modules:
            self._experts_modules[tensor.name] = self._find_experts_module(tensor)
        return self._experts_modules[tensor.name]

    def expert_count(self, tensor: Tensor) -> int:
        """How many experts there are in the layer to which a stack or one expert's weight belongs."""
        return (
            tensor.shape[0] if self.role(tensor) == Role.EXPERTS else self._expert_counts[self.experts_module(tensor)]
        )

    @cached_property
    def _expert_counts(self) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        for match in filter(None, map(self._separate_expert.match, self.tensors)):
            counts[match["module"]] = max(counts[match["module"]], int(match["index"]) + 1)
        return counts

    def _find_experts_module(self, tensor: Tensor) -> str | None:
        role = self.role(tensor)
        if role == Role.EXPERTS:
            return module_of(tensor.name).rpartition(".")[0]
        match = self._separate_expert.match(tensor.name)
        # Interned, since hundreds of experts share one module.
        return sys.intern(match["module"]) if match and role == Role.LINEAR else None

    @cached_property
    def _separate_expert(self) -> re.Pattern[str]:
        lists = "|".join(map(re.escape, self.architecture.listed("expert_lists")))
        return re.compile(rf"(?P<module>(.*\.)?({lists}))\.(?P<index>\d+)\.")

    def aliases(self, module: str) -> list[str]:
        """The other names that runtimes give a module. A quantization_config is matched against those."""
        renamed = (renamed_module(module, renames) for renames in self._renames)
        return [name for name in dict.fromkeys(renamed) if name != module]

    @cached_property
    def _renames(self) -> list[dict[str, str]]:
        return self.architecture.listed("renames")


def renamed_module(module: str, renames: Mapping[str, str]) -> str:
    """Replace runs of whole segments of a dotted name, in order."""
    dotted = f".{module}."
    for old, new in renames.items():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:-1]
