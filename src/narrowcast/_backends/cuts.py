"""The sizes that a schedule chooses, and the launch that follows from them."""

from dataclasses import replace
from typing import NamedTuple

from narrowcast._kernels.blocks.grid import WHOLE, BlockShape
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.tiling import Patch
from narrowcast._kernels.views import Views
from narrowcast._kernels.work import Launch
from narrowcast._spec.numbers import ceiling_divide, is_power_of_two, largest_power_of_two_dividing, next_power_of_two


class Arrays(NamedTuple):
    """What a schedule knows of a launch's arrays."""

    shape: Matrices
    views: Views


class Cut(NamedTuple):
    lanes: int
    """For each row of a step."""
    rows: int
    """The rows of a tile."""
    columns: int
    thread_group: int = 1
    step_rows: int = 1
    patch: Patch = Patch()

    @property
    def step_columns(self) -> int:
        """A tile that is narrower than the lanes is one step wide."""
        return min(self.lanes, self.columns)

    @property
    def steps(self) -> int:
        return ceiling_divide(self.rows, self.step_rows) * ceiling_divide(self.columns, self.lanes)

    @property
    def turns(self) -> int:
        return ceiling_divide(self.steps, self.thread_group)


class Transposing(NamedTuple):
    """How a machine likes to walk a transposed view."""

    step_rows: int
    lanes: int
    patch_rows: int
    """The elements down a patch of tiles."""
    patch_columns: int

    def patch(self, cut: Cut, shape: Matrices) -> Patch:
        """No larger than it takes to cover a matrix."""
        down = min(self.patch_rows // cut.rows, next_power_of_two(ceiling_divide(shape.rows, cut.rows)))
        across = min(self.patch_columns // cut.columns, next_power_of_two(ceiling_divide(shape.columns, cut.columns)))
        return Patch(max(down, 1), max(across, 1))


def fitted_lanes(lanes: int, shape: Matrices, block: BlockShape, least: int = 8) -> int:
    """Fewer lanes where rows are short, or where blocks would otherwise end in the middle of a step."""
    if shape.all_rows > 1:
        lanes = min(lanes, next_power_of_two(shape.columns))
    if block.columns != WHOLE and not is_power_of_two(block.columns):
        dividing = largest_power_of_two_dividing(block.columns)
        lanes = min(lanes, dividing if dividing >= 32 else next_power_of_two(block.columns))
    return max(lanes, least)


def with_free_sides(launch: Launch, block: BlockShape) -> Launch:
    """A tile's side that spans an axis is passed at launch. Compiled in, it would need a kernel for each length."""
    tiling = launch.tiling
    if block.rows == WHOLE and tiling.tile_rows != tiling.step_rows:
        tiling = replace(tiling, tile_rows=None)
    if block.columns == WHOLE:
        tiling = replace(tiling, tile_columns=None)
    return launch._replace(tiling=tiling)
