"""The layout of the compressed-tensors library, which vLLM and transformers load."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from narrowcast._checkpoint.header import FORMAT_DTYPES, Entry
from narrowcast._checkpoint.layouts.base import (
    WIDE_SCALES,
    Block,
    Outcome,
    WritableLayout,
    check_whole_groups,
    companion,
    declared_block,
    linear_pieces,
    new_storage,
    read_storage,
    some,
    stack_caveats,
    unpacked_shape,
    with_partial_blocks,
    with_tensor_scale,
)
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.source import Source
from narrowcast._checkpoint.storage import Storage, shared_scheme
from narrowcast._checkpoint.streams import read_whole
from narrowcast._checkpoint.tensors import Tensor
from narrowcast._formats import BFLOAT16, E2M1, E2M3, E4M3, E8M0, INT8, Format, IntFormat
from narrowcast._schemes import SCHEMES, Scheme, data_shape

_MICROSCALED = {
    SCHEMES["nvfp4"]: "nvfp4-pack-quantized",
    SCHEMES["mxfp4"]: "mxfp4-pack-quantized",
    SCHEMES["mxfp6_e2m3"]: "mxfp6-pack-quantized",
    SCHEMES["mxfp8"]: "mxfp8-quantized",
}
_READABLE_FORMATS = (
    *_MICROSCALED.values(),
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense", None),
)


class _Group(NamedTuple):
    """One of the config's groups."""

    targets: list[re.Pattern[str]]
    bits: int
    is_float: bool
    symmetric: bool
    block: Block

    def names(self, module: str) -> bool:
        return any(target.match(module) for target in self.targets)


class CompressedTensors(WritableLayout):
    name = quant_method = "compressed-tensors"
    part_suffixes = (".weight_packed", "weight_scale", ".weight_global_scale", ".weight_zero_point", ".weight_shape")
    holds = "nvfp4, mxfp4, mxfp6_e2m3, mxfp8, and E4M3 or integers with float scales"
    divides = True

    def read(self, source: Source) -> Iterator[Tensor]:
        try:
            groups = _groups(source)
        except (AttributeError, TypeError, KeyError, re.error) as error:
            raise source.fault(f"has a compressed-tensors config that cannot be understood: {error!r}") from None
        for name, entry in source.entries.items():
            module, _, last = name.rpartition(".")
            if last == "weight_packed" or (last == "weight" and f"{name}_scale" in source.entries):
                ordered = sorted(groups, key=lambda group: not group.names(module)) if len(groups) > 1 else groups
                storage = _read(source, module, entry, ordered)
                is_stack = len(storage.shape) == 3 and module.endswith("_proj")
                yield Tensor(module if is_stack else storage.name, storage.shape, (storage,))

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        if scheme in _MICROSCALED:
            return scheme
        element, (rows, columns) = scheme.element, scheme.block or (1, -1)
        is_fp8 = element == E4M3 and (rows == 1 or min(rows, columns) > 0)
        is_integer = element == IntFormat(element.bits) and rows == 1
        if scheme.scale not in WIDE_SCALES or not (is_fp8 or is_integer):
            return None
        # Loaders round scales to the model's dtype, so the codes must be chosen for scales so rounded.
        return shared_scheme(element, scheme.block, model_format)

    def arrange(self, tensor: Tensor, scheme: Scheme, model: Model) -> Tensor:
        names, shape, transposed = linear_pieces(tensor, model)
        check_whole_groups(shape, scheme)
        pieces = tuple(_store(module_of(name), shape, scheme) for name in names)
        return Tensor(tensor.name, tensor.shape, pieces, transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        scheme = outcome.scheme
        is_integer = isinstance(scheme.element, IntFormat)
        format = _MICROSCALED.get(scheme, "pack-quantized" if is_integer else "float-quantized")
        weights = {
            "num_bits": scheme.element.bits,
            "type": "int" if is_integer else "float",
            "symmetric": True,
            "dynamic": False,
            **_strategy(scheme),
        }
        if scheme in _MICROSCALED:
            weights["scale_dtype"] = "torch.uint8" if scheme.scale == E8M0 else "torch.float8_e4m3fn"
        embeddings = [module_of(t.name) for t in outcome.scaled if outcome.model.role(t) == Role.EMBEDDING]
        group = {"targets": ["Linear", *embeddings], "format": format, "weights": weights}
        return {
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {**group, "input_activations": None, "output_activations": None}},
            "ignore": _ignored(outcome),
            "kv_cache_scheme": None,
        }

    def loads_experts(self, model: Model) -> bool:
        return not model.loads_only_stacked_experts

    def needed_format(self, scheme: Scheme) -> Format | None:
        return BFLOAT16 if scheme in _MICROSCALED else None

    def caveats(self, outcome: Outcome) -> Iterator[str]:
        yield from stack_caveats(self, outcome)
        scheme, model = outcome.scheme, outcome.model
        is_packed, experts = scheme.element != E4M3, _experts(outcome.scaled)
        has_embeddings = any(model.role(tensor) == Role.EMBEDDING for tensor in outcome.scaled)
        if is_packed and (has_embeddings or model.touches_weights_on_load):
            yield "transformers 5.27 loads this only with quantization_config=CompressedTensorsConfig(dequantize=True)"
        if (is_packed or model.has_expert_modules) and self.loads_experts(model) and (wide := _experts(outcome.wide)):
            yield f"transformers 5.27 cannot load wide experts beside these weights: {some([t.name for t in wide])}"
        if experts and not model.has_expert_modules:
            if scheme.two_level:
                yield "transformers 5.27 loads NVFP4 experts without their global scale: wrong values, and no error"
            elif scheme == SCHEMES["mxfp8"] or with_partial_blocks(experts):
                yield "transformers 5.27 cannot load experts in MXFP8, or with partial tiles, from this layout"


