"""The block-scaled calls.

A block that fits in cache is one tile, or shares one with its neighbours, and `Quantize` reads it twice. For larger
blocks `Largest` runs first, and `Quantize` looks their maxima up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from narrowcast._codecs import scales
from narrowcast._codecs.conversion import cast, is_finite, to_float32
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir import memory
from narrowcast._ir.control import loop
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import F32, U8, U32, Type, unsigned
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.block_arithmetic import BlockScales
from narrowcast._kernels.elements import ElementWork
from narrowcast._kernels.operands import Scalar, ValueType, read_values, scalar_buffers, scalar_numbers, step_noise
from narrowcast._kernels.tiles import Step, Stream, Tile, Tiling, ceiling_divide
from narrowcast._kernels.work import Work
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import AsymmetricScheme, Scheme


class Block(NamedTuple):
    """A block's sides, where -1 is the whole axis."""

    rows: int
    columns: int

    def per_step(self, lanes: int) -> int:
        return lanes // self.columns if self.columns > 0 and lanes % self.columns == 0 else 1


@dataclass(frozen=True)
class _Place:
    """Where the blocks of a step or a tile stand among the scales."""

    index: Value
    count: Value
    lanes: int
    is_origin: Value
    regular: bool

    @staticmethod
    def of(block: Block, tiling: Tiling, row: Value, column: Value, present: Value | None = None) -> "_Place":
        def along(position: Value, length: Value, side: int) -> tuple[Value, Value, Value]:
            if side < 0:
                return position.like(0), position.like(1), position
            return position // side, ceiling_divide(length, side), position % side

        rows = memory.number("rows", tiling.index)
        across, blocks_across, right = along(column, memory.number("columns", tiling.index), block.columns)
        band, below = row, row.like(0)
        if block.rows != 1:
            down, blocks_down, below = along(row % rows, rows, block.rows)
            band = row // rows * blocks_down + down
        lanes = block.per_step(tiling.lanes)
        count = (
            constant(lanes, U32)
            if tiling.regular or lanes == 1
            else (blocks_across - across).minimum(lanes).convert(U32)
        )
        if present is not None:
            count = select(present > 0, count, 0)
        return _Place(band * blocks_across + across, count, lanes, (below | right).equals(0), tiling.regular)

    def load(self, buffer: str, type: Type) -> Value:
        size = type.bits // 8
        return memory.load(buffer, type, self.lanes, self.index * size, self.count * size, self.regular)

    def store(self, buffer: str, value: Value, wanted: Value) -> Value:
        size = value.type.bits // 8
        return memory.store(buffer, value, self.index * size, select(wanted, self.count * size, 0), self.regular)


def data_stream(scheme: Scheme) -> Stream:
    return Stream("data", scheme.element.bits, "lsb")


def _read(step: Step, type: ValueType) -> tuple[Value, Format]:
    """16-bit floats as they are, since their maxima take half the lanes, and anything else as float32."""
    codes, format = read_values(step, Stream("source", type.bits), type)
    if format in (FLOAT16, BFLOAT16):
        return codes, format
    values = to_float32(codes, format).raw
    return values if format.min <= 0 else select(step.valid, values, 0), FLOAT32


