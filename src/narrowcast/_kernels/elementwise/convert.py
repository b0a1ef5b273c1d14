"""The work of `cast`, `encode`, `decode`, `transcode` and `round`."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs import portable
from narrowcast._codecs.conversion import LANE_TYPES, cast
from narrowcast._codecs.rounding import Unrounded
from narrowcast._codecs.scaled_casts import ScaledCast
from narrowcast._ir import memory
from narrowcast._ir.control import when
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import U8, U32
from narrowcast._ir.values import Value, patterns, select
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.work import ElementwiseWork
from narrowcast._kernels.operands import Scalar, ValueType, read_values, scalar_buffers, scalar_numbers, step_noise
from narrowcast._kernels.steps import Step
from narrowcast._spec.formats import BFLOAT16, FLOAT32, FLOAT64, Format, is_narrow


@dataclass(frozen=True)
class Convert(ElementwiseWork):
    """source x source_scale / scale, as codes of `format`; or, with `back_to`, as their values in that format."""

    source: Buffer
    source_type: ValueType
    result: Buffer
    format: Format
    rounding: str
    overflow: str
    source_scale: Scalar | None = None
    scale: Scalar | None = None
    seed: Scalar | None = None
    back_to: Format | None = None

    @property
    def walked(self) -> tuple[Buffer, ...]:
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

    def scaled_cast(self, source: Format) -> ScaledCast:
        # After a RangeError the result is unspecified, so the check may share the quickest policy.
        overflow = None if self.overflow == "raise" else self.overflow
        factor = self.source_scale.scale() if self.source_scale else None
        divisor = self.scale.scale() if self.scale else None
        return ScaledCast(source, self.format, self.rounding, overflow, self.back_to, factor, divisor)

    def step_effects(self, step: Step) -> Sequence[Value]:
        codes, source = read_values(step, self.source, self.source_type)
        scaled, noise = self.scaled_cast(source), step_noise(step, self.seed)
        effects = [step.store(self.result, scaled.traced(codes, noise))]
        if self.overflow == "raise":
            effects.append(self._report(step, *scaled.unrounded(codes), noise))
        return effects

    def _may_be_bad(self, values: Value, source: Format, wide: Format) -> Value:
        """A cheap test, which every value that is NaN or overflows fails."""
        format = BFLOAT16 if source == BFLOAT16 and is_narrow(self.format) else wide
        tested = Unrounded.of(cast(values, source, format), format)
        limit = LANE_TYPES[format].pattern(min(self.format.max, format.max))
        # As unsigned bits, a negative value is above every limit.
        return (tested.magnitude if self.format.min < 0 else tested.bits) > limit

    def _report(self, step: Step, values: Value, source: Format, noise: Value | None) -> Value:
        """Keep the complement of the first bad element's index, so that a zeroed report means there is none."""
        wide = FLOAT64 if source == FLOAT64 else FLOAT32
        unrounded = Unrounded.of(cast(values, source, wide), wide)
        bad = portable.out_of_range(unrounded, self.format, self.rounding, noise) & step.valid
        reports = [_report_first(row, bad_in_row) for row, bad_in_row in zip(step.rows, step.split(bad), strict=True)]
        return when(self._may_be_bad(values, source, wide), reports)


def _report_first(row: Step, bad: Value) -> Value:
    lanes = row.lanes
    # The first bad lane's distance from the step's end, or zero if there is none, which also skips the store.
    from_the_end = group_maximum(select(bad, patterns(range(lanes, 0, -1), U8), 0), lanes).convert(U32)
    first = row.first_index + (lanes - from_the_end).convert(row.tiling.index)
    return memory.store_maximum("report", ~first, offset=first.like(0), size=from_the_end)
