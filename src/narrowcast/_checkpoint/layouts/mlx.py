"""The layout of Apple's MLX: codes in 32-bit words, `scales`, and in its affine mode `biases`, which are offsets."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.base import FLOAT_SCALES, UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.mlx_experts import place_in_stack, separate_names
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.layouts.reading import check_entry, companion, linear_tensors, unpacked_shape
from narrowcast._checkpoint.layouts.writing import check_whole_groups, linear_pieces, new_storage
from narrowcast._checkpoint.models.architectures import Architecture
from narrowcast._checkpoint.models.model import Model, Role, module_of
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.shared_schemes import affine_scheme, scheme_with
from narrowcast._checkpoint.tensors.stack_member import StackMember, member_of
from narrowcast._checkpoint.tensors.storage import Storage, scaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.words import word_count
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import E2M1, E4M3, FLOAT32, Format
from narrowcast._spec.schemes import SCHEMES, Scheme

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_AFFINE_GROUPS = (32, 64, 128)
_AFFINE = {affine_scheme(bits, size, FLOAT32) for bits in _AFFINE_BITS for size in _AFFINE_GROUPS}
_FLOAT_MODES = {"mxfp4": SCHEMES["mxfp4"], "mxfp8": SCHEMES["mxfp8"], "nvfp4": Scheme(E2M1, (1, 16), E4M3)}


@dataclass(frozen=True)
class _Nvfp4(Storage):
    """MLX's NVFP4 has no tensor scale, which is to say 1. Only experts may store their largest magnitudes for one."""

    def read_tensor_scale(self, matrix: int) -> np.float32:
        if "tensor_scale" not in self.parts:
            return np.float32(1)
        return super().read_tensor_scale(matrix) / np.float32(E2M1.max * E4M3.max)

    @property
    def has_foreign_parts(self) -> bool:
        return False


