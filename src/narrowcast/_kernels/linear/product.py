"""What a product's kernels know when they are compiled, and when they are launched."""

import math
from typing import NamedTuple

from narrowcast._kernels.blocks.grid import WHOLE, BlockShape, part_block
from narrowcast._spec.formats import Format
from narrowcast._spec.parts import Part, parts_of
from narrowcast._spec.schemes import Scheme

LONGEST_AXIS = 2**29
"""Kernels count rows, columns and the bytes of a row in 32 bits."""


class Sizes(NamedTuple):
    """The numbers of a launch."""

    rows: int
    """Of x, and of the result."""
    outputs: int
    """The weight's rows."""
    columns: int
    """Of x, and of the weight."""
    data_pitch: int
    """The bytes from one row of a part to the next."""
    scales_pitch: int = 0
    zero_points_pitch: int = 0
    offsets_pitch: int = 0
    super_scales_pitch: int = 0
    super_offsets_pitch: int = 0


class Product(NamedTuple):
    """The key under which kernels are cached. `x` is also the format of the result."""

    scheme: Scheme
    swizzled: bool
    x: Format
    bias: Format | None

    @property
    def block(self) -> BlockShape:
        sides = self.scheme.block or (WHOLE, WHOLE)
        return BlockShape(*(WHOLE if side >= LONGEST_AXIS else side for side in sides))

    @property
    def block_parts(self) -> list[Part]:
        return [part for part in parts_of(self.scheme) if part.per == "block"]

    @property
    def buffers(self) -> tuple[str, ...]:
        parts = [part.name for part in parts_of(self.scheme)]
        return "x", *parts, *(["bias"] if self.bias else []), "result"

    def shared_columns(self, length: int, part: Part | None = None) -> int:
        """How many neighbouring columns are sure to share a block, in a run that starts at a multiple of its length."""
        block = part_block(part, self.block) if part else self.block
        return length if block.columns == WHOLE else math.gcd(length, block.columns)
