"""Deciding whether a scaled tensor can move to another layout with its codes unchanged."""

import numpy as np

from narrowcast._api.elements import decode, encode
from narrowcast._checkpoint.tensors.schemes import part_names
from narrowcast._checkpoint.tensors.storage import Storage, to_float32
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.windows import MOST_VALUES, areas, windows
from narrowcast._spec.formats import E4M3, E4M3FNUZ, E8M0, FLOAT16, FLOAT32, Format, is_standard_float
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme


def has_same_codes(source: Tensor, scheme: Scheme) -> bool:
    """Whether the source's codes mean the same in the scheme, whatever its blocks. In FNUZ they mean half."""
    origin = source.pieces[0]
    if not origin.scheme or part_names(origin.scheme) != part_names(scheme) or origin.has_foreign_parts:
        return False
    return origin.format == scheme.element or (origin.format, scheme.element) == (E4M3, E4M3FNUZ)


def kept_scale_format(source: Tensor, target: Tensor, scheme: Scheme) -> Format | None:
    """For a source that `has_same_codes`: the format that holds its scales exactly, if its blocks are the target's."""
    origin = source.pieces[0]
    assert origin.scheme
    if not _blocks_agree(source, target):
        return None
    doubles = origin.format != scheme.element
    scale = origin.scheme.scale
    if is_standard_float(scheme.scale):
        # Twice a float16 scale may overflow.
        return scale if is_standard_float(scale) and not (doubles and scale == FLOAT16) else FLOAT32
    if scale == scheme.scale and not doubles:
        return scale
    return E8M0 if scheme.scale == E8M0 and all(map(_has_power_scales, source.pieces)) and not doubles else None


def _blocks_agree(source: Tensor, target: Tensor) -> bool:
    origin, piece = source.pieces[0], target.pieces[0]
    assert origin.scheme and piece.scheme
    flipped = source.transposed != target.transposed
    if flipped and (origin.scheme.element.bits != 8 or len(source.pieces) > 1):
        return False
    rows, columns = origin.sides[::-1] if flipped else origin.sides
    source_height, height = origin.grid[2 if flipped else 1], piece.grid.rows
    if origin.scheme.block is None and piece.scheme.block is None:
        return source_height >= height
    return (rows, columns) == piece.sides and (source_height == height or min(source_height, height) % rows == 0)


def _has_power_scales(storage: Storage) -> bool:
    assert storage.scheme
    (part,) = (part for part in parts_of(storage.scheme) if part.name == "scales")
    for area in areas(storage.grid):
        for window in windows(area, storage.sides, MOST_VALUES):
            scales = to_float32(storage.read_part(part, window), part.format)
            if not np.array_equal(decode(encode(scales, E8M0), E8M0), scales):
                return False
    return True
