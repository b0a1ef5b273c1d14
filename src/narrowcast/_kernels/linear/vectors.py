"""A product in vector registers, for a CPU.

`Stage` writes x once, as lifted float32 values in the order in which the weights are decoded. An item of `Multiply`
then walks a few rows of the weight together, and keeps a vector of partial sums for each pair of rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_

from narrowcast._codecs import factors
from narrowcast._codecs.conversion import to_float32
from narrowcast._codecs.unordered import Decoded, Vector
from narrowcast._ir import memory
from narrowcast._ir.control import after, loop, rarely, repeat, when
from narrowcast._ir.memory import IN_CACHE, Kernel
from narrowcast._ir.types import F32, U8, U32, U64
from narrowcast._ir.values import Value, argument, concatenate, constant, select, shuffle
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.results import careful_sum, quick_sum, scales_each_sum, store_result
from narrowcast._kernels.linear.runs import Run, length_of, long
from narrowcast._spec.formats import Format

_STEPS_IN_A_SPAN = 32
"""Sums start afresh in each span, so that rounding errors cannot build up along a long row."""


@dataclass(frozen=True)
class Decoder:
    decode: Callable[[Value, Format, int], Decoded]
    element: Format
    lanes: int
    """Of a float32 vector."""
    step: int
    """The columns that are decoded together."""

    def __call__(self, packed: Value) -> Decoded:
        return self.decode(packed, self.element, self.lanes)

    @property
    def model(self) -> Decoded:
        """It shows the order of the columns, and the unit."""
        return self(argument("packed", U8, self.step * self.element.bits // 8))

    def staged_offset(self, row: Value, step: Value) -> Value:
        steps = length_of("columns").ceiling_divide(self.step)
        return (long(row) * long(steps) + long(step)) * (4 * self.step)


@dataclass(frozen=True)
class Stage:
    """An item is one row of x."""

    product: Product
    decoder: Decoder

    def kernel(self) -> Kernel:
        decoder, row = self.decoder, memory.item(U64).convert(U32)
        order = [column for vector in decoder.model.vectors for column in vector.columns]

        def stage(step: Value) -> list[Value]:
            run = Run(self.product, row, step * decoder.step, decoder.step, is_ragged=True)
            lifted = shuffle([to_float32(run.x(), self.product.x) * factors.LIFT], order)
            size = constant(4 * decoder.step, U32)
            return [memory.store("staged", lifted, decoder.staged_offset(row, step), size, regular=True, hop=IN_CACHE)]

        effect = repeat(length_of("columns").ceiling_divide(decoder.step), stage, may_be_empty=False)
        return Kernel("narrowcast_stage", ("x", "staged"), ("columns",), (effect,))


@dataclass(frozen=True)
class Multiply:
    """Items that follow each other take other rows of x, and then the next rows of the weight."""

    product: Product
    decoder: Decoder
    rows: int
    """Of x, in an item."""
    outputs: int
    """Rows of the weight, in an item. They lie far apart, so that each is one long walk through memory."""
    is_ragged: bool
    """Whether a row ends within a step."""
    multiply_add: bool

    def kernel(self) -> Kernel:
        row_tiles = long(length_of("rows").ceiling_divide(self.rows))
        first_row = (memory.item(U64) % row_tiles).convert(U32) * self.rows
        first_output = (memory.item(U64) // row_tiles).convert(U32)
        spacing = length_of("outputs").ceiling_divide(self.outputs)

        # Past the end, an item repeats the last row of x, or its own first row of the weight.
        def row_at(place: Value) -> Value:
            return (first_row + place).minimum(length_of("rows") - 1)

        def output_at(place: Value) -> Value:
            output = first_output + spacing * place
            return select(output < length_of("outputs"), output, first_output)

        rows = [row_at(constant(place, U32)) for place in range(self.rows)]
        outputs = [output_at(constant(place, U32)) for place in range(self.outputs)]
        is_unusual, *sums = self._walk(rows, outputs)
        places = [(row, output) for output in outputs for row in rows]
        gain = self.decoder.model.unit if scales_each_sum(self.product) else 1
        quick = [quick_sum(self.product, output, _total(each), gain) for (_, output), each in zip(places, sums, strict=True)]
        fails = reduce(or_, [~is_trusted for _, is_trusted in quick], is_unusual > 0)
        stores = [store_result(self.product, *place, total, ~fails) for place, (total, _) in zip(places, quick, strict=True)]

        def redo(place: Value) -> list[Value]:
            row, output = row_at(place % self.rows), output_at(place // self.rows)
            return [store_result(self.product, row, output, careful_sum(self.product, row, output))]

        effects = (*stores, when(fails, [repeat(constant(len(places), U32), redo)]))
        return Kernel("narrowcast_linear", (*self.product.buffers, "staged"), Sizes._fields, effects)

    def _walk(self, rows: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
        """Whether anything was unusual, and then the sums: for each output, those of each row."""
        steps = length_of("columns") // self.decoder.step
        zeros = [constant(0, F32, self.decoder.lanes)] * (len(rows) * len(outputs))

        def add_span(span: Value, is_unusual: Value, *totals: Value) -> list[Value]:
            def add_step(turn: Value, *state: Value) -> list[Value]:
                return self._step(rows, outputs, span * _STEPS_IN_A_SPAN + turn, False, state)

            count = (steps - span * _STEPS_IN_A_SPAN).minimum(_STEPS_IN_A_SPAN)
            is_unusual, *sums = loop(count, [is_unusual, *zeros], add_step, may_be_empty=False)
            return [is_unusual, *map(add, totals, sums)]

        state = loop(steps.ceiling_divide(_STEPS_IN_A_SPAN), [constant(0, U32), *zeros], add_span)
        return self._step(rows, outputs, steps, True, state) if self.is_ragged else state

    def _step(
        self, rows: Sequence[Value], outputs: Sequence[Value], step: Value, is_ragged: bool, state: Sequence[Value]
    ) -> list[Value]:
        decoder, (is_unusual, *sums) = self.decoder, state
        size = 4 * decoder.lanes

        def x(row: Value, position: int) -> Value:
            offset = decoder.staged_offset(row, step) + position * size
            return memory.load("staged", F32, decoder.lanes, offset, constant(size, U32), hop=IN_CACHE)

        weights = [_Weights(Run(self.product, output, step * decoder.step, decoder.step, is_ragged), decoder) for output in outputs]
        is_unusual |= reduce(or_, [each.is_unusual for each in weights]).convert(U32)
        sequence = []
        for positions in weights[0].groups:
            if len(rows) == 1:
                # One product by the factors serves the whole group.
                terms = [x(rows[0], position) for position in positions]
                partial = [terms[0] * each.in_units(positions[0]) for each in weights]
                sequence += partial
                for term, position in zip(terms[1:], positions[1:], strict=True):
                    partial = [self._fused(term, each.in_units(position), so_far) for each, so_far in zip(weights, partial, strict=True)]
                    sequence += partial
                for place, each in enumerate(weights):
                    factor = each.factors(positions[0])
                    sums[place] = sums[place] + partial[place] if factor is None else self._fused(partial[place], factor, sums[place])
                sequence += sums
                continue
            for position in positions:
                scaled = [each.scaled(position) for each in weights]
                sequence += scaled
                for row_place, row in enumerate(rows):
                    for output_place, vector in enumerate(scaled):
                        place = output_place * len(rows) + row_place
                        sums[place] = self._fused(x(row, position), vector, sums[place])
                        sequence.append(sums[place])
        # LLVM keeps much of the order that it is given. Any other would need more registers than there are.
        return [after(is_unusual, *sequence), *sums]

    def _fused(self, left: Value, right: Value, addend: Value) -> Value:
        return left.multiply_add(right, addend) if self.multiply_add else left * right + addend


def _total(sums: Value) -> Value:
    while sums.lanes > 1:
        sums = sums[: sums.lanes // 2] + sums[sums.lanes // 2 :]
    return sums


class _Weights:
    """A step's weights, from one row. A *position* is the place of a vector among the step's."""

    def __init__(self, run: Run, decoder: Decoder) -> None:
        product, scheme, packed = run.product, run.product.scheme, run.packed()
        self._vectors, decoded_unit, self.is_unusual = decoder(packed)
        self._shared = product.shared_columns(run.length)
        self._factors = self._zero_points = None
        if scales_each_sum(product):
            return
        scales, *others = [factors.scale_values(run.block_codes(part), part.format) for part in product.block_parts]
        unit = factors.unit(scheme.element)
        self._factors = factors.times_power(scales, unit / decoded_unit)
        is_unusual = factors.unusual_blocks(scheme, packed, scales, others[0] if others else None)
        if others:
            self._zero_points = factors.times_power(others[0], decoded_unit / unit)
        elif is_unusual.uniform is None:
            is_outside = or_(*factors.unusual_scales(scales, scheme.scale, unit))
            is_unusual = rarely(is_outside, is_unusual, is_unusual.like(0))
        self.is_unusual |= is_unusual

    def _blocks(self, position: int) -> tuple[int, ...]:
        return tuple(column // self._shared for column in self._vectors[position].columns)

    @property
    def groups(self) -> list[list[int]]:
        """The positions of the vectors whose lanes lie in the same blocks."""
        groups = defaultdict(list)
        for position in range(len(self._vectors)):
            groups[self._blocks(position)].append(position)
        return list(groups.values())

    def in_units(self, position: int) -> Value:
        values = self._vectors[position].values
        return values if self._zero_points is None else values - shuffle([self._zero_points], self._blocks(position))

    def factors(self, position: int) -> Value | None:
        return None if self._factors is None else shuffle([self._factors], self._blocks(position))

    def scaled(self, position: int) -> Value:
        factor = self.factors(position)
        return self.in_units(position) if factor is None else self.in_units(position) * factor
