"""What the user should know about a conversion, beyond where it loads."""

from collections.abc import Iterator, Sequence

from narrowcast._checkpoint.convert.encodings import suitable_scheme
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.plan import FilePlan, sets_dequantize
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY
from narrowcast._checkpoint.layouts.native import Native
from narrowcast._checkpoint.models.model import ModelKind, Role
from narrowcast._checkpoint.runtimes.hugging_face import Decoding, decoding
from narrowcast._checkpoint.runtimes.table import TRANSFORMERS
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline
from narrowcast._checkpoint.tensors.difference import Difference, overall_error
from narrowcast._checkpoint.tensors.scheme_names import describe
from narrowcast._spec.formats import E4M3, E4M3FNUZ, Format, is_narrow, is_standard_float
from narrowcast._spec.schemes import LARGEST_SEARCHED_BLOCK

# Scaled FP8 has an error of about 0.027 on any weights, so these mean that values fell outside the format's range.
_LARGE_ERROR = 0.05
_LARGE_TENSOR_ERROR = 0.1


def first_and_count(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def plan_warnings(job: Job) -> Iterator[str]:
    for plan in job.plans:
        yield from _axis_warnings(plan)
    yield from _loader_warnings(job)
    for glob in job.request.globs:
        if not any(plan.component.matching(glob) for plan in job.plans):
            yield f"{glob} matches no tensor (a glob must match a whole name)"
    for plan in job.plans:
        yield from _dropped_settings(plan)
        yield from _model_warnings(plan)
    if job.request.rule == "best" and not job.request.calibration:
        transfers = (transfer for plan in job.plans for transfer in plan.transfers if transfer.action == "quantize")
        if names := [transfer.source.name for transfer in transfers if not transfer.is_searched]:
            yield (
                f"--rule best searches only blocks of up to {LARGEST_SEARCHED_BLOCK} values, "
                f"so the default rule was used for {first_and_count(names)}"
            )
    if isinstance(job.source, Pipeline):
        yield from job.source.notes


def calibration_warnings(job: Job) -> Iterator[str]:
    calibration, findings = job.request.calibration, job.request.findings
    if calibration and calibration.bits and not findings.summary:
        yield "only calibration can tell which layers --bits raises, so this plan shows none raised"
    if calibration and (asked := calibration.tokens) and (found := findings.summary.get("tokens", asked)) < asked:
        yield f"the text has only {found} of the {asked} tokens that were asked for"
    for reason in dict.fromkeys(findings.fallbacks.values()):
        yield f"{first_and_count([name for name, each in findings.fallbacks.items() if each == reason])}: {reason}"


def _axis_warnings(plan: FilePlan) -> Iterator[str]:
    model = plan.component.model
    stacks = [t for t in plan.assignment.transfers if t.action == "quantize" and model.role(t.source) == Role.EXPERTS]
    if unknown := [transfer for transfer in stacks if model.is_transposed(transfer.source) is None]:
        names = first_and_count([transfer.source.name for transfer in unknown])
        order = "(expert, inputs, outputs)" if unknown[0].output.transposed else "(expert, outputs, inputs)"
        yield (f"the axis order of {names} cannot be known from the shapes or the config, and was taken as {order}")


def _loader_warnings(job: Job) -> Iterator[str]:
    runtime = job.request.runtime
    if runtime and job.verdicts[runtime.name].loads is None:
        yield f"it is not known whether {runtime.title} loads the output: {job.verdicts[runtime.name].reason}"
    assignment, verdict = job.plans[0].assignment, job.verdicts[TRANSFORMERS.name]
    is_usual_model = assignment.outcome.model.kind == ModelKind.TRANSFORMERS and not isinstance(job.source, Pipeline)
    if runtime or not is_usual_model or job.is_lone_file or job.layout in (None, Native.name):
        return
    # With no runtime named, transformers is the likeliest, and it misreads some files in silence.
    if verdict.loads is False:
        yield f"transformers {TRANSFORMERS.version} does not load the output: {verdict.reason}"
    elif sets_dequantize(assignment) and decoding(assignment.outcome) == Decoding.WHILE_LOADING:
        yield f"transformers {TRANSFORMERS.version} loads this model only with dequantize=True, so the config sets that"


def _dropped_settings(plan: FilePlan) -> Iterator[str]:
    component, outcome = plan.component, plan.assignment.outcome
    carried = {transfer.source.name for transfer in plan.transfers}
    if names := [entry.name for entry in component.checkpoint.calibration if entry.name not in carried]:
        yield (
            "the output has no use for these activation and KV cache scales, so they are dropped: "
            + first_and_count(names)
        )
    elif not plan.assignment.recipe.request.activations:
        declared = component.source_activations
        weight_only = [name for name, group in outcome.group_of.items() if group.activations == WEIGHT_ONLY]
        if names := [name for name in weight_only if declared.get(name, WEIGHT_ONLY) != WEIGHT_ONLY]:
            yield f"the source quantizes activations and the output does not, for {first_and_count(names)}"


def _model_warnings(plan: FilePlan) -> Iterator[str]:
    outcome, encoding = plan.assignment.outcome, plan.assignment.recipe.encoding
    model = outcome.model
    if split := [parent.rstrip(".") for parent, _ in outcome.split_scales]:
        yield (
            f"the fused layers in {first_and_count(split)} have different tensor scales in the source, and keep them; "
            "engines that fuse them need one: --for vllm or --for sglang quantizes them again"
        )
    if plan.new_format and plan.new_format != encoding:
        yield (
            f"the config's dtype becomes {plan.new_format.name}, since transformers cannot run this scheme in "
            f"{model.format.name}; unquantized tensors are stored as they were"
        )
    if outcome.layout and model.kind == ModelKind.TRANSFORMERS and not model.architecture.is_known:
        yield (
            f"the architecture {model.name} is unknown, so only the usual layers were treated as fused, and only "
            "the usual towers, embeddings, heads and routers were not quantized: check the plan with --dry-run"
        )
    if encoding == E4M3FNUZ:
        scaled = next((tensor for tensor in plan.component.tensors if tensor.scheme and tensor.format == E4M3), None)
        if scaled and (name := describe(E4M3, scaled.scheme)).startswith("fp8_"):
            yield (
                "e4m3fnuz is a plain cast that drops the scales; "
                f"--to {name}_fnuz keeps the codes and doubles the scales"
            )


def cast_warnings(format: Format, differences: dict[str, Difference]) -> Iterator[str]:
    if broken := [name for name, change in differences.items() if change.nonfinite]:
        count = sum(differences[name].nonfinite for name in broken)
        what = (
            f"overflow {format.name} and became infinite"
            if is_standard_float(format)
            else "were not finite, and changed"
        )
        yield f"{count} values {what}, first in {broken[0]}"
    worst = max(differences, key=lambda name: differences[name].relative_error or 0)
    overall, largest = overall_error(differences) or 0, differences[worst].relative_error or 0
    if is_narrow(format) and (overall > _LARGE_ERROR or largest > _LARGE_TENSOR_ERROR):
        yield (
            f"the error is large ({overall:.3f} in all, {largest:.3f} in {worst}), because a plain cast has no scales: "
            f"--to {suitable_scheme(format)} would suit"
        )
