"""Quantized checkpoints that cannot be read. They are refused by name, since a guess would give wrong weights."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from narrowcast._checkpoint.containers.base import Entry, Header
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.comfyui_layers import declared_layers
from narrowcast._checkpoint.layouts.native import METADATA_KEY
from narrowcast._checkpoint.sources.descriptions import objects_in
from narrowcast._checkpoint.sources.markers import (
    COMFYUI_KEY,
    LOOSE_CONFIG_KEYS,
    MARKER_FILES,
    QUANTIZATION_KEYS,
    config_sections,
    described_in,
    has_mlx_words,
    is_config_marker,
    is_header_marker,
    is_torchao_record,
)
from narrowcast._checkpoint.sources.side_files import PROVENANCE_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor

_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "mlx": "MLX", "hqq": "HQQ", "aqlm": "AQLM"}

# For each method, the endings of tensor names that only it uses.
_METHOD_TENSORS = {
    "reordered groups (actorder)": r"weight_g_idx",
    "rotations": r"hadamard_matrix|had_(left|right)",
    "AWQ smoothing": r"pre_quant_scale",
    "HQQ": r"W_q|view_as_float",
    "ExLlama": r"q_invperm|trellis",
    "Quanto": r"weight\._(data|scale).*",
    "torchao": r"_weight_(qdata|scale)",
    "Nunchaku's SVDQuant": r"wscales|wcscales|wtscale|wzeros",
    "ModelOpt's own state": r"weight_quantizer\._(double_)?scale|svdquant_lora_[ab]",
    "ModelSlim": r"deq_scale|quant_bias",
    "torch.ao": r"_packed_params\..*",
}
# The same for methods that are read. Such a tensor is a fault only if the checkpoint's layout had no use for it.
_LEFT_OVER_TENSORS = {
    "GPTQ or AWQ": r"qweight|qzeros|g_idx",
    "bitsandbytes": r"weight\.((nested_)?(absmax|quant_map)|quant_state\..*)|SCB",
    "ComfyUI's scaled FP8": r"scale_weight|scale_input|scaled_fp8|comfy_quant",
}
# Ordinary models have float parameters of these names too.
_COMMON_NAMES = ("W_q", "scale_input", "quant_bias")

# A marker with such a value says no more than the tensors' own dtypes do.
_PLAIN_VALUE = re.compile(r"|none|null|false|0|(torch\.)?((b?f|fp|b?float)(8|16|32)|((fp|f|float)8[_-]?)?e\dm\d\w{,4})")
# Who quantized a file, and when, does not change how it is read.
_CREDIT_KEY = re.compile(r".*[._-](by|at|on|author|date|time|tool|notes?)")

# Options of a known method that would move or change the values.
_REARRANGING_OPTION = re.compile(
    r"swizzl|nibble|rotat|hadamard|spinquant|permut|interleav|shuffl|transpos|layout|pack|smooth"
)
_PLAIN_ORDERS = ("linear", "row_major", "none")
# vLLM's table of fused layers, which some tools save with the config, and where GPTQModel did its packing.
_HARMLESS_OPTIONS = ("packed_modules_mapping", "pack_impl")
_USUAL_OPTIONS = {"pack_dtype": "int32"}
_KNOWN_WEIGHT_FIELDS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)
_KNOWN_STRATEGIES = (None, "tensor", "channel", "group", "tensor_group", "block")

# Beside a weight that holds codes, such a tensor takes part in its value.
_PART = re.compile(
    r"(w_?|weight[._].*)?(zeros?|zero_points?|zp|absmax|codebooks?|lut|signs|(smooth|hadamard|rotation|quant).*)"
    r"|weight[._].*(scale|offset|min|max|bias|perm|idx|table).*"
)
_SCALE = re.compile(r"(?!(dora|logit|layer)_).*scal(e|ing).*")

# What narrowcast 0.1.0 wrote. compressed-tensors itself writes more keys than these, such as its version.
_FIRST_RELEASE_KEYS = {"quant_method", "format", "quantization_status", "config_groups", "ignore", "kv_cache_scheme"}
_FIRST_RELEASE_GROUP_KEYS = {"targets", "format", "weights", "input_activations", "output_activations"}


def refuse_unsupported(source: Source, known_methods: list[str]) -> None:
    # Our own description of a checkpoint is complete, whatever else its config and its metadata say.
    has_our_metadata = any(METADATA_KEY in header.metadata for header in source.shards.values())
    is_ours = has_our_metadata or _is_from_first_release(source)
    methods = _unknown_in(source.quantization, known_methods) if is_ours else _unreadable_methods(source, known_methods)
    for method in methods:
        raise source.fault(f"is quantized with {shortened(method)}, which cannot be read")
    for entry, method in _shown_methods(source, source.entries.values(), _METHOD_TENSORS):
        raise entry.fault(f"shows quantization with {method}, which cannot be read")
    if is_ours:
        return
    declared_layers(source)  # Raises for ComfyUI options that cannot be read.
    # Where no tensor could be codes, a marker is a leftover from before the weights were decoded.
    if any(map(_may_be_codes, source.entries.values())):
        for marker in _unknown_markers(source):
            raise source.fault(f"declares quantization with {shortened(marker)}, which cannot be read")


def refuse_left_overs(source: Source, rest: list[Entry]) -> None:
    """Refuse the tensors of a method that can be read, where no layout has claimed them."""
    advice = "" if source.folder else ": if they lie beside this file, give their folder"
    for entry, method in _shown_methods(source, rest, _LEFT_OVER_TENSORS):
        raise entry.fault(
            f"shows quantization with {method}, but the config or the tensors that go with it are missing{advice}"
        )
    for entry in rest:
        if entry.dtype == "uint32" and f"{entry.name.removesuffix('.weight')}.scales" in source.entries:
            raise entry.fault(f"shows quantization with MLX, but no config gives its bits and its group size{advice}")


def _shown_methods(source: Source, entries: Iterable[Entry], methods: dict[str, str]) -> Iterator[tuple[Entry, str]]:
    """Each entry whose name shows one of the methods, with that method."""
    any_method = re.compile(rf"(?:^|\.)({'|'.join(methods.values())})$")
    for entry in entries:
        if (match := any_method.search(entry.name)) and not _is_ordinary_parameter(source, entry):
            yield entry, next(method for method, pattern in methods.items() if re.fullmatch(pattern, match[1]))


def refuse_unknown_parts(scaled: list[Tensor], rest: list[Entry]) -> None:
    """Refuse a tensor that no layout has claimed, and that looks like a part of the quantized weight beside it."""
    scaled_modules = {tensor.pieces[0].data.name.rpartition(".")[0] for tensor in scaled}
    unscaled_modules = {e.name.removesuffix(".weight") for e in rest if e.name.endswith(".weight") and _may_be_codes(e)}
    for entry in rest:
        module, ending = _split_module(entry.name)
        is_part = (module in scaled_modules or module in unscaled_modules) and _PART.fullmatch(ending)
        if is_part or (module in unscaled_modules and _SCALE.fullmatch(ending)):
            raise entry.fault(f"is part of a quantization of {module}.weight that cannot be read")


def _is_ordinary_parameter(source: Source, entry: Entry) -> bool:
    ending = entry.name.rpartition(".")[2]
    weight = source.entries.get(entry.name.removesuffix(ending) + "weight")
    is_beside_codes = weight is not None and _may_be_codes(weight)
    return ending in _COMMON_NAMES and entry.float_format is not None and not is_beside_codes


def _split_module(name: str) -> tuple[str, str]:
    """A tensor's module and the rest of its name: `a.b` and `weight.scale`, for `a.b.weight.scale`."""
    module, found, ending = name.rpartition(".weight.")
    if found:
        return module, f"weight.{ending}"
    module, _, ending = name.rpartition(".")
    return module, ending


