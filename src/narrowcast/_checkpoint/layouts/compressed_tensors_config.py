"""Writing the quantization_config of compressed-tensors.

Loaders match its `targets` and `ignore` against their own names for modules, which differ from the checkpoint's: they
add and drop prefixes, fuse layers, and ask about expert 0 alone. So modules are named by patterns for their endings.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.outcome import Group, Outcome
from narrowcast._checkpoint.models.model import Role, module_of
from narrowcast._checkpoint.tensors.scheme_names import block_kind
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import E8M0, INT8, IntFormat
from narrowcast._spec.schemes import SCHEMES, Scheme, is_symmetric

MICROSCALED = {
    SCHEMES["nvfp4"]: "nvfp4-pack-quantized",
    SCHEMES["mxfp4"]: "mxfp4-pack-quantized",
    SCHEMES["mxfp6_e2m3"]: "mxfp6-pack-quantized",
    SCHEMES["mxfp8"]: "mxfp8-quantized",
}

_ANY_PREFIX = r"re:(.*\.)?"
_UP_TO_LAYER_NUMBER = re.compile(r".*\.\d+(?=\.)")


def format_of(scheme: Scheme, activations: Activations) -> str:
    if scheme in MICROSCALED:
        return MICROSCALED[scheme]
    if not isinstance(scheme.element, IntFormat):
        return "float-quantized"
    # Kernels that multiply int8 by int8 read the weight as it is. The others unpack words.
    return "int-quantized" if scheme.element == INT8 and activations.inputs else "pack-quantized"


def quantization_config(outcome: Outcome) -> dict[str, Any]:
    groups = [_group(group, targets) for group, targets in _targets(outcome)]
    formats = {group["format"] for group in groups}
    return {
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate([*groups, *outcome.attention.groups])},
        "ignore": _ignored(outcome),
        "kv_cache_scheme": outcome.attention.kv_cache,
    }


def _group(group: Group, targets: list[str]) -> dict[str, Any]:
    return {
        "targets": targets,
        "format": format_of(group.scheme, group.activations),
        "weights": _weights(group.scheme),
        "input_activations": group.activations.inputs,
        "output_activations": group.activations.outputs,
    }


def _weights(scheme: Scheme) -> dict[str, Any]:
    kind = block_kind(scheme)
    weights: dict[str, Any] = {
        "num_bits": scheme.element.bits,
        "type": "int" if isinstance(scheme.element, IntFormat) else "float",
        "symmetric": is_symmetric(scheme),
        "dynamic": False,
        "strategy": "tensor_group" if scheme.two_level else kind,
        "group_size": scheme.block[1] if scheme.block and kind == "group" else None,
    }
    if scheme.block and kind == "block":
        weights["block_structure"] = list(scheme.block)
    if not is_symmetric(scheme):
        weights["zp_dtype"] = "torch.int8"
    if scheme in MICROSCALED:
        weights["scale_dtype"] = "torch.uint8" if scheme.scale == E8M0 else "torch.float8_e4m3fn"
    return weights


def _targets(outcome: Outcome) -> list[tuple[Group, list[str]]]:
    """The config's groups in order, each with its targets. One group takes the linear layers that no other names."""
    model = outcome.model
    if len(outcome.groups) == 1:
        return [(outcome.groups[0], ["Linear", *_other_than_linear(outcome, outcome.scaled)])]
    for_experts: list[tuple[Group, list[str]]] = []
    for_dense: list[tuple[Group, list[str]]] = []
    for group in outcome.groups:
        if experts := [tensor for tensor in group.tensors if model.experts_module(tensor) is not None]:
            for_experts.append((group, _expert_targets(outcome, experts)))
        if dense := [tensor for tensor in group.tensors if model.experts_module(tensor) is None]:
            is_first = not for_dense
            targets = ["Linear", *_other_than_linear(outcome, dense)] if is_first else _named(outcome, dense)
            for_dense.append((group, targets))
    # transformers decodes all experts by the first group that has "experts" in a pattern, and shared experts have too.
    return for_experts + for_dense


def _other_than_linear(outcome: Outcome, tensors: Sequence[Tensor]) -> list[str]:
    """Targets for what `Linear` misses: embeddings, and in the engines the output head."""
    embeddings = [module_of(tensor.name) for tensor in tensors if outcome.model.role(tensor) == Role.EMBEDDING]
    heads = [tensor for tensor in tensors if outcome.model.role(tensor) == Role.HEAD]
    return embeddings + _named(outcome, heads)


