"""Assigning a transfer to each tensor, a layer at a time. What cannot be converted as selected is not quantized."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.recipes import Recipe
from narrowcast._checkpoint.convert.request import KEEP
from narrowcast._checkpoint.convert.tensor_selection import Cause, Selection, Selector, resolved_encoding
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.convert.transfer_planner import PlannedTransfer, TransferPlanner
from narrowcast._checkpoint.layouts.activations import Attention
from narrowcast._checkpoint.layouts.base import UnfitError
from narrowcast._checkpoint.layouts.native import Native
from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.fusion import FusedKey, Layer
from narrowcast._checkpoint.runtimes.table import DEFAULT_LIMITS
from narrowcast._checkpoint.runtimes.verdicts import obstacle
from narrowcast._checkpoint.tensors.tensor import Tensor


@dataclass(frozen=True)
class Assignment:
    """What a recipe makes of some tensors."""

    recipe: Recipe
    transfers: list[Transfer]
    outcome: Outcome
    converted: int
    """How many of the tensors get the encoding that was selected for them."""
    not_quantized: dict[str, str] = field(default_factory=dict)
    """The reason, for each tensor that the user might expect to be converted."""
    moved_together: list[str] = field(default_factory=list)
    """The tensors that followed an option which names only another member of their fused layer."""


def assign(component: Component, tensors: list[Tensor], recipe: Recipe, *, to_file: bool) -> Assignment:
    assignment = _Assigner(component, tensors, recipe).assignment(to_file)
    if recipe.layout and not recipe.layout.mixes_schemes and len(assignment.outcome.groups) > 1:
        # Only some layers have static activations, and the layout has one setting for all.
        return _Assigner(component, tensors, replace(recipe, activations="dynamic")).assignment(to_file)
    return assignment


class _Assigner:
    def __init__(self, component: Component, tensors: list[Tensor], recipe: Recipe) -> None:
        self._component, self._tensors, self._recipe = component, tensors, recipe
        self._model, self._layout = component.model, recipe.layout
        self._is_for_runtime = bool(recipe.request.runtime)
        self._runtime = recipe.request.runtime
        """The runtime whose limits hold. Some kinds of model have one even without `--for`."""
        if not self._runtime and not isinstance(self._layout, Native):
            self._runtime = DEFAULT_LIMITS.get(self._model.kind)
        self._planner = TransferPlanner(component, recipe)
        self._not_quantized: dict[str, str] = {}
        self._moved_together: list[str] = []

    def assignment(self, to_file: bool) -> Assignment:
        component, recipe = self._component, self._recipe
        selector = Selector(
            component, recipe.request, recipe.encoding, keeps_codes=self._planner.keeps_any_codes(self._tensors)
        )
        planned: dict[str, PlannedTransfer] = {}
        for layer in component.fusion.layers(self._tensors, fuses=not self._runtime or self._runtime.is_engine):
            planned |= self._convert_layer(layer, selector)
        transfers = [
            planned[tensor.name].transfer if tensor.name in planned else self._planner.unconverted(tensor)
            for tensor in self._tensors
        ]
        groups = _groups(list(planned.values()))
        outcome = Outcome(
            model=self._model,
            fusion=component.fusion,
            unquantized_layers=component.unquantized_layers,
            layout=self._layout.name if self._layout and groups else None,
            groups=groups,
            unscaled=[transfer.output for transfer in transfers if not transfer.output.scheme],
            attention=self._attention(transfers),
            split_scales=self._split_scales(list(planned.values())),
            is_lone_file=to_file,
        )
        transfers = self._with_fused(transfers)
        return Assignment(recipe, transfers, outcome, len(planned), self._not_quantized, self._moved_together)

    def _convert_layer(self, layer: Layer, selector: Selector) -> dict[str, PlannedTransfer]:
        selections = selector.of_layer(layer, moves_together=self._is_for_runtime)
        pairs = list(zip(layer.tensors, selections, strict=True))
        for tensor, selection in pairs:
            if selection.reason:
                self._not_quantized[tensor.name] = selection.reason
            elif selection.cause.is_option and selection.encoding != selector.of(tensor).encoding:
                self._moved_together.append(tensor.name)
        planned: dict[str, PlannedTransfer] = {}
        # For a runtime, a layer is converted whole or not at all.
        units = [pairs] if self._runtime else [[pair] for pair in pairs]
        for unit in units:
            try:
                planned |= self._convert_together(layer, unit)
            except UnfitError as reason:
                for tensor, selection in unit:
                    if selection.encoding is KEEP and tensor.scheme:
                        raise tensor.pieces[0].data.fault(f"cannot be kept as it is: {reason}") from None
                    self._not_quantized[tensor.name] = str(reason)
        return planned

    def _convert_together(self, layer: Layer, unit: list[tuple[Tensor, Selection]]) -> dict[str, PlannedTransfer]:
        selected = [(tensor, selection) for tensor, selection in unit if resolved_encoding(selection, tensor)]
        planned = [self._planner.converted(tensor, selection) for tensor, selection in selected]
        if self._needs_new_codes(planned) and all(selection.encoding is not KEEP for _, selection in unit):
            planned = [self._planner.converted(tensor, selection, may_keep=False) for tensor, selection in selected]
        # Without --for, what the user names is converted, and the report says what follows.
        if self._is_for_runtime or all(selection.cause == Cause.DEFAULT for _, selection in selected):
            self._check_limits(layer, planned)
        return {item.transfer.source.name: item for item in planned}

    def _needs_new_codes(self, planned: list[PlannedTransfer]) -> bool:
        """An engine has one tensor scale for a fused layer, so it cannot use codes that were made under several."""
        runtime = self._recipe.request.runtime
        return bool(runtime and runtime.is_engine and self._split_scales(planned))

    def _check_limits(self, layer: Layer, planned: list[PlannedTransfer]) -> None:
        """Raise UnfitError if the runtime could not load the layer as planned."""
        if not (self._runtime and self._layout and planned):
            return
        _, scheme, activations = planned[0]
        if not scheme:
            return
        stored = replace(layer, tensors=[item.transfer.output for item in planned])
        reason = obstacle(self._runtime, self._model, self._layout.name, stored, scheme, activations)
        if reason:
            raise UnfitError(f"in {self._runtime.title}, {reason}")

    def _attention(self, transfers: list[Transfer]) -> Attention:
        source_layout = self._component.checkpoint.layout
        keeps_codes = any(transfer.action == "keep codes" for transfer in transfers)
        if not (source_layout and keeps_codes and self._layout):
            return Attention()
        attention = source_layout.attention(self._component.source)
        return attention if self._layout.can_hold_attention(attention) else Attention()

    def _split_scales(self, planned: list[PlannedTransfer]) -> list[FusedKey]:
        """The fused groups in which kept codes come with different tensor scales, or lie beside new codes."""
        scales = defaultdict(set)
        for transfer, _, _ in planned:
            if (scheme := transfer.output.scheme) and scheme.two_level:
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
                result[index] = transfers[index].fused_with(fused)
        return result


def _groups(planned: list[PlannedTransfer]) -> list[Group]:
    members = defaultdict(list)
    for transfer, scheme, activations in planned:
        if scheme:
            members[scheme, activations].append(transfer.output)
    groups = [Group(scheme, activations, tensors) for (scheme, activations), tensors in members.items()]
    return sorted(groups, key=lambda group: -len(group.tensors))
