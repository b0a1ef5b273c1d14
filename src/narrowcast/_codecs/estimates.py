"""Estimates of `errors.add_errors` that cost half as much, and a test of whether they can be trusted to choose."""

from collections.abc import Container
from functools import reduce
from typing import Literal, TypeAlias

from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import nearest_value
from narrowcast._codecs.division import unit_of
from narrowcast._codecs.errors import run_columns
from narrowcast._ir.reductions import group_sum
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, lookup_words, patterns
from narrowcast._spec.formats import E8M0, FloatFormat, Format, least_positive
from narrowcast._spec.schemes import LARGEST_SEARCHED_BLOCK, Scheme

Method: TypeAlias = Literal["plain", "subnormals", "table"]
_LAST_INTERVAL = 30


def method_for(scheme: Scheme, available: Container[Method]) -> Method | None:
    """None if estimates would not pay. Each method needs a fused multiply-add."""
    element = scheme.element
    if least_positive(element) < 2.0**-20 or element.max > 2.0**20:
        return None
    if not isinstance(element, FloatFormat):
        return "plain"
    if scheme.scale == E8M0 and element.bits > 4:
        # Doubling the scale of a float with many binades changes few errors, if any, so most blocks would be ties.
        return None
    if "table" in available and 2 * element.max / least_positive(element) <= _LAST_INTERVAL:
        return "table"
    return "subnormals" if "subnormals" in available and element.bias >= 1 else "plain"


def _float_differences(columns: list[Value], divisors: Value, format: FloatFormat, clips: bool) -> list[Value]:
    """Each quotient less the format's nearest value. A tie may go either way."""
    reciprocals, differences = divisors.rough_reciprocal(), []
    for column in columns:
        quotients = column * reciprocals.spread_over(column)
        clamped = quotients.minimum(format.max) if clips else quotients
        # `shift` times this has the format's spacing at `clamped` as its last bit. Taking it away rounds to that
        # spacing, and adding it back is exact. The floor stays clear of a power of two, where the last bit would halve.
        leading = clamped.maximum(1.5 * 2.0 ** (1 - format.bias))
        shift = leading.like(2.0 ** (23 - format.mantissa_bits))
        differences.append(quotients - leading.multiply_add(shift, leading.multiply_add(-shift, clamped)))
    return differences


def _integer_differences(columns: list[Value], divisors: Value, format: Format) -> list[Value]:
    reciprocals = divisors.rough_reciprocal().spread_over(columns[0])
    # The last bit of this is worth one step.
    large = 3 * 2**22 * least_positive(format)
    differences = []
    for column in columns:
        total = column.multiply_add(reciprocals, column.like(large)).clamp(large + format.min, large + format.max)
        differences.append(column.multiply_add(reciprocals, large - total))
    return differences


def _differences_by_subnormals(columns: list[Value], divisors: Value, format: FloatFormat, clips: bool) -> list[Value]:
    """Each value less the nearest multiple of its divisor, in five steps where `_float_differences` takes seven.

    The quotient is scaled until the format's subnormals are float32's own. Rounding is then a matter of bits alone.
    """
    scaling, dropped_bits = 2.0 ** (format.bias - 127), 23 - format.mantissa_bits
    factors = (divisors.rough_reciprocal() * scaling).spread_over(columns[0])
    back = (divisors * (1 / scaling)).spread_over(columns[0])
    differences = []
    for column in columns:
        raised = (column * factors).raw + (1 << (dropped_bits - 1))
        raised = raised.minimum(F32.pattern(format.max * scaling)) if clips else raised
        nearest = (raised >> dropped_bits << dropped_bits).bitcast(F32)
        differences.append(nearest.multiply_add(back, -column))
    return differences