class Mlx(WritableLayout):
    name = quant_method = "mlx"
    # Ordinary models have parameters called `scales` too. Only a config shows this layout.
    part_suffixes = ()
    holds = "uint4_affine and its other widths in groups of 32, 64 or 128, and mxfp4, mxfp8 and nvfp4"
    written_parts = ("data", "scales", "offsets")
    mixes_schemes = holds_fitted = True

    def read(self, source: Source) -> Iterator[Tensor]:
        return linear_tensors(source, _storages(source))

    def may_be_default(self, scheme: Scheme) -> bool:
        return scheme in _AFFINE

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme | None:
        if scheme in _AFFINE:
            # MLX computes in the format of the scales.
            return scheme_with(scheme, scale=model_format)
        if scheme == SCHEMES["nvfp4"]:
            return _FLOAT_MODES["nvfp4"]
        return scheme if scheme in _FLOAT_MODES.values() else None

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        if model.is_tied(tensor):
            if model.role(tensor) == Role.HEAD:
                raise UnfitError("it is tied to the embedding, which MLX uses in its place")
            names, shape, transposed = [tensor.name], tensor.shape, False
        else:
            names, shape, transposed = linear_pieces(tensor, model)
        if len(shape) == 3 and (transposed or ".switch_mlp." not in tensor.name):
            raise UnfitError("it is a stack of experts whose names in MLX are not known")
        if module_of(tensor.name).endswith(model.architecture.endings("requantized", "mlx")):
            raise UnfitError("MLX would cut it up and quantize it a second time")
        check_whole_groups(shape, scheme)
        if shape[-1] % 32:
            raise UnfitError(f"its width, {shape[-1]}, is no multiple of 32")
        pieces = tuple(_store_piece(tensor, name, shape, scheme, model) for name in names)
        return Tensor(tensor.name, tensor.shape, pieces, transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        pieces = [piece for tensor in outcome.scaled for piece in tensor.pieces]
        _check_whole_stacks(pieces)
        usual = _settings(pieces[0])
        by_module = {module_of(piece.data.name): _settings(piece) for piece in pieces}
        config = usual | {module: settings for module, settings in by_module.items() if settings != usual}
        # A lone file has no config.json to say which model its stacks belong to.
        if outcome.is_lone_file and outcome.model.types:
            config["model_type"] = outcome.model.name
        return config

    def description(self, outcome: Outcome) -> dict[str, Any]:
        # transformers stops at a description with no method. It would pass over one whose method it does not know.
        return self.config(outcome)

    def config_fields(self, description: dict[str, Any]) -> dict[str, Any]:
        return {"quantization": description, **super().config_fields(description)}

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        return {"format": "mlx"}


def _storages(source: Source) -> Iterator[Storage]:
    model_types = [*Model(source, {}).types, str(source.quantization.get("model_type"))]
    architecture, own_settings = Architecture(model_types, ()), _own_settings(source)
    for name, data in source.entries.items():
        if name.endswith(".weight") and data.dtype == "uint32":
            storage = _read(source, data, own_settings.get(module_of(name), source.quantization))
            names = separate_names(name, storage.shape[0], architecture) if len(storage.shape) == 3 else None
            yield from [member_of(storage, *pair) for pair in enumerate(names)] if names else [storage]
        elif name.endswith(".biases") and f"{name.removesuffix('.biases')}.scales" in source.entries:
            weight = companion(source, data, f"{name.removesuffix('.biases')}.weight")
            check_entry(weight, ["uint32"], weight.shape)


def _own_settings(source: Source) -> dict[str, dict[str, Any]]:
    """For each module that has any. MLX names it as its own model does, which may add a prefix or drop one."""
    modules = {name.removesuffix(".scales") for name in source.entries if name.endswith(".scales")}
    declared = {key: value for key, value in source.quantization.items() if isinstance(value, dict)}
    settings: dict[str, dict[str, Any]] = {}
    for key in (key for key in declared if key not in modules):
        matches = (module for module in modules if module.endswith(f".{key}") or key.endswith(f".{module}"))
        settings |= dict.fromkeys(matches, declared[key])
    return settings | declared


def _read(source: Source, data: Entry, settings: dict[str, Any]) -> Storage:
    module = module_of(data.name)
    scales = companion(source, data, f"{module}.scales")
    scheme = _declared_scheme(source, module, settings, scales)
    assert scheme.block
    shape = unpacked_shape(data, scheme.element.bits)
    if len(shape) < 2 or scales.shape != (*shape[:-1], shape[-1] / scheme.block[1]):
        raise scales.fault(
            f"has shape {list(scales.shape)}, which does not fit MLX's words of shape {list(data.shape)} "
            f"with {scheme.element.bits} bits and groups of {scheme.block[1]}, as the config has them"
        )
    parts = {"data": data, "scales": scales}
    if scheme.scale in FLOAT_SCALES:
        parts["offsets"] = check_entry(companion(source, data, f"{module}.biases"), [scales.dtype], scales.shape)
    elif biases := source.entries.get(f"{module}.biases"):
        raise biases.fault("has no place beside MLX's floating-point codes")
    if scheme.scale != E4M3:
        return scaled_storage(data.name, shape, scheme, parts)
    if maxima := source.entries.get(f"{module}.global_scale"):
        parts["tensor_scale"] = check_entry(maxima, [format.name for format in FLOAT_SCALES], shape[:-2])
    return _Nvfp4(data.name, shape, E2M1, SCHEMES["nvfp4"], parts)


def _declared_scheme(source: Source, module: str, settings: dict[str, Any], scales: Entry) -> Scheme:
    """The shapes alone cannot tell it: 4 bits in groups of 64 look like 8 bits in groups of 32."""
    given = {key: value for key, value in settings.items() if value is not None}
    mode = str(given.get("mode", "affine"))
    bits, size = given.get("bits", 4), given.get("group_size", 64)
    if mode in _FLOAT_MODES:
        check_entry(scales, ["uint8"], scales.shape)
        return _FLOAT_MODES[mode]
    if mode != "affine" or bits not in _AFFINE_BITS or size not in (16, *_AFFINE_GROUPS):
        described = shortened(f"mode {mode}, with {bits!r} bits and groups of {size!r}")
        raise source.fault(f"has {module} in MLX's {described}, which cannot be read")
    check_entry(scales, [format.name for format in FLOAT_SCALES], scales.shape)
    assert scales.float_format
    return affine_scheme(int(bits), int(size), scales.float_format)


def _store_piece(tensor: Tensor, name: str, shape: tuple[int, ...], scheme: Scheme, model: Model) -> Storage:
    place = place_in_stack(name, model.architecture)
    if not place:
        return _store(name, shape, scheme)
    stack_name, index = place
    return member_of(_store(stack_name, (model.expert_count(tensor), *shape), scheme), index, name)


@functools.lru_cache(16)
def _store(name: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    module = module_of(name)
    data = Entry(name, "uint32", (*shape[:-1], word_count(shape[-1], scheme.element.bits)))
    storage = new_storage(name, shape, scheme, data, {"scales": f"{module}.scales", "offsets": f"{module}.biases"})
    if scheme.scale != E4M3:
        return storage
    return replace(storage, parts={"data": data, "scales": replace(storage.parts["scales"], dtype="uint8")})


def _settings(piece: Storage) -> dict[str, Any]:
    scheme = piece.scheme
    assert scheme and scheme.block
    mode = next((name for name, known in _FLOAT_MODES.items() if known == scheme), "affine")
    return {"group_size": scheme.block[1], "bits": scheme.element.bits, "mode": mode}


def _check_whole_stacks(pieces: list[Storage]) -> None:
    stacks = defaultdict(list)
    for piece in pieces:
        if isinstance(piece, StackMember):
            stacks[piece.stack.name].append(piece)
    for name, members in stacks.items():
        stack = members[0].stack
        if len(members) != stack.grid.matrices or any(member.stack != stack for member in members):
            raise CheckpointError(
                f"MLX stacks the experts in {module_of(name)}, so all need one shape and one scheme: "
                "add --for mlx, which makes them move together"
            )
