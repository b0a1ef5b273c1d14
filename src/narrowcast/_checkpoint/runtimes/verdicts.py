"""Judging a conversion's outcome by the tables of runtimes and architectures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.native import Native
from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._checkpoint.models.fusion import Layer
from narrowcast._checkpoint.models.model import Model, ModelKind, Role
from narrowcast._checkpoint.runtimes.mlx import MLX
from narrowcast._checkpoint.runtimes.records import Runtime, Verdict, fails, unknown
from narrowcast._checkpoint.runtimes.table import CT
from narrowcast._checkpoint.tensors.scheme_names import family_of, stored_encoding_name
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import E4M3, is_narrow
from narrowcast._spec.schemes import Scheme


def judge(runtime: Runtime, outcome: Outcome) -> Verdict:
    return _combined(_findings(runtime, outcome))


def judge_pipeline(runtime: Runtime, outcomes: Sequence[Outcome]) -> Verdict:
    if not runtime.pipeline_line:
        # It could load only one component, and that would be the diffusion model.
        diffusion_models = [outcome for outcome in outcomes if outcome.model.kind == ModelKind.DIFFUSERS]
        return judge(runtime, (diffusion_models or outcomes)[0])
    verdicts = []
    for outcome in outcomes:
        loader = runtime.loader_of(outcome.model)
        # The source's component loads, whatever it is, so one with no scales needs only its dtypes checked.
        verdicts.append(judge(loader, outcome) if outcome.layout else _combined(_cast_findings(loader, outcome)))
    return _combined(verdicts)


def _combined(verdicts: Iterable[Verdict]) -> Verdict:
    """The first failure, else the first doubt, else success on the GPUs that serve all."""
    doubt, least_sm, rocm = None, 0, True
    for verdict in verdicts:
        if verdict.loads is False:
            return verdict
        if verdict.loads is None:
            doubt = doubt or verdict
        elif verdict.least_sm:
            least_sm, rocm = max(least_sm, verdict.least_sm), rocm and verdict.rocm
    return doubt or Verdict(True, least_sm=least_sm or None, rocm=rocm)


def _findings(runtime: Runtime, outcome: Outcome) -> Iterator[Verdict]:
    model = outcome.model
    if outcome.layout == Native.name:
        yield fails("only narrowcast reads the narrowcast layout, and other loaders may put in random weights")
    if not runtime.kinds:
        yield runtime.otherwise
    # The config beside SRC means nothing to a runtime that is given one file in its own layout.
    is_own_file = outcome.is_lone_file and not runtime.needs_folder and outcome.layout in runtime.layouts
    if model.kind not in (*runtime.kinds, ModelKind.UNKNOWN, ModelKind.ADAPTER) and not is_own_file:
        yield fails(f"this is {model.kind.value}")
    if model.is_from_mlx and runtime is not MLX:
        yield from _findings_on_mlx_source(model)
    yield from _cast_findings(runtime, outcome)
    yield from _scheme_findings(runtime, outcome)
    yield from runtime.findings(outcome)
    if runtime.version is None:
        yield unknown("it was neither run nor read for such files")
    elif runtime.needs_folder:
        yield from _config_findings(runtime, outcome)


def _findings_on_mlx_source(model: Model) -> Iterator[Verdict]:
    if model.changed_by_mlx:
        yield fails(f"{model.changed_by_mlx} has the name or the shape that mlx-lm gave it: convert the original model")
    elif not model.architecture.is_in(MLX.name):
        yield unknown(f"mlx-lm may have renamed or changed the tensors of {model.name}, which is not undone")


def _config_findings(runtime: Runtime, outcome: Outcome) -> Iterator[Verdict]:
    model = outcome.model
    if outcome.is_lone_file:
        yield fails("it needs a folder with the model's config, not a lone file")
    elif model.kind not in runtime.kinds:
        yield unknown(f"this is {model.kind.value}")
    elif model.kind != ModelKind.DIFFUSERS and not model.architecture.is_in(runtime.name):
        yield unknown(f"narrowcast has no record of {model.name} in it")


def _cast_findings(runtime: Runtime, outcome: Outcome) -> Iterator[Verdict]:
    if runtime.version is None:
        return
    for tensor in outcome.unscaled:
        is_narrow_weight = tensor.format and is_narrow(tensor.format) and outcome.model.role(tensor) != Role.OTHER
        if is_narrow_weight and tensor.format not in runtime.casts:
            yield fails(f"it reads no {stored_encoding_name(tensor)} weights without scales")


def _scheme_findings(runtime: Runtime, outcome: Outcome) -> Iterator[Verdict]:
    if outcome.layout is None:
        return
    if not runtime.rows:
        yield runtime.otherwise
        return
    model, layout = outcome.model, outcome.layout
    for group in outcome.groups:
        if reason := _refusal(runtime, model, layout, group):
            yield fails(f"for {model.name}, {reason}")
    if layout in runtime.layout_conditions:
        flag, reason = runtime.layout_conditions[layout]
        if not model.architecture.has(flag):
            yield fails(reason)
    for layer in outcome.layers(fuses=runtime.is_engine):
        groups = {outcome.group_of.get(tensor.name) for tensor in layer.tensors}
        if len(groups) > 1:
            yield fails(_mixed_layer_reason(layer))
        elif shared := groups.pop():
            yield _layer_verdict(runtime, outcome, layer, shared)


def _refusal(runtime: Runtime, model: Model, layout: str, group: Group) -> str | None:
    """Why the runtime cannot load this one architecture with the group's scheme."""
    refusals = model.architecture.mapped("refuses", runtime.name)
    for_experts = model.architecture.mapped("refuses_experts", runtime.name)
    if for_experts and any(model.experts_module(tensor) is not None for tensor in group.tensors):
        refusals |= for_experts
    family = family_of(group.scheme)
    keys = ["*", layout, family, f"{layout} {family}"]
    if layout == CT and group.scheme.element != E4M3:
        keys.append("packed")
    return next((refusals[key] for key in keys if key in refusals), None)


