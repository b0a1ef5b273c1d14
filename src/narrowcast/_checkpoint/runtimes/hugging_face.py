"""What transformers and diffusers need of a checkpoint as a whole, and the lines that load it."""

from collections.abc import Iterator
from enum import Enum

from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.model import Model, ModelKind, Role
from narrowcast._checkpoint.runtimes.records import Verdict, fails
from narrowcast._checkpoint.tensors.scheme_names import family_of
from narrowcast._spec.formats import E4M3


class Decoding(Enum):
    """When transformers must decode compressed-tensors. It always does in the end, so no choice saves memory."""

    ON_FIRST_CALL = "on first call"
    """Its default: a hook on the outermost module decodes all weights."""
    BEFORE_USE = "before use"
    """The model is used through an inner module or `forward` itself, so that hook never runs."""
    WHILE_LOADING = "while loading"
    """Loading or calling the model fails unless its linear layers are ordinary ones from the start."""


def decoding(outcome: Outcome) -> Decoding:
    model = outcome.model
    if outcome.layout != "compressed-tensors" or model.kind != ModelKind.TRANSFORMERS:
        return Decoding.ON_FIRST_CALL
    fails_while_packed = any(_fails_while_packed(group, model) for group in outcome.groups)
    if fails_while_packed or model.architecture.has("dequantize", "transformers"):
        return Decoding.WHILE_LOADING
    generating_classes = model.architecture.endings("generating_classes", "transformers")
    is_generator = all(name.endswith(generating_classes) for name in model.classes)
    is_sentence_encoder = (model.source.path / "modules.json").exists()
    has_inner_models = model.has_tower_config or any(model.settings("is_encoder_decoder"))
    if has_inner_models or is_sentence_encoder or not is_generator:
        return Decoding.BEFORE_USE
    return Decoding.ON_FIRST_CALL if model.architecture.is_in("transformers") else Decoding.BEFORE_USE


def _fails_while_packed(group: Group, model: Model) -> bool:
    """Packed embeddings fail to load, and rounding activations fails on a width that is no multiple of their group."""
    size = group.activations.group_size or 1
    return any(
        tensor.pieces[0].grid.columns % size or (model.role(tensor) == Role.EMBEDDING and group.scheme.element != E4M3)
        for tensor in group.tensors
    )


def _groups_of(outcome: Outcome, *, experts: bool) -> list[Group]:
    """The groups of the experts that transformers stacks, or of all other layers."""
    model = outcome.model
    has_stacks = not model.architecture.has("expert_modules", "transformers")
    return [
        group
        for group in outcome.groups
        if any((has_stacks and model.experts_module(tensor) is not None) == experts for tensor in group.tensors)
    ]


def needs_dequantize(outcome: Outcome) -> bool:
    """Whether to load with `dequantize=True`. That decodes all dense layers by one scheme, so it serves no mix."""
    is_ruled_out = outcome.model.architecture.has("never_dequantize", "transformers")
    if is_ruled_out or decoding(outcome) == Decoding.ON_FIRST_CALL:
        return False
    return len(_groups_of(outcome, experts=False)) <= 1


def transformers_findings(outcome: Outcome) -> Iterator[Verdict]:
    model = outcome.model
    for tensor in outcome.scaled:
        if model.role(tensor) == Role.ROUTER:
            yield fails(f"it may build the router {tensor.name} without quantization")
    has_other_scales = any(family_of(group.scheme) != "fp8_channel" for group in outcome.groups)
    if has_other_scales and model.architecture.has("splits_matrices", "transformers"):
        yield fails(f"it splits the fused matrices of {model.name} while loading, and only fp8_channel survives that")
    if outcome.layout != "compressed-tensors":
        return
    if decoding(outcome) == Decoding.WHILE_LOADING and not needs_dequantize(outcome):
        yield fails("it loads this model only with dequantize=True, which takes one scheme for all dense layers")
    expert_groups = _groups_of(outcome, experts=True)
    if len(expert_groups) > 1:
        yield fails("it decodes all experts by one scheme")
    is_packed = (expert_groups or outcome.groups)[0].scheme.element != E4M3
    has_expert_modules = model.architecture.has("expert_modules", "transformers")
    for tensor in outcome.unscaled:
        if model.experts_module(tensor) is None:
            continue
        is_stack = model.role(tensor) == Role.EXPERTS
        expects_other_form = is_stack if has_expert_modules else is_packed and not is_stack
        if expects_other_form:
            yield fails(f"it cannot load unquantized experts, such as {tensor.name}, beside these weights")


def transformers_line(outcome: Outcome, path: str) -> str:
    loader, arguments = _loader(outcome.model)
    if needs_dequantize(outcome):
        arguments.append("quantization_config=transformers.CompressedTensorsConfig(dequantize=True)")
    line = f"import transformers; model = transformers.{loader}.from_pretrained({', '.join([repr(path), *arguments])})"
    if decoding(outcome) == Decoding.BEFORE_USE and not needs_dequantize(outcome):
        line += "; model.hf_quantizer.compressor.decompress_model(model)"
    return line


def packed_line(outcome: Outcome, path: str) -> str | None:
    """Our own loader reads every layout and scheme. It needs a config, and a model whose code transformers has."""
    model = outcome.model
    if outcome.is_lone_file or model.kind != ModelKind.TRANSFORMERS or not model.architecture.is_in("transformers"):
        return None
    if model.changed_by_mlx:
        return None
    return f"import narrowcast.torch; model = narrowcast.torch.from_pretrained({path!r})"


def _loader(model: Model) -> tuple[str, list[str]]:
    """The class that loads the model, and the arguments that it needs."""
    own_code = (model.source.config or {}).get("auto_map")
    if isinstance(own_code, dict) and not model.architecture.is_in("transformers"):
        return "AutoModelForCausalLM" if "AutoModelForCausalLM" in own_code else "AutoModel", ["trust_remote_code=True"]
    name = _class_name(model, "AutoModel")
    return model.architecture.mapped("replaced_classes", "transformers").get(name, name), []


def _class_name(model: Model, default: str) -> str:
    # The name comes from the user's config, and the line is meant to be run.
    return next((name for name in model.classes if name.isidentifier()), default)


def diffusers_line(outcome: Outcome, path: str) -> str:
    return _diffusers_line("model", _class_name(outcome.model, "AutoModel"), path)


def pipeline_line(path: str) -> str:
    return _diffusers_line("pipeline", "DiffusionPipeline", path)


def _diffusers_line(variable: str, loader: str, path: str) -> str:
    call = f"diffusers.{loader}.from_pretrained({path!r}, torch_dtype=torch.bfloat16)"
    return f"import diffusers, torch; {variable} = {call}"
