"""Fitting a block's scale, and its offset or zero point, to its values by least squares.

A *line* takes a code's value c to (c - zero point) x scale + offset. One *attempt* rounds a block under a line, and
solves for the line that suits those codes best. The first attempts begin from *starts*, which stretch the block's
extremes over the codes in different ways. Further ones begin from the best line so far.

All of it is float32 arithmetic in one fixed order, so every back end finds the same line. Sums are of codes and of
*residuals*, which are counted in codes too. So they neither overflow nor vanish, however large the values are.
"""

import math
from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple

from narrowcast._codecs import tables
from narrowcast._codecs.conversion import cast, is_finite, nearest_value
from narrowcast._codecs.efforts import Effort
from narrowcast._ir.control import loop
from narrowcast._ir.reductions import group_fold
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, constant, select
from narrowcast._spec.formats import FLOAT32, INT8, Format, TableFormat
from narrowcast._spec.schemes import FittedScheme

_LEAST_SCALE = 2.0**-126
"""Of a start. Solving may halve it, and its reciprocal is still finite."""


def run_length(block_columns: int) -> int:
    """Each run of so many columns is summed by folding it in half, and the runs are added one after another."""
    return min(block_columns, 32)


class Line(NamedTuple):
    """A float32 lane for each block. A term that the scheme lacks is None."""

    scale: Value
    offset: Value | None = None
    zero_point: Value | None = None

    @property
    def terms(self) -> list[Value]:
        return [term for term in self if term is not None]

    def with_terms(self, terms: Sequence[Value]) -> "Line":
        remaining = iter(terms)
        return Line(next(remaining), *(None if term is None else next(remaining) for term in self[1:]))

    def unless(self, condition: Value, other: "Line") -> "Line":
        return self.with_terms([select(condition, *pair) for pair in zip(other.terms, self.terms, strict=True)])

    def positions(self, values: Value) -> Value:
        """The code's value that would give each of these values. A product is much quicker than a quotient."""
        if self.offset is not None:
            values -= self.offset.spread_over(values)
        values *= (self.scale.like(1) / self.divisor).spread_over(values)
        return values if self.zero_point is None else values + self.zero_point.spread_over(values)

    @property
    def divisor(self) -> Value:
        """Under a scale of zero, or one whose reciprocal could overflow, the quotients are zeros."""
        return select((self.scale.raw & 0x7FFFFFFF) < F32.pattern(_LEAST_SCALE / 2), math.inf, self.scale)


class Extremes(NamedTuple):
    """Of each block. Without an offset or a zero point, both are the value of the largest magnitude."""

    low: Value
    high: Value

    @property
    def is_finite(self) -> Value:
        return is_finite(self.low) & is_finite(self.high)


Sums = dict[str, Value]
"""Each block's sum of a product of factors, by their initials: "c" is a code's value less the zero point, and "r" is
the residual. So "cr" is the sum of c x r, and "" is the number of values. Each term counts by its importance."""
Measure = Callable[[Line, Sequence[str]], Sums]
"""Gives the sums of these names, under a line."""


def add_sums(
    totals: Sums, line: Line, scheme: FittedScheme, values: Value, valid: Value | None, importance: Value | None
) -> Sums:
    """The totals after some more of the blocks' float32 values, of which only the `valid` ones count."""
    assert scheme.block
    positions, run = line.positions(values), run_length(scheme.block[1])
    codes = _nearest(positions, scheme.element)
    factors = {"": values.like(1), "c": codes, "r": positions - codes}
    if line.zero_point is not None:
        factors["c"] -= line.zero_point.spread_over(codes)
    if valid is not None:
        factors = {name: select(valid, factor, 0) for name, factor in factors.items()}
    products = {name: factors[name] if name in factors else factors[name[0]] * factors[name[1]] for name in totals}
    if importance is not None:
        products = {name: product * importance for name, product in products.items()}
    return {name: _add_runs(total, products[name], run) for name, total in totals.items()}


def _nearest(positions: Value, element: Format) -> Value:
    return tables.nearest(positions, element) if isinstance(element, TableFormat) else nearest_value(positions, element)


def _add_runs(totals: Value, terms: Value, length: int) -> Value:
    runs = terms[::length] * length if terms.uniform is not None else group_fold(terms, length, add)
    runs_per_block = runs.lanes // totals.lanes
    for run in range(runs_per_block):
        totals += runs[run::runs_per_block]
    return totals


def pick(position: Value, numbers: Sequence[float]) -> Value:
    """The float32 at a position of a list. Any later position gives the last."""
    bits = constant(F32.pattern(numbers[-1]), U32)
    for index, number in enumerate(numbers[:-1]):
        bits = select(position.equals(index), F32.pattern(number), bits)
    return bits.bitcast(F32)


