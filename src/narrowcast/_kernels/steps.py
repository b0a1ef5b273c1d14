"""A step: the elements that a thread holds at one time, and how they are loaded and stored."""

from dataclasses import dataclass, replace

from narrowcast._codecs.packing import pack, unpack
from narrowcast._ir import memory
from narrowcast._ir.control import rarely, together
from narrowcast._ir.memory import Hop
from narrowcast._ir.transposes import columns_to_rows, rows_to_columns
from narrowcast._ir.types import U16, U64, Type, unsigned
from narrowcast._ir.values import Value, concatenate, patterns, select
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.tiling import Tiling
from narrowcast._kernels.views import ViewKind


@dataclass(frozen=True)
class Step:
    """`count` elements of each of `row_count` rows. The other lanes read as zeros and are not written.

    A value has `tiling.lanes` lanes for each of the `height` rows, one row after another.
    """

    tiling: Tiling
    row: Value
    """The first one, counted through all the matrices."""
    column: Value
    count: Value
    height: int
    row_count: Value

    @property
    def lanes(self) -> int:
        return self.height * self.tiling.lanes

    @property
    def rows(self) -> list["Step"]:
        """Each row as a step of its own."""
        if self.height == 1:
            return [self]
        steps = []
        for down in range(self.height):
            count = self.count if self.tiling.regular else select(self.row_count > down, self.count, 0)
            steps.append(Step(self.tiling, self.row + down, self.column, count, 1, self.row_count.like(1)))
        return steps

    def split(self, value: Value) -> list[Value]:
        """Each row's share of a value's lanes."""
        share = value.lanes // self.height
        return [value[start : start + share] for start in range(0, value.lanes, share)]

    @property
    def is_all_or_nothing(self) -> bool:
        """Whether either every lane holds an element, or none does."""
        return self.tiling.regular and self.tiling.step_columns == self.tiling.lanes

    @property
    def valid(self) -> Value:
        """Which lanes hold an element. One lane may stand for all."""
        if self.is_all_or_nothing:
            return self.count > 0
        lane_numbers = patterns(range(self.tiling.lanes), U16)
        return concatenate([lane_numbers < row.count.convert(U16) for row in self.rows])

    @property
    def never_empty(self) -> "Step":
        """For loads whose lanes past the end may hold anything. An empty step reads its row's start, with no test."""
        tiling = self.tiling
        if not self.is_all_or_nothing or tiling.tile_rows != 1 or tiling.has_empty_tiles:
            return self
        return replace(self, column=select(self.count > 0, self.column, 0), count=self.count.like(tiling.lanes))

    @property
    def first_index(self) -> Value:
        """The row-major index of the first lane."""
        return self.row * memory.number("columns", self.tiling.index) + self.column

    def load(self, buffer: Buffer) -> Value:
        view = self.tiling.view_of(buffer.name)
        type = unsigned(buffer.bits)
        if view and view.is_transposed:
            stored = self._load_columns(buffer, view).bitcast(type)
        else:
            stored = concatenate([row._load_row(buffer, type) for row in self.rows])
        return stored if buffer.bits > 8 else unpack(stored, buffer.bits, buffer.packing)

    def store(self, buffer: Buffer, codes: Value) -> Value:
        if buffer.packing and self.tiling.padded:
            codes = select(self.valid, codes, 0)
        stored, view = pack(codes, buffer.bits, buffer.packing), self.tiling.view_of(buffer.name)
        if view and view.is_transposed:
            return self._store_columns(buffer, view, stored)
        used = self._entries(buffer, stored.type, self.tiling.step_columns)
        return together(
            memory.store(buffer.name, share[:used], *row._row_access(buffer))
            for row, share in zip(self.rows, self.split(stored), strict=True)
        )

    def load_per_row(self, buffer: Buffer) -> Value:
        """One lane for each row, from a buffer that has one entry for each."""
        type = unsigned(buffer.bits)
        loaded = concatenate([memory.load(buffer.name, type, 1, *row._entry_access(buffer), True) for row in self.rows])
        return loaded & ((1 << buffer.bits) - 1)

    def store_per_row(self, buffer: Buffer, codes: Value) -> Value:
        """The reverse. Only the step that starts a row writes its entry."""
        stores = []
        for row, code in zip(self.rows, self.split(codes), strict=True):
            offset, size = row._entry_access(buffer)
            stores.append(memory.store(buffer.name, code, offset, select(self.column.equals(0), size, 0), True))
        return together(stores)

    def prefetch(self, buffer: Buffer, columns: Value) -> list[Value]:
        """Ask for the step that lies so many columns on, in a buffer that is not packed."""
        if self.height > 1 or ((view := self.tiling.view_of(buffer.name)) and view.is_transposed):
            return []
        loaded = memory.load(buffer.name, unsigned(buffer.bits), self.tiling.step_columns, *self._row_access(buffer))
        return [memory.prefetch(loaded, buffer.offset_of(columns))]

    # ---- Along a row ----

    @staticmethod
    def _entries(buffer: Buffer, type: Type, columns: int) -> int:
        """How many lanes of a type it takes to store so many columns."""
        return columns * buffer.stored_bits // type.bits

    def _size(self, buffer: Buffer) -> Value:
        """The bytes of a row's elements. In a regular tiling, any size but zero stands for the whole step."""
        if self.tiling.regular:
            return self.count
        return buffer.size_of(self.count, multiple=4 if buffer.packing == "interleaved" else 1)

    def _row_access(self, buffer: Buffer) -> tuple[Value, Value, bool, Hop | None]:
        """The last arguments of a load or a store."""
        tiling = self.tiling
        if view := tiling.view_of(buffer.name):
            start = view.start_of(self.row)
            hop = Hop(view.name_of(f"stride{view.outer_axes - 1}"), 8 * tiling.step_rows) if view.outer_axes else None
        else:
            start = self.row * buffer.size_of(memory.number("columns", tiling.index), buffer.row_multiple)
            hop = Hop("columns", buffer.stored_bits * tiling.step_rows)
        goes_down = tiling.tile_rows != 1
        return start + buffer.offset_of(self.column), self._size(buffer), tiling.regular, hop if goes_down else None

    def _load_row(self, buffer: Buffer, type: Type) -> Value:
        used, lanes = (self._entries(buffer, type, count) for count in (self.tiling.step_columns, self.tiling.lanes))
        return memory.load(buffer.name, type, used, *self._row_access(buffer)).padded(lanes)

    def _entry_access(self, buffer: Buffer) -> tuple[Value, Value]:
        size, view = buffer.stored_bits // 8, self.tiling.view_of(buffer.name)
        return view.start_of(self.row) if view else self.row * size, select(self.count > 0, self.count.like(size), 0)

    # ---- Down the columns of a transposed view ----

    def _column_accesses(self, buffer: Buffer, view: ViewKind) -> list[tuple[Value, Value, bool, Hop]]:
        """The last arguments of a load or a store for each column. Where codes are packed, a column holds several."""
        tiling, type = self.tiling, unsigned(8 * view.itemsize)
        columns = self._entries(buffer, type, tiling.step_columns)
        # In 64 bits, a GPU finds each column's address in one step.
        first = view.offset(self.row, buffer.offset_of(self.column) // view.itemsize).convert(U64)
        pitch = memory.number(view.name_of("pitch"), tiling.index).convert(U64)
        hop = Hop(view.name_of("pitch"), 8 * columns)
        accesses = []
        for column in range(columns):
            size = self.count
            if not tiling.regular:
                size = select(self._size(buffer) > column * view.itemsize, self.row_count * view.itemsize, 0)
            accesses.append((first + pitch * column, size, tiling.regular, hop))
        return accesses

    def _load_columns(self, buffer: Buffer, view: ViewKind) -> Value:
        type = unsigned(8 * view.itemsize)
        columns = [memory.load(buffer.name, type, self.height, *each) for each in self._column_accesses(buffer, view)]
        missing = self._entries(buffer, type, self.tiling.lanes) - len(columns)
        rows = columns_to_rows(columns + [columns[0].like(0)] * missing)
        # Behind one test, the loads need none of their own.
        return rarely(self.count.equals(0), rows.like(0), rows)

    def _store_columns(self, buffer: Buffer, view: ViewKind, stored: Value) -> Value:
        columns, accesses = rows_to_columns(stored, self.height), self._column_accesses(buffer, view)
        return together(
            memory.store(buffer.name, column, *each) for column, each in zip(columns, accesses, strict=False)
        )
