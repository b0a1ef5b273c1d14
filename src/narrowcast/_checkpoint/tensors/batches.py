"""Reading many small tensors at once. One at a time, nearly all their time would go to Python and to system calls."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from narrowcast._api.blocks import dequantize
from narrowcast._api.quantized import unchecked_quantized
from narrowcast._checkpoint.containers.reading import Array, read_each
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.storage import Storage, in_format
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.windows import USUAL_VALUES, Window
from narrowcast._spec.formats import is_standard_float

SMALL_VALUES = 1 << 15
"""A tensor of up to so many values takes longer in Python than in kernels."""

_LEAST_TENSORS = 16
"""Fewer would not pay for the kernel that decodes a stack."""


def batches_of(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Small matrices that are stored alike, in groups that each fit a window. Any other tensor is left out."""
    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if 0 < tensor.size <= SMALL_VALUES and len(tensor.pieces) == 1 and not tensor.transposed:
            alike[_form(tensor.pieces[0])].append(tensor)
    batches = []
    for group in alike.values():
        if len(group) >= _LEAST_TENSORS and _is_stackable(group[0].pieces[0]):
            length = USUAL_VALUES // group[0].size
            batches += [group[start : start + length] for start in range(0, len(group), length)]
    return batches


def _form(piece: Storage) -> Hashable:
    """All that decides how the piece's bytes become values."""
    dtypes = tuple([entry.dtype for entry in piece.parts.values()])
    return piece.shape, piece.scheme or piece.format, dtypes, piece.is_rearranged


def _is_stackable(piece: Storage) -> bool:
    """Whether it is one matrix, of standard floats or of just such codes and scales as a Quantized holds."""
    if piece.grid.matrices != 1 or piece.is_rearranged or not piece.format:
        return False
    if not piece.scheme:
        return is_standard_float(piece.format)
    has_whole_bytes = piece.grid.columns * piece.format.bits % 8 == 0
    return has_whole_bytes and list(piece.parts) == ["data", "scales"]


def read_batches(batches: list[list[Tensor]]) -> Iterator[tuple[Tensor, Window, Array]]:
    """Each tensor, the window that covers it, and what `Tensor.values` gives for that window."""
    for batch in batches:
        pieces = [tensor.pieces[0] for tensor in batch]
        _, rows, columns = pieces[0].grid
        window = Window(0, range(rows), range(columns))
        for tensor, values in zip(batch, _stacked_values(pieces), strict=True):
            yield tensor, window, values


def _stacked_values(pieces: list[Storage]) -> Array:
    first, count = pieces[0], len(pieces)
    _, rows, columns = first.grid
    data = read_each([piece.data for piece in pieces]).reshape(count, rows, -1)
    if not first.scheme:
        return data.view(first.data.tagged_dtype)
    items = read_each([piece.parts["scales"] for piece in pieces]).view(first.parts["scales"].tagged_dtype)
    scales = in_format(items, first.scheme.scale).reshape(count, *first.block_grid[1:])
    # With no block, one scale would serve the whole stack.
    scheme = first.scheme if first.scheme.block else scheme_with(first.scheme, block=(-1, -1))
    return np.asarray(dequantize(unchecked_quantized(scheme, (count, rows, columns), {"data": data, "scales": scales})))