def _at_most_zero(values: Value) -> Value:
    return select(values < 0, values, 0)


def _start(scheme: FittedScheme, extremes: Extremes, targets: Sequence[Value]) -> Line:
    """The line on which the extremes lie at the `targets`, which are codes' values."""
    if scheme.is_symmetric:
        scale = extremes.high / targets[0]
        sign, magnitude = scale.raw & 0x80000000, scale.raw & 0x7FFFFFFF
        return Line((sign | magnitude.maximum(F32.pattern(_LEAST_SCALE))).bitcast(F32))
    # Any further apart, and a code times the scale would overflow.
    low, high = (extreme.clamp(FLOAT32.min / 2, FLOAT32.max / 2) for extreme in extremes)
    if scheme.zero_point or scheme.super_block:
        low = _at_most_zero(low)
    if scheme.zero_point:
        high = select(high > 0, high, 0)
    scale = ((high - low) / (targets[1] - targets[0])).maximum(_LEAST_SCALE)
    if scheme.zero_point:
        return Line(scale, zero_point=nearest_value(targets[0] - low / scale, scheme.element))
    offset = low - scale * targets[0]
    return Line(scale, _at_most_zero(offset) if scheme.super_block else offset)


def _solve(scheme: FittedScheme, line: Line, measure: Measure) -> tuple[Line, Value]:
    """The best line for the codes that `line` gives, and its squared error in units of the old scale."""
    if line.offset is None:
        sums = measure(line, ("cc", "cr", "rr"))
        # Codes that are all zero leave the scale as it is.
        stretch = sums["cr"] / select(sums["cc"] > 0, sums["cc"], 1)
        return line._replace(scale=line.scale + line.scale * stretch), sums["rr"] - stretch * sums["cr"]
    sums = measure(line, ("", "c", "r", "cc", "cr", "rr"))
    count, c, r, cc, cr, rr = sums.values()
    determinant = count * cc - c * c
    has_slope = determinant > 0
    shift = select(has_slope, cc * r - c * cr, r) / select(has_slope, determinant, count)
    offset = line.offset + line.scale * shift
    if scheme.super_block:
        # Its offsets cannot be positive.
        shift, offset = select(offset > 0, -line.offset / line.scale, shift), _at_most_zero(offset)
    remainder = cr - shift * c
    stretch = remainder / select(cc > 0, cc, 1)
    error = rr + shift * (shift * count - (r + r)) - stretch * remainder
    return Line(line.scale + line.scale * stretch, offset), error


def fit(scheme: FittedScheme, effort: Effort, extremes: Extremes, measure: Measure) -> Line:
    """The line with the least error. The earlier attempt wins a tie. Blocks that are not finite get any line."""

    def start_at(position: Value) -> Line:
        return _start(scheme, extremes, [pick(position, column) for column in zip(*effort.starts, strict=True)])

    first, attempts = start_at(constant(0, U32)), len(effort.starts) + effort.refinements
    unit = first.scale.like(1) / first.scale

    def attempt(position: Value, least: Value, *terms: Value) -> list[Value]:
        best = first.with_terms(terms)
        line = best.unless(position < len(effort.starts), start_at(position))
        solved, error = _solve(scheme, line, measure)
        ratio = line.scale * unit
        error *= ratio * ratio
        is_better = (error < least) & _is_finite(solved)
        return [select(is_better, error, least), *best.unless(is_better, solved).terms]

    if attempts == 1:
        # With nothing to compare, the error is never worked out.
        solved, _ = _solve(scheme, first, measure)
        best = first.unless(_is_finite(solved), solved)
    else:
        best = first.with_terms(loop(constant(attempts, U32), [unit.like(math.inf), *first.terms], attempt)[1:])
    is_zero = ((extremes.low.raw | extremes.high.raw) << 1).equals(0)
    return best.unless(is_zero, best.with_terms([unit.like(0)] * len(best.terms)))


def _is_finite(line: Line) -> Value:
    return is_finite(line.scale) if line.offset is None else is_finite(line.scale) & is_finite(line.offset)


def encode(line: Line, element: Format, values: Value, rounding: str, noise: Value | None) -> Value:
    """The codes of float32 values. Where a block is not finite they are unspecified."""
    positions = line.positions(values)
    if isinstance(element, TableFormat):
        return tables.encode(positions, element)
    if element == INT8:
        # ggml never writes -128, and a kernel that negates codes could not take it.
        positions = positions.maximum(-element.max)
    return cast(positions, FLOAT32, element, rounding, noise=noise, never_nan=True)
