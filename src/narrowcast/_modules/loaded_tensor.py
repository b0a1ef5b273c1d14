"""A PackedTensor on its way through transformers' loader, which may also reorder its rows.

The loader parts interleaved gate and up rows, and rotary pairs, with `w.view(...).transpose(...).reshape(w.shape)`. We
do the same to the rows' numbers, and then gather the codes once.
"""

import warnings
from typing import Any

import torch

from narrowcast._modules.matrices import Tensor, can_gather_rows, gather_rows
from narrowcast._modules.packed_tensor import PackedTensor


class LoadedTensor(PackedTensor):
    def decoded_for(self, function: Any) -> Tensor:
        # The loader compares tied weights that are both in the checkpoint, and keeps no copy. All else stays wide.
        if function is not torch.ops.aten.equal.default:
            warnings.warn(
                "transformers rearranges some of this model's weights in a way that their codes cannot follow, "
                "so those are held wide",
                stacklevel=1,
            )
        return super().decoded_for(function)

    def reshape(self, *shape: Any) -> Tensor:
        *leading, columns = torch.empty(self.shape, device="meta").reshape(*shape).shape
        splits_rows = len(leading) >= self.ndim and columns == self.shape[-1]
        if splits_rows and not self.transposed and all(map(can_gather_rows, self.matrices)):
            return _Reordered(self, torch.arange(self.shape[:-1].numel(), device="cpu").reshape(leading))
        return super().reshape(*shape)

    view = reshape


class _Reordered(LoadedTensor):
    """The rows of `source`, counted through all its matrices, as `order` lays them out."""

    source: LoadedTensor
    order: Tensor

    # It has no matrices, so no handler applies.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: LoadedTensor, order: Tensor) -> "_Reordered":
        shape = (*order.shape, source.shape[-1])
        self: _Reordered = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=source.dtype, device=source.device)
        self.source, self.order = source, order
        return self

    def decoded_for(self, function: Any) -> Tensor:
        return self.source.decoded_for(function).flatten(end_dim=-2)[self.order]

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        if 0 <= dim0 < self.order.ndim and 0 <= dim1 < self.order.ndim:
            return _Reordered(self.source, self.order.transpose(dim0, dim1))
        return torch.transpose(self, dim0, dim1)

    def reshape(self, *shape: Any) -> Tensor:
        source, height = self.source, self.source.shape[-2]
        wanted = torch.empty(self.shape, device="meta").reshape(*shape).shape
        orders = self.order.reshape(-1, height)
        leaves_its_matrix = (orders // height != torch.arange(len(orders), device="cpu")[:, None]).any()
        if wanted != source.shape or leaves_its_matrix:
            return torch.reshape(self, wanted)
        matrices = [(gather_rows(matrix, rows % height),) for matrix, rows in zip(source.matrices, orders, strict=True)]
        return source.like(matrices, source.shape)

    view = reshape
