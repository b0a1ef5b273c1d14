"""Which matrices a runtime joins into one layer. They must agree on their scheme, and on their tensor scale."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.tensors.tensor import Tensor

FusedKey: TypeAlias = tuple[str, str]
"""What the members of one fused group share: their parent's name, and the group's first member."""


@dataclass(frozen=True)
class Layer:
    """What a runtime builds as one module: a matrix, several fused ones, or all the experts of one layer."""

    name: str
    tensors: list[Tensor]
    """In the order in which they are joined."""
    is_experts: bool


class Fusion:
    def __init__(self, model: Model) -> None:
        self._model = model
        groups = _merged(model.architecture.listed("fused"))
        self._groups = {member: group for group in groups for member in group}
        self._joined = model.architecture.mapped("joined")
        self._by_last_segment: dict[str, list[str]] = defaultdict(list)
        for member in sorted(self._groups, key=len, reverse=True):
            self._by_last_segment[member.rpartition(".")[2]].append(member)

    def _member(self, module: str) -> str | None:
        """The longest ending of the module's name that is in a fused group, if any."""
        for member in self._by_last_segment.get(module.rpartition(".")[2], ()):
            if module == member or module.endswith(f".{member}"):
                return member
        return None

    def key(self, name: str) -> FusedKey:
        module = module_of(name)
        member = self._member(module)
        return (module.removesuffix(member), self._groups[member][0]) if member else (name, "")

    def joined_names(self, module: str) -> list[str]:
        """What engines call the layer into which they fuse this module, as far as the table knows."""
        parent, first = self.key(module)
        return [parent + joined for joined in self._joined.get(first, ())]

    def _position(self, tensor: Tensor) -> int:
        member = self._member(module_of(tensor.name))
        return self._groups[member].index(member) if member else 0

    def layers(self, tensors: list[Tensor], *, fuses: bool) -> list[Layer]:
        """The tensors as a runtime's layers. One that does not fuse linear layers still stacks experts."""
        experts, others = defaultdict(list), defaultdict(list)
        for tensor in tensors:
            if (module := self._model.experts_module(tensor)) is not None:
                experts[module].append(tensor)
            elif fuses and self._model.role(tensor) == Role.LINEAR:
                others[self.key(tensor.name)].append(tensor)
            else:
                others[tensor.name, ""].append(tensor)
        layers = [Layer(module, members, is_experts=True) for module, members in experts.items()]
        for members in others.values():
            if len(members) > 1:
                members.sort(key=self._position)
            layers.append(Layer(module_of(members[0].name), members, is_experts=False))
        return layers


def _merged(groups: list[list[str]]) -> list[list[str]]:
    """Groups that share a member become one. Members keep the order in which they first appear."""
    result: list[list[str]] = []
    for group in groups:
        touching = [other for other in result if set(other) & set(group)]
        result = [other for other in result if other not in touching]
        result.append(list(dict.fromkeys(member for other in (*touching, group) for member in other)))
    return result
