"""What a kernel knows of its traversal when it is compiled."""

from dataclasses import dataclass
from typing import NamedTuple

from narrowcast._ir.types import Type
from narrowcast._kernels.views import ViewKind

GEOMETRY = ("batch", "rows", "columns", "tile_rows", "tile_columns", "tiles_down", "patches_across")
"""The numbers that every launch passes first. `rows` and `tiles_down` count one matrix's."""


class Patch(NamedTuple):
    """A rectangle of tiles whose items follow each other, so that they share cache lines.

    A patch at the edge of a matrix may have tiles that are empty.
    """

    down: int = 1
    across: int = 1


@dataclass(frozen=True)
class Tiling:
    """A size of None is passed at launch."""

    lanes: int
    """For each row of a step."""
    step_rows: int
    """Above 1 where one row would waste a load or a register: in a transposed view, and in blocks of an odd length."""
    step_columns: int
    """`lanes`, or fewer if a step is one block whose length is no power of two."""
    tile_rows: int | None
    tile_columns: int | None
    patch: Patch
    thread_group: int
    """How many threads share a tile."""
    thread_block: int
    unrolled: int | None
    """How many steps each thread takes, written out. None for a loop."""
    one_row: bool
    one_matrix: bool
    one_patch_across: bool
    """A promise that spares each thread a division."""
    padded: bool
    """Whether a packed row ends in padding, which must be written as zeros."""
    regular: bool
    """Whether every step is whole or empty. On a GPU, every row must also start at a multiple of 16 bytes."""
    index: Type
    views: tuple[ViewKind, ...]
    nontemporal: bool = False

    @property
    def numbers(self) -> tuple[str, ...]:
        return *GEOMETRY, *(name for view in self.views for name in view.numbers)

    @property
    def has_empty_tiles(self) -> bool:
        return self.patch != Patch()

    def view_of(self, buffer: str) -> ViewKind | None:
        return next((view for view in self.views if view.buffer == buffer), None)
