"""What a CPU prepares once for a whole product, in a buffer called "staged".

The buffer starts with room for a table of factors. Then comes x, as lifted float32 values in the order in which the
weights are decoded. Each row is padded with zeros to whole steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from narrowcast._codecs import factors
from narrowcast._codecs.conversion import to_float32
from narrowcast._codecs.unordered import Decoded
from narrowcast._ir import memory
from narrowcast._ir.control import repeat, when
from narrowcast._ir.memory import IN_CACHE, Kernel
from narrowcast._ir.types import F32, U8, U32, U64
from narrowcast._ir.values import Value, argument, constant, patterns, shuffle
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.runs import Run, length_of, long
from narrowcast._spec.formats import Format
from narrowcast._spec.numbers import round_up

_TABLE_ENTRIES = 256
_TABLE_BYTES = 4 * _TABLE_ENTRIES


@dataclass(frozen=True)
class Staging:
    """Its kernel has an item for each row of x."""

    product: Product
    decode: Callable[[Value, Format, int], Decoded]
    lanes: int
    """Of a float32 vector."""
    step: int
    """The columns that are decoded together."""
    has_table: bool
    """Whether factors are looked up by the codes of their scales, which are bytes."""

    buffers = ("x", "staged")

    def decoded(self, packed: Value) -> Decoded:
        return self.decode(packed, self.product.scheme.element, self.lanes)

    @cached_property
    def model(self) -> Decoded:
        """It shows the order of the columns, and the unit."""
        return self.decoded(argument("packed", U8, self.step * self.product.scheme.element.bits // 8))

    def size(self, sizes: Sizes) -> int:
        """In bytes."""
        return _TABLE_BYTES + 4 * sizes.rows * round_up(sizes.columns, self.step)

    def factors_of(self, scales: Value) -> Value:
        return factors.times_power(scales, factors.unit(self.product.scheme.element) / self.model.unit)

    def look_up_factor(self, code: Value) -> Value:
        return memory.load("staged", F32, 1, long(code) * 4, constant(4, U32))

    def _offset(self, row: Value, step: Value) -> Value:
        steps = length_of("columns").ceiling_divide(self.step)
        return (long(row) * long(steps) + long(step)) * (4 * self.step) + _TABLE_BYTES

    def load_x(self, row: Value, step: Value, position: int) -> Value:
        """What the decoded vector at this position of a step is multiplied by."""
        size = 4 * self.lanes
        offset = self._offset(row, step) + position * size
        return memory.load("staged", F32, self.lanes, offset, constant(size, U32), hop=IN_CACHE)

    def kernel(self) -> Kernel:
        row = memory.item(U64).convert(U32)
        order = [column for vector in self.model.vectors for column in vector.columns]

        def stage_x(step: Value) -> list[Value]:
            run = Run(self.product, row, step * self.step, self.step, is_ragged=True)
            lifted = to_float32(run.x(), self.product.x) * factors.LIFT
            return [_store(shuffle([lifted], order), self._offset(row, step))]

        def stage_factors(turn: Value) -> list[Value]:
            codes = patterns(range(self.lanes), U8) + (turn * self.lanes).convert(U8)
            scales = factors.scale_values(codes, self.product.scheme.scale)
            return [_store(self.factors_of(scales), long(turn) * (4 * self.lanes))]

        effects = [repeat(length_of("columns").ceiling_divide(self.step), stage_x, may_be_empty=False)]
        if self.has_table:
            effects.append(when(row.equals(0), [repeat(constant(_TABLE_ENTRIES // self.lanes, U32), stage_factors)]))
        return Kernel("narrowcast_stage", self.buffers, Sizes._fields, tuple(effects))


def _store(values: Value, offset: Value) -> Value:
    return memory.store("staged", values, offset, constant(4 * values.lanes, U32), regular=True, hop=IN_CACHE)
