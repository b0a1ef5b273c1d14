"""The FP8 layout of DeepSeek and Qwen: tiles, with a `weight_scale_inv` that multiplies despite its name."""

from collections.abc import Iterator, Sequence
from typing import Any

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.layouts.activations import (
    STATIC_FP8,
    WEIGHT_ONLY,
    Activations,
    Attention,
    dynamic_activations,
)
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import declared_block, read_storage, stored_kv_cache, unpacked_shape
from narrowcast._checkpoint.layouts.writing import (
    check_not_embedding,
    linear_pieces,
    new_storage,
    with_block_parts_reshaped,
)
from narrowcast._checkpoint.models.model import Model, module_of
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import BlockShape, scheme_with
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor, whole
from narrowcast._spec.formats import E2M1, E4M3, E4M3FNUZ, E8M0, FLOAT32, Format
from narrowcast._spec.schemes import Scheme


class DeepSeek(WritableLayout):
    name = "deepseek"
    quant_method = "fp8"
    part_suffixes = ("_scale_inv",)
    holds = "fp8_block and fp8_tensor, their _fnuz forms, and fp8_block_ue8m0"
    cuts_experts = True

    def is_part(self, entry: Entry) -> bool:
        return super().is_part(entry) or (entry.name.endswith(".scale") and entry.dtype == E8M0.name)

    def recognises(self, source: Source) -> bool:
        return super().recognises(source) or any(
            entry.dtype == E4M3.name and f"{module_of(name)}.scale" in source.entries
            for name, entry in source.entries.items()
        )

    def read(self, source: Source) -> Iterator[Tensor]:
        # With no tile size in a config there is one scale for each matrix. With no config, tiles are the usual ones.
        blocks: list[BlockShape] = [None] if source.quantization else [(128, 128), None]
        if size := source.quantization.get("weight_block_size"):
            blocks.insert(0, declared_block(size, source))
        for name, data in source.entries.items():
            names = (f"{name}_scale_inv", f"{module_of(name)}.scale", f"{name}_scale")
            scales = next((source.entries[name] for name in names if name in source.entries), None)
            if scales and data.dtype in ("int8", E2M1.name):
                yield whole(read_storage(name, unpacked_shape(data, 4), data, E2M1, scales, [(1, 32)]))
            elif scales and data.bits == 8 and data.float_format not in (None, E8M0):
                assert data.float_format
                mxfp8 = [(1, 32)] if scales.bits == 8 and not size else []
                yield whole(read_storage(name, data.shape, data, data.float_format, scales, [*blocks, *mxfp8]))

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        return [_activations_of(tensor, source.quantization.get("activation_scheme")) for tensor in tensors]

    def attention(self, source: Source) -> Attention:
        return stored_kv_cache(source)

    def can_hold_attention(self, attention: Attention) -> bool:
        return True

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        has_tiles_or_one_scale = scheme.block is None or min(scheme.block) >= 2
        if scheme.element not in (E4M3, E4M3FNUZ) or scheme.scale == E4M3 or not has_tiles_or_one_scale:
            return None
        return scheme if scheme.scale == E8M0 else scheme_with(scheme, scale=FLOAT32)

    def declared(self, scheme: Scheme, wanted: Activations) -> Activations:
        inputs = wanted.inputs or {}
        is_static_fp8 = wanted.kind == "static" and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        if is_static_fp8 and not scheme.block:
            return STATIC_FP8
        return dynamic_activations(scheme) or WEIGHT_ONLY

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        names, shape, transposed = linear_pieces(tensor, model)
        check_not_embedding(tensor, model)
        if len(shape) == 3:
            # A stack keeps its name here, so loaders expect its own axis order.
            shape, transposed = tensor.shape, False
        return Tensor(tensor.name, tensor.shape, tuple(_store(name, shape, scheme) for name in names), transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        (group,) = outcome.groups
        scheme = group.scheme
        unscaled = [*outcome.unscaled_modules, *outcome.unscaled_stacks, *outcome.implied_modules]
        return {
            "fmt": "e4m3" if scheme.element == E4M3 else "e4m3fnuz",
            "activation_scheme": group.activations.kind,
            "weight_block_size": scheme.block and list(scheme.block),
            **({"scale_fmt": "ue8m0"} if scheme.scale == E8M0 else {}),
            **({"kv_cache_scheme": "static"} if outcome.attention.kv_cache else {}),
            "modules_to_not_convert": list(dict.fromkeys(unscaled)),
        }


def _activations_of(tensor: Tensor, declared: Any) -> Activations:
    assert tensor.scheme
    if tensor.scheme.element.bits != 8 or declared not in ("static", "dynamic"):
        return WEIGHT_ONLY
    return STATIC_FP8 if declared == "static" else dynamic_activations(tensor.scheme) or WEIGHT_ONLY


def _store(name: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    # Powers of two are stored as float32 too, as in DeepSeek's own checkpoints, which every loader takes.
    stored = scheme_with(scheme, scale=FLOAT32)
    data = Entry(name, scheme.element.name, shape)
    storage = new_storage(name, shape, stored, data, {"scales": f"{name}_scale_inv"})
    has_one_scale = not scheme.block and len(shape) == 2
    return with_block_parts_reshaped(storage, ()) if has_one_scale else storage
