"""A checkpoint's tensors, as transformers' loader takes them: each is read when it is indexed, and none is decoded."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from narrowcast._api.elements import encode
from narrowcast._api.quantized import Quantized, unchecked_quantized
from narrowcast._arrays.torch import from_numpy
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.models.model import Model, Role
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor as StoredTensor
from narrowcast._checkpoint.tensors.windows import Window, areas
from narrowcast._modules.loaded_tensor import LoadedTensor
from narrowcast._modules.matrices import Matrix, Tensor
from narrowcast._modules.packed_tensor import PackedTensor
from narrowcast._modules.packing import rewritten_finder
from narrowcast._spec.formats import FLOAT32, has_infinity, is_narrow
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme


@dataclass(frozen=True)
class Unread:
    """Acts as a slice of the safetensors library does: `[...]` reads the tensor."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def unread_weights(model: Model, dtype: Any) -> dict[str, Unread]:
    """By their names in the checkpoint. Packed tensors stand for ones of `dtype`."""
    weights, is_rewritten = {}, rewritten_finder(model.architecture)
    for name, tensor in model.tensors.items():
        may_be_packed = len(tensor.shape) in (2, 3) and tensor.size > 0 and not is_rewritten(name)
        if tensor.pieces[0].is_only_decoded:
            warnings.warn("some weights have groups that cannot be held packed, so they are held wide", stacklevel=1)
            may_be_packed = False
        if may_be_packed and tensor.scheme:
            weights[name] = Unread(functools.partial(_read_scaled, tensor, dtype))
        elif may_be_packed and _is_cast_weight(tensor, model):
            weights[name] = Unread(functools.partial(_read_cast, tensor, bool(model.is_transposed(tensor)), dtype))
        else:
            weights[name] = Unread(functools.partial(_read_wide, tensor))
    if model.architecture.has("expert_modules", "transformers"):
        _stack_separate_experts(weights)
    return weights


def _read_scaled(tensor: StoredTensor, dtype: Any) -> PackedTensor:
    return LoadedTensor(list(_matrices(tensor)), tensor.shape, tensor.transposed, dtype, "cpu")


def _matrices(tensor: StoredTensor) -> Iterator[Matrix]:
    """One storage may hold many matrices, or only some rows of one."""
    pieces: list[Quantized] = []
    for storage in tensor.pieces:
        for window in areas(storage.grid):
            pieces.append(read_piece(storage, window))
            if sum(piece.shape[0] for piece in pieces) == tensor.grid.rows:
                yield tuple(pieces)
                pieces = []


def read_piece(storage: Storage, window: Window) -> Quantized:
    assert storage.scheme
    scheme, arrays = storage.scheme, storage.read_parts(window)
    if scheme.two_level and storage.divides:
        arrays["tensor_scale"] = np.asarray(np.float32(1) / arrays["tensor_scale"])
    tensors = {
        part.name: from_numpy(
            np.require(arrays[part.name], requirements="C").reshape(part.shape(scheme, window.shape)), None
        )
        for part in parts_of(scheme)
    }
    return unchecked_quantized(scheme, window.shape, tensors)


def _is_cast_weight(tensor: StoredTensor, model: Model) -> bool:
    """Whether it is a layer's weight in a narrow format with no scales, as `--to e4m3` writes it."""
    format = tensor.format
    if format is None or not is_narrow(format) or format.min >= 0 or tensor.scheme:
        return False
    return model.role(tensor) != Role.OTHER


def _read_cast(tensor: StoredTensor, transposed: bool, dtype: Any) -> PackedTensor:
    """A plain cast is a scheme whose one scale is 1. Its values are exact in float32, so they encode as they were."""
    assert tensor.format
    scheme, matrices = Scheme(tensor.format, None, FLOAT32), []
    overflow = "nonfinite" if has_infinity(tensor.format) else "saturate"
    for area in areas(tensor.grid):
        values = from_numpy(tensor.values(area, tensor.transposed), None)
        values = values.T if transposed != tensor.transposed else values
        codes = encode(values, tensor.format, packing="lsb", overflow=overflow)
        arrays = {"data": codes, "scales": torch.ones((), dtype=torch.float32, device="cpu")}
        matrices.append((unchecked_quantized(scheme, tuple(values.shape), arrays),))
    return LoadedTensor(matrices, tensor.shape, transposed, dtype, "cpu")


def _read_wide(tensor: StoredTensor) -> Tensor:
    storage = tensor.pieces[0]
    if not tensor.size:
        return torch.empty(tensor.shape, device="cpu")
    is_encoded = tensor.format is not None and is_narrow(tensor.format)
    if storage.shape == tensor.shape and not (tensor.transposed or is_encoded or storage.is_rearranged):
        values = read_whole(storage.data).view(storage.data.tagged_dtype)
        return from_numpy(values, None).reshape(tensor.shape)
    matrices = torch.stack([from_numpy(tensor.values(area, tensor.transposed), None) for area in areas(tensor.grid)])
    return (matrices.mT if tensor.transposed else matrices).reshape(tensor.shape).contiguous()


def _stack_separate_experts(weights: dict[str, Unread]) -> None:
    """Other tools store Llama 4's experts as linear modules, which transformers does not stack by itself."""
    ending = ".0.down_proj.weight"
    for module in [name.removesuffix(ending) for name in weights if name.endswith(f".experts{ending}")]:
        for stack, projections in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            experts: list[list[Unread]] = []
            while all(f"{module}.{len(experts)}.{name}.weight" in weights for name in projections):
                experts.append([weights.pop(f"{module}.{len(experts)}.{name}.weight") for name in projections])
            if experts:
                weights[f"{module}.{stack}"] = Unread(functools.partial(_read_stack, experts))


def _read_stack(experts: list[list[Unread]]) -> Tensor:
    return torch.stack([torch.cat([weight.read() for weight in expert]) for expert in experts]).mT.contiguous()
