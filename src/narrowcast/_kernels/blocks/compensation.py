"""Error-compensated rounding: each column is rounded after it has taken up the errors of those before it.

The rows of a weight are independent, so each lane holds one. Every matrix here therefore lies transposed, with a
column's values side by side. One launch rounds a *panel*: some columns that follow each other in the order of rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from narrowcast._codecs import fitting
from narrowcast._codecs.blocks import BlockScales
from narrowcast._ir import memory
from narrowcast._ir.control import after, loop, repeat
from narrowcast._ir.types import F32, U32, U64
from narrowcast._ir.values import Value, constant
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.parts import Part, parts_of
from narrowcast._spec.schemes import Scheme

_WEIGHTS, _PENDING, _ERRORS = (Buffer(name, 32) for name in ("weights", "pending", "errors"))
_CODES = Buffer("codes", 8)


@dataclass(frozen=True)
class RoundPanel(Work):
    """Round `count` columns, from the position `first` in the order, under scales that are settled.

    "order"      the column at each position, of `length`
    "weights"    by column; and so is "codes", which it writes, one to a byte
    "errors"     each weight less its rounded value, by position. It writes the panel's
    "feedback"   by two positions: the share of the second's error that the first takes up
    "pending"    what the panel's columns take up from those outside it
    each part    by block, with an entry for every row
    """

    scheme: Scheme

    @property
    def _parts(self) -> list[Part]:
        return [part for part in parts_of(self.scheme) if part.per != "value"]

    @property
    def buffers(self) -> tuple[str, ...]:
        return "order", "weights", "codes", "errors", "feedback", "pending", *(part.name for part in self._parts)

    @property
    def numbers(self) -> tuple[str, ...]:
        return "first", "count", "length"

    def largest_offset(self, shape: Matrices) -> int:
        # The shape is that of one column, and says nothing of how many there are.
        return U64.mask

    def effects(self, tile: Tile) -> Sequence[Value]:
        return [repeat(memory.number("count", U32), lambda turn: self._round_column(tile.origin, turn), False)]

    def _round_column(self, rows: Step, turn: Value) -> list[Value]:
        first = memory.number("first")
        position = first + turn.convert(U64)
        column = _word("order", position).convert(U64)
        weights = replace(rows, row=column).load(_WEIGHTS).bitcast(F32)
        pending = replace(rows, row=turn.convert(U64)).load(_PENDING).bitcast(F32)

        def take_up(earlier_turn: Value, total: Value) -> list[Value]:
            earlier = first + earlier_turn.convert(U64)
            share = _word("feedback", position * memory.number("length") + earlier).bitcast(F32)
            errors = replace(rows, row=earlier, count=after(rows.count, turn)).load(_ERRORS).bitcast(F32)
            return [total + errors * share]

        (wanted,) = loop(turn, [weights + pending], take_up)
        blocks = BlockScales(self.scheme, {part.name: self._entries(part, rows, column) for part in self._parts})
        line = fitting.Line(blocks.values, blocks.offsets, blocks.zero_points)
        codes = fitting.encode(line, self.scheme.element, wanted, "nearest", None)
        return [
            replace(rows, row=column).store(_CODES, codes),
            replace(rows, row=position).store(_ERRORS, (weights - blocks.unsaturated(codes)).raw),
        ]

    def _entries(self, part: Part, rows: Step, column: Value) -> Value:
        if part.per == "array":
            return memory.load_scalar(part.name, U32)
        _, block_columns = part.block(self.scheme) or (-1, -1)
        block = column // block_columns if block_columns > 0 else column.like(0)
        return replace(rows, row=block).load(Buffer(part.name, 8 * part.itemsize))


def _word(buffer: str, index: Value) -> Value:
    return memory.load(buffer, U32, 1, index * 4, constant(4, U32), True, memory.IN_CACHE)
