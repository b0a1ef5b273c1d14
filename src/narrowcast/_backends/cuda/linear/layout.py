"""The sizes of a product's kernel, and where it keeps things in shared memory.

A stage holds three things:

    codes    for each row of the weight, the step's
    parts    for each row of the weight, the step's scales, and then those of each further part
    x        each line

Threads that read together must reach different banks. A pitch is padded for that, unless stage.cuh swaps bytes.
"""

import math
from typing import NamedTuple

from narrowcast._kernels.linear import fragments
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.results import scales_each_sum
from narrowcast._spec.formats import Format
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import Part

_MOST_GRID_ROWS = 2**16 - 1
_LARGEST_COPY = 16
_BANK_BYTES = 128


def run_length(element: Format) -> int:
    """The columns that a thread takes from a row at once: 16 bytes of them, where the width allows."""
    return {2: 64, 8: 16}.get(element.bits, 32)


class Cut(NamedTuple):
    lines: int
    output_tiles: int
    """Of each warp. Each is 16 rows of the weight."""
    output_warps: int
    column_warps: int
    splits: int = 1
    """How many thread blocks share a row of the weight."""
    runs: int = 1
    """Of each thread and row, in a step."""
    stages: int = 2
    in_warpgroups: bool = False


class ArrayFit(NamedTuple):
    """What a kernel may assume of its arrays."""

    is_ragged: bool
    """Whether a row ends within a step."""
    alignments: tuple[tuple[str, int], ...]
    """For each array that is copied, the bytes to which its rows are aligned."""


class Layout(NamedTuple):
    product: Product
    cut: Cut

    @property
    def threads(self) -> int:
        return 32 * self.cut.output_warps * self.cut.column_warps

    @property
    def outputs(self) -> int:
        """Of a thread block."""
        return 16 * self.cut.output_tiles * self.cut.output_warps

    @property
    def run(self) -> int:
        return run_length(self.product.scheme.element)

    @property
    def step(self) -> int:
        return 4 * self.run * self.cut.runs * self.cut.column_warps

    @property
    def parts(self) -> list[Part]:
        return [] if scales_each_sum(self.product) else self.product.block_parts

    def shared_columns(self, part: Part) -> int:
        """How many have one entry of a part."""
        return self.product.shared_columns(self.step, part)

    @property
    def parts_columns(self) -> int:
        """The columns whose parts one thread copies."""
        scales = self.product.block_parts[0]
        return min(self.step, self.shared_columns(scales) * _LARGEST_COPY // scales.itemsize)

    def _part_bytes(self, part: Part) -> int:
        return round_up(self.step // self.shared_columns(part) * part.itemsize, _LARGEST_COPY)

    def part_start(self, part: Part) -> int:
        """Within a row's parts."""
        return sum(map(self._part_bytes, self.parts[: self.parts.index(part)]))

    @property
    def parts_pitch(self) -> int:
        return sum(map(self._part_bytes, self.parts)) | _LARGEST_COPY if self.parts else 0

    @property
    def codes_pitch(self) -> int:
        bits = self.product.scheme.element.bits
        quad_bytes, step_bytes = 4 * self.run * bits // 8, self.step * bits // 8
        if quad_bytes == _BANK_BYTES // 2:
            return step_bytes
        return step_bytes + (quad_bytes - step_bytes) % _BANK_BYTES

    @property
    def parts_start(self) -> int:
        return self.outputs * self.codes_pitch

    @property
    def x_start(self) -> int:
        return round_up(self.parts_start + self.outputs * self.parts_pitch, _BANK_BYTES * min(self.cut.lines, 8))

    @property
    def stage_bytes(self) -> int:
        return self.x_start + self.cut.lines * 2 * self.step

    @property
    def sums_pitch(self) -> int:
        """In float32 values. The partial sums take the place of the stages."""
        return self.outputs + 4

    @property
    def shared_bytes(self) -> int:
        return max(self.cut.stages * self.stage_bytes, 4 * self.cut.column_warps * self.cut.lines * self.sums_pitch)

    def grid(self, sizes: Sizes) -> tuple[int, int, int]:
        row_tiles = ceiling_divide(sizes.rows * fragments.x_term_count(self.product), self.cut.lines)
        layers = ceiling_divide(row_tiles, _MOST_GRID_ROWS)
        across = ceiling_divide(sizes.outputs, self.outputs) * self.cut.splits
        return across, ceiling_divide(row_tiles, layers), layers

    def fit(self, sizes: Sizes, are_aligned: bool) -> ArrayFit:
        """`are_aligned` says that every array starts at a multiple of 16 bytes."""
        pitches = {"x": sizes.columns * self.product.x.bits // 8, "data": sizes.data_pitch}
        pitches |= {part.name: getattr(sizes, f"{part.name}_pitch") for part in self.parts}

        def alignment(pitch: int) -> int:
            # Each value takes a kernel, so there are few.
            return next(size for size in (_LARGEST_COPY, 4, 1) if math.gcd(pitch, 16 if are_aligned else 1) >= size)

        return ArrayFit(
            sizes.columns % self.step != 0, tuple((name, alignment(pitch)) for name, pitch in pitches.items())
        )
