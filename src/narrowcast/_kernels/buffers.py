"""How a kernel's arrays lie in memory."""

import math
from typing import NamedTuple

from narrowcast._ir.types import unsigned
from narrowcast._ir.values import Value
from narrowcast._spec.numbers import ceiling_divide, round_up


class Matrices(NamedTuple):
    """An array's shape, as a stack of matrices."""

    batch: int
    rows: int
    columns: int

    @staticmethod
    def of(shape: tuple[int, ...]) -> "Matrices":
        *batch, rows, columns = (1, 1, *shape)
        return Matrices(math.prod(batch), rows, columns)

    @property
    def all_rows(self) -> int:
        return self.batch * self.rows

    @property
    def size(self) -> int:
        return self.all_rows * self.columns

    @property
    def flat(self) -> "Matrices":
        return Matrices(1, 1, self.size)


class Buffer(NamedTuple):
    """An array with one code of `bits` bits for each element."""

    name: str
    bits: int
    packing: str | None = None
    row_multiple: int = 1
    """Rows are padded to a multiple of so many bytes."""

    @property
    def stored_bits(self) -> int:
        return self.bits if self.packing else unsigned(self.bits).bits

    @property
    def _group(self) -> tuple[int, int]:
        """The fewest codes that fill whole bytes, and those bytes."""
        common = math.gcd(self.stored_bits, 8)
        return 8 // common, self.stored_bits // common

    def row_size(self, columns: int) -> int:
        return round_up(ceiling_divide(columns * self.stored_bits, 8), self.row_multiple)

    def has_padding(self, columns: int) -> bool:
        return self.row_size(columns) * 8 != columns * self.stored_bits

    def size_of(self, count: Value, multiple: int = 1) -> Value:
        """The bytes that hold `count` codes. Dividing first keeps the product within the index type."""
        codes, size = self._group
        whole_groups = count // codes * size
        rest = (count % codes * self.stored_bits).ceiling_divide(8)
        return (whole_groups + rest).ceiling_divide(multiple) * multiple

    def offset_of(self, column: Value) -> Value:
        """Where a step starts in its row, which is always at a whole byte."""
        codes, size = self._group
        return column // codes * size
