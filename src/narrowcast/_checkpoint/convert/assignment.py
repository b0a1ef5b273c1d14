"""Turning wishes into transfers, a layer at a time: what can be converted as asked, and what stays wide."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.request import KEEP
from narrowcast._checkpoint.convert.selection import Cause, Wish, Wishes, resolved
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.convert.transfer_planner import Recipe, Step, Steps
from narrowcast._checkpoint.layouts.activations import Attention
from narrowcast._checkpoint.layouts.base import UnfitError
from narrowcast._checkpoint.layouts.native import Native
from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.fusion import FusedKey, Layer
from narrowcast._checkpoint.runtimes.table import DEFAULT_LIMITS
from narrowcast._checkpoint.runtimes.verdicts import obstacle
from narrowcast._checkpoint.tensors.tensor import Tensor


@dataclass(frozen=True)
class Choice:
    """What a recipe makes of some tensors."""

    recipe: Recipe
    transfers: list[Transfer]
    outcome: Outcome
    converted: int
    left_wide: dict[str, str] = field(default_factory=dict)
    """The reason, for each tensor that the user might expect to be converted."""
    moved: list[str] = field(default_factory=list)
    """The tensors that followed an option which names only another part of their fused layer."""


def choose(component: Component, tensors: list[Tensor], recipe: Recipe, *, to_file: bool) -> Choice:
    choice = _Chooser(component, tensors, recipe).choice(to_file)
    if recipe.layout and not recipe.layout.mixes_schemes and len(choice.outcome.groups) > 1:
        # Only some layers have static activations, and the layout has one setting for all.
        return _Chooser(component, tensors, replace(recipe, activations="dynamic")).choice(to_file)
    return choice


class _Chooser:
    def __init__(self, component: Component, tensors: list[Tensor], recipe: Recipe) -> None:
        self._component, self._tensors, self._recipe = component, tensors, recipe
        self._model, self._layout = component.model, recipe.layout
        self._is_for_runtime = bool(recipe.request.runtime)
        self._runtime = recipe.request.runtime
        """The runtime whose limits hold. Some kinds of model have one even without `--for`."""
        if not self._runtime and not isinstance(self._layout, Native):
            self._runtime = DEFAULT_LIMITS.get(self._model.kind)
        self._steps = Steps(component, recipe)
        self._left_wide: dict[str, str] = {}
        self._moved: list[str] = []

    def choice(self, to_file: bool) -> Choice:
        component, recipe = self._component, self._recipe
        wishes = Wishes(
            component, recipe.request, recipe.target, keeps_codes=self._steps.keeps_any_codes(self._tensors)
        )
        steps: dict[str, Step] = {}
        for layer in component.fusion.layers(self._tensors, fuses=not self._runtime or self._runtime.is_engine):
            steps |= self._convert_layer(layer, wishes)
        split = self._split_scales(list(steps.values()))
        transfers = [
            steps[tensor.name].transfer if tensor.name in steps else self._steps.unconverted(tensor)
            for tensor in self._tensors
        ]
        groups = _groups(list(steps.values()))
        outcome = Outcome(
            self._model,
            component.fusion,
            component.unquantized_layers,
            self._layout.name if self._layout and groups else None,
            groups,
            [transfer.target for transfer in transfers if not transfer.target.scheme],
            self._attention(transfers),
            split,
            to_file,
        )
        return Choice(recipe, self._with_fused(transfers), outcome, len(steps), self._left_wide, self._moved)

    def _convert_layer(self, layer: Layer, wishes: Wishes) -> dict[str, Step]:
        wished = wishes.of_layer(layer, moves_together=self._is_for_runtime)
        pairs = list(zip(layer.tensors, wished, strict=True))
        for tensor, wish in pairs:
            if wish.reason:
                self._left_wide[tensor.name] = wish.reason
            elif len(pairs) > 1 and wish.cause > Cause.MUST_STAY_WIDE and wish.target != wishes.of(tensor).target:
                self._moved.append(tensor.name)
        steps: dict[str, Step] = {}
        # For a runtime, a layer is converted whole or not at all.
        for unit in [pairs] if self._runtime else [[pair] for pair in pairs]:
            try:
                steps |= self._convert_together(layer, unit)
            except UnfitError as reason:
                for tensor, wish in unit:
                    if wish.target is KEEP and tensor.scheme:
                        raise tensor.pieces[0].data.fault(f"cannot be kept as it is: {reason}") from None
                    self._left_wide[tensor.name] = str(reason)
        return steps

    def _convert_together(self, layer: Layer, unit: list[tuple[Tensor, Wish]]) -> dict[str, Step]:
        wanted = [(tensor, target, wish) for tensor, wish in unit if (target := resolved(wish, tensor))]
        steps = [self._steps.converted(tensor, target, wish) for tensor, target, wish in wanted]
        if self._needs_new_codes(steps) and all(wish.target is not KEEP for _, wish in unit):
            steps = [self._steps.converted(tensor, target, wish, may_keep=False) for tensor, target, wish in wanted]
        # Without --for, what the user names is converted, and the report says what follows.
        if self._is_for_runtime or all(wish.cause == Cause.DEFAULT for _, _, wish in wanted):
            self._check_limits(layer, steps)
        return {step.transfer.source.name: step for step in steps}

    def _needs_new_codes(self, steps: list[Step]) -> bool:
        """An engine has one tensor scale for a fused layer, so it cannot use codes that were made under several."""
        runtime = self._recipe.request.runtime
        return bool(runtime and runtime.is_engine and self._split_scales(steps))

    def _check_limits(self, layer: Layer, steps: list[Step]) -> None:
        if not (self._runtime and self._layout and steps and steps[0].scheme):
            return
        stored = replace(layer, tensors=[step.transfer.target for step in steps])
        reason = obstacle(self._runtime, self._model, self._layout.name, stored, steps[0].scheme, steps[0].activations)
        if reason:
            raise UnfitError(f"in {self._runtime.title}, {reason}")

    def _attention(self, transfers: list[Transfer]) -> Attention:
        source_layout = self._component.checkpoint.layout
        keeps_codes = any(transfer.action == "keep codes" for transfer in transfers)
        if source_layout and keeps_codes and self._layout and self._layout.holds_attention:
            return source_layout.attention(self._component.source)
        return Attention()

    def _split_scales(self, steps: list[Step]) -> list[FusedKey]:
        """The fused groups in which kept codes come with different tensor scales, or lie beside new codes."""
        scales = defaultdict(set)
        for transfer, scheme, _ in steps:
            if scheme and scheme.two_level:
                is_kept = transfer.action == "keep codes"
                scale = transfer.source.pieces[0].read_tensor_scale(0) if is_kept else None
                scales[self._component.fusion.key(transfer.source.name)].add(scale)
        return [key for key, values in scales.items() if len(values) > 1]

    def _with_fused(self, transfers: list[Transfer]) -> list[Transfer]:
        """Tell each transfer that needs a tensor scale which tensors share it."""
        groups, result = defaultdict(list), list(transfers)
        for index, transfer in enumerate(transfers):
            if transfer.scheme and transfer.scheme.two_level:
                groups[self._component.fusion.key(transfer.source.name)].append(index)
        for indexes in groups.values():
            fused = tuple(transfers[index].source for index in indexes)
            for index in indexes:
                result[index] = replace(transfers[index], fused=fused)
        return result


def _groups(steps: list[Step]) -> list[Group]:
    members = defaultdict(list)
    for transfer, scheme, activations in steps:
        if scheme:
            members[scheme, activations].append(transfer.target)
    groups = [Group(scheme, activations, tensors) for (scheme, activations), tensors in members.items()]
    return sorted(groups, key=lambda group: -len(group.tensors))
