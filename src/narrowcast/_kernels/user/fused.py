"""A user's function as work. Nodes are interned, so functions that trace alike share a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir import memory
from narrowcast._ir.graph import in_order
from narrowcast._ir.types import unsigned
from narrowcast._ir.values import Value, select
from narrowcast._kernels.blocks.grid import WHOLE
from narrowcast._kernels.blocks.maxima import as_float32_bits, step_maxima
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.user.graphs import REDUCTIONS, ComputedSource, Input, Inputs, buffer_for
from narrowcast._kernels.user.rows import row_maxima, row_sums
from narrowcast._kernels.work import distinct


class Output(NamedTuple):
    buffer: Buffer
    codes: Value
    is_per_row: bool = False


def source_of(work: Quantize) -> ComputedSource:
    assert isinstance(work.source, ComputedSource)
    return work.source


def reductions_in(roots: Sequence[Value]) -> list[Value]:
    """Each after those that it needs."""
    return [value for value in in_order(roots) if value.operation in REDUCTIONS]


@dataclass(frozen=True)
class Fused(ElementwiseWork):
    """It makes one pass along its tile for each reduction, and a last one that stores."""

    inputs: Inputs
    outputs: tuple[Output, ...]
    quantized: tuple[Quantize, ...] = ()
    needed_later: tuple[Value, ...] = ()
    """The values that other kernels quantize. This one stores their reductions, in the buffers of `kept_reductions`."""

    @property
    def kept_reductions(self) -> dict[Value, Input]:
        found = reductions_in(self.needed_later)
        return {value: Input(f"reduced{place}", unsigned(value.type.bits), "rows") for place, value in enumerate(found)}

    def keeping(self, quantized: Sequence[Quantize]) -> "Fused":
        """The work with only these of its quantized results. Other kernels must make the rest."""
        kept = [each.result for each in quantized]
        left_out = [source_of(each).codes for each in self.quantized if each.result not in kept]
        return replace(self, quantized=tuple(quantized), needed_later=(*self.needed_later, *left_out))

    @property
    def _all_outputs(self) -> list[Output]:
        kept = self.kept_reductions.items()
        return [*self.outputs, *(Output(buffer_for(name, type), value.raw, True) for value, (name, type, _) in kept)]

    @property
    def reductions(self) -> list[Value]:
        codes = [output.codes for output in self._all_outputs] + [source_of(each).codes for each in self.quantized]
        return reductions_in(codes)

    @property
    def is_idle(self) -> bool:
        return not (self._all_outputs or self.quantized)

    @property
    def spans_rows(self) -> bool:
        """Whether a tile must be as long as a row."""
        return bool(self.reductions) or any(each.block.columns == WHOLE for each in self.quantized)

    @property
    def is_elementwise(self) -> bool:
        return not (self.quantized or self.reductions)

    @property
    def walked(self) -> tuple[Buffer, ...]:
        read = [buffer_for(name, type) for name, type, place in self.inputs.arguments if place == "elements"]
        return *read, *sorted((output.buffer for output in self._all_outputs), key=lambda buffer: buffer.bits)

    @property
    def buffers(self) -> tuple[str, ...]:
        written = [output.buffer.name for output in self._all_outputs]
        return distinct(self.inputs.buffers, written, *(each.buffers for each in self.quantized))

    @property
    def numbers(self) -> tuple[str, ...]:
        return distinct(self.inputs.numbers, *(each.numbers for each in self.quantized))

    def walks(self, buffer: str) -> bool:
        return any(walked.name == buffer for walked in self.walked)

    def largest_offset(self, shape: Matrices) -> int:
        return max((each.largest_offset(shape) for each in self.quantized), default=0)

    def effects(self, tile: Tile) -> Sequence[Value]:
        reduced: dict[Value, Value] = {}
        for value in self.reductions:
            read = partial(self._spread, value.operands[0], dict(reduced))
            if value.operation == "row_sum":
                reduced[value] = row_sums(tile, read, value.type)
            else:
                reduced[value] = memory.thread_group_maximum(
                    row_maxima(tile, read, value.type), tile.tiling.thread_group
                )
        whole_rows = {each: _row_amax(tile, each, reduced) for each in self.quantized if each.block.columns == WHOLE}

        def store(step: Step) -> list[Value]:
            stores = self._store_outputs(step, reduced)
            for each in self.quantized:
                values = _values(step, each, reduced)
                amax = whole_rows[each] if each in whole_rows else _block_amax(step, each, values)
                stores += each.store_step(step, values, amax)
            return stores

        return [*tile.each(store), *(effect for each in self.quantized for effect in each.once_per_launch(tile))]

    def step_effects(self, step: Step) -> Sequence[Value]:
        return self._store_outputs(step, {})

    def _spread(self, root: Value, reduced: Mapping[Value, Value], step: Step) -> Value:
        (value,) = self.inputs.evaluate([root], step, reduced)
        return value.repeat(step.lanes // value.lanes)

    def _store_outputs(self, step: Step, reduced: Mapping[Value, Value]) -> list[Value]:
        outputs, stores = self._all_outputs, []
        values = self.inputs.evaluate([output.codes for output in outputs], step, reduced)
        for (buffer, _, is_per_row), codes in zip(outputs, values, strict=True):
            if is_per_row:
                stores.append(step.store_per_row(buffer, codes.repeat(step.height // codes.lanes)))
            else:
                stores.append(step.store(buffer, codes.repeat(step.lanes // codes.lanes)))
        return stores


def _values(step: Step, work: Quantize, reduced: Mapping[Value, Value]) -> Value:
    """An empty step's values may be anything, since it stores nothing. That spares a select for each lane."""
    source = source_of(work)
    return source.unmasked(step, reduced) if step.is_all_or_nothing else source.read(step, reduced)


def _row_amax(tile: Tile, work: Quantize, reduced: Mapping[Value, Value]) -> Value:
    format = work.source.format

    def magnitudes(step: Step) -> Value:
        return Unrounded.of(_values(step, work, reduced), format).magnitude

    largest = as_float32_bits(row_maxima(tile, magnitudes, unsigned(format.bits)), format)
    return memory.thread_group_maximum(largest, tile.tiling.thread_group)


def _block_amax(step: Step, work: Quantize, values: Value) -> Value:
    format, threads = work.source.format, work.block.columns // step.tiling.lanes
    amax = step_maxima(step, Unrounded.of(values, format).magnitude, format, work.block)
    return memory.thread_group_maximum(select(step.count > 0, amax, 0), threads) if threads > 1 else amax
