"""The one traversal that every kernel uses.

An array is a stack of matrices. A work item is a tile of one matrix, and a tile is walked in steps of `lanes` columns.
Where rows need no padding and share no blocks, the schedule presents the whole array as one row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from narrowcast._codecs.packing import pack, unpack
from narrowcast._ir import memory
from narrowcast._ir.control import loop, repeat
from narrowcast._ir.types import U8, U16, U32, Type, unsigned
from narrowcast._ir.values import Value, constant, patterns, select
from narrowcast._kernels.buffers import Buffer

GEOMETRY = ("rows", "columns", "tile_rows", "tile_columns", "tiles_down", "tiles_across")
"""The numbers that every launch passes first. `rows` counts one matrix's."""


@dataclass(frozen=True)
class Tiling:
    """What a kernel knows of the traversal when it is compiled. A size of None is passed at launch."""

    lanes: int
    tile_rows: int | None
    tile_columns: int | None
    thread_group: int
    """How many threads share a tile."""
    unrolled: int | None
    """How many steps each thread takes, written out. None for a loop."""
    one_row: bool
    padded: bool
    """Whether a packed row ends in padding, which must be written as zeros."""
    regular: bool
    """Whether every step is whole or empty. On a GPU, every buffer must also start at a multiple of 16 bytes."""
    index: Type
    nontemporal: bool = False


@dataclass(frozen=True)
class Step:
    """`count` elements of one row, from `column` on. The other lanes read as zeros and are not written."""

    tiling: Tiling
    row: Value
    """Counted through all the matrices."""
    column: Value
    count: Value

    @property
    def valid(self) -> Value:
        return patterns(range(self.tiling.lanes), U16) < self.count.convert(U16)

    @property
    def first_index(self) -> Value:
        """The row-major index of the first lane."""
        return self.row * memory.number("columns", self.tiling.index) + self.column

    def _access(self, buffer: Buffer) -> tuple[Value, Value, bool, int]:
        """The offset, size, `regular` and `column_bits` of a load or a store."""
        tiling = self.tiling
        pitch = buffer.size_of(memory.number("columns", tiling.index), buffer.row_multiple)
        if tiling.regular:
            # Any size but zero stands for the whole step.
            size = self.count
        else:
            size = buffer.size_of(self.count, multiple=4 if buffer.packing == "interleaved" else 1)
        # A tile of several rows goes down them, so a CPU prefetches rows below, and not bytes further on.
        column_bits = 0 if tiling.tile_rows == 1 else buffer.stored_bits
        return self.row * pitch + buffer.offset_of(self.column), size, tiling.regular, column_bits

    def load(self, buffer: Buffer) -> Value:
        lanes = self.tiling.lanes
        if buffer.bits > 8:
            return memory.load(buffer.name, unsigned(buffer.bits), lanes, *self._access(buffer))
        stored = memory.load(buffer.name, U8, lanes * buffer.stored_bits // 8, *self._access(buffer))
        return unpack(stored, buffer.bits, buffer.packing)

    def prefetch(self, buffer: Buffer, columns: Value) -> Value:
        """Ask for the step that lies so many columns on, in a buffer that is not packed."""
        loaded = memory.load(buffer.name, unsigned(buffer.bits), self.tiling.lanes, *self._access(buffer))
        return memory.prefetch(loaded, buffer.offset_of(columns))

    def store(self, buffer: Buffer, codes: Value) -> Value:
        if buffer.packing and self.tiling.padded:
            codes = select(self.valid, codes, 0)
        return memory.store(buffer.name, pack(codes, buffer.bits, buffer.packing), *self._access(buffer))


class Tile:
    """The current work item. It is never empty. A *band* is a row of tiles, counted through all the matrices."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.item = memory.item(tiling.index)
        self.thread_index = memory.thread_index(tiling.thread_group)
        self.columns = self._size("tile_columns", tiling.tile_columns)
        band, across = self.item.like(0), self.item
        if not tiling.one_row:
            band, across = self.item // self._size("tiles_across"), self.item % self._size("tiles_across")
        self.column = across * self.columns
        self._width = (self._size("columns") - self.column).minimum(self.columns).convert(U32)
        self.row, self._height = band, constant(1, U32)
        if tiling.tile_rows != 1:
            tile_rows = self._size("tile_rows", tiling.tile_rows)
            top = band % self._size("tiles_down") * tile_rows
            self.row = band // self._size("tiles_down") * self._size("rows") + top
            self._height = (self._size("rows") - top).minimum(tile_rows).convert(U32)

    def _size(self, name: str, known: int | None = None) -> Value:
        return memory.number(name, self.tiling.index) if known is None else constant(known, self.tiling.index)

    def _step(self, down: Value, across: Value) -> Step:
        tiling, start = self.tiling, across * self.tiling.lanes
        count = start.like(tiling.lanes)
        # One thread that loops along one row stops at its end. Any other walk may pass the end, with empty steps.
        stops_in_time = tiling.thread_group == 1 and tiling.tile_rows == 1 and tiling.unrolled is None
        if not tiling.regular:
            count = self._width.saturating_subtract(start).minimum(count)
        elif start.uniform != 0 and not stops_in_time:
            count = select(start < self._width, count, 0)
        if tiling.tile_rows != 1:
            count = select(down < self._height, count, 0)
        return Step(tiling, self.row + down.convert(tiling.index), self.column + start.convert(tiling.index), count)

    @property
    def _steps_across(self) -> Value:
        return self.columns.convert(U32).ceiling_divide(self.tiling.lanes)

    def _turn(self, turn: Value) -> Step:
        """This thread's step at a turn. A group takes neighbouring steps, so that its accesses coalesce."""
        place = turn * self.tiling.thread_group + self.thread_index
        if self.tiling.tile_rows == 1:
            return self._step(place.like(0), place)
        return self._step(place // self._steps_across, place % self._steps_across)

    @property
    def _turns(self) -> Value:
        if self.tiling.tile_rows == 1:
            return self._width.ceiling_divide(self.tiling.lanes * self.tiling.thread_group)
        return (self._height * self._steps_across).ceiling_divide(self.tiling.thread_group)

    def fold(self, initial: Sequence[Value], update: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """The values after `update(step, *values)` for each of this thread's steps, in row-major order."""
        if self.tiling.unrolled is None:
            return loop(
                self._turns, initial, lambda turn, *values: update(self._turn(turn), *values), may_be_empty=False
            )
        for turn in range(self.tiling.unrolled):
            initial = update(self._turn(constant(turn, U32)), *initial)
        return initial

    def each(self, body: Callable[[Step], Sequence[Value]]) -> list[Value]:
        """The effects of `body` for each of this thread's steps."""
        if self.tiling.unrolled is None:
            return [repeat(self._turns, lambda turn: body(self._turn(turn)), may_be_empty=False)]
        return [effect for turn in range(self.tiling.unrolled) for effect in body(self._turn(constant(turn, U32)))]
