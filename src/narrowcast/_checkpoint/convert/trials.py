"""Trying recipes on a sample of a model's layers: to pick the best one, and to find options that would work."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from narrowcast._checkpoint.convert.assignment import Assignment, assign
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Encoding, encoding_options, layouts_for
from narrowcast._checkpoint.convert.recipes import Recipe, possible_recipes
from narrowcast._checkpoint.convert.request import Request, encodings_for
from narrowcast._checkpoint.convert.tensor_selection import is_wide_format
from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes.records import Runtime, Verdict
from narrowcast._checkpoint.runtimes.verdicts import judge, judge_pipeline
from narrowcast._spec.formats import BFLOAT16, Format, IntFormat
from narrowcast._spec.schemes import Scheme, rules_for

_TOLERATED_SHARE = 0.25
"""How much more of a model than is needed the advised options may leave unquantized."""


def best_recipe(component: Component, request: Request) -> Recipe:
    if request.runtime and component.prefix:
        request = replace(request, runtime=request.runtime.loader_of(component.model))
    recipes = list(possible_recipes(component, request))
    runtime = request.runtime
    if len(recipes) == 1 or not runtime:
        return recipes[0]
    sample = component.sample(request.globs)
    # Of equal recipes, `min` takes the earliest, which is the preferred one.
    return min(recipes, key=lambda recipe: _drawbacks(runtime, assign(component, sample, recipe, to_file=False)))


def _drawbacks(runtime: Runtime, assignment: Assignment) -> tuple[int, ...]:
    """What counts against a recipe, the worst first, starting with whether it fails."""
    outcome, loads = assignment.outcome, judge(runtime, assignment.outcome).loads
    if loads is False or not assignment.converted:
        # If all fail, the preferred one explains best why.
        return (True,)
    model = outcome.model
    not_quantized = [model.tensors[name] for name in assignment.not_quantized]
    misses_experts = any(model.experts_module(tensor) is not None for tensor in not_quantized)
    is_doubtful = loads is None
    quantized_again = sum(1 for t in assignment.transfers if t.action == "quantize" and t.source.scheme)
    values_not_quantized = sum(tensor.size for tensor in not_quantized)
    return False, misses_experts, is_doubtful, quantized_again, values_not_quantized


def overall_verdict(runtime: Runtime, components: Sequence[Component], assignments: Sequence[Assignment]) -> Verdict:
    outcomes = [assignment.outcome for assignment in assignments]
    return judge_pipeline(runtime, outcomes) if components[0].prefix else judge(runtime, outcomes[0])


def working_options(runtime: Runtime, request: Request, components: Sequence[Component]) -> str | None:
    """The nearest options whose output the runtime loads. Each is tried on a sample of the model's layers."""
    if not any(component.model.kind in (*runtime.kinds, ModelKind.UNKNOWN) for component in components):
        return None
    trials = _trials(runtime, request)
    working = [assignments for trial in trials if (assignments := _working_assignments(runtime, trial, components))]
    if narrow := [assignments for assignments in working if not is_wide_format(assignments[0].recipe.encoding)]:
        # Options that load only because most of the model is not quantized are poor advice.
        enough = min(map(_share_not_quantized, narrow)) + _TOLERATED_SHARE
        working = [assignments for assignments in narrow if _share_not_quantized(assignments) <= enough]
    if not working:
        return None
    return _options_text(runtime, request, next(assignment for assignment in working[0] if assignment.converted))


def _working_assignments(runtime: Runtime, trial: Request, components: Sequence[Component]) -> list[Assignment] | None:
    try:
        assignments = [
            assign(component, component.sample(trial.globs), best_recipe(component, trial), to_file=False)
            for component in components
        ]
    except ValueError:
        return None
    converts = any(assignment.converted for assignment in assignments)
    return assignments if converts and overall_verdict(runtime, components, assignments).loads is not False else None


def _share_not_quantized(assignments: list[Assignment]) -> float:
    not_quantized, scaled = 0, 0
    for assignment in assignments:
        for transfer in assignment.transfers:
            if transfer.source.name in assignment.not_quantized:
                not_quantized += transfer.source.size
            if transfer.output.scheme:
                scaled += transfer.source.size
    return not_quantized / max(not_quantized + scaled, 1)


def _trials(runtime: Runtime, request: Request) -> Iterator[Request]:
    """Requests to try for the runtime, each further from the user's than the one before."""
    trial = replace(request, runtime=runtime, layout=None, activations=None, rule=None)
    yield trial
    if request.only or request.overrides:
        trial = replace(trial, only=(), overrides=())
        yield trial
    for kind in _nearest_kinds(request.encodings[0]):
        if kind in runtime.encodings:
            yield replace(trial, encodings=tuple(encodings_for(kind, runtime)))
    yield replace(trial, encodings=(BFLOAT16,))


def _nearest_kinds(encoding: Encoding) -> tuple[str, ...]:
    element = encoding if isinstance(encoding, Format) else encoding.element
    if element.bits > 4:
        return ("fp8",)
    return ("int4", "fp4", "fp8") if isinstance(element, IntFormat) else ("fp4", "int4", "fp8")


def _options_text(runtime: Runtime, asked: Request, assignment: Assignment) -> str:
    recipe, encoding = assignment.recipe, assignment.recipe.encoding
    words = encoding_options(encoding)
    implied_layouts = (*layouts_for(encoding)[:1], *runtime.layouts[:1]) if isinstance(encoding, Scheme) else ()
    if implied_layouts and recipe.layout and recipe.layout.name not in implied_layouts:
        words += ["--layout", recipe.layout.name]
    dropped = {
        "--only": asked.only != recipe.request.only,
        "--set": asked.overrides != recipe.request.overrides,
        "--block": asked.has_block and "--block" not in words,
        "--rule": bool(asked.rule) and not (isinstance(encoding, Scheme) and asked.rule in rules_for(encoding)),
        "--activations": bool(asked.activations),
        "--layout": bool(asked.layout) and "--layout" not in words,
    }
    without = " and ".join(option for option, is_dropped in dropped.items() if is_dropped)
    return shlex.join([*words, "--for", runtime.name]) + (f", without {without}" if without else "")
