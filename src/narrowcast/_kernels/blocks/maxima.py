"""Each block's largest magnitude, from which its scale follows."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs import scales
from narrowcast._codecs.conversion import to_float32
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir import memory
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import unsigned
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.blocks.grid import BlockShape, BlockSpan
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.operands import ValueType, read_values
from narrowcast._kernels.tiles import Step, Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast._spec.schemes import Scheme


def _working_format(type: ValueType) -> Format:
    """16-bit floats stay as they are, since their maxima take half the lanes."""
    return type if isinstance(type, Format) and type in (FLOAT16, BFLOAT16) else FLOAT32


def read_source(step: Step, type: ValueType) -> tuple[Value, Format]:
    """The step's values, with zeros past the end of the row, and the format that they are in."""
    codes, format = read_values(step, Buffer("source", type.bits), type)
    if _working_format(type) != FLOAT32:
        return codes, format
    values = to_float32(codes, format).raw
    if format.min > 0:
        # Lanes past the end have code 0, which is no zero in E8M0.
        values = select(step.valid, values, 0)
    return values, FLOAT32


def block_maxima(tile: Tile, type: ValueType, block: BlockShape, finite_only: bool = False) -> Value:
    """The float32 bits of each block's largest magnitude. Compared as integers, NaN and infinity win."""
    format, lanes = _working_format(type), tile.tiling.lanes

    def update(step: Step, largest: Value) -> list[Value]:
        values = Unrounded.of(*read_source(step, type))
        magnitude = select(values.magnitude < values.infinity, values.magnitude, 0) if finite_only else values.magnitude
        is_first_step = largest.operation == "constant"
        return [magnitude if is_first_step else largest.maximum(magnitude)]

    (per_lane,) = tile.fold([constant(0, unsigned(format.bits), lanes)], update)
    per_block = to_float32(group_maximum(per_lane, lanes // block.per_step(lanes)), format).raw
    if format == FLOAT16:
        # Widening leaves the sign of a NaN unspecified.
        per_block &= 0x7FFFFFFF
    return memory.thread_group_maximum(per_block, tile.tiling.thread_group)


@dataclass(frozen=True)
class Largest(Work):
    """Raise each block's entry of a zeroed buffer to the float32 bits of its largest magnitude."""

    source_type: ValueType
    block: BlockShape
    finite_only: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        return "source", "largest"

    def effects(self, tile: Tile) -> Sequence[Value]:
        largest = block_maxima(tile, self.source_type, self.block, self.finite_only)
        span = BlockSpan.of_tile(self.block, tile)
        # Every thread of the group has the maxima, and the first one stores them.
        count = select(tile.thread_index.equals(0), span.count, 0)
        stores = []
        for lane in range(span.lanes):
            offset, size = (span.first + lane) * 4, count.saturating_subtract(lane)
            stores.append(memory.store_maximum("largest", largest[lane : lane + 1], offset, size))
        return stores


@dataclass(frozen=True)
class TensorScale(ElementwiseWork):
    """A two-level scheme's scale, from the result of `Largest`."""

    scheme: Scheme

    @property
    def walked(self) -> tuple[Buffer, ...]:
        return Buffer("largest", 32), Buffer("tensor_scale", 32)

    def step_effects(self, step: Step) -> Sequence[Value]:
        largest, result = self.walked
        return [step.store(result, scales.tensor_scale(step.load(largest), self.scheme).raw)]
