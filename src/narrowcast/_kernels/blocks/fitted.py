"""The work of `quantize` and `fake_quantize`, for schemes whose scales are fitted by least squares.

Nested scales take two launches. `FitLines` leaves each block's line in scratch buffers, and `QuantizeFitted` finds the
super scales from those. So no thread has to hold a whole super block.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from narrowcast._codecs import fitting, floats, nesting
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import cast, is_finite, to_float32
from narrowcast._codecs.efforts import Effort, effort_for
from narrowcast._codecs.fitting import Extremes, Line, Sums
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import BOOL, F32, U8, U32, signed, unsigned
from narrowcast._ir.values import Value, concatenate, constant, select
from narrowcast._kernels.blocks.grid import data_buffer, part_block
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._kernels.blocks.spans import BlockSpan
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.operands import step_noise
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import distinct
from narrowcast._spec.formats import FLOAT32, FloatFormat, Format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import FittedScheme

_EVERY_BLOCK = constant(1, BOOL)


@dataclass(frozen=True)
class QuantizeFitted(Quantize):
    scheme: FittedScheme
    is_ragged: bool = False
    """Whether a row ends within a block. The zeros that are read past it must then be left out of the fit."""

    @property
    def searches(self) -> bool:
        return True

    @property
    def least_lanes(self) -> int:
        return fitting.run_length(self.block.columns)

    @property
    def lines(self) -> tuple[str, ...]:
        """The scratch buffers of nested scales, with a float32 for each block."""
        names = ("fitted_scales", "fitted_offsets") if self.scheme.offset else ("fitted_scales",)
        return tuple(map(self.buffer_of, names)) if self.scheme.super_block else ()

    @property
    def buffers(self) -> tuple[str, ...]:
        return distinct(super().buffers, self.lines)

    @property
    def _effort(self) -> Effort:
        return effort_for(self.scheme, self.rule)

    def effects(self, tile: Tile) -> Sequence[Value]:
        parts, is_bad = self._nested_parts(tile) if self.scheme.super_block else self._own_parts(tile)
        blocks, stores = BlockScales(self.scheme, parts), []
        for part in parts_of(self.scheme):
            if part.per == "block" and not self.back_to:
                span = BlockSpan(part_block(part, self.block), tile.origin)
                is_swizzled = self.swizzled is not None and part.is_swizzled
                stores.append(span.store(self.buffer_of(part.name), parts[part.name], _EVERY_BLOCK, is_swizzled))
        line = Line(blocks.values, blocks.offsets, blocks.zero_points)

        def encode(step: Step) -> list[Value]:
            noise = step_noise(step, self.seed)
            codes = fitting.encode(line, self.scheme.element, self._values(step), self.rounding, noise)
            codes &= select(is_bad, 0, constant(0xFF, U8)).spread_over(codes)
            if self.back_to:
                return [step.store(Buffer(self.result, self.back_to.bits), blocks.decode(codes, self.back_to))]
            if self.is_ragged:
                # Under an offset or a zero point, the zeros past the end of the row have other codes than 0.
                codes = select(step.valid, codes, 0)
            return [step.store(data_buffer(self.scheme, self.buffer_of("data")), codes)]

        return [*stores, *tile.each(encode), *self.once_per_launch(tile)]

    def _own_parts(self, tile: Tile) -> tuple[dict[str, Value], Value]:
        """The codes of each part but the data, and which blocks get a NaN scale and zeros for the rest."""
        line, is_bad = self._fitted(tile)
        formats = {part.name: part.format for part in parts_of(self.scheme)}
        terms = {"scales": line.scale, "zero_points": line.zero_point, "offsets": line.offset}
        parts = {name: _stored(term, formats[name], is_bad) for name, term in terms.items() if term is not None}
        return {**parts, "scales": _nan_where(is_bad, parts["scales"], self.scheme.scale)}, is_bad

    def _nested_parts(self, tile: Tile) -> tuple[dict[str, Value], Value]:
        scheme, span = self.scheme, BlockSpan(self.block, tile.origin)
        assert scheme.super_block
        count = scheme.super_block // self.block.columns
        formats = [format for format in (scheme.scale, scheme.offset) if format]
        around = [concatenate([row.load_whole_groups(name, U32, count) for row in span.rows]) for name in self.lines]
        is_bad = ~is_finite(group_maximum(around[0] & 0x7FFFFFFF, count))
        supers = [
            select(is_bad, 0, nesting.super_scales(each, count, format))
            for each, format in zip(around, formats, strict=True)
        ]
        fitted = Line(*(span.load(name, U32).bitcast(F32) for name in self.lines))
        integers = nesting.choose_integers(scheme, self._effort, fitted, Line(*supers), self._measure(tile))
        is_bad_block = is_bad.spread_over(integers.scale)
        codes = [_stored(each, format, is_bad_block) for each, format in zip(integers.terms, formats, strict=True)]
        parts = parts_of(scheme)[1:]
        supers[0] = _nan_where(is_bad, supers[0], parts[-1].format)
        return {part.name: each for part, each in zip(parts, [*codes, *supers], strict=True)}, is_bad_block

    def _fitted(self, tile: Tile) -> tuple[Line, Value]:
        extremes = self._extremes(tile)
        is_bad = ~extremes.is_finite
        if importance := self.importance_in(tile):
            is_bad |= importance.is_bad
        return fitting.fit(self.scheme, self._effort, extremes, self._measure(tile)), is_bad

    def _values(self, step: Step) -> Value:
        return to_float32(self.source.read(step), self.source.format)

    def _measure(self, tile: Tile) -> fitting.Measure:
        importance = self.importance_in(tile)

        def measure(line: Line, names: Sequence[str]) -> Sums:
            def add(step: Step, *totals: Value) -> list[Value]:
                sums, valid = dict(zip(names, totals, strict=True)), step.valid if self.is_ragged else None
                factors = importance.read(step) if importance else None
                return list(fitting.add_sums(sums, line, self.scheme, self._values(step), valid, factors).values())

            return dict(zip(names, tile.fold([line.scale.like(0)] * len(names), add), strict=True))

        return measure

    def _extremes(self, tile: Tile) -> Extremes:
        """They are found as integer keys, among which NaN and infinity lie beyond all else."""
        format = self.source.format
        if self.scheme.is_symmetric:
            largest = to_float32(nesting.from_magnitude_keys(self._largest(tile, nesting.by_magnitude)), format)
            return Extremes(largest, largest)
        lowest = ~self._largest(tile, lambda bits: ~_by_value(bits))
        return Extremes(
            *(to_float32(_from_value_keys(keys), format) for keys in (lowest, self._largest(tile, _by_value)))
        )

    def _largest(self, tile: Tile, keys_of: Callable[[Value], Value]) -> Value:
        def update(step: Step, largest: Value) -> list[Value]:
            keys = keys_of(self.source.read(step))
            return [largest.maximum(select(step.valid, keys, 0) if self.is_ragged else keys)]

        lanes = tile.tiling.lanes
        (keys,) = tile.fold([constant(0, unsigned(self.source.format.bits), tile.origin.lanes)], update)
        return group_maximum(keys, lanes // self.block.per_step(lanes))


@dataclass(frozen=True)
class FitLines(QuantizeFitted):
    """The first launch for nested scales. A block that is not finite gets a NaN scale."""

    @staticmethod
    def before(work: QuantizeFitted) -> "FitLines":
        """It leaves out what makes no difference to the lines, so that fewer kernels are compiled."""
        lines = FitLines(work.source, work.scheme, work.block, work.rule, "nearest", result=work.result)
        return replace(lines, importance=work.importance, is_ragged=work.is_ragged)

    @property
    def buffers(self) -> tuple[str, ...]:
        return distinct(self.source_buffers, self.lines)

    def effects(self, tile: Tile) -> Sequence[Value]:
        line, is_bad = self._fitted(tile)
        span, terms = (
            BlockSpan(self.block, tile.origin),
            line._replace(scale=select(is_bad, math.nan, line.scale)).terms,
        )
        return [span.store(name, term.raw, _EVERY_BLOCK) for name, term in zip(self.lines, terms, strict=True)]


def _stored(values: Value, format: Format, is_bad: Value) -> Value:
    return select(is_bad, 0, cast(values, FLOAT32, format, overflow="saturate", never_nan=True))


def _nan_where(is_bad: Value, codes: Value, format: Format) -> Value:
    assert isinstance(format, FloatFormat)
    return select(is_bad, floats.nan_code(format), codes)


def _by_value(bits: Value) -> Value:
    """Unsigned keys in the order of the floats that have these bits."""
    top = bits.type.bits - 1
    return bits ^ ((bits.bitcast(signed(top + 1)) >> top).raw | 1 << top)


def _from_value_keys(keys: Value) -> Value:
    top = keys.type.bits - 1
    return keys ^ (((~keys).bitcast(signed(top + 1)) >> top).raw | 1 << top)