def _named(outcome: Outcome, tensors: Sequence[Tensor]) -> list[str]:
    """A pattern for just these tensors' modules, and for the layers that engines fuse them into."""
    if not tensors:
        return []
    chosen = {tensor.name for tensor in tensors}
    others = [tensor for tensor in (*outcome.scaled, *outcome.unscaled_matrices) if tensor.name not in chosen]
    names = list(dict.fromkeys(name for tensor in tensors for name in outcome.runtime_names(tensor)))
    taken = _taken_endings(outcome, others, names)
    endings = {name: _unique_ending(name, taken) for name in names}
    # A name that is itself the ending of another module's can only be given whole.
    whole = [name for name, ending in endings.items() if not ending]
    return [*whole, *_endings_pattern(endings.values())]


def _expert_targets(outcome: Outcome, tensors: Sequence[Tensor]) -> list[str]:
    """Targets for experts: whole layers of them by pattern, and any others one by one."""
    patterns, whole_layers = _expert_layers(outcome, tensors)
    rest = [tensor for tensor in tensors if outcome.model.experts_module(tensor) not in whole_layers]
    return patterns + _named(outcome, rest)


def _expert_layers(outcome: Outcome, tensors: Sequence[Tensor]) -> tuple[list[str], set[str]]:
    """A pattern for the layers whose experts are all among `tensors`, and those layers' modules.

    Engines ask about `experts.0.gate_proj` or `experts.0.w1`, even where the checkpoint has one stack for all experts.
    """
    model, chosen = outcome.model, {tensor.name for tensor in tensors}
    inside: dict[str, None] = {}
    outside: set[str] = set()
    for tensor in model.tensors.values():
        module = model.experts_module(tensor)
        if module is not None and tensor.name in chosen:
            inside[module] = None
        elif module is not None:
            outside.add(module)
    whole = [module for module in inside if module not in outside]
    if not whole:
        return [], set()
    if not outside:
        return [rf"{_ANY_PREFIX}experts\.\d+\."], set(whole)
    taken = {ending for module in outside for ending in _endings(_layer_of(module))}
    layers = dict.fromkeys(_unique_ending(_layer_of(module), taken) or _layer_of(module) for module in whole)
    return [rf"{_ANY_PREFIX}({'|'.join(map(re.escape, layers))})\.(.*\.)?experts\.\d+\."], set(whole)


def _layer_of(module: str) -> str:
    """`model.layers.3` for `model.layers.3.mlp.experts`. Runtimes disagree on the segments in between."""
    match = _UP_TO_LAYER_NUMBER.match(module)
    return match[0] if match else module.rpartition(".")[0]


def _ignored(outcome: Outcome) -> list[str]:
    """The unscaled modules by name, and again by patterns that survive a loader's renaming."""
    modules, implied = outcome.unscaled_modules, outcome.implied_modules
    taken = _taken_endings(outcome, outcome.scaled, modules)
    head = ["lm_head"] if "lm_head" in implied and "lm_head" not in modules else []
    endings = [_unique_ending(module, taken) for module in modules]
    experts, _ = _expert_layers(outcome, outcome.unscaled)
    return [*modules, *head, *_endings_pattern(endings + implied), *experts, *_tower_pattern(outcome)]


def _tower_pattern(outcome: Outcome) -> list[str]:
    """A pattern for all that lies inside a vision tower or its like, whose layers runtimes rename freely."""
    model = outcome.model
    found = [
        run for tensor in outcome.unscaled_matrices if (run := outcome.unquantized_layers.matching_run(tensor, ()))
    ]
    if not found and not model.has_tower_config:
        return []
    towers = dict.fromkeys([*found, *model.architecture.listed("tower_names", "transformers")])
    scaled = [f".{name}." for tensor in outcome.scaled for name in outcome.runtime_names(tensor)]
    unscaled = [tower for tower in towers if not any(f".{tower}." in name for name in scaled)]
    return [rf"{_ANY_PREFIX}({'|'.join(map(re.escape, unscaled))})(\.|$)"] if unscaled else []


def _taken_endings(outcome: Outcome, tensors: Sequence[Tensor], modules: Sequence[str]) -> set[str]:
    """The endings of the tensors' modules. Only a name with the same last segment can share one with `modules`."""
    lasts = {module.rpartition(".")[2] for module in modules}
    names = (name for tensor in tensors for name in outcome.runtime_names(tensor))
    return {ending for name in names if name.rpartition(".")[2] in lasts for ending in _endings(name)}


def _endings(module: str) -> list[str]:
    """From the shortest to the whole name."""
    segments = module.split(".")
    return [".".join(segments[start:]) for start in reversed(range(len(segments))) if not segments[start].isdigit()]


def _unique_ending(module: str, taken: set[str]) -> str | None:
    """The shortest ending that tells this module from those whose endings are taken."""
    return next((ending for ending in _endings(module) if ending not in taken), None)


def _endings_pattern(endings: Iterable[str | None]) -> list[str]:
    choices = "|".join(re.escape(ending) for ending in dict.fromkeys(endings) if ending)
    return [f"{_ANY_PREFIX}({choices})$"] if choices else []
