"""ComfyUI's layout, for reading. It has ModelOpt's names, and only a key in the header tells the two apart.

Its NVFP4 has the high nibble first, and its block scales are swizzled.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.base import Layout, companion, read_storage, unpacked_shape, with_tensor_scale
from narrowcast._checkpoint.sources.markers import COMFYUI_KEY, metadata_object
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import shared_scheme
from narrowcast._checkpoint.tensors.storage import Storage, scaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import E2M1, E4M3, E5M2, E8M0, INT8, Format
from narrowcast._spec.parts import swizzled_shape


class _LayerFormat(NamedTuple):
    dtype: str
    """Of the weight's codes."""
    group_size: int | None = None
    """None where there is one scale, or one for each row."""


_FORMATS = {
    "float8_e4m3fn": _LayerFormat(E4M3.name),
    "float8_e4m3fn_rowwise": _LayerFormat(E4M3.name),
    "rowwise-float8_e4m3fn": _LayerFormat(E4M3.name),
    "float8_e5m2": _LayerFormat(E5M2.name),
    "int8_tensorwise": _LayerFormat("int8"),
    "mxfp8": _LayerFormat(E4M3.name, 32),
    "nvfp4": _LayerFormat("uint8", 16),
    "bf16": _LayerFormat("bfloat16"),
}
_VERSIONS = ("1", "1.0", "1.1")
_KNOWN_KEYS = ("format_version", "layers", "quant_configs", "input_scale_layers")
# These say how to compute, or repeat what the tensors say. The last two are checked against the tensors.
_KNOWN_OPTIONS = ("format", "full_precision_matrix_mult", "orig_dtype", "per_row", "group_size", "orig_shape")


class ComfyUI(Layout):
    name = quant_method = "comfyui"
    part_suffixes = ()

    def recognises(self, source: Source) -> bool:
        # A ModelOpt config beside the key means ModelOpt's own order of nibbles.
        if source.quantization or not any(COMFYUI_KEY in header.metadata for header in source.shards.values()):
            return False
        return any(name.endswith(".weight") and f"{name}_scale" in source.entries for name in source.entries)

    def read(self, source: Source) -> Iterator[Tensor]:
        layers = declared_layers(source)
        for name, data in source.entries.items():
            if name.endswith(".weight") and data.bits == 8 and f"{name}_scale" in source.entries:
                yield whole(_read(source, data, _options_for(name.removesuffix(".weight"), layers)))


def declared_layers(source: Source) -> dict[str, dict[str, Any]]:
    """The options of each layer that the headers declare. Raises CheckpointError for any that is not understood."""
    layers = {}
    for header in source.shards.values():
        record = metadata_object(header, COMFYUI_KEY)
        if not record or record.keys() & {"quant_method", "quant_algo"}:
            continue
        if not isinstance(record.get("layers"), dict):
            raise _unreadable(source, "no table of layers")
        if str(record.get("format_version", 1)) not in _VERSIONS:
            raise _unreadable(source, f"the format_version {record['format_version']}")
        for key, value in record.items():
            if value and key not in _KNOWN_KEYS:
                raise _unreadable(source, f"the option {key}")
        for module, options in record["layers"].items():
            layers[module] = options if isinstance(options, dict) else {"format": options}
            _check_options(source, module, layers[module])
    return layers


def _check_options(source: Source, module: str, options: dict[str, Any]) -> None:
    format = _FORMATS.get(str(options.get("format")))
    if not format:
        raise _unreadable(source, f"the format {options.get('format')} for {module}")
    for key, value in options.items():
        if value and (key not in _KNOWN_OPTIONS or (key == "group_size" and value != format.group_size)):
            raise _unreadable(source, f"the option {key} = {value} for {module}")


def _unreadable(source: Source, what: str) -> Exception:
    return source.fault(f"has {shortened(what)} in its {COMFYUI_KEY} (ComfyUI), which cannot be read")


def _options_for(module: str, layers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A layer may be declared with or without a prefix such as `model.diffusion_model.`."""
    segments = module.split(".")
    names = [".".join(segments[start:]) for start in range(len(segments))]
    names += (prefix + module for prefix in ("model.diffusion_model.", "diffusion_model.", "model."))
    return next((layers[name] for name in names if name in layers), {})


def _read(source: Source, data: Entry, options: dict[str, Any]) -> Storage:
    scales = source.entries[f"{data.name}_scale"]
    if not options and not data.float_format:
        raise data.fault(f"holds {data.dtype_label} codes, but the {COMFYUI_KEY} (ComfyUI) gives no format for them")
    format = _FORMATS[options["format"]] if options else _LayerFormat(data.dtype)
    if data.dtype != format.dtype:
        raise data.fault(f"is {data.dtype_label}, but the {COMFYUI_KEY} (ComfyUI) declares it as {options['format']}")
    if not format.group_size:
        storage = read_storage(data.name, data.shape, data, data.float_format or INT8, scales, [None, (1, -1)])
    elif data.dtype == "uint8":
        storage = replace(_swizzled(data, E2M1, format.group_size, scales, E4M3), high_nibble_first=True)
        storage = with_tensor_scale(storage, companion(source, data, f"{data.name}_scale_2"), divides=False)
    else:
        storage = _swizzled(data, E4M3, format.group_size, scales, E8M0)
    _refuse_padding(source, storage, options)
    return storage


def _swizzled(data: Entry, element: Format, group_size: int, scales: Entry, scale: Format) -> Storage:
    shape = unpacked_shape(data, element.bits)
    if len(shape) != 2 or shape[1] % group_size:
        raise data.fault(f"holds {list(shape)} values, and must be a matrix of whole groups of {group_size}")
    # Some writers store the scales' bytes as uint8.
    if scales.dtype == "uint8" and scale == E4M3:
        scales = replace(scales, dtype=E4M3.name)
    scheme = shared_scheme(element, (1, group_size), scale)
    storage = replace(scaled_storage(data.name, shape, scheme, {"data": data, "scales": scales}), swizzled=True)
    rows, columns = swizzled_shape(*storage.block_grid[1:])
    if scales.size != rows * columns or (scales.float_format != scale and scales.dtype != "uint8"):
        raise scales.fault(
            f"is {scales.dtype_label} {list(scales.shape)}, and ComfyUI's scales must be {scale.name} {[rows, columns]}"
        )
    return storage


def _refuse_padding(source: Source, storage: Storage, options: dict[str, Any]) -> None:
    """ComfyUI pads a matrix to whole groups, and cuts it back to the shape in its model's code."""
    bias = source.entries.get(storage.name.removesuffix("weight") + "bias")
    has_extra_rows = storage.swizzled and bias and bias.size < storage.shape[0]
    if has_extra_rows or options.get("orig_shape") not in (None, list(storage.shape)):
        raise storage.data.fault(f"was padded to {list(storage.shape)} for ComfyUI, which cannot be read")
