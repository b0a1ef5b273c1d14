"""Results, and `out`, as an operator has them: lists of tensors. `torch.compile` reads this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from narrowcast._api.quantize_plans import oriented
from narrowcast._api.quantized import Quantized, arrays_of, unchecked_quantized
from narrowcast._api.quantized_results import check_quantized_fit
from narrowcast._api.results import check_fit
from narrowcast._arrays.library import Shape
from narrowcast._arrays.torch import OUT_WITH_GRADIENT, check_storage_size
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme
from narrowcast._torch.watching import PLAIN, is_transformed, is_transformed_or_forward


class QuantizedType(NamedTuple):
    """What a Quantized has besides its arrays."""

    scheme: Scheme
    shape: Shape
    swizzled: bool

    def holding(self, tensors: Sequence[Any]) -> Quantized:
        arrays = {part.name: tensors[place] for place, part in enumerate(parts_of(self.scheme))}
        return unchecked_quantized(self.scheme, self.shape, arrays, self.swizzled)


def quantized_type(scheme: Scheme, input_shape: Sequence[int], axis: int, swizzled: bool) -> QuantizedType:
    return QuantizedType(scheme, oriented(tuple(input_shape), axis).shape, swizzled)


def tensors_of(result: Any) -> list[Any]:
    return list(arrays_of(result).values()) if isinstance(result, Quantized) else [result]


def checked_out(out: Any, type: QuantizedType | None, device: Any) -> list[Any]:
    """The tensors of `out`, after the checks that an operator's shape function cannot make."""
    if type is not None:
        check_quantized_fit(out, type.scheme, type.shape, type.swizzled)
    tensors = [out] if type is None else tensors_of(out)
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"out must be a torch array, not {tensor.__class__.__name__}")
        if tensor.device != device or not tensor.is_contiguous():
            raise ValueError("out must be contiguous, and on the input's device")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(OUT_WITH_GRADIENT)
    return tensors


def can_fill_in_place(tensors: list[Any]) -> bool:
    """Transforms, TorchScript and tensor subclasses know what to do with `copy_`, but not with an operator of ours."""
    if is_transformed_or_forward() or torch.jit.is_tracing():
        return False
    return torch.compiler.is_compiling() or all(type(tensor) in PLAIN for tensor in tensors)


def copy_into(results: list[Any], outs: list[Any]) -> None:
    for result, out in zip(results, outs, strict=True):
        check_fit(out, tuple(result.shape), result.dtype)
        if not torch.compiler.is_dynamo_compiling() and type(out) in PLAIN and not is_transformed():
            check_storage_size(out, out.untyped_storage())
    for result, out in zip(results, outs, strict=True):
        out.copy_(result)
