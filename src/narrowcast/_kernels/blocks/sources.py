"""Where the values that are quantized come from: an array, or a user's function."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs.conversion import to_float32
from narrowcast._ir.values import Value, select
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.operands import ValueType, as_format, read_values
from narrowcast._kernels.steps import Step
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format


def working_format(type: ValueType) -> Format:
    """16-bit floats stay as they are, since their maxima take half the lanes."""
    return type if isinstance(type, Format) and type in (FLOAT16, BFLOAT16) else FLOAT32


def in_working_format(codes: Value, type: ValueType) -> Value:
    codes, format = as_format(codes, type)
    return codes if working_format(type) != FLOAT32 else to_float32(codes, format).raw


class Source(ABC):
    """Subclasses are frozen dataclasses."""

    type: ValueType

    @property
    def format(self) -> Format:
        return working_format(self.type)

    @property
    @abstractmethod
    def buffers(self) -> tuple[str, ...]: ...

    @property
    def numbers(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def read(self, step: Step) -> Value:
        """The step's values as codes of `format`, with zeros past the end of the row."""

    def prefetch(self, step: Step, columns: Value) -> list[Value]:
        """Ask for the step that lies so many columns on."""
        return []


@dataclass(frozen=True)
class ArraySource(Source):
    type: ValueType
    name: str = "source"

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.name, self.type.bits)

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.name,)

    def read(self, step: Step) -> Value:
        codes, format = read_values(step, self.buffer, self.type)
        values = codes if self.format != FLOAT32 else to_float32(codes, format).raw
        # Lanes past the end have code 0, which is no zero in E8M0.
        return select(step.valid, values, 0) if format.min > 0 else values

    def prefetch(self, step: Step, columns: Value) -> list[Value]:
        return step.prefetch(self.buffer, columns)


@dataclass(frozen=True)
class Gather(ElementwiseWork):
    """Store a source's values in a dense buffer."""

    source: Source
    result: Buffer

    @property
    def walked(self) -> tuple[Buffer, ...]:
        return Buffer("source", self.source.type.bits), self.result

    @property
    def buffers(self) -> tuple[str, ...]:
        return *self.source.buffers, self.result.name

    @property
    def numbers(self) -> tuple[str, ...]:
        return self.source.numbers

    def step_effects(self, step: Step) -> Sequence[Value]:
        return [step.store(self.result, self.source.read(step))]
