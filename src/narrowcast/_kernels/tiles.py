"""The one traversal that every kernel uses.

An array is a stack of matrices. A work item is a tile of one matrix, and a tile is walked in steps. Where rows are
dense, need no padding and share no blocks, the schedule presents the whole array as one row.
"""

from collections.abc import Callable, Sequence

from narrowcast._ir import memory
from narrowcast._ir.control import loop, repeat
from narrowcast._ir.types import U32
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiling import Tiling


class Tile:
    """The current work item. A *band* is a row of tiles, counted through all the matrices."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.item = memory.item(tiling.index)
        self.thread_index = memory.thread_index(tiling.thread_group)
        self.columns = self._size("tile_columns", tiling.tile_columns)
        band, across = self._position()
        self.column = across * self.columns
        self._width = self._left_of(self._size("columns"), self.column).minimum(self.columns).convert(U32)
        self.row, self._height = band, constant(1, U32)
        if self._may_pass_last_row:
            tile_rows = self._size("tile_rows", tiling.tile_rows)
            self.row = top = band * tile_rows
            if not tiling.one_matrix:
                top = band % self._size("tiles_down") * tile_rows
                self.row = band // self._size("tiles_down") * self._size("rows") + top
            self._height = self._left_of(self._size("rows"), top).minimum(tile_rows).convert(U32)

    def _size(self, name: str, known: int | None = None) -> Value:
        return memory.number(name, self.tiling.index) if known is None else constant(known, self.tiling.index)

    def _position(self) -> tuple[Value, Value]:
        """The tile's band, and how many tiles come before it in that band."""
        if self.tiling.one_row:
            return self.item.like(0), self.item
        down, across = self.tiling.patch
        patch, within = self.item // (down * across), self.item % (down * across)
        patches_across = self._size("patches_across", 1 if self.tiling.one_patch_across else None)
        patch_row, patch_column = patch // patches_across, patch % patches_across
        return patch_row * down + within // across, patch_column * across + within % across

    def _left_of(self, length: Value, start: Value) -> Value:
        return length.saturating_subtract(start) if self.tiling.has_empty_tiles else length - start

    @property
    def _may_pass_last_row(self) -> bool:
        return self.tiling.tile_rows != 1 or self.tiling.patch.down > 1

    @property
    def _is_one_step_high(self) -> bool:
        return self.tiling.tile_rows == self.tiling.step_rows

    @property
    def is_first_thread(self) -> Value:
        """True in one thread of the whole launch."""
        return self.item.equals(0) & self.thread_index.equals(0)

    @property
    def launch_thread(self) -> Value:
        """This thread's index among `launch_threads`."""
        return self.item * self.tiling.thread_group + self.thread_index.convert(self.tiling.index)

    @property
    def launch_threads(self) -> Value:
        tiles = self._size("batch") * self._size("tiles_down") * self._size("patches_across") * self.tiling.patch.across
        return tiles * self.tiling.thread_group

    @property
    def origin(self) -> Step:
        """The tile's first step."""
        zero = constant(0, U32)
        return self._step(zero, zero)

    def _step(self, down: Value, across: Value) -> Step:
        tiling = self.tiling
        top, start = down * tiling.step_rows, across * tiling.step_columns
        count, row_count = start.like(tiling.step_columns), start.like(tiling.step_rows)
        # One thread that loops along a row stops at its end. Any other walk may pass the end, with empty steps.
        stops_in_time = tiling.thread_group == 1 and self._is_one_step_high and tiling.unrolled is None
        if not tiling.regular:
            count = self._width.saturating_subtract(start).minimum(count)
        elif (not stops_in_time and start.uniform != 0) or tiling.has_empty_tiles:
            count = select(start < self._width, count, 0)
        if self._may_pass_last_row and (top.uniform != 0 or tiling.has_empty_tiles):
            count = select(top < self._height, count, 0)
        if tiling.step_rows > 1 and not tiling.regular:
            row_count = self._height.saturating_subtract(top).minimum(row_count)
        row, column = self.row + top.convert(tiling.index), self.column + start.convert(tiling.index)
        return Step(tiling, row, column, count, tiling.step_rows, row_count)

    def columns_ahead(self, step: Step) -> Value:
        """How far on to prefetch while this step is read again from the cache.

        Tall tiles share out the next band in the order of its addresses, which memory serves fastest.
        """
        if self.tiling.tile_rows in (1, None) or self.tiling.views:
            return self.columns
        rows, width, down = self._size("tile_rows", self.tiling.tile_rows), self._size("columns"), step.row - self.row
        return (rows - down) * width + self.column * (rows - 1) + down * self.columns

    @property
    def _steps_across(self) -> Value:
        return self.columns.convert(U32).ceiling_divide(self.tiling.step_columns)

    def _turn(self, turn: Value) -> Step:
        """This thread's step at a turn. A group takes neighbouring steps, so that its accesses coalesce."""
        place = turn * self.tiling.thread_group + self.thread_index
        if self._is_one_step_high:
            return self._step(place.like(0), place)
        return self._step(place // self._steps_across, place % self._steps_across)

    @property
    def turns(self) -> Value:
        """How many steps each thread takes."""
        tiling = self.tiling
        if tiling.unrolled is not None:
            return constant(tiling.unrolled, U32)
        if self._is_one_step_high:
            return self._width.ceiling_divide(tiling.step_columns * tiling.thread_group)
        return (self._height.ceiling_divide(tiling.step_rows) * self._steps_across).ceiling_divide(tiling.thread_group)

    def fold(self, initial: Sequence[Value], update: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """The values after `update(step, *values)` for each of this thread's steps, in row-major order."""
        return self.fold_turns(initial, lambda _, step, *values: update(step, *values))

    def fold_turns(self, initial: Sequence[Value], update: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """As `fold`, for `update(turn, step, *values)`."""

        def take_turn(turn: Value, *values: Value) -> Sequence[Value]:
            return update(turn, self._turn(turn), *values)

        if self.tiling.unrolled is None:
            return loop(self.turns, initial, take_turn, self.tiling.has_empty_tiles)
        for turn in range(self.tiling.unrolled):
            initial = take_turn(constant(turn, U32), *initial)
        return initial

    def each(self, body: Callable[[Step], Sequence[Value]]) -> list[Value]:
        """The effects of `body` for each of this thread's steps."""
        if self.tiling.unrolled is None:
            return [repeat(self.turns, lambda turn: body(self._turn(turn)), self.tiling.has_empty_tiles)]
        return [effect for turn in range(self.tiling.unrolled) for effect in body(self._turn(constant(turn, U32)))]
