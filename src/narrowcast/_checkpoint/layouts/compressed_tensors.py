"""The layout of the compressed-tensors library, which vLLM and transformers load."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY, Activations, Arguments, Attention
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES, WritableLayout
from narrowcast._checkpoint.layouts.compressed_tensors_config import MICROSCALED, format_of, quantization_config
from narrowcast._checkpoint.layouts.compressed_tensors_storage import in_words, with_zero_point_entry
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import (
    companion,
    declared_block,
    read_storage,
    unpacked_shape,
    with_tensor_scale,
)
from narrowcast._checkpoint.layouts.writing import (
    check_whole_groups,
    is_plain_integer_scheme,
    linear_pieces,
    new_storage,
    with_block_parts_reshaped,
)
from narrowcast._checkpoint.models.model import Model, module_of
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import BlockShape, scheme_with
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.words import word_count
from narrowcast._spec.formats import E2M1, E2M3, E4M3, E8M0, INT8, Format, IntFormat
from narrowcast._spec.parts import packed_shape
from narrowcast._spec.schemes import Scheme

_READABLE_FORMATS = (
    *MICROSCALED.values(),
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense", None),
)

_PART_ENDINGS = {"scales": "weight_scale", "tensor_scale": "weight_global_scale", "zero_points": "weight_zero_point"}
"""What follows the module's name, for each part that is written beside the data."""


class _Group(NamedTuple):
    """One of the config's groups."""

    targets: list[re.Pattern[str]]
    bits: int
    is_float: bool
    symmetric: bool
    block: BlockShape
    activations: Activations

    def names(self, module: str) -> bool:
        return any(target.match(module) for target in self.targets)

    def holds(self, element: Format) -> bool:
        return self.bits == element.bits and self.is_float != isinstance(element, IntFormat)


