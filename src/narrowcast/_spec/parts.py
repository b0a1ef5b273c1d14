"""The arrays that hold a quantized array. `parts_of` lists them, and plans, pytrees, operators and files follow it."""

import math
from typing import Any, Literal, NamedTuple

from narrowcast._spec.dtypes import PAIRED_FLOAT4
from narrowcast._spec.formats import E2M1, FLOAT16, FLOAT32, Format, built_in_name, storage_dtype
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.schemes import FittedScheme, Scheme, outer_block

PART_NAMES = ("data", "scales", "tensor_scale", "zero_points", "offsets", "super_scales", "super_offsets")
"""Every part that a scheme may have. Saved programs rely on this order, so a new name goes last."""


SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4
"""Blackwell's matrix instructions read scales in tiles of this size."""


class Part(NamedTuple):
    name: str
    """As an attribute of a Quantized, as a kernel's buffer, and after the colon in a file."""
    format: Format
    per: Literal["value", "block", "array"]
    """What it has one entry for. Entries per value are packed "lsb" along the last axis."""
    is_super: bool = False
    """Whether the blocks that it has entries for are the super blocks of nested scales."""

    @property
    def dtype(self) -> str:
        return storage_dtype(self.format)

    @property
    def itemsize(self) -> int:
        """The bytes of an entry that is not packed. A narrow code lies in the low bits of a byte."""
        return ceiling_divide(self.format.bits, 8)

    def block(self, scheme: Scheme) -> tuple[int, int] | None:
        return outer_block(scheme) if self.is_super else scheme.block

    @property
    def accepted_dtypes(self) -> tuple[str, ...]:
        """`dtype`, and then any other dtype in which the same bytes may be given."""
        if self.format == E2M1:
            return self.dtype, PAIRED_FLOAT4
        own = built_in_name(self.format)
        return (self.dtype, own) if own and self.format.bits == 8 else (self.dtype,)

    @property
    def is_swizzled(self) -> bool:
        """Whether `swizzled=True` reorders it."""
        return self.name == "scales"

    def shape(self, scheme: Scheme, shape: tuple[int, ...], swizzled: bool = False) -> tuple[int, ...]:
        """Its shape, for an array of `shape`."""
        if swizzled and self.is_swizzled:
            *batch, rows, columns = (1, *blocks_shape(scheme, shape))
            return (math.prod([*batch, *swizzled_shape(rows, columns)]),)
        if self.per == "value":
            return packed_shape(self.format, shape)
        return _count_blocks(self.block(scheme), shape) if self.per == "block" else ()


def parts_of(scheme: Scheme) -> tuple[Part, ...]:
    """In the order of `PART_NAMES`."""
    parts = [Part("data", scheme.element, "value"), Part("scales", scheme.scale, "block")]
    if scheme.two_level:
        parts.append(Part("tensor_scale", FLOAT32, "array"))
    if not isinstance(scheme, FittedScheme):
        return tuple(parts)
    if scheme.zero_point:
        parts.append(Part("zero_points", scheme.zero_point, "block"))
    if scheme.offset:
        parts.append(Part("offsets", scheme.offset, "block"))
    if scheme.super_block:
        parts.append(Part("super_scales", FLOAT16, "block", is_super=True))
    if scheme.super_block and scheme.offset:
        parts.append(Part("super_offsets", FLOAT16, "block", is_super=True))
    return tuple(parts)


def packed_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape, in bytes, of an array's packed codes."""
    return (*shape[:-1], ceiling_divide(shape[-1] * format.bits, 8))


def check_swizzled(scheme: Scheme, swizzled: Any) -> bool:
    if not isinstance(swizzled, bool):
        raise TypeError(f"swizzled must be True or False, not {swizzled!r}")
    if swizzled and scheme.block is None:
        raise ValueError(f"swizzled=True needs a matrix of scales, and {scheme} has a single one")
    return swizzled


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns of a matrix of scales, once it is padded to whole tiles."""
    return round_up(rows, SWIZZLE_ROWS), round_up(columns, SWIZZLE_COLUMNS)


def blocks_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """How many blocks an array has along each axis."""
    return _count_blocks(scheme.block, shape)


def _count_blocks(block: tuple[int, int] | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    if block is None:
        return ()
    sides = block[-len(shape) :]
    counts = [1 if side < 0 else ceiling_divide(length, side) for length, side in zip(shape[-2:], sides, strict=True)]
    return (*shape[:-2], *counts)
