"""NVIDIA ModelOpt's layout, which TensorRT-LLM, vLLM and SGLang load. Its tensor scale multiplies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.layouts.activations import (
    FP8_KV_CACHE,
    STATIC_FP8,
    STATIC_NVFP4,
    WEIGHT_ONLY,
    Activations,
    Attention,
    dynamic_activations,
    static_activations,
)
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES, WritableLayout
from narrowcast._checkpoint.layouts.modelopt_config import PRODUCER, quantization_config, side_document
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import (
    companion,
    declared_block,
    read_storage,
    stored_kv_cache,
    unpacked_shape,
    with_tensor_scale,
)
from narrowcast._checkpoint.layouts.writing import (
    check_whole_groups,
    linear_matrices,
    new_storage,
    with_block_parts_reshaped,
)
from narrowcast._checkpoint.models.model import Model, module_of
from narrowcast._checkpoint.sources.descriptions import objects_in
from narrowcast._checkpoint.sources.markers import COMFYUI_KEY, MODELOPT_FILE, QUANTIZATION_KEYS
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import BlockShape, scheme_with
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import E2M1, E4M3, E8M0, FLOAT32, Format
from narrowcast._spec.parts import packed_shape, swizzled_shape
from narrowcast._spec.schemes import SCHEMES, Scheme

_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "NONE"),
)


class ModelOpt(WritableLayout):
    name = quant_method = "modelopt"
    part_suffixes = ("weight_scale_2",)
    holds = "nvfp4, mxfp8, fp8_tensor and fp8_channel"
    written_parts = ("data", "scales", "tensor_scale")
    mixes_schemes = cuts_experts = True
    scalar_shape = ()

    def read(self, source: Source) -> Iterator[Tensor]:
        _check_algorithms(source)
        for name, data in source.entries.items():
            if name.endswith(".weight") and data.dtype in ("uint8", E4M3.name):
                yield whole(_read(source, data))

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        return [_activations_of(source, tensor) for tensor in tensors]

    def attention(self, source: Source) -> Attention:
        is_fp8 = source.quantization.get("kv_cache_quant_algo") in (None, "FP8")
        return stored_kv_cache(source) if is_fp8 else Attention()

    def may_be_default(self, scheme: Scheme) -> bool:
        return False

    def can_hold_attention(self, attention: Attention) -> bool:
        wanted, held = attention.kv_cache or {}, FP8_KV_CACHE.kv_cache or {}
        return not attention.groups and all(wanted.get(key) == held[key] for key in ("num_bits", "type", "strategy"))

    def attention_scale(self, attention: str, ending: str) -> str:
        letter = ending.partition("_")[0]
        return f"{attention}.{letter}_proj.{ending}" if letter in ("k", "v") else f"{attention}.{ending}"

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        if scheme.element == E4M3 and scheme.block in (None, (1, -1)) and scheme.scale in FLOAT_SCALES:
            return scheme_with(scheme, scale=FLOAT32)
        return scheme if scheme in (SCHEMES["nvfp4"], SCHEMES["mxfp8"]) else None

    def declared(self, scheme: Scheme, wanted: Activations) -> Activations:
        """Each algorithm fixes its activations. Those that need a stored scale have none without it."""
        if static_activations(scheme):
            return static_activations(scheme, wanted) or WEIGHT_ONLY
        return dynamic_activations(scheme) or WEIGHT_ONLY

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        names, shape, transposed = linear_matrices(tensor, model)
        check_whole_groups(shape, scheme)
        pieces = tuple(store_as_modelopt(name, shape, scheme) for name in names)
        return Tensor(tensor.name, tensor.shape, pieces, transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        return quantization_config(outcome)

    def side_documents(self, description: dict[str, Any]) -> dict[str, Any]:
        return {MODELOPT_FILE: side_document(description)}


def store_as_modelopt(name: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    """A matrix under ModelOpt's names, with a scalar for a single scale and a vector for those of rows."""
    is_packed = scheme.element.bits < 8
    data = Entry(name, "uint8" if is_packed else scheme.element.name, packed_shape(scheme.element, shape))
    storage = new_storage(name, shape, scheme, data, {"scales": f"{name}_scale", "tensor_scale": f"{name}_scale_2"})
    if scheme.two_level:
        tensor_scale = replace(storage.parts["tensor_scale"], shape=())
        return replace(storage, parts={**storage.parts, "tensor_scale": tensor_scale})
    if scheme.scale == E8M0:
        return storage
    return with_block_parts_reshaped(storage, shape[:1] if scheme.block else ())


def _read(source: Source, data: Entry) -> Storage:
    scales = companion(source, data, f"{data.name}_scale")
    if data.dtype == E4M3.name:
        blocks: list[BlockShape] = [(1, 32)] if scales.bits == 8 else [None, (1, -1)]
        # Only FP8_PB_WO's scales have four axes.
        storage = read_storage(
            data.name, data.shape, data, E4M3, scales, [(128, 128)] if len(scales.shape) == 4 else blocks
        )
    else:
        block = declared_block([1, source.quantization.get("group_size") or 16], source)
        storage = read_storage(data.name, unpacked_shape(data, 4), data, E2M1, scales, [block])
    if scales.bits == 8:
        _check_scale_order(source, storage)
    if data.dtype == E4M3.name:
        return storage
    return with_tensor_scale(storage, companion(source, data, f"{data.name}_scale_2"), divides=False)


def _activations_of(source: Source, tensor: Tensor) -> Activations:
    """By the tensors, since one checkpoint may mix algorithms, and its config has had several forms."""
    assert tensor.scheme
    is_nvfp4 = tensor.format == E2M1
    if f"{module_of(tensor.name)}.input_scale" in source.entries:
        if source.quantization.get("quant_algo") == "W4A16_NVFP4":
            return WEIGHT_ONLY
        return STATIC_NVFP4 if is_nvfp4 else STATIC_FP8
    is_by_token = not is_nvfp4 and tensor.scheme.block is not None
    if not is_by_token:
        return WEIGHT_ONLY
    return dynamic_activations(tensor.scheme) or WEIGHT_ONLY


def _check_scale_order(source: Source, storage: Storage) -> None:
    """ModelOpt's export for single-file runtimes may swizzle the scales, and records nowhere whether it did.

    That export is the one that puts its config in the header. Swizzled scales always fill whole tiles.
    """
    keys = (COMFYUI_KEY, QUANTIZATION_KEYS[0])
    is_single_file_export = any(key in header.metadata for header in source.shards.values() for key in keys)
    is_ours = source.quantization.get("producer") == PRODUCER
    if is_single_file_export and not is_ours and swizzled_shape(*storage.block_grid[1:]) == storage.block_grid[1:]:
        raise storage.data.fault(
            "has blocks from ModelOpt's single-file export, which does not record whether its scales are swizzled: "
            "convert the unquantized model, or an export made without the single-file options"
        )


def _check_algorithms(source: Source) -> None:
    config = source.quantization
    for section in (config, config.get("quantization"), *objects_in(config.get("quantized_layers"))):
        if isinstance(section, dict) and str(section.get("quant_algo")).upper() not in _ALGORITHMS:
            raise source.fault(f"is quantized with ModelOpt's {section['quant_algo']}, which cannot be read")