def _differences_by_table(columns: list[Value], divisors: Value, format: FloatFormat, clips: bool) -> list[Value]:
    """As `_float_differences`, in five steps. An *interval* is half the least value, and holds no midpoint."""
    interval = least_positive(format) / 2
    middles = [(index + 0.5) * interval for index in range(_LAST_INTERVAL + 1)]
    table = nearest_value(patterns([F32.pattern(middle) for middle in (*middles, 0)], U32).bitcast(F32), format)
    reciprocals = divisors.rough_reciprocal().spread_over(columns[0])
    # The sum's last bit is worth an interval, and it rounds down. The least quotients get index -1, the table's last.
    large = 2**23 * interval
    differences = []
    for column in columns:
        index = column.multiply_add(reciprocals, column.like(large - interval / 2)).raw
        index = index.minimum(F32.pattern(large) + _LAST_INTERVAL) if clips else index
        nearest = lookup_words(table.raw, index).bitcast(F32)
        differences.append(column.multiply_add(reciprocals, -nearest))
    return differences


def _sum_of_squares(terms: list[Value]) -> Value:
    # Two sums, so that each multiply-add need not wait for the last.
    sums = [term * term for term in terms[:2]]
    for position, term in enumerate(terms[2:]):
        sums[position % 2] = term.multiply_add(term, sums[position % 2])
    return reduce(Value.__add__, sums)


def add_estimates(
    method: Method, clips: bool, blocks: BlockScales, totals: Value, values: Value, source: Format, amax: Value
) -> Value:
    """As `add_errors`, within the bound that `are_apart` allows for. Without `clips`, the block `is_in_range`."""
    columns, element, unit = run_columns(blocks, values, source), blocks.scheme.element, unit_of(amax)
    runs_per_block, step = columns[0].lanes // totals.lanes, blocks.values * unit
    if not isinstance(element, FloatFormat):
        differences = _integer_differences(columns, blocks.values, element)
    elif method == "subnormals":
        in_units = [column * unit.spread_over(column) for column in columns]
        differences = _differences_by_subnormals(in_units, step, element, clips)
    elif method == "table" and columns[0].lanes % 16 == 0:
        differences = _differences_by_table(columns, blocks.values, element, clips)
    else:
        differences = _float_differences(columns, blocks.values, element, clips)
    sums = group_sum(_sum_of_squares(differences), runs_per_block)
    return totals + sums if method == "subnormals" else sums.multiply_add(step * step, totals)


def is_in_range(blocks: BlockScales, amax: Value) -> Value:
    """Where every quotient is too small to round past a float's largest value."""
    element = blocks.scheme.element
    assert isinstance(element, FloatFormat)
    return amax.bitcast(F32) < blocks.values * (element.max * (1 + 2.0 ** -(element.mantissa_bits + 3)))


def estimates_hold(method: Method, first: BlockScales, last: BlockScales, amax: Value) -> Value:
    """Where no step of an estimate can overflow, or lose a part that matters to underflow. It takes two candidates."""

    def is_within(bits: Value, power: int) -> Value:
        least, most = F32.pattern(2.0**-power), F32.pattern(2.0**power)
        return bits - least < most - least

    unit, element = unit_of(amax), first.scheme.element
    # Every candidate is within a factor of 8 of the first.
    hold = is_within(amax, 80) & is_within((first.values * unit).raw, 30)
    if method == "subnormals":
        assert isinstance(element, FloatFormat)
        # A float's last candidate is its largest. The factor that scales its quotients must be normal.
        hold &= last.values * unit < 2.0 ** (element.bias - 1)
    return hold


def are_apart(least: Value, runner_up: Value, scheme: Scheme) -> Value:
    """Whether two estimates are so far apart that the errors themselves must be in the same order.

    A value is under 2 units, and its nearest multiple of the scale under 4. Their roundings, the rough reciprocal, and
    a quotient that falls on the wrong side of a tie, put an element's estimated difference within 2^-20 of that of
    `run_errors`. Summing adds 2^-19 of the whole. So for n elements, the root of an estimate E is within
    d = sqrt(n) 2^-20 + sqrt(E) 2^-19 of the root of the error.

    Two roots must be over 2d apart, which holds if (E2 - E1)^2 > 16 d^2 E2.
    """
    rows, columns = scheme.block or (-1, -1)
    elements = rows * columns if min(rows, columns) > 0 else LARGEST_SEARCHED_BLOCK
    gap = runner_up - least
    return gap * gap > runner_up * (runner_up * 2.0**-33 + elements * 2.0**-35)
