"""Turning wishes into transfers: what can be converted as asked, and what stays wide."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from narrowcast._checkpoint.activations import WEIGHT_ONLY, Activations, Attention, dynamic_activations
from narrowcast._checkpoint.convert.calibration import modules_with_input_scales
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.keeping import kept_scale_format
from narrowcast._checkpoint.convert.request import KEEP, Request
from narrowcast._checkpoint.convert.target import Target, name_of
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.convert.wishes import Cause, Wish, Wishes, is_wide_format, resolved
from narrowcast._checkpoint.header import DTYPE_FORMATS, FORMAT_DTYPES, Entry
from narrowcast._checkpoint.layouts.base import UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.native import Native
from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.fusion import FusedKey, Layer
from narrowcast._checkpoint.models.model import Kind, Role, module_of
from narrowcast._checkpoint.runtimes.table import RUNTIMES, VLLM
from narrowcast._checkpoint.runtimes.verdicts import needs_stacks, obstacle
from narrowcast._checkpoint.storage import Storage, shared_scheme
from narrowcast._checkpoint.tensors import Tensor, whole
from narrowcast._formats import Format
from narrowcast._schemes import Scheme

ActivationPolicy: TypeAlias = Literal["source", "source or 8-bit", "dynamic", "none"]
"""Where codes are kept, the first two keep the source's setting. The second makes other 8-bit layers dynamic."""


@dataclass(frozen=True)
class Recipe:
    """One way of meeting a request."""

    request: Request
    target: Target
    layout: WritableLayout | None
    activations: ActivationPolicy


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


