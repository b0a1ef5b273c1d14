"""The ways of meeting a request, and picking the one that suits the runtime and the model."""

from collections.abc import Iterator
from dataclasses import replace

from narrowcast._checkpoint.convert.assignment import Choice, choose
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Target, layouts_for
from narrowcast._checkpoint.convert.request import KEEP, Request, activations_fault, check_options
from narrowcast._checkpoint.convert.selection import Wishes, kept_scheme
from narrowcast._checkpoint.convert.transfer_planner import ActivationPolicy, Recipe
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._checkpoint.runtimes.records import Runtime
from narrowcast._checkpoint.runtimes.verdicts import verdict
from narrowcast._spec.schemes import Scheme


def best_recipe(component: Component, request: Request) -> Recipe:
    if request.runtime and component.prefix:
        request = replace(request, runtime=request.runtime.loader_of(component.model))
    recipes = list(_recipes(component, request))
    runtime = request.runtime
    if len(recipes) == 1 or not runtime:
        return recipes[0]
    sample = component.sample(request.globs)
    return min(recipes, key=lambda recipe: _drawbacks(runtime, choose(component, sample, recipe, to_file=False)))


def _drawbacks(runtime: Runtime, choice: Choice) -> tuple[int, ...]:
    """What counts against a recipe, the worst first. Of equal recipes, the earliest is taken."""
    outcome, loads = choice.outcome, verdict(runtime, choice.outcome).loads
    if loads is False or not choice.converted:
        # If all fail, the preferred one explains best why.
        return (True,)
    model = outcome.model
    left_wide = [model.tensors[name] for name in choice.left_wide]
    return (
        False,
        any(model.experts_module(tensor) is not None for tensor in left_wide),
        loads is None,
        sum(transfer.action == "quantize" and bool(transfer.source.scheme) for transfer in choice.transfers),
        sum(tensor.size for tensor in left_wide),
    )


def _recipes(component: Component, request: Request) -> Iterator[Recipe]:
    for target in request.targets:
        for layout in _layouts(component, request, target):
            for policy in _activation_policies(request):
                yield Recipe(request, target, layout, policy)


def _layouts(component: Component, request: Request, target: Target) -> list[WritableLayout | None]:
    named = request.schemes(target)
    schemes = list(dict.fromkeys([*named, *_kept_schemes(component, request, target)]))
    check_options(request, target, schemes)
    if not schemes:
        return [None]
    able = layouts_for(*schemes)
    source_layout = component.checkpoint.layout
    if request.layout:
        names = [request.layout]
    elif request.runtime:
        usable = [name for name in able if not activations_fault(request.activations, WRITABLE[name], schemes)]
        names = [name for name in request.runtime.layouts if name in usable] or able[:1]
    elif not named and source_layout and source_layout.name in able:
        names = [source_layout.name]
    else:
        names = able[:1]
    return [WRITABLE[name] for name in names]


def _kept_schemes(component: Component, request: Request, target: Target) -> list[Scheme]:
    """The source's schemes that `keep` brings into the output, also through the layers that move with a kept one."""
    if all(override is not KEEP for _, override in request.overrides):
        return []
    runtime, wishes = request.runtime, Wishes(component, request, target, keeps_codes=False)
    schemes = []
    for layer in component.fusion.layers(component.tensors, fuses=bool(runtime and runtime.is_engine)):
        for tensor, wish in zip(layer.tensors, wishes.of_layer(layer, moves_together=bool(runtime)), strict=True):
            if wish.target is KEEP and (scheme := kept_scheme(tensor)):
                schemes.append(scheme)
    return schemes


def _activation_policies(request: Request) -> list[ActivationPolicy]:
    if request.activations:
        return ["dynamic" if request.activations == "dynamic" else "none"]
    if request.runtime and request.runtime.is_engine:
        return ["source or 8-bit", "dynamic", "none"]
    return ["source"]
