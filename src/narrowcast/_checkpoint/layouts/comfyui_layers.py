"""How a ComfyUI file declares its layers: in a key of its header, or each in a `comfy_quant` tensor of JSON."""

from typing import Any, NamedTuple

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.reading import json_in
from narrowcast._checkpoint.sources.markers import COMFYUI_KEY, metadata_object
from narrowcast._checkpoint.sources.source import Source
from narrowcast._spec.formats import E4M3, E5M2

DECLARATION_SUFFIX = ".comfy_quant"


class LayerFormat(NamedTuple):
    dtype: str
    """Of the weight's codes."""
    group_size: int | None = None
    """None where there is one scale, or one for each row."""


FORMATS = {
    "float8_e4m3fn": LayerFormat(E4M3.name),
    "float8_e4m3fn_rowwise": LayerFormat(E4M3.name),
    "rowwise-float8_e4m3fn": LayerFormat(E4M3.name),
    "float8_e5m2": LayerFormat(E5M2.name),
    "int8_tensorwise": LayerFormat("int8"),
    "mxfp8": LayerFormat(E4M3.name, 32),
    "nvfp4": LayerFormat("uint8", 16),
    "bf16": LayerFormat("bfloat16"),
}
_VERSIONS = ("1", "1.0", "1.1")
_KNOWN_KEYS = ("format_version", "layers", "quant_configs", "input_scale_layers")
# These say how to compute, or repeat what the tensors say. The last two are checked against the tensors.
_KNOWN_OPTIONS = ("format", "full_precision_matrix_mult", "orig_dtype", "per_row", "group_size", "orig_shape")


def declared_layers(source: Source) -> dict[str, dict[str, Any]]:
    """The options of each declared layer. Raises CheckpointError for any that is not understood."""
    layers = {}
    for name, entry in source.entries.items():
        if name.endswith(DECLARATION_SUFFIX):
            module = name.removesuffix(DECLARATION_SUFFIX)
            layers[module] = _checked(source, module, json_in(entry), "comfy_quant")
    # As in ComfyUI, the header has the last word.
    for header in source.shards.values():
        record = metadata_object(header, COMFYUI_KEY)
        if not record or record.keys() & {"quant_method", "quant_algo"}:
            continue
        _check_record(source, record)
        for module, options in record["layers"].items():
            layers[module] = _checked(source, module, options if isinstance(options, dict) else {"format": options})
    return layers


def _check_record(source: Source, record: dict[str, Any]) -> None:
    if not isinstance(record.get("layers"), dict):
        raise _unreadable(source, "no table of layers")
    if str(record.get("format_version", 1)) not in _VERSIONS:
        raise _unreadable(source, f"the format_version {record['format_version']}")
    for key, value in record.items():
        if value and key not in _KNOWN_KEYS:
            raise _unreadable(source, f"the option {key}")


def _checked(source: Source, module: str, options: dict[str, Any], place: str = COMFYUI_KEY) -> dict[str, Any]:
    format = FORMATS.get(str(options.get("format")))
    if not format:
        raise _unreadable(source, f"the format {options.get('format')} for {module}", place)
    for key, value in options.items():
        if value and (key not in _KNOWN_OPTIONS or (key == "group_size" and value != format.group_size)):
            raise _unreadable(source, f"the option {key} = {value} for {module}", place)
    return options


def _unreadable(source: Source, what: str, place: str = COMFYUI_KEY) -> Exception:
    return source.fault(f"has {shortened(what)} in its {place} (ComfyUI), which cannot be read")


def options_for(module: str, layers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A layer may be declared with or without a prefix such as `model.diffusion_model.`."""
    segments = module.split(".")
    names = [".".join(segments[start:]) for start in range(len(segments))]
    names += (prefix + module for prefix in ("model.diffusion_model.", "diffusion_model.", "model."))
    return next((layers[name] for name in names if name in layers), {})