def _mixed_layer_reason(layer: Layer) -> str:
    if layer.is_experts:
        return f"it stacks the experts in {layer.name}, and refuses them unless all have one scheme"
    return f"it fuses {layer.name} with its neighbours, and refuses them unless all have one scheme"


def _layer_verdict(runtime: Runtime, outcome: Outcome, layer: Layer, group: Group) -> Verdict:
    assert outcome.layout
    for tensor in layer.tensors:
        if run := outcome.unquantized_layers.matching_run(tensor, [runtime.name], group.scheme):
            return fails(f"it may build {run} without quantization")
    verdict = _row_verdict(runtime, outcome.model, outcome.layout, layer, group.scheme, group.activations)
    if verdict.loads is False:
        family = family_of(group.scheme)
        subject = f"{family} experts" if layer.is_experts else family
        return replace(verdict, reason=f"{subject}: {verdict.reason}")
    reason = obstacle(runtime, outcome.model, outcome.layout, layer, group.scheme, group.activations)
    return fails(f"{layer.name}: {reason}") if reason else verdict


def _row_verdict(
    runtime: Runtime, model: Model, layout: str, layer: Layer, scheme: Scheme, activations: Activations
) -> Verdict:
    are_modules = layout in runtime.expert_module_layouts and model.architecture.has("expert_modules", runtime.name)
    return runtime.verdict(layout, scheme, activations, experts=layer.is_experts and not are_modules)


def obstacle(
    runtime: Runtime, model: Model, layout: str, layer: Layer, scheme: Scheme, activations: Activations
) -> str | None:
    """Why the runtime cannot load this one scaled layer, though it may load others with the same scheme."""
    if reason := _stack_obstacle(runtime, model, layout, layer.tensors):
        return reason
    matrices = [piece for tensor in layer.tensors for piece in tensor.pieces]
    for rule in (_row_verdict(runtime, model, layout, layer, scheme, activations).rule, runtime.layer_rule):
        if rule and (reason := rule(matrices, model)):
            return reason
    return None


def _stack_obstacle(runtime: Runtime, model: Model, layout: str, tensors: Sequence[Tensor]) -> str | None:
    """Why the runtime would not find stacked experts that the layout stores as linear modules."""
    stacks = [tensor for tensor in tensors if model.role(tensor) == Role.EXPERTS]
    if not stacks or not WRITABLE[layout].cuts_experts:
        return None
    is_uncut = any(len(tensor.pieces[0].shape) == 3 for tensor in stacks)
    if is_uncut or needs_stacks(runtime, model, layout):
        return f"it cannot load this model's experts from the {layout} layout"
    return None


def needs_stacks(runtime: Runtime, model: Model, layout: str) -> bool:
    """Whether the runtime loads this model's experts only as stacks."""
    if model.architecture.has("stacked_experts_only", runtime.name):
        return True
    return model.architecture.has("expert_modules", runtime.name) and layout not in runtime.expert_module_layouts
