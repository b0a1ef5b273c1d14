"""The ways of meeting a request. `trials.best_recipe` picks one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Encoding, layouts_for
from narrowcast._checkpoint.convert.request import KEEP, Request, activations_fault, check_options
from narrowcast._checkpoint.convert.tensor_selection import Selector, scheme_for_keep
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._spec.schemes import Scheme

ActivationPolicy: TypeAlias = Literal["source", "source or 8-bit", "dynamic", "none"]
"""What the output's config declares for activations.

    source           as the source does where codes are kept, and nothing elsewhere
    source or 8-bit  the same, but dynamic for 8-bit layers that would have nothing
    dynamic          dynamic, for every scheme that has such a preset
    none             nothing: only the weights are quantized
"""


@dataclass(frozen=True)
class Recipe:
    """One way of meeting a request."""

    request: Request
    encoding: Encoding
    layout: WritableLayout | None
    activations: ActivationPolicy


def possible_recipes(component: Component, request: Request) -> Iterator[Recipe]:
    """The preferred one first."""
    for encoding in request.encodings:
        for layout in _layouts(component, request, encoding):
            for policy in _activation_policies(request):
                yield Recipe(request, encoding, layout, policy)


def _layouts(component: Component, request: Request, encoding: Encoding) -> list[WritableLayout | None]:
    named = request.schemes(encoding)
    schemes = list(dict.fromkeys([*named, *_kept_schemes(component, request, encoding)]))
    check_options(request, encoding, schemes)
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


def _kept_schemes(component: Component, request: Request, encoding: Encoding) -> list[Scheme]:
    """The source's schemes that `keep` brings into the output, also through the layers that move with a kept one."""
    if all(override is not KEEP for _, override in request.overrides):
        return []
    runtime, selector = request.runtime, Selector(component, request, encoding, keeps_codes=False)
    schemes = []
    for layer in component.fusion.layers(component.tensors, fuses=bool(runtime and runtime.is_engine)):
        for tensor, selection in zip(
            layer.tensors, selector.of_layer(layer, moves_together=bool(runtime)), strict=True
        ):
            if selection.encoding is KEEP and (scheme := scheme_for_keep(tensor)):
                schemes.append(scheme)
    return schemes


def _activation_policies(request: Request) -> list[ActivationPolicy]:
    if request.activations:
        return ["dynamic" if request.activations == "dynamic" else "none"]
    if request.runtime and request.runtime.is_engine:
        return ["source or 8-bit", "dynamic", "none"]
    return ["source"]
