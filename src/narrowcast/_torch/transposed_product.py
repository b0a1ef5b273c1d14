"""`gradient @ dequantize(weight)`, which is the gradient of `linear`. It decodes a strip of the weight at a time."""

import math
from typing import Any

import torch

from narrowcast._api.blocks import dequantize
from narrowcast._api.quantized import Quantized
from narrowcast._api.strips import strips_of

# Each strip costs a pass over the float32 sums, which only a tall one makes up for on a GPU.
_STRIP_BYTES_ON_GPU = 2**26
_STRIP_BYTES_ON_CPU = 2**23


def transposed_product(gradient: Any, weight: Quantized) -> Any:
    """From (..., N) to (..., K), in the dtype of `gradient`. Sums are in float32."""
    *leading, outputs = gradient.shape
    columns = weight.shape[1]
    if gradient.is_meta or not (gradient.numel() and columns):
        return gradient.new_zeros((*leading, columns))

    matrix = gradient.reshape(math.prod(leading), outputs)
    dtype = _dtype_of_factors(gradient)
    strip_bytes = _STRIP_BYTES_ON_GPU if gradient.is_cuda else _STRIP_BYTES_ON_CPU
    height = max(1, strip_bytes // (columns * dtype.itemsize))
    decoded = torch.empty((min(height, outputs), columns), dtype=dtype, device=gradient.device)
    sums = None
    with torch.autocast(gradient.device.type, enabled=False):
        for start, strip in strips_of(weight, height):
            rows = strip.shape[0]
            values = dequantize(strip, dtype=dtype, out=decoded[:rows])
            sums = _add_product(sums, matrix.narrow(1, start, rows).to(dtype), values)
    assert sums is not None
    return sums.to(gradient.dtype).view(*leading, columns)


def _dtype_of_factors(gradient: Any) -> Any:
    """Never float16, whose range a weight may exceed. torch sums bfloat16 into float32 only on tensor cores."""
    if (
        gradient.dtype == torch.bfloat16
        and gradient.is_cuda
        and torch.cuda.get_device_capability(gradient.device)[0] >= 8
    ):
        return torch.bfloat16
    return torch.float32


def _add_product(sums: Any, left: Any, right: Any) -> Any:
    """`sums + left @ right`, in float32 and in place. `sums` is None at first."""
    if left.dtype == torch.float32:
        return torch.mm(left, right) if sums is None else sums.addmm_(left, right)
    product = torch.mm(left, right, out_dtype=torch.float32)
    return product if sums is None else sums.add_(product)