class _Step(NamedTuple):
    transfer: Transfer
    scheme: Scheme | None = None
    """As it was asked for. The transfer has it with the scale format of the layout."""
    activations: Activations = WEIGHT_ONLY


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
        self._runtime = recipe.request.runtime
        # Only engines read Mistral's format, so their limits hold for it with or without --for.
        if not self._runtime and self._model.kind == Kind.MISTRAL and not isinstance(self._layout, Native):
            self._runtime = VLLM
        self._left_wide: dict[str, str] = {}
        self._moved: list[str] = []

    def choice(self, to_file: bool) -> Choice:
        component, recipe = self._component, self._recipe
        wishes = Wishes(component, recipe.request, recipe.target, keeps_codes=self._keeps_any_codes())
        steps: dict[str, _Step] = {}
        for layer in component.fusion.layers(self._tensors, fuses=not self._runtime or self._runtime.is_engine):
            steps |= self._convert_layer(layer, wishes)
        split = self._split_scales(list(steps.values()))
        transfers = [
            steps[tensor.name].transfer if tensor.name in steps else self._unconverted(tensor)
            for tensor in self._tensors
        ]
        groups = _groups(list(steps.values()))
        outcome = Outcome(
            self._model,
            component.fusion,
            component.wide_layers,
            self._layout.name if self._layout and groups else None,
            groups,
            [transfer.target for transfer in transfers if not transfer.target.scheme],
            self._attention(transfers),
            split,
            to_file,
        )
        return Choice(recipe, self._with_fused(transfers), outcome, len(steps), self._left_wide, self._moved)

    def _keeps_any_codes(self) -> bool:
        target = self._recipe.target
        if not isinstance(target, Scheme):
            return False
        distinct = {(tensor.scheme, tensor.shape): tensor for tensor in self._tensors if tensor.scheme}
        for tensor in distinct.values():
            with suppress(UnfitError):
                if self._kept_scheme(tensor, self._adapted(target)):
                    return True
        return False

    def _convert_layer(self, layer: Layer, wishes: Wishes) -> dict[str, _Step]:
        wished = wishes.of_layer(layer, moves_together=bool(self._runtime))
        pairs = list(zip(layer.tensors, wished, strict=True))
        for tensor, wish in pairs:
            if wish.reason:
                self._left_wide[tensor.name] = wish.reason
            elif len(pairs) > 1 and wish.cause > Cause.MUST_STAY_WIDE and wish.target != wishes.of(tensor).target:
                self._moved.append(tensor.name)
        steps: dict[str, _Step] = {}
        # For a runtime, a layer is converted whole or not at all.
        for unit in [pairs] if self._runtime else [[pair] for pair in pairs]:
            try:
                steps |= self._convert_together(layer, unit)
            except UnfitError as reason:
                for tensor, wish in unit:
                    if wish.target == KEEP and tensor.scheme:
                        raise tensor.pieces[0].data.fault(f"cannot be kept as it is: {reason}") from None
                    self._left_wide[tensor.name] = str(reason)
        return steps

    def _convert_together(self, layer: Layer, unit: list[tuple[Tensor, Wish]]) -> dict[str, _Step]:
        wanted = [(tensor, target, wish) for tensor, wish in unit if (target := resolved(wish, tensor))]
        steps = [self._step(tensor, target, wish) for tensor, target, wish in wanted]
        runtime = self._runtime
        if runtime and runtime.is_engine and self._recipe.request.runtime and self._split_scales(steps):
            steps = [self._step(tensor, target, wish, may_keep=False) for tensor, target, wish in wanted]
        if runtime and self._layout and steps and (scheme := steps[0].scheme):
            stored = replace(layer, tensors=[step.transfer.target for step in steps])
            if reason := obstacle(runtime, self._model, self._layout.name, stored, scheme, steps[0].activations):
                raise UnfitError(f"in {runtime.title}, {reason}")
        return {step.transfer.source.name: step for step in steps}

    def _step(self, tensor: Tensor, target: Target, wish: Wish, *, may_keep: bool = True) -> _Step:
        if isinstance(target, Format):
            if (tensor.shape or (1,))[-1] * target.bits % 8:
                raise UnfitError(f"its rows do not fill whole bytes in {target.name}")
            return _Step(_cast(tensor, target))
        assert self._layout
        if not (self._runtime or tensor.scheme or wish.cause != Cause.DEFAULT):
            self._check_stack(tensor, self._layout)
        scheme = self._adapted(target)
        kept = self._kept_scheme(tensor, scheme) if may_keep else None
        if wish.target == KEEP and may_keep and not kept:
            raise UnfitError(f"the {self._layout.name} layout is not written with such {name_of(target)} weights")
        activations = self._layout.declared(target, self._wanted_activations(tensor, target, keeps_codes=bool(kept)))
        stored = self._layout.arrange(tensor, kept or scheme, activations, self._model)
        if kept:
            return _Step(Transfer("keep codes", tensor, stored), target, activations)
        rule = self._recipe.request.rule_for(target)
        return _Step(Transfer("quantize", tensor, stored, scheme, rule), target, activations)

    def _check_stack(self, tensor: Tensor, layout: WritableLayout) -> None:
        """By default, stacked experts stay wide if any runtime would miss them once they are cut up."""
        if self._model.role(tensor) != Role.EXPERTS or not layout.cuts_experts:
            return
        for runtime in reversed(RUNTIMES.values()):
            if needs_stacks(runtime, self._model, layout.name):
                is_gpt_oss = self._model.architecture.has("interleaved_experts")
                hint = "use --to mxfp4 --layout gpt-oss" if is_gpt_oss else "name another runtime with --for"
                raise UnfitError(
                    f"{runtime.title} could not load this model's experts from the {layout.name} layout "
                    f"({hint}, or choose them with --only to convert them all the same)"
                )

    def _adapted(self, scheme: Scheme) -> Scheme:
        adapted = self._layout and self._layout.adapt(scheme, self._model.format)
        assert adapted
        return adapted

    def _kept_scheme(self, tensor: Tensor, scheme: Scheme) -> Scheme | None:
        """The scheme with the scale format that holds the source's scales, if the codes can stay as they are."""
        if not tensor.scheme:
            return None
        assert self._layout
        scale = kept_scale_format(tensor, self._layout.arrange(tensor, scheme, WEIGHT_ONLY, self._model), scheme)
        return shared_scheme(scheme.element, scheme.block, scale, two_level=scheme.two_level) if scale else None

    def _wanted_activations(self, tensor: Tensor, scheme: Scheme, *, keeps_codes: bool) -> Activations:
        policy = self._recipe.activations
        if policy == "none":
            return WEIGHT_ONLY
        inherited = self._inherited_activations(tensor) if keeps_codes else WEIGHT_ONLY
        is_unset_8_bit = inherited == WEIGHT_ONLY and scheme.element.bits == 8
        if policy == "dynamic" or (policy == "source or 8-bit" and is_unset_8_bit):
            return dynamic_activations(scheme) or inherited
        return inherited

    def _inherited_activations(self, tensor: Tensor) -> Activations:
        activations = self._component.source_activations[tensor.name]
        has_scales = all(module_of(piece.name) in self._calibrated_modules for piece in tensor.pieces)
        return activations if activations.kind != "static" or has_scales else WEIGHT_ONLY

    @cached_property
    def _calibrated_modules(self) -> set[str]:
        return modules_with_input_scales(self._component.checkpoint)

    def _attention(self, transfers: list[Transfer]) -> Attention:
        source_layout = self._component.checkpoint.layout
        keeps_codes = any(transfer.action == "keep codes" for transfer in transfers)
        if source_layout and keeps_codes and self._layout and self._layout.holds_attention:
            return source_layout.attention(self._component.source)
        return Attention()

    def _unconverted(self, tensor: Tensor) -> Transfer:
        """As it is, unless the output could not describe it: scaled, or bare codes among scaled ones."""
        target, data = self._recipe.target, tensor.pieces[0].data
        is_narrow_matrix = tensor.format and data.bits <= 8 and len(tensor.shape) > 1
        if tensor.scheme or tensor.format != data.float_format or (is_narrow_matrix and self._layout):
            return _cast(
                tensor, target if isinstance(target, Format) and is_wide_format(target) else self._model.format
            )
        return Transfer("copy", tensor, _unscaled(tensor, data.dtype))

    def _split_scales(self, steps: list[_Step]) -> list[FusedKey]:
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


def _groups(steps: list[_Step]) -> list[Group]:
    members = defaultdict(list)
    for transfer, scheme, activations in steps:
        if scheme:
            members[scheme, activations].append(transfer.target)
    groups = [Group(scheme, activations, tensors) for (scheme, activations), tensors in members.items()]
    return sorted(groups, key=lambda group: -len(group.tensors))


def _unscaled(tensor: Tensor, dtype: str) -> Tensor:
    entry = Entry(tensor.name, dtype, tensor.shape)
    return whole(Storage(tensor.name, tensor.shape, entry, DTYPE_FORMATS.get(dtype)))


def _cast(tensor: Tensor, format: Format) -> Transfer:
    dtype = FORMAT_DTYPES[format]
    is_same = not tensor.scheme and tensor.pieces[0].data.float_format == format
    return Transfer("copy" if is_same else "cast", tensor, _unscaled(tensor, dtype))
