"""A user's function is traced once, on single lanes. This repeats its graph over the lanes of each step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from narrowcast._ir import memory
from narrowcast._ir.graph import in_order
from narrowcast._ir.types import BOOL, U8, U32, Type, unsigned
from narrowcast._ir.values import Value, argument, node, select
from narrowcast._kernels.blocks.sources import Source, in_working_format
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.operands import Scalar, ValueType, scalar_buffers, scalar_numbers, step_noise
from narrowcast._kernels.steps import Step
from narrowcast._kernels.user.casts import Typed

NOISE = argument("noise", U32)
"""Stands for an element's random bits."""
REDUCTIONS = ("row_sum", "row_maximum")

Place: TypeAlias = Literal["elements", "rows", "memory", "number"]
"""An array with an entry for each element or for each row, a 0-d array, or a number."""


def buffer_for(name: str, type: ValueType) -> Buffer:
    return Buffer(name, 8 if type == BOOL else type.bits)


def stored_codes(value: Typed) -> Value:
    return value.codes.convert(U8) if value.type == BOOL else value.codes


class Input(NamedTuple):
    name: str
    type: ValueType
    place: Place

    @property
    def stand_in(self) -> Value:
        return argument(self.name, unsigned(self.type.bits))

    @property
    def traced(self) -> Typed:
        return Typed(self.stand_in > 0 if self.type == BOOL else self.stand_in, self.type, self.place == "number")

    def read(self, step: Step | None) -> Value:
        """A scalar needs no step."""
        buffer, lane = buffer_for(self.name, self.type), self.stand_in.type
        if self.place in ("elements", "rows"):
            assert step
            return step.never_empty.load(buffer) if self.place == "elements" else step.load_per_row(buffer)
        bits = memory.load_scalar(self.name, lane) if self.place == "memory" else memory.number(self.name, lane)
        return bits & ((1 << buffer.bits) - 1)


class Inputs(NamedTuple):
    """All that a graph reads."""

    arguments: tuple[Input, ...]
    seed: Scalar | None

    @property
    def buffers(self) -> tuple[str, ...]:
        return *(name for name, _, place in self.arguments if place != "number"), *scalar_buffers(self.seed)

    @property
    def numbers(self) -> tuple[str, ...]:
        return *(name for name, _, place in self.arguments if place == "number"), *scalar_numbers(self.seed)

    def needed_by(self, roots: Iterable[Value]) -> "Inputs":
        nodes = set(in_order(roots))
        return Inputs(
            tuple(each for each in self.arguments if each.stand_in in nodes), self.seed if NOISE in nodes else None
        )

    def places_of(self, root: Value) -> set[Place]:
        """Where a value's inputs are. A reduction counts as an input for each row, and hides its own."""
        nodes = in_order([root], (), lambda value: () if value.operation in REDUCTIONS else value.operands)
        places: set[Place] = {each.place for each in self.arguments if each.stand_in in nodes}
        if any(value.operation in REDUCTIONS for value in nodes):
            places.add("rows")
        if NOISE in nodes:
            places.add("elements")
        return places

    def evaluate(self, roots: Sequence[Value], step: Step | None, reduced: Mapping[Value, Value]) -> list[Value]:
        """The roots, with one lane, with one for each row of the step, or with all of its lanes."""
        arguments = {each.stand_in: each for each in self.arguments}
        made = dict(reduced)
        for value in in_order(roots, made):
            if value in arguments:
                made[value] = arguments[value].read(step)
            elif value is NOISE:
                noise = step_noise(step, self.seed) if step else None
                assert noise is not None
                made[value] = noise
            else:
                # What depends on scalars alone keeps its one lane, and so leaves the loop.
                lanes = max((made[operand].lanes for operand in value.operands), default=1)
                operands = [made[operand].repeat(lanes // made[operand].lanes) for operand in value.operands]
                made[value] = node(value.operation, value.type, lanes, operands, value.attribute)
        return [made[root] for root in roots]


@dataclass(frozen=True)
class ComputedSource(Source):
    """A value that a function quantizes."""

    type: ValueType
    codes: Value
    inputs: Inputs

    @property
    def buffers(self) -> tuple[str, ...]:
        return self.inputs.buffers

    @property
    def numbers(self) -> tuple[str, ...]:
        return self.inputs.numbers

    def read(self, step: Step, reduced: Mapping[Value, Value] | None = None) -> Value:
        return select(step.valid, self.unmasked(step, reduced or {}), 0)

    def unmasked(self, step: Step, reduced: Mapping[Value, Value]) -> Value:
        """As `read`, but with anything in the lanes past the end."""
        (codes,) = self.inputs.evaluate([self.codes], step, reduced)
        return in_working_format(codes.repeat(step.lanes // codes.lanes), self.type)


class ComputedScale(NamedTuple):
    """A tensor scale that a function works out from its scalars."""

    float32_bits: Value
    inputs: Inputs

    @property
    def buffers(self) -> tuple[str, ...]:
        return self.inputs.buffers

    @property
    def numbers(self) -> tuple[str, ...]:
        return self.inputs.numbers

    def bits(self, type: Type) -> Value:
        return self.inputs.evaluate([self.float32_bits], None, {})[0].bitcast(type)