class CompressedTensors(WritableLayout):
    name = quant_method = "compressed-tensors"
    part_suffixes = (".weight_packed", "weight_scale", ".weight_global_scale", ".weight_zero_point", ".weight_shape")
    holds = "nvfp4, mxfp4, mxfp6_e2m3, mxfp8, uint4_group, and E4M3 or integers with float scales"
    written_parts = ("data", *_PART_ENDINGS)
    mixes_schemes = cuts_experts = holds_fitted = True

    def read(self, source: Source) -> Iterator[Tensor]:
        groups = _groups(source)
        for name, entry in source.entries.items():
            module, _, last = name.rpartition(".")
            if last == "weight_packed" or (last == "weight" and f"{name}_scale" in source.entries):
                storage = _read(source, module, entry, _likeliest_first(groups, module))
                is_stack = len(storage.shape) == 3 and module.endswith("_proj")
                yield Tensor(module if is_stack else storage.name, storage.shape, (storage,))

    def activations(self, source: Source, tensors: Sequence[Tensor]) -> list[Activations]:
        groups = _groups(source)
        return [_activations_of(tensor.pieces[0], groups) for tensor in tensors]

    def attention(self, source: Source) -> Attention:
        kv_cache = source.quantization.get("kv_cache_scheme")
        groups = tuple(group for group in _listed_groups(source) if not group.get("weights"))
        return Attention(kv_cache if isinstance(kv_cache, dict) else None, groups)

    def can_hold_attention(self, attention: Attention) -> bool:
        return True

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        if scheme in MICROSCALED:
            return scheme
        element, (rows, columns) = scheme.element, scheme.block or (1, -1)
        is_fp8 = element == E4M3 and (rows == 1 or min(rows, columns) > 0)
        is_integer = is_plain_integer_scheme(scheme) and rows == 1
        if scheme.scale not in FLOAT_SCALES or not (is_fp8 or is_integer):
            return None
        # Loaders round scales to the model's dtype, so the codes must be chosen for scales so rounded.
        return scheme_with(scheme, scale=model_format)

    def declared(self, scheme: Scheme, wanted: Activations) -> Activations:
        return wanted

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        names, shape, transposed = linear_pieces(tensor, model)
        check_whole_groups(shape, scheme)
        has_words = format_of(scheme, activations) == "pack-quantized"
        pieces = tuple(_store(module_of(name), shape, scheme, has_words) for name in names)
        return Tensor(tensor.name, tensor.shape, pieces, transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        return quantization_config(outcome)

    def input_scale(self, module: str, scheme: Scheme) -> tuple[str, bool]:
        if scheme.two_level:
            return f"{module}.input_global_scale", True
        return super().input_scale(module, scheme)


def _likeliest_first(groups: list[_Group], module: str) -> list[_Group]:
    """The groups that name the module, then those for all linear layers, then the rest."""
    if len(groups) == 1:
        return groups
    return sorted(groups, key=lambda group: (not group.names(module), not group.names("Linear")))


def _activations_of(storage: Storage, groups: list[_Group]) -> Activations:
    assert storage.scheme
    element = storage.scheme.element
    for group in _likeliest_first(groups, module_of(storage.name)):
        if group.holds(element) and group.block == storage.scheme.block:
            return group.activations
    return WEIGHT_ONLY


def _listed_groups(source: Source) -> list[dict[str, Any]]:
    return [group for group in (source.quantization.get("config_groups") or {}).values() if isinstance(group, dict)]


def _groups(source: Source) -> list[_Group]:
    try:
        return _parse_groups(source)
    except (AttributeError, TypeError, KeyError, re.error) as error:
        raise source.fault(f"has a compressed-tensors config that cannot be understood: {error!r}") from None


def _parse_groups(source: Source) -> list[_Group]:
    config = source.quantization
    if (config.get("transform_config") or {}).get("config_groups"):
        raise source.fault("has rotations (a transform_config), which cannot be read")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise source.fault(f"has weights in the sparse format {sparsity}, which cannot be read")
    listed = _listed_groups(source)
    for format in (config.get("format"), *(group.get("format") for group in listed)):
        if format not in _READABLE_FORMATS:
            raise source.fault(f"has weights in the compressed-tensors format {format}, which cannot be read")
    groups = []
    for group in listed:
        if weights := group.get("weights"):
            if weights.get("actorder") in (True, "group", "dynamic"):
                raise source.fault("has reordered groups (actorder), which cannot be read")
            if (kind := weights.get("type", "int")) not in ("int", "float"):
                raise source.fault(f"has {kind} weights, which cannot be read")
            bits, symmetric = weights.get("num_bits", 8), weights.get("symmetric", True)
            targets = [
                text.removeprefix("re:") if text.startswith("re:") else f"{re.escape(text)}$"
                for text in group["targets"]
            ]
            patterns = [re.compile(target) for target in targets]
            inputs, outputs = _arguments(group, "input_activations"), _arguments(group, "output_activations")
            block = _block(weights, source)
            groups.append(_Group(patterns, bits, kind == "float", symmetric, block, Activations(inputs, outputs)))
    return groups


def _arguments(group: dict[str, Any], key: str) -> Arguments | None:
    """Raises TypeError unless the setting is a JSON object, or is empty."""
    value = group.get(key)
    return {**value} if value else None


def _block(weights: dict[str, Any], source: Source) -> BlockShape:
    size, structure = weights.get("group_size"), weights.get("block_structure")
    if structure:
        sides = re.fullmatch(r"(\d+)x(\d+)", str(structure))
        return declared_block([int(side) for side in sides.groups()] if sides else structure, source)
    if weights.get("strategy") == "channel" or size == -1:
        return 1, -1
    return declared_block([1, size], source) if size else None


def _read(source: Source, module: str, data: Entry, groups: list[_Group]) -> Storage:
    scales = companion(source, data, f"{module}.weight_scale")
    element, shape, shape_entry = _elements(source, module, data, scales, groups)
    if groups and not (groups := [group for group in groups if group.holds(element)]):
        raise data.fault(f"seems to hold {element.name}, which no group in the quantization_config describes")
    blocks = [group.block for group in groups] or _undeclared_blocks(shape, scales)
    storage = read_storage(f"{module}.weight", shape, data, element, scales, blocks)
    assert storage.scheme
    is_symmetric = not groups or groups[blocks.index(storage.scheme.block)].symmetric
    if storage.scheme.scale == E4M3:
        storage = with_tensor_scale(storage, companion(source, data, f"{module}.weight_global_scale"), divides=True)
    zero_points = source.entries.get(f"{module}.weight_zero_point")
    if not is_symmetric:
        zero_points = companion(source, data, f"{module}.weight_zero_point")
    if zero_points:
        storage = with_zero_point_entry(storage, zero_points)
    return in_words(storage, shape_entry) if shape_entry else storage


def _elements(
    source: Source, module: str, data: Entry, scales: Entry, groups: list[_Group]
) -> tuple[Format, tuple[int, ...], Entry | None]:
    """The elements' format, the weight's shape, and the tensor that states that shape, if any."""
    if data.name.endswith(".weight"):
        if data.bits != 8 or data.dtype in ("uint8", "bool", E8M0.name):
            raise scales.fault(f"is a scale, but its weight is {data.dtype_label}, not 8-bit codes")
        return data.float_format or INT8, data.shape, None
    if data.dtype == "uint8":
        # A group of 32 takes 24 bytes in FP6, and 16 in FP4.
        is_fp6 = scales.dtype != E4M3.name and data.size == 24 * scales.size
        element = E2M3 if is_fp6 else E2M1
        return element, unpacked_shape(data, element.bits), None
    if data.dtype != "int32":
        raise data.fault(
            f"is {data.dtype_label}, and packed weights must be {data.label('uint8')} or {data.label('int32')}"
        )
    stored = companion(source, data, f"{module}.weight_shape")
    if stored.dtype not in ("int64", "int32") or stored.shape != (len(data.shape),):
        raise stored.fault(f"is {stored.dtype_label} {list(stored.shape)}, which is not the shape of a weight")
    shape = tuple(read_whole(stored).view(stored.tagged_dtype).tolist())
    widths = [bits for bits in range(2, 9) if shape and data.shape == (*shape[:-1], word_count(shape[-1], bits))]
    declared = [group.bits for group in groups if not group.is_float and group.bits in widths]
    if not declared and (groups or len(widths) != 1):
        raise data.fault(f"has shape {list(data.shape)}, which fits no one integer width for a weight of {list(shape)}")
    return IntFormat(declared[0] if declared else widths[0]), shape, stored


def _undeclared_blocks(shape: tuple[int, ...], scales: Entry) -> list[BlockShape]:
    """With no config: the blocks that the shapes leave no doubt about, and then the customary tile."""
    count = scales.shape[-1] if scales.shape else 0
    groups = [(1, shape[-1] // count)] if shape and 1 < count <= shape[-1] and shape[-1] % count == 0 else []
    is_rows = scales.shape[:-1] == shape[:-1]
    return [None, (1, -1), *(groups if is_rows else ()), (128, 128)]


def _store(module: str, shape: tuple[int, ...], scheme: Scheme, has_words: bool) -> Storage:
    element = scheme.element
    if has_words:
        data = Entry(f"{module}.weight_packed", "int32", (*shape[:-1], word_count(shape[-1], element.bits)))
    elif element.bits == 8:
        data = Entry(f"{module}.weight", element.name, shape)
    else:
        data = Entry(f"{module}.weight_packed", "uint8", packed_shape(scheme.element, shape))
    names = {part: f"{module}.{ending}" for part, ending in _PART_ENDINGS.items()}
    storage = new_storage(f"{module}.weight", shape, scheme, data, names, divides=True)
    if not scheme.block:
        storage = with_block_parts_reshaped(storage, (*shape[:-2], 1))
    if "zero_points" in storage.parts:
        _, rows, columns = storage.block_grid
        words = Entry(names["zero_points"], "int32", (*shape[:-2], word_count(rows, element.bits), columns))
        storage = replace(storage, parts={**storage.parts, "zero_points": words})
    return in_words(storage, Entry(f"{module}.weight_shape", "int64", (len(shape),))) if has_words else storage
