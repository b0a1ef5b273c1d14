"""A product in a CPU's vector registers.

An item walks a few rows of the weight and of x together, and keeps a vector of partial sums for each pair of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from narrowcast._ir import memory
from narrowcast._ir.control import after, loop, repeat, when
from narrowcast._ir.memory import Kernel
from narrowcast._ir.types import F32, U32, U64
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.linear.product import Sizes
from narrowcast._kernels.linear.results import careful_sum, quick_sum, scales_each_sum, store_result
from narrowcast._kernels.linear.runs import Run, length_of, long
from narrowcast._kernels.linear.staging import Staging
from narrowcast._kernels.linear.vector_weights import VectorWeights
from narrowcast._spec.numbers import ceiling_divide

_BAND_VALUES = 2**17
_STEPS_IN_A_SPAN = 32
"""Sums start afresh in each span, so that rounding errors cannot build up along a long row."""


@dataclass(frozen=True)
class Multiply:
    staging: Staging
    rows: int
    """Of x, in an item."""
    outputs: int
    """Rows of the weight, in an item. They lie far apart, so that each is part of one long walk through memory."""
    is_ragged: bool
    """Whether a row ends within a step."""
    multiply_add: bool

    @property
    def buffers(self) -> tuple[str, ...]:
        return *self.staging.product.buffers, "staged"

    def items(self, sizes: Sizes) -> int:
        return ceiling_divide(sizes.rows, self.rows) * ceiling_divide(sizes.outputs, self.outputs)

    def _first_pair(self) -> tuple[Value, Value]:
        """x is taken in bands that stay in the cache. Within one, items take its tiles for each output in turn."""
        tiles = long(length_of("rows").ceiling_divide(self.rows))
        band_tiles = (tiles.like(_BAND_VALUES // self.rows) // memory.number("columns")).maximum(1)
        band_items = band_tiles * long(length_of("outputs").ceiling_divide(self.outputs))
        first_tile, within = memory.item(U64) // band_items * band_tiles, memory.item(U64) % band_items
        height = (tiles - first_tile).minimum(band_tiles)
        return (first_tile + within % height).convert(U32) * self.rows, (within // height).convert(U32)

    def _pair(self, place: Value) -> tuple[Value, Value]:
        """The row of x and the row of the weight for one of an item's sums. Those past the end repeat others."""
        first_row, first_output = self._first_pair()
        row = (first_row + place % self.rows).minimum(length_of("rows") - 1)
        output = first_output + length_of("outputs").ceiling_divide(self.outputs) * (place // self.rows)
        return row, select(output < length_of("outputs"), output, first_output)

    def kernel(self) -> Kernel:
        product = self.staging.product
        pairs = [self._pair(constant(place, U32)) for place in range(self.rows * self.outputs)]
        rows, outputs = [row for row, _ in pairs[: self.rows]], [output for _, output in pairs[:: self.rows]]
        unusual_outputs, *sums = self._walk(rows, outputs)
        gain = self.staging.model.unit if scales_each_sum(product) else 1
        quick = [quick_sum(product, output, _total(each), gain) for (_, output), each in zip(pairs, sums, strict=True)]
        stores, failures = [], constant(0, U32)
        for place, (pair, (total, is_trusted)) in enumerate(zip(pairs, quick, strict=True)):
            fails = ~is_trusted | ((unusual_outputs & (1 << place // self.rows)) > 0)
            stores.append(store_result(product, *pair, total, ~fails))
            failures |= fails.convert(U32) << place

        def redo(place: Value) -> list[Value]:
            pair, has_failed = self._pair(place), (failures >> place & 1) > 0
            return [when(has_failed, [store_result(product, *pair, careful_sum(product, *pair))])]

        effects = (*stores, when(failures > 0, [repeat(constant(len(pairs), U32), redo)]))
        return Kernel("narrowcast_linear", self.buffers, Sizes._fields, effects)

    def _walk(self, rows: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
        """A bit for each output that met anything unusual, and then the sums: for each output, those of each row."""
        staging = self.staging
        steps = length_of("columns") // staging.step
        zeros = [constant(0, F32, staging.lanes)] * (len(rows) * len(outputs))

        def add_step(step: Value, unusual: Value, *sums: Value, is_ragged: bool = False) -> list[Value]:
            runs = [Run(staging.product, output, step * staging.step, staging.step, is_ragged) for output in outputs]
            weights = [VectorWeights(run, staging) for run in runs]
            for place, each in enumerate(weights):
                unusual |= each.is_unusual.convert(U32) << place
            adder = _Adder(weights, list(sums), self.multiply_add)
            if len(rows) == 1 and not weights[0].has_offsets:
                adder.add_one_row(lambda position: staging.load_x(rows[0], step, position))
            else:
                adder.add_rows(lambda position: [staging.load_x(row, step, position) for row in rows])
            return [after(unusual, *adder.sequence), *adder.sums]

        def add_span(span: Value, unusual: Value, *totals: Value) -> list[Value]:
            first = span * _STEPS_IN_A_SPAN
            count, initial = (steps - first).minimum(_STEPS_IN_A_SPAN), [unusual, *zeros]
            state = loop(count, initial, lambda turn, *state: add_step(first + turn, *state), may_be_empty=False)
            return [state[0], *map(add, totals, state[1:])]

        state = loop(steps.ceiling_divide(_STEPS_IN_A_SPAN), [constant(0, U32), *zeros], add_span)
        return add_step(steps, *state, is_ragged=True) if self.is_ragged else state


class _Adder:
    """Adds a step's terms to the sums."""

    def __init__(self, weights: Sequence[VectorWeights], sums: list[Value], multiply_add: bool) -> None:
        self._weights, self.sums, self._multiply_add = weights, sums, multiply_add
        self.sequence: list[Value] = []
        """The order to work in. LLVM keeps much of it, and the order of their dependence needs too many registers."""

    def _plus(self, total: Value | None, left: Value, right: Value | None) -> Value:
        if right is None or total is None or not self._multiply_add:
            term = left if right is None else left * right
            self.sequence.append(term if total is None else total + term)
        else:
            self.sequence.append(left.multiply_add(right, total))
        return self.sequence[-1]

    def add_one_row(self, load_x: Callable[[int], Value]) -> None:
        """Terms that have the same factors are added up first, and multiplied by them once."""
        for first, *others in self._weights[0].groups:
            partial = [self._plus(None, load_x(first), weights.in_units(first)) for weights in self._weights]
            for position in others:
                for place, weights in enumerate(self._weights):
                    partial[place] = self._plus(partial[place], load_x(position), weights.in_units(position))
            for place, weights in enumerate(self._weights):
                self.sums[place] = self._plus(self.sums[place], partial[place], weights.factors(first))

    def add_rows(self, load_x: Callable[[int], list[Value]]) -> None:
        """Each vector of weights is multiplied by its factors first, once for all the rows."""
        for position in (position for group in self._weights[0].groups for position in group):
            scaled, rows = [weights.scaled(position, self._multiply_add) for weights in self._weights], load_x(position)
            self.sequence += scaled
            for row, x in enumerate(rows):
                for output, vector in enumerate(scaled):
                    place = output * len(rows) + row
                    self.sums[place] = self._plus(self.sums[place], x, vector)


def _total(sums: Value) -> Value:
    while sums.lanes > 1:
        sums = sums[: sums.lanes // 2] + sums[sums.lanes // 2 :]
    return sums
