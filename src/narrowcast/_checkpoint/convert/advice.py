"""Where a conversion's output loads, and the options that would mend it where it does not."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from narrowcast._checkpoint.convert.assignment import Choice, choose
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Target, layouts_for, target_options
from narrowcast._checkpoint.convert.recipes import best_recipe
from narrowcast._checkpoint.convert.request import Request, targets_for
from narrowcast._checkpoint.convert.selection import is_wide_format
from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes.records import Answer, Runtime
from narrowcast._checkpoint.runtimes.table import SOLE_LOADERS
from narrowcast._checkpoint.runtimes.verdicts import pipeline_verdict, verdict
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import BFLOAT16, Format, IntFormat
from narrowcast._spec.schemes import Scheme, rules_for

_TOLERATED_SHARE = 0.25


def overall_verdict(runtime: Runtime, components: Sequence[Component], choices: Sequence[Choice]) -> Answer:
    outcomes = [choice.outcome for choice in choices]
    return pipeline_verdict(runtime, outcomes) if components[0].prefix else verdict(runtime, outcomes[0])


def explained_verdict(
    runtime: Runtime, request: Request, components: Sequence[Component], choices: Sequence[Choice]
) -> Answer:
    """The verdict, with a reason that a user can act on."""
    answer = overall_verdict(runtime, components, choices)
    if answer.loads:
        return replace(answer, reason=_conditions(runtime, answer))
    if answer.loads is None:
        return answer
    is_lone_file = choices[0].outcome.is_lone_file
    if runtime.no_writer:
        is_useful = components[0].model.kind in runtime.kinds or not runtime.kinds
        mend = runtime.no_writer if is_useful else None
    elif is_lone_file and components[0].model.kind == ModelKind.UNKNOWN:
        mend = None
    else:
        options = working_options(runtime, request, components)
        mend = options and f"use {options}{', and give a folder as DST' * is_lone_file}"
    return replace(answer, reason=f"{answer.reason}; {mend}") if mend else answer


def _conditions(runtime: Runtime, answer: Answer) -> str:
    basis = f"{runtime.title} {runtime.version} was {'run' if runtime.was_run else 'read, not run'}"
    if not answer.least_sm:
        return basis
    amd = "and on AMD" if answer.rocm else "not on AMD"
    return f"on NVIDIA GPUs from compute capability {answer.least_sm / 10:.1f}, {amd}; {basis}"


def refuse_unloadable(request: Request, components: Sequence[Component], choices: Sequence[Choice]) -> None:
    """Stop before anything is written that the runtime of `--for` would refuse or misread."""
    runtime = request.runtime
    # One who names a layout knows what it is for.
    if not runtime and not request.layout:
        kinds = (choice.outcome.model.kind for choice in choices if choice.outcome.layout)
        runtime = next((SOLE_LOADERS[kind] for kind in kinds if kind in SOLE_LOADERS), None)
    if runtime and overall_verdict(runtime, components, choices).loads is False:
        reason = explained_verdict(runtime, request, components, choices).reason
        escape = "" if request.runtime else " (or name a --layout, to write it all the same)"
        raise CheckpointError(f"{runtime.title} would not load the output: {reason}{escape}")


def working_options(runtime: Runtime, request: Request, components: Sequence[Component]) -> str | None:
    """The nearest options whose output the runtime loads. Each is tried on a sample of the model's layers."""
    if not any(component.model.kind in (*runtime.kinds, ModelKind.UNKNOWN) for component in components):
        return None
    trials = _trials(runtime, request)
    working = [choices for trial in trials if (choices := _working_choices(runtime, trial, components))]
    if narrow := [choices for choices in working if not is_wide_format(choices[0].recipe.target)]:
        # Options that load only because they leave most of the model wide are poor advice.
        enough = min(map(_share_left_wide, narrow)) + _TOLERATED_SHARE
        working = [choices for choices in narrow if _share_left_wide(choices) <= enough]
    if not working:
        return None
    return _options_text(runtime, request, next(choice for choice in working[0] if choice.converted))


def _working_choices(runtime: Runtime, trial: Request, components: Sequence[Component]) -> list[Choice] | None:
    try:
        choices = [
            choose(component, component.sample(trial.globs), best_recipe(component, trial), to_file=False)
            for component in components
        ]
    except ValueError:
        return None
    converts = any(choice.converted for choice in choices)
    return choices if converts and overall_verdict(runtime, components, choices).loads is not False else None


def _share_left_wide(choices: list[Choice]) -> float:
    transfers = [(choice, transfer) for choice in choices for transfer in choice.transfers]
    wide = sum(transfer.source.size for choice, transfer in transfers if transfer.source.name in choice.left_wide)
    scaled = sum(transfer.source.size for _, transfer in transfers if transfer.target.scheme)
    return wide / max(wide + scaled, 1)


def _trials(runtime: Runtime, request: Request) -> Iterator[Request]:
    """Ever further from what was asked."""
    trial = replace(request, runtime=runtime, layout=None, activations=None, rule=None)
    yield trial
    if request.only or request.overrides:
        trial = replace(trial, only=(), overrides=())
        yield trial
    for kind in _nearest_kinds(request.targets[0]):
        if kind in runtime.encodings:
            yield replace(trial, targets=tuple(targets_for(kind, runtime)))
    yield replace(trial, targets=(BFLOAT16,))


def _nearest_kinds(target: Target) -> tuple[str, ...]:
    element = target if isinstance(target, Format) else target.element
    if element.bits > 4:
        return ("fp8",)
    return ("int4", "fp4", "fp8") if isinstance(element, IntFormat) else ("fp4", "int4", "fp8")


def _options_text(runtime: Runtime, asked: Request, choice: Choice) -> str:
    recipe, target = choice.recipe, choice.recipe.target
    words = target_options(target)
    if isinstance(target, Scheme) and recipe.layout and recipe.layout.name != layouts_for(target)[0]:
        words += ["--layout", recipe.layout.name]
    dropped = {
        "--only": asked.only != recipe.request.only,
        "--set": asked.overrides != recipe.request.overrides,
        "--block": asked.has_block and "--block" not in words,
        "--rule": bool(asked.rule) and not (isinstance(target, Scheme) and asked.rule in rules_for(target)),
        "--activations": bool(asked.activations),
        "--layout": bool(asked.layout) and "--layout" not in words,
    }
    without = " and ".join(option for option, is_dropped in dropped.items() if is_dropped)
    return shlex.join([*words, "--for", runtime.name]) + (f", without {without}" if without else "")
