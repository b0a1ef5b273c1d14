"""Each block's largest magnitude, from which its scale follows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from narrowcast._codecs import scales
from narrowcast._codecs.conversion import to_float32
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir import memory
from narrowcast._ir.control import together
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import U32, unsigned
from narrowcast._ir.values import Value, concatenate, constant, select
from narrowcast._kernels.blocks.grid import BlockShape
from narrowcast._kernels.blocks.sources import Source
from narrowcast._kernels.blocks.spans import BlockSpan
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.formats import FLOAT16, Format
from narrowcast._spec.schemes import Scheme


def as_float32_bits(magnitudes: Value, format: Format) -> Value:
    bits = to_float32(magnitudes, format).raw
    # Widening a float16 leaves the sign of a NaN unspecified.
    return bits & 0x7FFFFFFF if format == FLOAT16 else bits


def step_maxima(step: Step, magnitudes: Value, format: Format, block: BlockShape) -> Value:
    """The float32 bits of the largest in each block of a step. Compared as integers, NaN and infinity win."""
    lanes = step.tiling.lanes
    if block.rows != 1:
        # The step's rows lie in the same blocks.
        magnitudes = reduce(Value.maximum, step.split(magnitudes))
    return as_float32_bits(group_maximum(magnitudes, lanes // block.per_step(lanes)), format)


def tile_maxima(
    tile: Tile, read: Callable[[Step], Value], format: Format, block: BlockShape, finite_only: bool = False
) -> Value:
    """As `step_maxima`, for a tile that lies within one step's blocks. Each row of a step has its own lanes."""

    def update(step: Step, largest: Value) -> list[Value]:
        values = Unrounded.of(read(step), format)
        magnitude = select(values.magnitude < values.infinity, values.magnitude, 0) if finite_only else values.magnitude
        is_first_step = largest.operation == "constant"
        return [magnitude if is_first_step else largest.maximum(magnitude)]

    origin = tile.origin
    (per_lane,) = tile.fold([constant(0, unsigned(format.bits), origin.lanes)], update)
    maxima = memory.thread_group_maximum(step_maxima(origin, per_lane, format, block), tile.tiling.thread_group)
    return maxima if block.rows == 1 else concatenate([maxima] * origin.height)


class Maxima(NamedTuple):
    """The buffer in which `Largest` leaves the float32 bits of each block's largest magnitude."""

    name: str
    partial: int = 0
    """If above zero, there is one block, and each of so many work items leaves the largest of its own tile.

    The buffer then needs no zeroing, which on a GPU would be a launch of its own.
    """

    @property
    def of_only_block(self) -> Value:
        words = max(self.partial, 1)
        return group_maximum(
            memory.load(self.name, U32, words, constant(0, U32), constant(4 * words, U32), True), words
        )


@dataclass(frozen=True)
class Largest(Work):
    """Fill in `maxima`. Unless they are partial, the buffer starts zeroed, and each tile raises its blocks' entries."""

    source: Source
    block: BlockShape
    maxima: Maxima
    finite_only: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        return *self.source.buffers, self.maxima.name

    @property
    def numbers(self) -> tuple[str, ...]:
        return self.source.numbers

    def effects(self, tile: Tile) -> Sequence[Value]:
        largest = tile_maxima(tile, self.source.read, self.source.format, self.block, self.finite_only)
        name, origin = self.maxima.name, tile.origin
        # Every thread of the group has the maxima, and the first one stores them.
        is_first = tile.thread_index.equals(0)
        if self.maxima.partial:
            return [memory.store(name, largest, tile.item * 4, select(is_first, constant(4, U32), 0), regular=True)]
        rows = list(zip(BlockSpan(self.block, origin).rows, origin.split(largest), strict=True))
        stores = []
        for span, maxima in rows if self.block.rows == 1 else rows[:1]:
            count = select(is_first, span.count, 0)
            for lane in range(span.lanes):
                offset, size = (span.first + lane) * 4, count.saturating_subtract(lane)
                stores.append(memory.store_maximum(name, maxima[lane : lane + 1], offset, size))
        return [together(stores)]


@dataclass(frozen=True)
class TensorScale(ElementwiseWork):
    """A two-level scheme's scale, from the largest magnitude. It is for arrays that are quantized in pieces."""

    scheme: Scheme

    @property
    def walked(self) -> tuple[Buffer, ...]:
        return Buffer("largest", 32), Buffer("tensor_scale", 32)

    def step_effects(self, step: Step) -> Sequence[Value]:
        largest, result = self.walked
        return [step.store(result, scales.tensor_scale(step.load(largest), self.scheme).raw)]
