"""Computing with one packed matrix. `torch.compile` reads this code, so it must stay plain Python."""

from typing import Any, TypeAlias

import torch

from narrowcast._api.blocks import dequantize
from narrowcast._api.linear import linear
from narrowcast._api.quantized import Quantized, arrays_of, unchecked_quantized
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._spec.parts import parts_of

Tensor: TypeAlias = Any

Piece: TypeAlias = Any
"""Some rows of a matrix: a Quantized, or a wide tensor where a checkpoint quantizes only some of its experts."""

Matrix: TypeAlias = tuple[Piece, ...]
"""Its pieces, from the top. An expert's gate and up projections are one matrix, but each has its own tensor scale."""

COMPUTE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# The public test needs the device's type, and finding that takes several times as long.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def autocast(x: Tensor) -> Tensor:
    """`x` as `torch.autocast` hands it to a linear layer."""
    kind = x.device.type
    if x.dtype in COMPUTE_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def product(x: Tensor, matrix: Matrix, bias: Tensor = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if is_any_autocast_enabled():
        x = autocast(x)
    if len(matrix) == 1:
        return _piece_product(x, matrix[0], bias)
    biases = [None] * len(matrix) if bias is None else bias.split([piece.shape[0] for piece in matrix])
    return torch.cat([_piece_product(x, piece, share) for piece, share in zip(matrix, biases, strict=True)], dim=-1)


def _piece_product(x: Tensor, piece: Piece, bias: Tensor) -> Tensor:
    if isinstance(piece, Quantized):
        return linear(x, piece, bias)
    return torch.nn.functional.linear(x, piece.to(x.dtype), None if bias is None else bias.to(x.dtype))


def decode(matrix: Matrix, dtype: Any) -> Tensor:
    """The values, in a new tensor."""
    pieces = [
        dequantize(piece, dtype=dtype) if isinstance(piece, Quantized) else piece.to(dtype, copy=True)
        for piece in matrix
    ]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def look_up(matrix: Matrix, indices: Tensor, dtype: Any) -> Tensor:
    """As `torch.nn.functional.embedding`. Only the wanted rows are decoded, where the scales allow that."""
    if not can_gather_rows(matrix):
        return torch.nn.functional.embedding(indices, decode(matrix, dtype))
    values = dequantize(gather_rows(matrix, indices.reshape(-1)), dtype=dtype)
    return values.reshape(*indices.shape, values.shape[1])


def can_gather_rows(matrix: Matrix) -> bool:
    return len(matrix) == 1 and isinstance(matrix[0], Quantized) and not matrix[0].swizzled


def gather_rows(matrix: Matrix, rows: Tensor) -> Quantized:
    (table,) = matrix
    scheme, arrays = table.scheme, arrays_of(table)
    rows_of_blocks = rows
    if scheme.block and scheme.block[0] != 1:
        # Each gathered row gets a copy of its tall block's scales.
        height = scheme.block[0] if scheme.block[0] > 0 else table.shape[0]
        rows_of_blocks = rows // height
        scheme = scheme_with(scheme, block=(1, scheme.block[1]))
    for part in parts_of(scheme):
        if part.per == "value":
            arrays[part.name] = arrays[part.name].index_select(0, rows)
        elif part.per == "block" and scheme.block:
            arrays[part.name] = arrays[part.name].index_select(0, rows_of_blocks)
    return unchecked_quantized(scheme, (rows.shape[0], table.shape[1]), arrays)


def copy_rows(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Some rows, in memory of their own. Raises ValueError if that would cut through a block."""
    pieces = []
    for piece in matrix:
        height = piece.shape[0]
        if start < height and stop > 0:
            pieces.append(_copy(piece[max(start, 0) : min(stop, height)]))
        start, stop = start - height, stop - height
    return tuple(pieces)


def _copy(piece: Piece) -> Piece:
    if not isinstance(piece, Quantized):
        return piece.clone()
    arrays = {name: array.clone() for name, array in arrays_of(piece).items()}
    return unchecked_quantized(piece.scheme, piece.shape, arrays, piece.swizzled)
