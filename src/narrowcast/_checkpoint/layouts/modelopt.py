"""NVIDIA ModelOpt's NVFP4 and FP8 layouts, for reading. Its tensor scale multiplies."""

from collections.abc import Iterator, Sequence

from narrowcast._checkpoint.layouts.activations import (
    STATIC_FP8,
    STATIC_NVFP4,
    WEIGHT_ONLY,
    Activations,
    Attention,
    dynamic_activations,
)
from narrowcast._checkpoint.layouts.base import (
    Layout,
    companion,
    declared_block,
    read_storage,
    stored_kv_cache,
    unpacked_shape,
    with_tensor_scale,
)
from narrowcast._checkpoint.models.model import module_of
from narrowcast._checkpoint.sources.markers import COMFYUI_KEY, QUANTIZATION_KEYS
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import E2M1, E4M3
from narrowcast._spec.parts import swizzled_shape

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", None)


class ModelOpt(Layout):
    name = quant_method = "modelopt"
    part_suffixes = ("weight_scale_2",)

    def read(self, source: Source) -> Iterator[Tensor]:
        _check_algorithms(source)
        for name, data in source.entries.items():
            if not name.endswith(".weight") or data.dtype not in ("uint8", E4M3.name):
                continue
            scales = companion(source, data, f"{name}_scale")
            if data.dtype == "uint8":
                block = declared_block([1, source.quantization.get("group_size") or 16], source)
                storage = read_storage(name, unpacked_shape(data, 4), data, E2M1, scales, [block])
                _check_scale_order(source, storage)
                yield whole(with_tensor_scale(storage, companion(source, data, f"{name}_scale_2"), divides=False))
            else:
                yield whole(read_storage(name, data.shape, data, E4M3, scales, [None, (1, -1)]))

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        return [_activations_of(source, tensor) for tensor in tensors]

    def attention(self, source: Source) -> Attention:
        is_fp8 = source.quantization.get("kv_cache_quant_algo") in (None, "FP8")
        return stored_kv_cache(source) if is_fp8 else Attention()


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
    if is_single_file_export and swizzled_shape(*storage.block_grid[1:]) == storage.block_grid[1:]:
        raise storage.data.fault(
            "is NVFP4 from ModelOpt's single-file export, which does not record whether its scales are swizzled: "
            "convert the unquantized model, or an export made without the single-file options"
        )


def _check_algorithms(source: Source) -> None:
    nested, layers = (source.quantization.get(key) for key in ("quantization", "quantized_layers"))
    for section in (source.quantization, nested, *(layers.values() if isinstance(layers, dict) else ())):
        if isinstance(section, dict) and section.get("quant_algo") not in _ALGORITHMS:
            raise source.fault(f"is quantized with ModelOpt's {section['quant_algo']}, which cannot be read")
