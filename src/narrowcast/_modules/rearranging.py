"""The transposes, joins and cuts that leave a PackedTensor packed.

Model code picks an expert from a stack with these. transformers' loader builds its stacks with them, and splits fused
matrices, so it needs to know nothing of codes and scales.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from narrowcast._modules.matrices import COMPUTE_DTYPES, Matrix, Tensor, copy_rows
from narrowcast._modules.packed_tensor import HANDLERS, PackedTensor, handles

# The handlers' parameters have torch's names, since callers may pass them by name.


@handles(torch.Tensor.detach, torch.Tensor.data.__get__)
def _alias(tensor: PackedTensor) -> PackedTensor:
    return tensor.like(tensor.matrices, tensor.shape)


def _conversion(method: Callable[..., Any]) -> Callable[..., Any]:
    """The handler of a method such as `to`. An empty tensor shows what its arguments mean."""

    def convert(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        if not isinstance(tensor, PackedTensor) or options.get("copy"):
            return NotImplemented
        wanted = method(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *arguments, **options)
        if wanted.dtype not in COMPUTE_DTYPES:
            return NotImplemented
        matrices = tensor.matrices
        if wanted.device != tensor.device:
            matrices = [tuple(piece.to(wanted.device) for piece in matrix) for matrix in matrices]
        return type(tensor)(matrices, tensor.shape, tensor.transposed, wanted.dtype, wanted.device)

    return convert


for _method in (torch.Tensor.to, torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
    HANDLERS[_method] = _conversion(_method)


@handles(torch.Tensor.mT.__get__)
def swap_last_axes(tensor: PackedTensor) -> PackedTensor:
    *stack, rows, columns = tensor.shape
    return type(tensor)(tensor.matrices, (*stack, columns, rows), not tensor.transposed, tensor.dtype, tensor.device)


@handles(torch.t, torch.Tensor.t, torch.Tensor.T.__get__)
def _transpose_matrix(input: PackedTensor) -> Any:
    return swap_last_axes(input) if input.ndim == 2 else NotImplemented


@handles(torch.transpose, torch.Tensor.transpose)
def _transpose(input: PackedTensor, dim0: int, dim1: int) -> Any:
    axes = {dim - input.ndim if dim >= 0 else dim for dim in (dim0, dim1)}
    return swap_last_axes(input) if axes == {-2, -1} else NotImplemented


@handles(torch.Tensor.__getitem__)
def _index(tensor: PackedTensor, index: Any) -> Any:
    """All of it, one expert, or a list of experts."""
    if index is Ellipsis:
        return _alias(tensor)
    if tensor.ndim != 3:
        return NotImplemented
    if isinstance(index, torch.Tensor) and index.ndim <= 1 and index.dtype in (torch.int32, torch.int64):
        index = index.tolist()
    if type(index) is int:
        return tensor.like([tensor.matrices[index]], tensor.shape[1:])
    if type(index) is list and index and all(type(expert) is int for expert in index):
        return tensor.like([tensor.matrices[expert] for expert in index], (len(index), *tensor.shape[1:]))
    return NotImplemented


def _axis_of_rows(tensor: PackedTensor) -> int:
    """The axis along which the pieces of a matrix follow each other."""
    return int(tensor.ndim) - (1 if tensor.transposed else 2)


def _with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _model_for_joining(tensors: Sequence[Tensor]) -> PackedTensor | None:
    """One of the packed tensors, if all can be joined to it. Some may be wide."""
    packed = [tensor for tensor in tensors if isinstance(tensor, PackedTensor)]
    kinds = {(tensor.ndim, tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) > 1 or len({tensor.transposed for tensor in packed}) != 1:
        return None
    return None if any(tensor.requires_grad for tensor in tensors) else packed[0]


def _matrices_of(tensor: Tensor, transposed: bool) -> Sequence[Matrix]:
    if isinstance(tensor, PackedTensor):
        return tensor.matrices
    matrices = [tensor] if tensor.ndim == 2 else tensor.unbind()
    return [((matrix.T if transposed else matrix).clone(memory_format=torch.contiguous_format),) for matrix in matrices]


@handles(torch.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Any:
    model = _model_for_joining(tensors)
    if options or dim != 0 or model is None or model.ndim != 2 or any(each.shape != model.shape for each in tensors):
        return NotImplemented
    matrices = [_matrices_of(tensor, model.transposed)[0] for tensor in tensors]
    return model.like(matrices, (len(tensors), *model.shape))


@handles(torch.cat)
def _concatenate(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Any:
    model = _model_for_joining(tensors)
    if options or model is None:
        return NotImplemented
    axis = _axis_of_rows(model)
    if dim not in (axis, axis - model.ndim) or len({_with_length(each.shape, axis, 0) for each in tensors}) > 1:
        return NotImplemented
    stacks = [_matrices_of(tensor, model.transposed) for tensor in tensors]
    matrices = [tuple(itertools.chain(*shares)) for shares in zip(*stacks, strict=True)]
    return model.like(matrices, _with_length(model.shape, axis, sum(each.shape[axis] for each in tensors)))


def _cutting(function: Callable[..., Any]) -> Callable[..., Any]:
    """The handler of `chunk` or `split`. A tensor with no values shows what its arguments mean."""

    def cut(tensor: PackedTensor, *arguments: Any, **options: Any) -> Any:
        axis = _axis_of_rows(tensor)
        shapes = [share.shape for share in function(torch.empty(tensor.shape, device="meta"), *arguments, **options)]
        if any(shape != _with_length(tensor.shape, axis, shape[axis]) or 0 in shape for shape in shapes):
            return NotImplemented
        ends = itertools.accumulate([shape[axis] for shape in shapes], initial=0)
        try:
            return tuple(
                tensor.like([copy_rows(matrix, start, stop) for matrix in tensor.matrices], shape)
                for shape, (start, stop) in zip(shapes, itertools.pairwise(ends), strict=True)
            )
        except ValueError:
            return NotImplemented

    return cut


for _function in (torch.chunk, torch.Tensor.chunk, torch.split, torch.Tensor.split):
    HANDLERS[_function] = _cutting(_function)
