"""What a conversion will write: the facts that a layout's config describes, and by which runtimes are judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from narrowcast._checkpoint.layouts.activations import Activations, Attention
from narrowcast._checkpoint.models.fusion import FusedKey, Fusion, Layer
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.models.unquantized import UnquantizedLayers
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.schemes import Scheme


@dataclass(frozen=True, eq=False)
class Group:
    """The scaled tensors that have one scheme, and one setting for their activations."""

    scheme: Scheme
    activations: Activations
    tensors: list[Tensor]


@dataclass(frozen=True)
class Outcome:
    model: Model
    fusion: Fusion
    unquantized_layers: UnquantizedLayers
    layout: str | None
    """None if no tensor is scaled."""
    groups: Sequence[Group]
    """The one with the most tensors comes first."""
    unscaled: Sequence[Tensor]
    attention: Attention
    split_scales: Sequence[FusedKey]
    """The fused groups whose members keep different tensor scales."""
    is_lone_file: bool

    @cached_property
    def scaled(self) -> list[Tensor]:
        return [tensor for group in self.groups for tensor in group.tensors]

    @cached_property
    def group_of(self) -> dict[str, Group]:
        return {tensor.name: group for group in self.groups for tensor in group.tensors}

    def runtime_names(self, tensor: Tensor) -> list[str]:
        """The tensor's modules under every name that a runtime gives them, or the layers that it fuses them into."""
        modules = [module_of(piece.name) for piece in tensor.pieces]
        modules += [alias for module in modules for alias in self.model.aliases(module)]
        return [*modules, *(joined for module in modules for joined in self.fusion.joined_names(module))]

    def layers(self, *, fuses: bool) -> list[Layer]:
        """The output's weights as a runtime's layers."""
        return self._fused_layers if fuses else self.fusion.layers(self._weights, fuses=False)

    @cached_property
    def _fused_layers(self) -> list[Layer]:
        return self.fusion.layers(self._weights, fuses=True)

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [*self.scaled, *(tensor for tensor in self.unscaled if self.model.role(tensor) != Role.OTHER)]

    @cached_property
    def unscaled_matrices(self) -> list[Tensor]:
        """Every unscaled weight that a loader might take for a scaled linear layer's, and must not."""
        weights = (tensor for tensor in self.unscaled if tensor.name.endswith(".weight"))
        return [tensor for tensor in weights if len(tensor.shape) == 2 and tensor.format]

    @property
    def unscaled_modules(self) -> list[str]:
        """The modules of `unscaled_matrices`, under every name that a runtime gives them."""
        modules = [module_of(tensor.name) for tensor in self.unscaled_matrices]
        return [*modules, *(alias for module in modules for alias in self.model.aliases(module))]

    @property
    def implied_modules(self) -> list[str]:
        """The endings of module names that may be missing from the checkpoint, and that no scaled module has."""
        modules = [module_of(tensor.name) for tensor in self.scaled]
        names = [*modules, *(alias for module in modules for alias in self.model.aliases(module))]
        endings = self.model.architecture.listed("implied")
        # Some loaders match these against the start of a name too, and `decoder` is half of many models.
        return [
            ending
            for ending in endings
            if not any(name.endswith(ending) or f".{ending}" in f".{name}" for name in names)
        ]

    @property
    def unscaled_stacks(self) -> list[str]:
        """The modules whose stacked experts are not quantized."""
        return [tensor.name.rpartition(".")[0] for tensor in self.unscaled if self.model.role(tensor) == Role.EXPERTS]