def _largest(tile: Tile, type: ValueType, block: Block, finite_only: bool = False) -> Value:
    """The float32 bits of each block's largest magnitude. Compared as integers, NaN and infinity win."""
    format = type if type in (FLOAT16, BFLOAT16) else FLOAT32
    assert isinstance(format, Format)
    lanes = tile.tiling.lanes

    def update(step: Step, largest: Value) -> list[Value]:
        values = Unrounded.of(*_read(step, type))
        magnitude = select(values.magnitude < values.infinity, values.magnitude, 0) if finite_only else values.magnitude
        return [magnitude if largest.operation == "constant" else largest.maximum(magnitude)]

    (largest,) = tile.fold([constant(0, unsigned(format.bits), lanes)], update)
    largest = to_float32(group_maximum(largest, lanes // block.per_step(lanes)), format).raw
    # Widening leaves the sign of a NaN open.
    return memory.team_maximum(largest & 0x7FFFFFFF if format == FLOAT16 else largest, tile.tiling.team)


@dataclass(frozen=True)
class Largest(Work):
    """Raise each block's entry of a zeroed buffer to the float32 bits of its largest magnitude."""

    source_type: ValueType
    block: Block
    finite_only: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        return "source", "largest"

    def effects(self, tile: Tile, target: Target) -> Sequence[Value]:
        largest = _largest(tile, self.source_type, self.block, self.finite_only)
        place = _Place.of(self.block, tile.tiling, tile.row, tile.column)
        count = select(tile.member.equals(0), place.count, 0)
        return [
            memory.store_maximum(
                "largest", largest[lane : lane + 1], (place.index + lane) * 4, count.less_or_zero(lane)
            )
            for lane in range(place.lanes)
        ]


@dataclass(frozen=True)
class TensorScale(ElementWork):
    """A two-level scheme's scale, from the result of `Largest`."""

    scheme: Scheme

    @property
    def streams(self) -> tuple[Stream, ...]:
        return Stream("largest", 32), Stream("tensor_scale", 32)

    def step_effects(self, step: Step, target: Target) -> Sequence[Value]:
        largest, result = self.streams
        return [step.store(result, scales.tensor_scale(step.load(largest), self.scheme).raw)]


@dataclass(frozen=True)
class Quantize(Work):
    """Write codes and scales; or, with `back_to`, only the values that they stand for, in that format."""

    source_type: ValueType
    scheme: Scheme
    block: Block
    rule: str
    rounding: str
    tensor_scale: Scalar | None = None
    seed: Scalar | None = None
    back_to: Format | None = None
    looks_up: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        results = ("result",) if self.back_to else ("data", "scales")
        return ("source", *results, *scalar_buffers(self.tensor_scale, self.seed), *["largest"] * self.looks_up)

    @property
    def numbers(self) -> tuple[str, ...]:
        return scalar_numbers(self.tensor_scale, self.seed)

    @property
    def _tensor(self) -> Value | None:
        scalar = self.tensor_scale
        return scalar.scale(scales.LEAST_TENSOR_SCALE, scales.LARGEST_TENSOR_SCALE) if scalar else None

    def effects(self, tile: Tile, target: Target) -> Sequence[Value]:
        if self.looks_up:
            return tile.each(lambda step: self._looked_up(step, target))
        amax = _largest(tile, self.source_type, self.block)
        codes = self._search(tile, amax, target) if self.rule == "best" else self._rule(amax)
        place = _Place.of(self.block, tile.tiling, tile.row, tile.column)

        def encode(step: Step) -> list[Value]:
            stored = self._elements(step, amax, codes, target)
            if target.words or tile.tiling.unrolled:
                return [stored]
            # This pass reads from cache, so it is the time to bring in the next tile.
            return [step.prefetch(Stream("source", self.source_type.bits), tile.columns), stored]

        return self._store_scales(place, amax, codes, tile.member.equals(0)) + tile.each(encode)

    def _looked_up(self, step: Step, target: Target) -> list[Value]:
        place = _Place.of(self.block, step.tiling, step.row, step.column, step.count)
        amax = place.load("largest", U32)
        codes = self._rule(amax)
        return [*self._store_scales(place, amax, codes, place.is_origin), self._elements(step, amax, codes, target)]

    def _rule(self, amax: Value) -> Value:
        return scales.scale_codes(amax, self.scheme, self.rule, self._tensor)

    def _is_bad(self, amax: Value) -> Value:
        bad, tensor = amax > scales.INFINITY - 1, self._tensor
        return bad if tensor is None else bad | ~is_finite(tensor)

    def _store_scales(self, place: _Place, amax: Value, codes: Value, wanted: Value) -> list[Value]:
        return (
            []
            if self.back_to
            else [place.store("scales", scales.with_nan(codes, self._is_bad(amax), self.scheme), wanted)]
        )

    def _search(self, tile: Tile, amax: Value, target: Target) -> Value:
        def attempt(position: Value, least_error: Value, best: Value) -> list[Value]:
            codes = scales.candidate(position, amax, self.scheme, self._tensor)
            trial = BlockScales(self.scheme, codes, self._tensor, target)
            (error,) = tile.fold(
                [least_error.like(0)],
                lambda step, total: [trial.add_errors(total, *_read(step, self.source_type), amax)],
            )
            better = (error < least_error) | position.equals(0)
            return [select(better, error, least_error), select(better, codes.convert(U32), best)]

        count = constant(scales.candidate_count(self.scheme), U32)
        _, best = loop(count, [constant(0, F32, amax.lanes), amax.like(0)], attempt)
        return best.convert(unsigned(self.scheme.scale.bits))

    def _elements(self, step: Step, amax: Value, scale_codes: Value, target: Target) -> Value:
        scheme, bad = self.scheme, self._is_bad(amax)
        blocks = BlockScales(scheme, scale_codes, self._tensor, target)
        quotients, format = blocks.quotients(*_read(step, self.source_type), amax, self.rounding)
        codes = cast(
            quotients, format, scheme.element, self.rounding, noise=step_noise(step, self.seed), never_nan=True
        )
        if self.back_to:
            blocks = blocks._replace(codes=scales.with_nan(scale_codes, bad, scheme))
            return step.store(Stream("result", self.back_to.bits), blocks.products(codes, self.back_to))
        kept = select(bad, 0, constant(0xFF, U8))
        return step.store(data_stream(scheme), codes & kept.repeat(codes.lanes // kept.lanes))


@dataclass(frozen=True)
class Dequantize(Work):
    scheme: Scheme
    block: Block
    format: Format

    @property
    def buffers(self) -> tuple[str, ...]:
        return ("data", "scales", "result", *(part.name for part in parts_of(self.scheme)[2:]))

    @property
    def widens(self) -> bool:
        return True

    def values(self, step: Step, target: Target) -> Value:
        """The step's codes in `format`. `SquaredNorms` reads them too."""
        scheme = self.scheme
        tensor = memory.load_scalar("tensor_scale", F32) if scheme.two_level else None
        place = _Place.of(self.block, step.tiling, step.row, step.column, step.count)
        blocks = BlockScales(scheme, place.load("scales", unsigned(scheme.scale.bits)), tensor, target)
        if isinstance(scheme, AsymmetricScheme):
            zero_points = to_float32(place.load("zero_points", unsigned(scheme.zero_point.bits)), scheme.zero_point)
            stored = to_float32(step.load(data_stream(scheme)), scheme.element)
            times = stored.lanes // zero_points.lanes
            return cast((stored - zero_points.repeat(times)) * blocks.values.repeat(times), FLOAT32, self.format)
        return blocks.products(step.load(data_stream(scheme)), self.format)

    def effects(self, tile: Tile, target: Target) -> Sequence[Value]:
        return tile.each(lambda step: [step.store(Stream("result", self.format.bits), self.values(step, target))])
