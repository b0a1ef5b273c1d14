"""The sums behind a relative error."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs.conversion import cast
from narrowcast._ir import memory
from narrowcast._ir.reductions import group_sum
from narrowcast._ir.types import F32, F64, U32
from narrowcast._ir.values import Value, concatenate, constant, select
from narrowcast._kernels.blocks.dequantize import Dequantize
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.operands import ValueType, read_values
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.formats import FLOAT64, Format

LANES, TILE_COLUMNS = 32, 2**13
"""The order of a sum is part of its result, so plain arrays have the same steps and tiles on every machine."""


@dataclass(frozen=True)
class SquaredNorms(Work):
    """Each tile's sums of (other - reference)^2 and of reference^2, in float32 or float64. A tile has one thread."""

    reference_type: ValueType
    other: ValueType | Dequantize
    precision: Format

    @property
    def buffers(self) -> tuple[str, ...]:
        others = self.other.buffers if isinstance(self.other, Dequantize) else ("other",)
        return "reference", *(name for name in others if name != "result"), "sums"

    def effects(self, tile: Tile) -> Sequence[Value]:
        real = F64 if self.precision == FLOAT64 else F32
        lanes = min(LANES, tile.origin.lanes)

        def read(step: Step, name: str, type: ValueType | Dequantize) -> Value:
            if isinstance(type, Dequantize):
                codes, format = type.values(step), type.format
            else:
                codes, format = read_values(step, Buffer(name, type.bits), type)
            values = cast(codes, format, self.precision).bitcast(real)
            # Lanes past the end have code 0, which is no zero in E8M0. A packed row's padding may hold anything.
            return select(step.valid, values, 0) if format.min > 0 or isinstance(type, Dequantize) else values

        def add_squares(total: Value, values: Value) -> Value:
            squares = values * values
            while squares.lanes > lanes:
                squares = squares[: squares.lanes // 2] + squares[squares.lanes // 2 :]
            return total + squares

        def update(step: Step, error: Value, norm: Value) -> list[Value]:
            reference = read(step, "reference", self.reference_type)
            return [add_squares(error, read(step, "other", self.other) - reference), add_squares(norm, reference)]

        totals = tile.fold([constant(0, real, lanes)] * 2, update)
        sums = concatenate([group_sum(total, lanes) for total in totals])
        size = 2 * real.bits // 8
        return [memory.store("sums", sums, tile.item * size, constant(size, U32))]
