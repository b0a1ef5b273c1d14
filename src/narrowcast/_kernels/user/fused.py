"""A user's function as work. It is traced once, on single lanes, and repeated here over each step's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast._ir import memory
from narrowcast._ir.graph import in_order
from narrowcast._ir.types import BOOL, U8, U32, unsigned
from narrowcast._ir.values import Value, argument, broadcast, node
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.operands import Scalar, ValueType, scalar_buffers, scalar_numbers, step_noise
from narrowcast._kernels.steps import Step
from narrowcast._kernels.user.casts import Typed

NOISE = argument("noise", U32)
"""Stands for an element's random bits."""


def input_name(position: int) -> str:
    return f"input{position}"


def result_name(position: int) -> str:
    return f"result{position}"


def _buffer(name: str, type: ValueType) -> Buffer:
    return Buffer(name, 8 if type == BOOL else type.bits)


class Input(NamedTuple):
    name: str
    type: ValueType
    place: str
    """It is "elements" for an array of the launch's shape, "memory" for a 0-d array, or "number"."""

    @property
    def stand_in(self) -> Value:
        return argument(self.name, unsigned(self.type.bits))

    @property
    def traced(self) -> Typed:
        return Typed(self.stand_in > 0 if self.type == BOOL else self.stand_in, self.type, self.place == "number")

    def read(self, step: Step) -> Value:
        buffer = _buffer(self.name, self.type)
        if self.place == "elements":
            return step.load(buffer)
        lane = self.stand_in.type
        bits = memory.load_scalar(self.name, lane) if self.place == "memory" else memory.number(self.name, lane)
        return bits & ((1 << buffer.bits) - 1)


@dataclass(frozen=True)
class Fused(ElementwiseWork):
    """Nodes are interned, so functions that trace alike share a kernel."""

    inputs: tuple[Input, ...]
    results: tuple[Typed, ...]
    seed: Scalar | None

    @property
    def _result_buffers(self) -> list[Buffer]:
        return [_buffer(result_name(position), result.type) for position, result in enumerate(self.results)]

    @property
    def walked(self) -> tuple[Buffer, ...]:
        read = [_buffer(name, type) for name, type, place in self.inputs if place == "elements"]
        return *read, *sorted(self._result_buffers, key=lambda buffer: buffer.bits)

    @property
    def buffers(self) -> tuple[str, ...]:
        read = (name for name, _, place in self.inputs if place != "number")
        return *read, *(buffer.name for buffer in self._result_buffers), *scalar_buffers(self.seed)

    @property
    def numbers(self) -> tuple[str, ...]:
        return *(name for name, _, place in self.inputs if place == "number"), *scalar_numbers(self.seed)

    def step_effects(self, step: Step) -> Sequence[Value]:
        made = {each.stand_in: each.read(step) for each in self.inputs}
        if (noise := step_noise(step, self.seed)) is not None:
            made[NOISE] = noise
        roots = [codes.convert(U8) if type == BOOL else codes for codes, type, _ in self.results]
        for value in in_order(roots, made):
            # What depends on scalars alone keeps its one lane, and so leaves the loop.
            operands = broadcast(*(made[operand] for operand in value.operands)) if value.operands else ()
            lanes = operands[0].lanes if operands else 1
            made[value] = node(value.operation, value.type, lanes, operands, value.attribute)
        return [
            step.store(buffer, made[root].repeat(step.tiling.lanes // made[root].lanes))
            for buffer, root in zip(self._result_buffers, roots, strict=True)
        ]
