"""Reading what kernels share: values of any type, scalars that may live in memory, and random bits."""

from typing import NamedTuple, TypeAlias

from narrowcast._codecs.noise import noise
from narrowcast._ir import memory
from narrowcast._ir.types import BOOL, F32, F64, U32, U64, Type
from narrowcast._ir.values import Value, concatenate, select
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.steps import Step
from narrowcast._spec.formats import FLOAT32, FLOAT64, UINT8, Format

ValueType: TypeAlias = Format | Type
"""What an array holds: a format, or else bools or integers of more than 8 bits."""


def read_values(step: Step, buffer: Buffer, type: ValueType) -> tuple[Value, Format]:
    """Codes, and the format that they are in."""
    if type == BOOL:
        buffer = buffer._replace(bits=8)
    return as_format(step.load(buffer), type)


def as_format(codes: Value, type: ValueType) -> tuple[Value, Format]:
    """An array's stored elements as the codes of a format."""
    if type == BOOL:
        return codes.minimum(1), UINT8
    if isinstance(type, Format):
        return codes, type
    # Long integers count as float64, but 16-bit ones are exact in float32 too, where a vector holds twice as many.
    lane, format = (F32, FLOAT32) if type.bits == 16 else (F64, FLOAT64)
    return codes.bitcast(type).convert(lane).raw, format


class Scalar(NamedTuple):
    """An argument that is either a number or a 0-d array."""

    name: str
    in_memory: bool

    def bits(self, type: Type) -> Value:
        return memory.load_scalar(self.name, type) if self.in_memory else memory.number(self.name, type)

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.name,) if self.in_memory else ()

    @property
    def numbers(self) -> tuple[str, ...]:
        """A seed brings its offset."""
        own = () if self.in_memory else (self.name,)
        return (*own, "offset") if self.name == "seed" else own

    def scale(self) -> Value:
        """A float32. The host checks a number; it cannot wait for an array, so a bad one acts as NaN."""
        bits = self.bits(U32)
        return nan_outside(bits, 2.0**-149, FLOAT32.max) if self.in_memory else bits.bitcast(F32)


def nan_outside(bits: Value, least: float, most: float) -> Value:
    """The float32 of these bits, or NaN if that is not within two positive limits."""
    # The subtraction wraps below `least`, so one comparison tests both limits.
    is_outside = bits - F32.pattern(least) > F32.pattern(most) - F32.pattern(least)
    return select(is_outside, 0x7FC00000, bits).bitcast(F32)


def scalar_buffers(*scalars: Scalar | None) -> tuple[str, ...]:
    return tuple(name for scalar in scalars if scalar for name in scalar.buffers)


def scalar_numbers(*scalars: Scalar | None) -> tuple[str, ...]:
    return tuple(name for scalar in scalars if scalar for name in scalar.numbers)


def step_noise(step: Step, seed: Scalar | None) -> Value | None:
    if seed is None:
        return None
    offset, lanes = memory.number("offset"), step.tiling.lanes
    return concatenate([noise(seed.bits(U64), offset + row.first_index.convert(U64), lanes) for row in step.rows])