def _experts(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t for t in tensors if ".experts." in t.name and len(t.shape) > 1 and not t.name.endswith("bias")]


def _groups(source: Source) -> list[_Group]:
    config = source.quantization
    if (config.get("transform_config") or {}).get("config_groups"):
        raise source.fault("has rotations (a transform_config), which cannot be read")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise source.fault(f"has weights in the sparse format {sparsity}, which cannot be read")
    listed = [group for group in (config.get("config_groups") or {}).values() if isinstance(group, dict)]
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
            targets = [text[3:] if text.startswith("re:") else f"{re.escape(text)}$" for text in group["targets"]]
            patterns = [re.compile(target) for target in targets]
            groups.append(_Group(patterns, bits, kind == "float", symmetric, _block(weights, source)))
    return groups


def _block(weights: dict[str, Any], source: Source) -> Block:
    size, structure = weights.get("group_size"), weights.get("block_structure")
    if structure:
        sides = re.fullmatch(r"(\d+)x(\d+)", str(structure))
        return declared_block([int(side) for side in sides.groups()] if sides else structure, source)
    if weights.get("strategy") == "channel" or size == -1:
        return 1, -1
    return declared_block([1, size], source) if size else None


def _read(source: Source, module: str, data: Entry, groups: list[_Group]) -> Storage:
    scales = companion(source, data, f"{module}.weight_scale")
    element, shape, stored_shape = _elements(source, module, data, scales, groups)
    is_float = not isinstance(element, IntFormat)
    if groups and not (
        groups := [group for group in groups if (group.bits, group.is_float) == (element.bits, is_float)]
    ):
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
        matrices, rows, columns = storage.scale_grid
        rows = -(-rows * element.bits // 32) if zero_points.dtype == "I32" else rows
        if zero_points.size != matrices * rows * columns or zero_points.dtype not in ("I32", "I8", "F8_E4M3"):
            raise zero_points.fault(f"is {zero_points.dtype} {list(zero_points.shape)}, which does not fit its scales")
    return replace(storage, biased=data.dtype == "I32", zero_points=zero_points, stored_shape=stored_shape)


def _elements(
    source: Source, module: str, data: Entry, scales: Entry, groups: list[_Group]
) -> tuple[Format, tuple[int, ...], Entry | None]:
    """The elements' format, the weight's shape, and the tensor that states that shape, if any."""
    if data.name.endswith(".weight"):
        if data.bits != 8 or data.dtype in ("U8", "BOOL", "F8_E8M0"):
            raise scales.fault(f"is a scale, but its weight is {data.dtype}, not 8-bit codes")
        return data.float_format or INT8, data.shape, None
    if data.dtype == "U8":
        # A group of 32 takes 24 bytes in FP6, and 16 in FP4.
        is_fp6 = scales.dtype != "F8_E4M3" and data.size == 24 * scales.size
        element = E2M3 if is_fp6 else E2M1
        return element, unpacked_shape(data, element.bits), None
    if data.dtype != "I32":
        raise data.fault(f"is {data.dtype}, and packed weights must be U8 or I32")
    stored = companion(source, data, f"{module}.weight_shape")
    if stored.dtype not in ("I64", "I32") or stored.shape != (len(data.shape),):
        raise stored.fault(f"is {stored.dtype} {list(stored.shape)}, which is not the shape of a weight")
    shape = tuple(read_whole(stored).view(stored.tagged_dtype).tolist())
    widths = [bits for bits in range(2, 9) if shape and data.shape == (*shape[:-1], -(-shape[-1] * bits // 32))]
    declared = [group.bits for group in groups if not group.is_float and group.bits in widths]
    if not declared and (groups or len(widths) != 1):
        raise data.fault(f"has shape {list(data.shape)}, which fits no one integer width for a weight of {list(shape)}")
    return IntFormat(declared[0] if declared else widths[0]), shape, stored


def _undeclared_blocks(shape: tuple[int, ...], scales: Entry) -> list[Block]:
    """With no config: the blocks that the shapes leave no doubt about, and then the customary tile."""
    count = scales.shape[-1] if scales.shape else 0
    groups = [(1, shape[-1] // count)] if shape and 1 < count <= shape[-1] and shape[-1] % count == 0 else []
    is_rows = scales.shape[:-1] == shape[:-1]
    return [None, (1, -1), *(groups if is_rows else ()), (128, 128)]


def _store(module: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    element, is_integer = scheme.element, isinstance(scheme.element, IntFormat)
    if is_integer:
        data = Entry(f"{module}.weight_packed", "I32", (*shape[:-1], -(-shape[-1] * element.bits // 32)))
    elif element.bits == 8:
        data = Entry(f"{module}.weight", FORMAT_DTYPES[element], shape)
    else:
        data = Entry(f"{module}.weight_packed", "U8", data_shape(scheme, shape))
    storage = new_storage(f"{module}.weight", shape, scheme, data, f"{module}.weight_scale")
    assert storage.scales
    one_each = (*shape[:-2], 1)
    return replace(
        storage,
        scales=storage.scales if scheme.block else replace(storage.scales, shape=one_each),
        tensor_scale=Entry(f"{module}.weight_global_scale", "F32", one_each) if scheme.two_level else None,
        divides=True,
        biased=is_integer,
        stored_shape=Entry(f"{module}.weight_shape", "I64", (len(shape),)) if is_integer else None,
    )


def _strategy(scheme: Scheme) -> dict[str, Any]:
    match scheme.block:
        case (1, -1):
            return {"strategy": "channel", "group_size": None}
        case (1, size):
            return {"strategy": "tensor_group" if scheme.two_level else "group", "group_size": size}
        case (rows, columns):
            return {"strategy": "block", "group_size": None, "block_structure": [rows, columns]}
    return {"strategy": "tensor", "group_size": None}


def _ignored(outcome: Outcome) -> list[str]:
    """The wide modules by name, and again by their shortest telling ending, since loaders add and drop prefixes."""
    taken = {
        ending for tensor in outcome.scaled for piece in tensor.pieces for ending in _endings(module_of(piece.name))
    }
    modules = outcome.wide_modules
    endings = [next((ending for ending in _endings(module) if ending not in taken), None) for module in modules]
    implied = outcome.implied_modules
    pattern = "|".join(re.escape(ending) for ending in dict.fromkeys(endings + implied) if ending)
    head = ["lm_head"] if "lm_head" in implied and "lm_head" not in modules else []
    return [*modules, *head, rf"re:(.*\.)?({pattern})$"]


def _endings(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit()]
