"""The element calls: each is one pass from a source stream to a target stream."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs import division, portable, short_lanes
from narrowcast._codecs.conversion import cast, codes_equal, is_finite, saturate_where, to_float32
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir import memory
from narrowcast._ir.control import rarely, when
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import U8, U32
from narrowcast._ir.values import Value, patterns, select, tabulate
from narrowcast._kernels.operands import Scalar, ValueType, read_values, scalar_buffers, scalar_numbers, step_noise
from narrowcast._kernels.tiles import Step, Stream, Tile
from narrowcast._kernels.work import Work
from narrowcast._lowering.casts import LANE_TYPES
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, FLOAT32, FLOAT64, Format, has_infinity, is_narrow, is_standard_float


class ElementWork(Work):
    """Work whose steps know nothing of each other."""

    @property
    @abstractmethod
    def streams(self) -> tuple[Stream, ...]:
        """The inputs, then the output."""

    @abstractmethod
    def step_effects(self, step: Step, target: Target) -> Sequence[Value]: ...

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(stream.name for stream in self.streams)

    def uses_table(self, target: Target) -> bool:
        """Whether each item starts by building a table, which then pays for more steps."""
        return False

    def effects(self, tile: Tile, target: Target) -> Sequence[Value]:
        return tile.each(lambda step: self.step_effects(step, target))


@dataclass(frozen=True)
class Convert(ElementWork):
    """source x source_scale / scale, as codes of `format`; or, with `back_to`, as their values in that format."""

    source: Stream
    source_type: ValueType
    result: Stream
    format: Format
    rounding: str
    overflow: str
    source_scale: Scalar | None = None
    scale: Scalar | None = None
    seed: Scalar | None = None
    back_to: Format | None = None

    @property
    def streams(self) -> tuple[Stream, ...]:
        return self.source, self.result

    @property
    def buffers(self) -> tuple[str, ...]:
        report = ("report",) if self.overflow == "raise" else ()
        return super().buffers + scalar_buffers(self.source_scale, self.scale, self.seed) + report

    @property
    def numbers(self) -> tuple[str, ...]:
        return scalar_numbers(self.source_scale, self.scale, self.seed)

    @property
    def widens(self) -> bool:
        return self.result.stored_bits > self.source.stored_bits

    def uses_table(self, target: Target) -> bool:
        short = (
            isinstance(self.source_type, Format) and self.source.bits <= target.table_bits and self.result.bits <= 16
        )
        # A plain decode has quicker ways, which lowering knows.
        return short and not self.seed and bool(self.source_scale or self.scale or is_narrow(self.format))

    def step_effects(self, step: Step, target: Target) -> Sequence[Value]:
        codes, source = read_values(step, self.source, self.source_type)
        noise = step_noise(step, self.seed)
        if self.uses_table(target):
            result = tabulate(lambda every: self._finish(*self._scaled(every, source, False), None), codes, source.bits)
        else:
            result = self._finish(*self._unrounded(codes, source, target), noise)
        effects = [step.store(self.result, result)]
        if self.overflow == "raise":
            effects.append(self._report(step, *self._scaled(codes, source, target.multiply_add), noise))
        return effects

    def _unrounded(self, codes: Value, source: Format, target: Target) -> tuple[Value, Format]:
        """The scaled values, or on a CPU, where it can be, bfloat16 values that encode the same."""

        def scaled(half: Value) -> Value:
            return self._scaled(half, FLOAT32, target.multiply_add)[0]

        if (self.source_scale or self.scale) and not target.words and (source == BFLOAT16 or is_narrow(source)):
            if short_lanes.odd_suits(self.format, self.rounding):
                return short_lanes.to_odd(cast(codes, source, BFLOAT16), scaled), BFLOAT16
            if (self.format, self.rounding, self.overflow, self.scale) == (BFLOAT16, "nearest", "nonfinite", None):
                return short_lanes.to_nearest(cast(codes, source, BFLOAT16), scaled), BFLOAT16
        return self._scaled(codes, source, target.multiply_add)

    def _scaled(self, codes: Value, source: Format, shortcut: bool) -> tuple[Value, Format]:
        if not (self.source_scale or self.scale):
            return codes, source
        values = to_float32(codes, source)
        if self.source_scale:
            values *= self.source_scale.scale()
        if not self.scale:
            return values, FLOAT32
        scale = self.scale.scale()
        if not (shortcut and division.shortcut_suits(self.format, self.rounding)):
            return values / scale, FLOAT32
        outside = division.outside_shortcut(values.raw & 0x7FFFFFFF, scale)
        return rarely(outside, values / scale, division.divide_by_shortcut(values, scale)), FLOAT32

    def _finish(self, values: Value, source: Format, noise: Value | None) -> Value:
        # After a RangeError the result is unspecified, so the check may share the quickest policy.
        overflow = None if self.overflow == "raise" else self.overflow
        codes = cast(values, source, self.format, self.rounding, overflow, noise)
        if self.back_to is None:
            return codes
        if (
            not self.scale
            and is_standard_float(self.back_to)
            and max(self.format.max, -self.format.min) <= self.back_to.max
        ):
            return cast(codes, self.format, self.back_to)
        stored = codes if self.format == FLOAT64 and not self.scale else to_float32(codes, self.format)
        if not self.scale:
            return saturate_where(is_finite(stored), stored, self.back_to)
        product = stored * self.scale.scale()
        finite = is_finite(stored) if has_infinity(self.format) else product.equals(product)
        return saturate_where(finite & product.equals(product), product, self.back_to)

    def _report(self, step: Step, values: Value, source: Format, noise: Value | None) -> Value:
        """Keep the complement of the first bad element's index, so that a zeroed report means there is none."""
        wide = FLOAT64 if source == FLOAT64 else FLOAT32
        unrounded = Unrounded.of(cast(values, source, wide), wide)
        screen = BFLOAT16 if source == BFLOAT16 and is_narrow(self.format) else wide
        screened = Unrounded.of(cast(values, source, screen), screen)
        limit = LANE_TYPES[screen].pattern(min(self.format.max, screen.max))
        suspect = (screened.magnitude if self.format.min < 0 else screened.bits) > limit
        bad = portable.out_of_range(unrounded, self.format, self.rounding, noise) & step.valid
        lanes, index = step.tiling.lanes, step.tiling.index
        from_the_end = group_maximum(select(bad, patterns(range(lanes, 0, -1), U8), 0), lanes).convert(U32)
        first = step.first_index + (lanes - from_the_end).convert(index)
        return when(suspect, [memory.store_maximum("report", ~first, first.like(0), from_the_end)])


@dataclass(frozen=True)
class Compare(ElementWork):
    """One bool for each pair of codes: by their values in `format`, or with None by their bits."""

    left: Stream
    right: Stream
    format: Format | None

    @property
    def streams(self) -> tuple[Stream, ...]:
        return self.left, self.right, Stream("result", 8)

    def step_effects(self, step: Step, target: Target) -> Sequence[Value]:
        left, right = step.load(self.left), step.load(self.right)
        equal = codes_equal(left, right, self.format) if self.format else left.equals(right)
        return [step.store(self.streams[-1], equal.convert(U8))]


@dataclass(frozen=True)
class Repack(ElementWork):
    source: Stream
    result: Stream

    @property
    def streams(self) -> tuple[Stream, ...]:
        return self.source, self.result

    def step_effects(self, step: Step, target: Target) -> Sequence[Value]:
        return [step.store(self.result, step.load(self.source))]
