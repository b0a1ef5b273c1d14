"""ComfyUI's layout. It has ModelOpt's names, and only its declarations tell the two apart.

Older FP8 files have `scale_weight` and `scale_input`, and a `scaled_fp8` tensor as their marker. Those are only read.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry, are_counts
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.activations import (
    DYNAMIC_NVFP4,
    WEIGHT_ONLY,
    Activations,
    dynamic_activations,
    static_activations,
)
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES, UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.comfyui_layers import DECLARATION_SUFFIX, FORMATS, declared_layers, options_for
from narrowcast._checkpoint.layouts.comfyui_storage import Layer, SwizzledLayer
from narrowcast._checkpoint.layouts.modelopt import store_as_modelopt
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import companion, read_storage, unpacked_shape, with_tensor_scale
from narrowcast._checkpoint.layouts.writing import check_not_embedding, linear_pieces
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.sources.markers import COMFYUI_KEY
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.scheme_names import family_of
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with, shared_scheme
from narrowcast._checkpoint.tensors.storage import Storage, in_format, scaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import E2M1, E4M3, E5M2, E8M0, FLOAT32, INT8, Format
from narrowcast._spec.numbers import round_up
from narrowcast._spec.parts import swizzled_shape
from narrowcast._spec.schemes import SCHEMES, Scheme

_OLD_MARKER = "scaled_fp8"
_OLD_SCALE = "scale_weight"


class ComfyUI(WritableLayout):
    name = quant_method = "comfyui"
    part_suffixes = ()
    calibration_suffixes = (".scale_input",)
    has_plain_casts = True
    holds = "fp8_tensor, mxfp8 and nvfp4"
    written_parts = ("data", "scales", "tensor_scale")
    mixes_schemes = True
    scalar_shape = ()

    def recognises(self, source: Source) -> bool:
        # A ModelOpt config beside the key means ModelOpt's own order of nibbles.
        if source.quantization:
            return False
        if any(name.endswith((DECLARATION_SUFFIX, _OLD_MARKER, f".{_OLD_SCALE}")) for name in source.entries):
            return True
        has_key = any(COMFYUI_KEY in header.metadata for header in source.shards.values())
        return has_key and any(f"{name}_scale" in source.entries for name in source.entries if name.endswith(".weight"))

    def read(self, source: Source) -> Iterator[Tensor]:
        layers = declared_layers(source)
        for name, data in source.entries.items():
            if name.endswith(".weight") and data.bits == 8:
                module = module_of(name)
                options, scale_names = options_for(module, layers), (f"{name}_scale", f"{module}.{_OLD_SCALE}")
                if options or any(scale in source.entries for scale in scale_names):
                    yield whole(_read(source, data, companion(source, data, *scale_names), options))

    def markers(self, source: Source) -> list[Entry]:
        return [
            entry
            for name, entry in source.entries.items()
            if name.endswith(DECLARATION_SUFFIX) or name.rpartition(".")[2] == _OLD_MARKER or _is_idle_scale(entry)
        ]

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        return [_activations_of(source, tensor) for tensor in tensors]

    def may_be_default(self, scheme: Scheme) -> bool:
        return False

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        if scheme.element in (E4M3, E5M2) and scheme.block is None and scheme.scale in FLOAT_SCALES:
            return scheme_with(scheme, scale=FLOAT32)
        return scheme if scheme in (SCHEMES["nvfp4"], SCHEMES["mxfp8"]) else None

    def declared(self, scheme: Scheme, wanted: Activations) -> Activations:
        """ComfyUI narrows a layer's inputs wherever the GPU has the arithmetic, with a stored scale or without."""
        dynamic = DYNAMIC_NVFP4 if scheme.two_level else dynamic_activations(scheme_with(scheme, element=E4M3.name))
        return static_activations(scheme, wanted) or dynamic or WEIGHT_ONLY

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        if model.role(tensor) == Role.EXPERTS:
            raise UnfitError("it is a stack of experts, and this layout describes only linear modules")
        check_not_embedding(tensor, model)
        _, shape, _ = linear_pieces(tensor, model)
        if scheme.block and any(length % scheme.block[1] for length in shape):
            raise UnfitError(f"ComfyUI would have to pad its {shape[0]} x {shape[1]} to multiples of {scheme.block[1]}")
        origin = tensor.pieces[0]
        return whole(_store(tensor.name, shape, scheme, isinstance(origin, Layer) and origin.has_wide_products))

    def config(self, outcome: Outcome) -> dict[str, Any]:
        # ComfyUI reads no config. The method's name alone keeps other loaders from taking codes for values.
        return {}

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        layers = {module_of(piece.name): piece.options for piece in pieces if isinstance(piece, Layer)}
        return {COMFYUI_KEY: json.dumps({"format_version": "1.0", "layers": layers})}


