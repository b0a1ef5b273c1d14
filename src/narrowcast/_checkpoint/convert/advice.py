"""Where a conversion's output loads, and the options that would mend it where it does not."""

from collections.abc import Sequence
from dataclasses import replace

from narrowcast._checkpoint.convert.assignment import Assignment
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.request import Request
from narrowcast._checkpoint.convert.trials import overall_verdict, working_options
from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes.comfyui import COMFYUI
from narrowcast._checkpoint.runtimes.records import Runtime, Verdict
from narrowcast._checkpoint.runtimes.table import SOLE_LOADERS
from narrowcast._errors import CheckpointError


def explained_verdict(
    runtime: Runtime, request: Request, components: Sequence[Component], assignments: Sequence[Assignment]
) -> Verdict:
    """The verdict, with a reason that a user can act on."""
    verdict = overall_verdict(runtime, components, assignments)
    if verdict.loads:
        return replace(verdict, reason=_conditions(runtime, verdict))
    if verdict.loads is None:
        return verdict
    remedy = _remedy(runtime, request, components, is_lone_file=assignments[0].outcome.is_lone_file)
    return replace(verdict, reason=f"{verdict.reason}; {remedy}") if remedy else verdict


def _remedy(runtime: Runtime, request: Request, components: Sequence[Component], *, is_lone_file: bool) -> str | None:
    """What the user can do to get an output that the runtime loads, if anything."""
    kind = components[0].model.kind
    needs_other_dst = is_lone_file and runtime.needs_folder
    if needs_other_dst and kind == ModelKind.UNKNOWN:
        return None
    options = working_options(runtime, request, components)
    if not options:
        return None
    return f"use {options}, and give a folder as DST" if needs_other_dst else f"use {options}"


def _conditions(runtime: Runtime, verdict: Verdict) -> str:
    basis = f"{runtime.title} {runtime.version} was {'run' if runtime.was_run else 'read, not run'}"
    if not verdict.least_sm:
        return basis
    amd = "and on AMD" if verdict.rocm else "not on AMD"
    return f"on NVIDIA GPUs from compute capability {verdict.least_sm / 10:.1f}, {amd}; {basis}"


def refuse_unloadable(request: Request, components: Sequence[Component], assignments: Sequence[Assignment]) -> None:
    """Stop before anything is written that the runtime of `--for` would refuse or misread."""
    runtime = request.runtime
    # A user who names a layout may have a loader of their own, so nothing is refused then.
    if not runtime and not request.layout:
        kinds = (assignment.outcome.model.kind for assignment in assignments if assignment.outcome.layout)
        runtime = next((SOLE_LOADERS[kind] for kind in kinds if kind in SOLE_LOADERS), None)
    if runtime and overall_verdict(runtime, components, assignments).loads is False:
        reason = explained_verdict(runtime, request, components, assignments).reason
        escape = _escape(runtime, request, assignments)
        raise CheckpointError(f"{runtime.title} would not load the output: {reason}{escape}")


def _escape(runtime: Runtime, request: Request, assignments: Sequence[Assignment]) -> str:
    """How to get the refused output after all."""
    if not request.runtime:
        return " (or name a --layout, to write it all the same)"
    if len(assignments) == 1 and runtime.packed_line(assignments[0].outcome, "DST"):
        return " (or leave out --for, and load the output with narrowcast.torch.from_pretrained)"
    if runtime is COMFYUI and assignments[0].outcome.model.kind == ModelKind.TRANSFORMERS:
        return " (for a text encoder, give its .safetensors file as SRC, and a file as DST)"
    return ""
