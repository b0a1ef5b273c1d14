"""The products that a PackedTensor takes without decoding: those in which its blocks run along the summed axis."""

import itertools
from typing import Any

import torch
from torch.nn import functional

from narrowcast._modules.matrices import COMPUTE_DTYPES, Tensor, look_up, product
from narrowcast._modules.packed_tensor import PackedTensor, handles
from narrowcast._modules.rearranging import swap_last_axes

# The handlers' parameters have torch's names, since callers may pass them by name.


def _is_input(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not isinstance(x, PackedTensor) and x.dtype in COMPUTE_DTYPES


def _is_weight(weight: Any, *, axes: int, transposed: bool) -> bool:
    return isinstance(weight, PackedTensor) and weight.ndim == axes and weight.transposed == transposed


@handles(functional.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor = None) -> Any:
    suits = _is_input(input) and _is_weight(weight, axes=2, transposed=False)
    if suits and (bias is None or bias.shape == weight.shape[:1]):
        return product(input, weight.matrices[0], bias)
    return NotImplemented


@handles(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.bmm, torch.Tensor.bmm)
def _matmul(input: Tensor = None, other: Tensor = None, **options: Any) -> Any:
    if options:
        return NotImplemented
    if isinstance(input, PackedTensor) and _is_input(other) and other.ndim > 1:
        # W @ x is the transpose of x.T @ W.T.
        result = _matmul(other.mT, swap_last_axes(input))
        return result if result is NotImplemented else result.mT.contiguous()
    if not _is_input(input):
        return NotImplemented
    if _is_weight(other, axes=2, transposed=True):
        return product(input, other.matrices[0])
    if _is_weight(other, axes=3, transposed=True) and input.ndim == 3 and len(input) == len(other):
        return torch.stack([product(x, matrix) for x, matrix in zip(input, other.matrices, strict=True)])
    return NotImplemented


@handles(torch._grouped_mm)
def _grouped_matmul(
    input: Tensor, mat2: Tensor, offs: Tensor = None, bias: Tensor = None, out_dtype: Any = None
) -> Any:
    """The rows of `input` are sorted by expert, and `offs` has the end of each expert's rows."""
    is_plain = offs is not None and bias is None and out_dtype is None
    if not (is_plain and _is_input(input) and input.ndim == 2 and _is_weight(mat2, axes=3, transposed=True)):
        return NotImplemented
    result = input.new_zeros(len(input), mat2.shape[-1])
    for expert, (start, stop) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < stop:
            result[start:stop] = product(input[start:stop], mat2.matrices[expert])
    return result


@handles(functional.embedding)
def _embedding(input: Tensor, weight: Tensor, max_norm: float | None = None, **for_gradient: Any) -> Any:
    if max_norm is None and _is_weight(weight, axes=2, transposed=False):
        return look_up(weight.matrices[0], input, weight.dtype)
    return NotImplemented
