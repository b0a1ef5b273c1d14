"""What a layout must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY, Activations, Attention
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import Model
from narrowcast._checkpoint.sources.markers import QUANTIZATION_KEYS
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import part_names
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast._spec.schemes import FittedScheme, Scheme

FLOAT_SCALES = (BFLOAT16, FLOAT16, FLOAT32)


class UnfitError(Exception):
    """A layout cannot hold a tensor, which is then not quantized. The message is the reason, for the report."""


class Layout(ABC):
    name: str
    quant_method: str
    """Its name in config.json."""
    part_suffixes: tuple[str, ...]
    """How the names of its scales and packed data end. One that belongs to no tensor is an orphan."""
    calibration_suffixes: tuple[str, ...] = ()
    """How the names of its scales for activations end, beyond the usual ones."""
    has_plain_casts = False
    """Whether an FP8 matrix with no scale may stand beside the scaled ones."""

    def is_part(self, entry: Entry) -> bool:
        return entry.name.endswith(self.part_suffixes)

    def recognises(self, source: Source) -> bool:
        """Whether a checkpoint with no config has this layout's tensors."""
        return any(map(self.is_part, source.entries.values()))

    @abstractmethod
    def read(self, source: Source) -> Iterator[Tensor]:
        """Each scaled tensor, with one piece. Raises CheckpointError rather than guess."""

    def markers(self, source: Source) -> list[Entry]:
        """Entries that only describe the layout, and so are left out of any output."""
        return []

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        """What the source declares for each of its scaled tensors."""
        return [WEIGHT_ONLY] * len(tensors)

    def attention(self, source: Source) -> Attention:
        """What the source declares for its KV cache."""
        return Attention()


class WritableLayout(Layout):
    holds: str
    """The schemes that it can hold, in words."""
    written_parts: tuple[str, ...] = ("data", "scales")
    """The parts of a scheme for which it has names."""
    mixes_schemes = False
    """Whether one checkpoint can have several schemes, or several settings for activations."""
    cuts_experts = False
    """Whether it stores each expert as a linear module of its own."""
    scalar_shape: tuple[int, ...] = (1,)
    """The shape that its loaders expect of a scale for activations."""
    holds_fitted = False
    """Whether it takes schemes with fitted scales, which may be negative."""

    def can_hold(self, scheme: Scheme) -> bool:
        if isinstance(scheme, FittedScheme) and not self.holds_fitted:
            return False
        adapted = self.adapt(scheme, BFLOAT16)
        return adapted is not None and set(part_names(adapted)) <= set(self.written_parts)

    def may_be_default(self, scheme: Scheme) -> bool:
        """Whether a scheme that it holds may get this layout with neither `--layout` nor `--for`."""
        return True

    def can_hold_attention(self, attention: Attention) -> bool:
        """Whether its config can describe such a KV cache."""
        return False

    @abstractmethod
    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        """The scheme with the scale format in which this layout chooses scales, or None if it cannot hold it."""

    @abstractmethod
    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        """How the tensor would be stored. Raises UnfitError."""

    @abstractmethod
    def config(self, outcome: Outcome) -> dict[str, Any]:
        """The quantization_config, without its quant_method."""

    def searched(self, scheme: Scheme) -> Scheme:
        """The scheme by which `--rule best` chooses codes for an adapted one. It must decode to the same values."""
        return scheme

    def description(self, outcome: Outcome) -> dict[str, Any]:
        """The whole quantization_config."""
        return {"quant_method": self.quant_method, **self.config(outcome)}

    def config_fields(self, description: dict[str, Any]) -> dict[str, Any]:
        """What the model's config gains."""
        return {QUANTIZATION_KEYS[0]: description}

    def side_documents(self, description: dict[str, Any]) -> dict[str, Any]:
        """Further JSON files for a folder, by their names."""
        return {}

    def declared(self, scheme: Scheme, wanted: Activations) -> Activations:
        """What its config would say of such weights' activations: `wanted`, if it can say that."""
        return WEIGHT_ONLY

    def input_scale(self, module: str, scheme: Scheme) -> tuple[str, bool]:
        """The name of a module's scale for static activations, and whether it divides."""
        return f"{module}.input_scale", False

    def attention_scale(self, attention: str, ending: str) -> str:
        """The name of a scale of the KV cache, such as `k_scale`, given its attention module."""
        return f"{attention}.{ending}"

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        """Header metadata for a file that holds these scaled pieces."""
        return {}