def _may_be_codes(entry: Entry) -> bool:
    """Wider integers are mostly positions and indices, unless they stand in a weight's place."""
    if len(entry.shape) < 2 or entry.dtype == "bool":
        return False
    is_integer = entry.dtype.startswith(("int", "uint"))
    return entry.bits <= 8 or (is_integer and "weight" in entry.name.rpartition(".")[2])


def _unreadable_methods(source: Source, known_methods: list[str]) -> Iterator[str]:
    sections = config_sections(source.config)
    method = source.quantization.get("quant_method")
    # Beside MLX's own tensors, any other description is that of the model from which they were made.
    is_mlx = method == "mlx" and any(map(has_mlx_words, source.shards.values()))
    for description in (source.quantization, *(() if is_mlx else described_in(source.config, str(source.path)))):
        yield from _unknown_in(description, known_methods)
        other = description.get("quant_method")
        if other != method and "mlx" in (method, other):
            yield " and also ".join(_METHOD_NAMES.get(str(each), str(each)) for each in (method, other))
    for section in sections:
        for key, value in section.items():
            if is_config_marker(key, value) and not _is_understood(source, key, value):
                yield f"{key} = {value} in its {source.config_name}"


def _unknown_in(description: dict[str, Any], known_methods: list[str]) -> Iterator[str]:
    if method := _unknown_method(description, known_methods):
        yield method
    yield from _unknown_options(description)


