"""Nested scales: a block's scale is a small integer times the float16 one of its super block. So is its offset."""

import math

from narrowcast._codecs.conversion import cast, nearest_value, to_float32
from narrowcast._codecs.efforts import Effort
from narrowcast._codecs.fitting import Line, Measure, pick
from narrowcast._ir.control import loop
from narrowcast._ir.reductions import group_maximum
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, constant, select
from narrowcast._spec.formats import FLOAT16, FLOAT32, Format
from narrowcast._spec.schemes import FittedScheme

_SLACK = 2.0**-13
"""A quotient that passes a float16 by less than this share is not rounded up. It may be that float16, with noise."""


def by_magnitude(bits: Value) -> Value:
    """Keys whose maximum is that of the largest magnitude, sign and all. NaN beats infinity, and a negative value its
    opposite."""
    return bits << 1 | bits >> (bits.type.bits - 1)


def from_magnitude_keys(keys: Value) -> Value:
    return keys >> 1 | keys << (keys.type.bits - 1)


def super_scales(fitted: Value, blocks: int, integers: Format) -> Value:
    """The float16 codes that bring the largest of each so many float32 values to the far end of the `integers`.

    They are rounded away from zero: among float16's subnormals, the nearest could leave a block far too small a scale.
    """
    largest = from_magnitude_keys(group_maximum(by_magnitude(fitted.raw), blocks))
    far_end = max(integers.min, integers.max, key=abs)
    quotients = ((largest & 0x7FFFFFFF).bitcast(F32) * ((1 - _SLACK) / abs(far_end))).raw
    magnitudes = cast(quotients, FLOAT32, FLOAT16, "up", "saturate")
    signs = (largest >> 16).convert(magnitudes.type) & 0x8000
    if integers.min == 0:
        return magnitudes
    return select(magnitudes.equals(0), 0, magnitudes | (signs ^ 0x8000))


def choose_integers(scheme: FittedScheme, effort: Effort, fitted: Line, supers: Line, measure: Measure) -> Line:
    """The integers near the `fitted` line that have the least error. `supers` are float16 codes.

    An offset is subtracted, so its integer counts the fitted offset's magnitude.
    """
    scale_unit, *offset_units = (to_float32(codes, FLOAT16).spread_over(fitted.scale) for codes in supers.terms)
    ideal = fitted.scale / Line(scale_unit).divisor

    def integers_at(position: Value) -> Line:
        steps = [pick(position, column) for column in zip(*effort.neighbours, strict=True)]
        # A step is away from zero, whatever the scale's sign.
        scale = nearest_value(ideal + select(ideal < 0, -steps[0], steps[0]), scheme.scale)
        if fitted.offset is None or scheme.offset is None:
            return Line(scale)
        # The offset makes up for the change of scale, so that the middle code keeps its value.
        wanted = (scale * scale_unit - fitted.scale) * (scheme.element.max / 2) - fitted.offset
        return Line(scale, nearest_value(wanted / Line(offset_units[0]).divisor + steps[1], scheme.offset))

    first = integers_at(constant(0, U32))
    if len(effort.neighbours) == 1:
        return first

    def attempt(position: Value, least: Value, *terms: Value) -> list[Value]:
        integers = integers_at(position)
        offset = None if integers.offset is None else -(integers.offset * offset_units[0])
        residuals = measure(Line(integers.scale * scale_unit, offset), ["rr"])["rr"]
        # Residuals are counted in codes, so they say nothing of a scale of zero.
        error = select(integers.scale.equals(0), FLOAT32.max, residuals * integers.scale * integers.scale)
        is_better = error < least
        return [select(is_better, error, least), *first.with_terms(terms).unless(is_better, integers).terms]

    count = constant(len(effort.neighbours), U32)
    best = first.with_terms(loop(count, [ideal.like(math.inf), *first.terms], attempt)[1:])
    return best.unless(first.scale.equals(0), first)