def _is_idle_scale(entry: Entry) -> bool:
    """Older files may give a scale of 1 to the layers that they leave wide, too."""
    if not entry.name.endswith(f".{_OLD_SCALE}") or entry.size != 1 or entry.float_format not in FLOAT_SCALES:
        return False
    return bool(in_format(read_whole(entry).view(entry.tagged_dtype), FLOAT32)[0] == 1)


def _activations_of(source: Source, tensor: Tensor) -> Activations:
    assert tensor.scheme
    module = module_of(tensor.name)
    has_input_scale = any(f"{module}.{ending}" in source.entries for ending in ("input_scale", "scale_input"))
    return (has_input_scale and static_activations(tensor.scheme)) or WEIGHT_ONLY


def _read(source: Source, data: Entry, scales: Entry, options: dict[str, Any]) -> Storage:
    if not options and not data.float_format:
        raise data.fault(f"holds {data.dtype_label} codes, but the {COMFYUI_KEY} (ComfyUI) gives no format for them")
    name = options.get("format", data.dtype)
    dtype, group_size = FORMATS[name] if options else (data.dtype, None)
    if data.dtype != dtype:
        raise data.fault(f"is {data.dtype_label}, but the {COMFYUI_KEY} (ComfyUI) declares it as {name}")
    if not group_size:
        storage = read_storage(data.name, data.shape, data, data.float_format or INT8, scales, [None, (1, -1)])
    elif data.dtype == "uint8":
        storage = _swizzled(data, E2M1, group_size, scales, E4M3)
        storage = with_tensor_scale(storage, companion(source, data, f"{data.name}_scale_2"), divides=False)
    else:
        storage = _swizzled(data, E4M3, group_size, scales, E8M0)
    kind = SwizzledLayer if group_size else Layer
    layer = kind.like(storage, format_name=name, has_wide_products=bool(options.get("full_precision_matrix_mult")))
    return _without_padding(source, layer, options, group_size or 1)


def _swizzled(data: Entry, element: Format, group_size: int, scales: Entry, scale: Format) -> Storage:
    shape = unpacked_shape(data, element.bits)
    if len(shape) != 2 or shape[1] % group_size:
        raise data.fault(f"holds {list(shape)} values, and must be a matrix of whole groups of {group_size}")
    # Some writers store the scales' bytes as uint8.
    if scales.dtype == "uint8" and scale == E4M3:
        scales = replace(scales, dtype=E4M3.name)
    scheme = shared_scheme(element, (1, group_size), scale)
    storage = scaled_storage(data.name, shape, scheme, {"data": data, "scales": scales})
    rows, columns = swizzled_shape(*storage.block_grid[1:])
    if scales.size != rows * columns or (scales.float_format != scale and scales.dtype != "uint8"):
        raise scales.fault(
            f"is {scales.dtype_label} {list(scales.shape)}, and ComfyUI's scales must be {scale.name} {[rows, columns]}"
        )
    return storage


def _without_padding(source: Source, layer: Layer, options: dict[str, Any], multiple: int) -> Layer:
    """ComfyUI pads both sides of a matrix to whole groups, and cuts it back to the shape in its model's code.

    The file shows that shape only if the declaration has it, or, for the rows, if the layer has a bias.
    """
    shape, bias = options.get("orig_shape"), source.entries.get(f"{module_of(layer.name)}.bias")
    if shape is None and multiple > 1 and bias and bias.size < layer.shape[0]:
        shape = [bias.size, layer.shape[1]]
    if shape is None or shape == list(layer.shape):
        return layer
    is_shape = isinstance(shape, list) and are_counts(shape)
    if not is_shape or tuple(round_up(length, multiple) for length in shape) != layer.shape:
        raise layer.data.fault(f"holds {list(layer.shape)} values, which is not {shortened(str(shape))} with padding")
    data = replace(layer.data, shape=(shape[0], layer.data.shape[1]))
    return replace(layer, shape=tuple(shape), parts={**layer.parts, "data": data})


def _store(name: str, shape: tuple[int, ...], scheme: Scheme, has_wide_products: bool) -> Storage:
    storage = store_as_modelopt(name, shape, scheme)
    if scheme.block:
        scales = replace(storage.parts["scales"], shape=swizzled_shape(*storage.block_grid[1:]))
        layer: Layer = SwizzledLayer.like(
            storage, parts={**storage.parts, "scales": scales}, format_name=family_of(scheme)
        )
    else:
        layer = Layer.like(storage, format_name=storage.data.dtype)
    layer = replace(layer, has_wide_products=has_wide_products)
    return replace(layer, extras=(Entry(module_of(name) + DECLARATION_SUFFIX, "uint8", (len(layer.declaration),)),))
