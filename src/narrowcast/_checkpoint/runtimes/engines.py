"""What vLLM and SGLang need of a checkpoint as a whole."""

import shlex
from collections.abc import Iterator

from narrowcast._checkpoint.layouts.compressed_tensors_config import format_of
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import ModelKind, Role, module_of
from narrowcast._checkpoint.runtimes.records import LoadLine, Verdict, fails, unknown
from narrowcast._checkpoint.tensors.scheme_names import block_kind


def command_line(command: str) -> LoadLine:
    """For a runtime that is started by a command that ends with the path."""
    return lambda outcome, path: f"{command} {shlex.quote(path)}"


def vllm_findings(outcome: Outcome) -> Iterator[Verdict]:
    model = outcome.model
    if outcome.split_scales:
        yield fails("it fuses layers that have different tensor scales here, and needs one")
    if outcome.layout in ("gptq", "modelopt") and (len(outcome.groups) > 1 or model.kind == ModelKind.MISTRAL):
        yield unknown("its names for the layers were traced in this layout only for one scheme, and a config.json")
    if model.kind == ModelKind.MISTRAL and model.settings("moe"):
        yield unknown("its names for a mixture of experts in Mistral's own format were not traced")
    for group in outcome.groups:
        for tensor in group.tensors:
            role = model.role(tensor)
            is_readable_head = outcome.layout == "compressed-tensors" and block_kind(group.scheme) != "block"
            if role in (Role.EMBEDDING, Role.ROUTER) or (role == Role.HEAD and not is_readable_head):
                yield fails(f"it builds {module_of(tensor.name)}, the {role.value}, without this quantization")


def sglang_findings(outcome: Outcome) -> Iterator[Verdict]:
    yield from vllm_findings(outcome)
    model = outcome.model
    if model.kind == ModelKind.MISTRAL and not any(map(model.settings, ("vision_encoder", "moe"))):
        yield fails("it finds none of the tensors of a dense text model in Mistral's own format, and only warns")
    if outcome.layout != "compressed-tensors":
        return
    if not model.architecture.is_in("sglang") and model.architecture.is_known:
        yield fails("it has no code of its own for this model, and its transformers back end refuses this layout")
    formats = {group: format_of(group.scheme, group.activations) for group in outcome.groups}
    for position, group in enumerate(outcome.groups):
        for tensor in group.tensors:
            if model.experts_module(tensor) is not None:
                if formats[group] == "pack-quantized" and len(set(formats.values())) > 1:
                    yield fails("it takes integer experts only where the whole model has packed integers")
            elif position and _has_unknown_joined_name(outcome, tensor.name):
                yield unknown(f"it finds a fused layer's scheme by a name that is not known for {tensor.name}")


def _has_unknown_joined_name(outcome: Outcome, name: str) -> bool:
    _, first_member = outcome.fusion.key(name)
    return bool(first_member) and not outcome.fusion.joined_names(module_of(name))
