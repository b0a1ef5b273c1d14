"""Cutting tensors into windows of bounded size.

Every tensor is taken as a stack of matrices, its grid. A window is a rectangle of one matrix, and nothing larger is
ever in memory. An area is a rectangle of any size that is yet to be cut into windows.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from narrowcast._spec.numbers import ceiling_divide
from narrowcast._spec.parts import Part
from narrowcast._spec.schemes import Scheme, outer_block

USUAL_VALUES = 1 << 19
"""A window of this size stays in cache from being read to being written."""

QUICK_VALUES = 1 << 20
"""For work that runs at the speed of memory, beside which the time in Python for each window would show."""

MOST_VALUES = 1 << 23
"""The limit for a window, where a smaller one would have to be read or written a row at a time."""


class Grid(NamedTuple):
    matrices: int
    rows: int
    columns: int


class Window(NamedTuple):
    matrix: int
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def transposed(self) -> "Window":
        return Window(self.matrix, self.columns, self.rows)


@functools.lru_cache(1024)
def grid_of(shape: tuple[int, ...]) -> Grid:
    *leading, rows, columns = (1, 1, *shape)
    return Grid(math.prod(leading), rows, columns)


@functools.lru_cache(1024)
def block_sides(scheme: Scheme | None, grid: Grid) -> tuple[int, int]:
    """The rows and columns that share a scale, within one matrix. For nested scales, those of a super block."""
    return (1, 1) if scheme is None else _sides_within(outer_block(scheme), grid)


@functools.lru_cache(1024)
def part_sides(part: Part, scheme: Scheme, grid: Grid) -> tuple[int, int]:
    """The rows and columns that share an entry of a part that is per block."""
    return _sides_within(part.block(scheme), grid)


def _sides_within(block: tuple[int, int] | None, grid: Grid) -> tuple[int, int]:
    rows, columns = block or (-1, -1)
    return _side_within(rows, grid.rows), _side_within(columns, grid.columns)


def _side_within(side: int, length: int) -> int:
    """A side of -1 is the whole axis."""
    return max(1, length if side < 0 else min(side, length))


def count_blocks(grid: Grid, sides: tuple[int, int]) -> Grid:
    return Grid(grid.matrices, ceiling_divide(grid.rows, sides[0]), ceiling_divide(grid.columns, sides[1]))


def cut(whole: range, step: int) -> Iterator[range]:
    return (whole[start : start + step] for start in range(0, len(whole), step))


def tiles(area: Window, rows: int, columns: int) -> Iterator[Window]:
    return (Window(area.matrix, down, across) for down in cut(area.rows, rows) for across in cut(area.columns, columns))


def is_oversized(sides: tuple[int, int]) -> bool:
    """Whether one block is more than a window can hold."""
    return sides[0] * sides[1] > MOST_VALUES


def windows(area: Window, sides: tuple[int, int] = (1, 1), values: int | None = None) -> Iterator[Window]:
    """Windows that cover `area`. Each is made of whole blocks, or lies inside one oversized block."""
    values = values or USUAL_VALUES
    rows, columns = sides
    # Part of one row is still one read, so only taller blocks gain from a larger window.
    most = values if rows == 1 else MOST_VALUES
    if is_oversized(sides):
        for block in tiles(area, rows, columns):
            yield from windows(block, values=values)
    elif rows * len(area.columns) <= most:
        block_rows = max(1, values // (rows * len(area.columns)))
        yield from tiles(area, block_rows * rows, len(area.columns))
    else:
        # One row of blocks is too large, so it is cut too. With no blocks, the cuts fall on bytes: every 8 values.
        unit = columns if columns > 1 else 8
        yield from tiles(area, rows, unit * max(1, most // (rows * unit)))


def areas(grid: Grid, height: int | None = None) -> Iterator[Window]:
    """Each matrix of a grid, cut into strips of `height` rows."""
    if math.prod(grid):
        for matrix in range(grid.matrices):
            yield from tiles(Window(matrix, range(grid.rows), range(grid.columns)), height or grid.rows, grid.columns)
