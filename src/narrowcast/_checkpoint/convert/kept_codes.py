"""Deciding whether a scaled tensor can move to another layout with its codes unchanged."""

import numpy as np

from narrowcast._api.elements import decode, encode
from narrowcast._checkpoint.tensors.shared_schemes import part_names
from narrowcast._checkpoint.tensors.storage import Storage, to_float32
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.windows import MOST_VALUES, areas, windows
from narrowcast._spec.formats import E4M3, E4M3FNUZ, E8M0, FLOAT16, FLOAT32, Format, is_standard_float
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import FittedScheme, Scheme


def has_same_codes(source: Tensor, scheme: Scheme) -> bool:
    """Whether the source's codes mean the same in the scheme, whatever its blocks. In FNUZ they mean half."""
    origin = source.pieces[0]
    if not origin.scheme or origin.has_foreign_parts or origin.is_only_decoded:
        return False
    names = part_names(origin.scheme)
    if origin.scheme.two_level and not scheme.two_level and _has_unit_tensor_scales(source):
        names.remove("tensor_scale")
    if names != part_names(scheme):
        return False
    return origin.format == scheme.element or (origin.format, scheme.element) == (E4M3, E4M3FNUZ)


def _has_unit_tensor_scales(tensor: Tensor) -> bool:
    return all(piece.read_tensor_scale(matrix) == 1 for piece in tensor.pieces for matrix in range(piece.grid.matrices))


def kept_scale_format(source: Tensor, output: Tensor, scheme: Scheme) -> Format | None:
    """For a source that `has_same_codes`: the format that holds its scales exactly, if its blocks are the output's."""
    origin = source.pieces[0]
    assert origin.scheme
    if not _blocks_agree(source, output):
        return None
    scale = origin.scheme.scale
    # From E4M3 to FNUZ, each code means half as much.
    scales_double = origin.format != scheme.element
    if is_standard_float(scheme.scale):
        may_overflow = scales_double and scale == FLOAT16
        return scale if is_standard_float(scale) and not may_overflow else FLOAT32
    if scales_double:
        return None
    if scale == scheme.scale:
        return scale
    if scheme.scale == E8M0 and all(map(_has_power_scales, source.pieces)):
        return E8M0
    return None


def _blocks_agree(source: Tensor, output: Tensor) -> bool:
    """Whether each block of the output lies under just one of the source's scales."""
    origin, piece = source.pieces[0], output.pieces[0]
    assert origin.scheme and piece.scheme
    rows, columns = origin.sides
    source_height, height = origin.grid.rows, piece.grid.rows
    if source.transposed != output.transposed:
        # Packed codes cannot be transposed as bytes.
        if origin.scheme.element.bits != 8 or len(source.pieces) > 1:
            return False
        rows, columns, source_height = columns, rows, origin.grid.columns
    if origin.scheme.block is None and piece.scheme.block is None:
        # A matrix that is cut into pieces gives its one scale to each. Joined pieces would need several.
        return source_height >= height
    is_cut_between_blocks = source_height == height or min(source_height, height) % rows == 0
    are_split = source.transposed == output.transposed and _splits_groups(origin, piece)
    return ((rows, columns) == piece.sides or are_split) and is_cut_between_blocks


def _splits_groups(origin: Storage, piece: Storage) -> bool:
    """Whether the output's groups divide the source's, so that each can repeat a scale.

    That is done for fitted schemes and for GPTQ's and AWQ's layers. For the others, shorter blocks ask for new scales.
    """
    scheme = origin.scheme
    assert scheme
    may_split = not scheme.super_block if isinstance(scheme, FittedScheme) else origin.lies_transposed
    are_groups = scheme.block and origin.sides[0] == piece.sides[0] == 1
    return bool(may_split and are_groups and origin.sides[1] % piece.sides[1] == 0)


def _has_power_scales(storage: Storage) -> bool:
    """Whether every scale is a power of two that E8M0 holds. This reads the scales."""
    assert storage.scheme
    (part,) = (part for part in parts_of(storage.scheme) if part.name == "scales")
    for area in areas(storage.grid):
        for window in windows(area, storage.sides, MOST_VALUES):
            scales = to_float32(storage.read_part(part, window), part.format)
            if not np.array_equal(decode(encode(scales, E8M0), E8M0), scales):
                return False
    return True