def _unknown_method(description: dict[str, Any], known_methods: list[str]) -> str | None:
    if method := description.get("quant_method"):
        return None if method in known_methods else _METHOD_NAMES.get(str(method), str(method))
    # Early ModelOpt configs name no method. Their tensors tell.
    if not description or "quant_algo" in description:
        return None
    return str(description.get("method") or "a method that its quantization_config does not name")


def _unknown_options(description: dict[str, Any]) -> Iterator[str]:
    is_mlx = description.get("quant_method") == "mlx"
    groups = objects_in(description.get("config_groups"))
    nested = description.get("quantization")
    layers = objects_in(description.get("quantized_layers"))
    for section in (description, *groups, *layers, nested if isinstance(nested, dict) else {}):
        for key, value in section.items():
            is_set = value and value not in (*_PLAIN_ORDERS, _USUAL_OPTIONS.get(key))
            # MLX may have a key for each module, with its settings or with true.
            is_module = is_mlx and (isinstance(value, dict) or "." in key)
            is_option = key not in _HARMLESS_OPTIONS and not is_module
            if is_set and is_option and _REARRANGING_OPTION.search(key):
                yield f"the option {key} = {value}"
    if description.get("quant_method") == "compressed-tensors":
        for weights in (group["weights"] for group in groups if isinstance(group.get("weights"), dict)):
            for key, value in weights.items():
                is_unknown_field = value and key not in _KNOWN_WEIGHT_FIELDS
                is_unknown_strategy = key == "strategy" and value not in _KNOWN_STRATEGIES
                if is_unknown_field or is_unknown_strategy:
                    yield f"the option {key} = {value}"


def _is_understood(source: Source, key: str, value: Any) -> bool:
    """Whether a marker says only what the layout's description, or the dtypes, say already."""
    method = source.quantization.get("quant_method")
    if isinstance(value, dict):
        is_description = key == "quantization" and bool(value.keys() & {"qformat_weight", "quant_method"})
        is_description |= key == "quantization" and method == "mlx"
        return is_description or (method is not None and value.get("quant_method") == method)
    # ChatGLM's int8 is plain codes with a scale for each row. Its int4 has the same dtype, and is packed.
    if key == "quantization_bit":
        return value in (0, 8)
    return value == method or bool(_PLAIN_VALUE.fullmatch(str(value).strip().lower()))


def _unknown_markers(source: Source) -> Iterator[str]:
    for header in source.shards.values():
        yield from _unknown_header_markers(source, header)
    if source.quantization:
        return
    for name, method in MARKER_FILES.items():
        if source.folder and source.folder.has(name):
            yield f"{method} (in {name})"
    for section in config_sections(source.config):
        for key in LOOSE_CONFIG_KEYS:
            if section.get(key) and not _is_understood(source, key, section[key]):
                yield f"{key} = {section[key]} in its {source.config_name}"


def _unknown_header_markers(source: Source, header: Header) -> Iterator[str]:
    is_undescribed_mlx = header.metadata.get("format") == "mlx" and not source.quantization
    if is_undescribed_mlx and any(entry.dtype == "uint32" and _may_be_codes(entry) for entry in header.entries):
        raise source.fault("is quantized with MLX, and only the config beside it has its bits: give their folder")
    for key, value in header.metadata.items():
        if is_torchao_record(value) and value != '{"_type": "Tensor"}':
            yield "torchao"
        is_read_elsewhere = key in (COMFYUI_KEY, QUANTIZATION_KEYS[0])
        is_unknown = is_header_marker(key) and not is_read_elsewhere and not _CREDIT_KEY.fullmatch(key)
        if is_unknown and not _is_understood(source, key, value):
            yield f"the header key {key} = {value}"


def _is_from_first_release(source: Source) -> bool:
    """Whether narrowcast 0.1.0 wrote it. That release left the source's stale markers beside its own description.

    Only its compressed-tensors output can be told from other tools'. Later releases leave a record in a folder.
    """
    has_record = source.folder is not None and source.folder.has(PROVENANCE_FILE)
    return not has_record and _has_first_release_keys(source.quantization)


def _has_first_release_keys(description: dict[str, Any]) -> bool:
    if description.get("quant_method") != "compressed-tensors" or description.keys() != _FIRST_RELEASE_KEYS:
        return False
    groups = description["config_groups"]
    if not isinstance(groups, dict) or groups.keys() != {"group_0"}:
        return False
    return isinstance(groups["group_0"], dict) and groups["group_0"].keys() == _FIRST_RELEASE_GROUP_KEYS
