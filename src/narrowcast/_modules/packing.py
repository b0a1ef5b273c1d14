"""Turning a module into one that holds some of its parameters packed.

The module stays the same object, and only its class changes. So its hooks and other attributes survive, and so does
every reference to it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from narrowcast._api.quantized import Quantized
from narrowcast._checkpoint.models.architectures import Architecture, RunFinder, run_finder
from narrowcast._modules.holder import HeldWeight, Holder, weight_property
from narrowcast._modules.layers import Embedding, Linear
from narrowcast._modules.matrices import Tensor
from narrowcast._modules.packed_tensor import PackedTensor

Module: TypeAlias = Any


class Place(NamedTuple):
    """Where a model has a parameter."""

    module: Module
    name: str
    module_path: str

    @property
    def path(self) -> str:
        """Its key in the model's `state_dict`."""
        return f"{self.module_path}.{self.name}" if self.module_path else self.name


def places_of_parameters(model: Module) -> Iterator[tuple[Tensor, list[Place]]]:
    """Each parameter once. One that is tied, or whose module is used twice, has several places."""
    found: dict[int, tuple[Tensor, list[Place]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(id(parameter), (parameter, []))[1].append(Place(module, name, path))
    return iter(found.values())


def is_conv1d(module: Module) -> bool:
    """Whether it is transformers' Conv1D: a linear layer whose weight is stored as (inputs, outputs)."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def rewritten_finder(architecture: Architecture) -> RunFinder:
    """Tells, by its name, a weight that the model's own code changes in place. Such a one cannot be packed."""
    return run_finder(architecture.listed("rewritten", "transformers"))


def pack(tensor: PackedTensor, places: list[Place]) -> None:
    """Put `tensor` in place of a parameter."""
    records: dict[tuple[str, bool], HeldWeight] = {}
    for module, name, _ in places:
        if name not in module._parameters:
            continue  # The module is used twice, and has had its turn.
        own = tensor
        if is_conv1d(module) and _is_one_matrix(tensor.mT):
            own = tensor.mT
            module.__class__ = torch.nn.Linear
            module.out_features, module.in_features = own.shape
        if (name, own.transposed) not in records:
            records[name, own.transposed] = HeldWeight(name, own)
        _hold(module, records[name, own.transposed], own)


def _is_one_matrix(tensor: PackedTensor) -> bool:
    """Whether it is a single Quantized, as it stands."""
    if tensor.ndim != 2 or tensor.transposed:
        return False
    return len(tensor.matrices[0]) == 1 and isinstance(tensor.matrices[0][0], Quantized)


def _hold(module: Module, weight: HeldWeight, tensor: PackedTensor) -> None:
    made_from: tuple[Any, ...] = getattr(module, "_made_from", (type(module), Holder))
    original, layer = made_from[:2]
    if weight.name == "weight" and _is_one_matrix(tensor):
        layer = _layer_for(module)
    if not isinstance(module, Holder):
        module._packed = {}
    packed = module._packed
    del module._parameters[weight.name]
    packed[weight.name] = weight
    weight.hold_in(module._buffers, tensor)
    has_stack = any(len(each.shape) == 3 for each in packed.values())
    module.__class__ = _packed_class(original, layer, tuple(sorted(packed)), has_stack)


def _layer_for(module: Module) -> type:
    if isinstance(module, torch.nn.Linear):
        return Linear
    return Embedding if isinstance(module, torch.nn.Embedding) else Holder


@functools.cache
def _packed_class(original: Any, layer: type, names: tuple[str, ...], has_stack: bool) -> Any:
    """A subclass of `original` that holds the parameters `names` packed. `layer` is Holder, or a subclass of it."""
    if issubclass(layer, original):
        original = layer
    if original in (Linear, Embedding) and names == ("weight",):
        return original
    # In this order the class keeps a `forward` of its own, and `super().forward` there is the layer's.
    bases = (original,) if issubclass(original, layer) else (original, layer)
    members: dict[str, Any] = {name: weight_property(name) for name in names}
    members["_made_from"] = original, layer, names, has_stack
    members["__reduce_ex__"] = _reduce
    if has_stack:
        # Compiled code would decode every expert. Uncompiled code reads those that the router chose, as they lie.
        members["forward"] = torch.compiler.disable(original.forward)
    # transformers and peft know some modules by the name of their class.
    return type(original.__name__, bases, members)


def _reduce(module: Module, protocol: int) -> tuple[Callable[..., Any], tuple[Any, ...], Any]:
    """A pickle cannot find the class by its name, so it makes the class again."""
    return _blank_module, module._made_from, module.__getstate__()


def _blank_module(*made_from: Any) -> Module:
    return object.__new__(_packed_class(*made_from))
