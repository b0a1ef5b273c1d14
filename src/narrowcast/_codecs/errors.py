"""The squared error of a block under a scale, by which `rule="best"` chooses; and a quicker estimate of it.

`amax` is the bits of each block's largest magnitude, as a float32. Errors are in units of about that magnitude.
"""

from collections.abc import Callable

from narrowcast._codecs import scales
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import nearest_value, to_float32
from narrowcast._ir.transposes import deinterleave
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, node
from narrowcast._spec.formats import BFLOAT16, E8M0, FloatFormat, Format, least_positive
from narrowcast._spec.schemes import LARGEST_SEARCHED_BLOCK, Scheme

ERROR_RUN = 16
"""Errors are summed as a tree over runs of this many columns, and the runs one after another, on every back end."""


def _run_length(blocks: BlockScales, values: Value) -> int:
    return min(ERROR_RUN, values.lanes // blocks.codes.lanes)


def _columns(blocks: BlockScales, values: Value, source: Format) -> list[Value]:
    """Each column of the runs, as float32, with one run in each lane. Their sums then need no shuffle."""
    if isinstance(blocks.scheme.element, FloatFormat):
        # A float's error is the same for both signs.
        values &= values.type.mask >> 1
    length = _run_length(blocks, values)
    if source != BFLOAT16 or length == 1:
        return deinterleave(to_float32(values, source), length)
    # Moved in pairs, bfloat16 values take under half the shuffles.
    pairs = deinterleave(values.bitcast(U32), length // 2)
    return [half.bitcast(F32) for pair in pairs for half in (pair << 16, pair & 0xFFFF0000)]


def _add_runs(totals: Value, runs: Value) -> Value:
    runs_per_block = runs.lanes // totals.lanes
    for run in range(runs_per_block):
        totals += runs[run::runs_per_block]
    return totals


def run_errors(
    blocks: BlockScales, values: Value, source: Format, amax: Value, divide: Callable[[Value], Value]
) -> Value:
    """Each run's squared error under nearest rounding. `divide` gives a column's quotients by the scales."""
    unit = scales.error_unit(amax)
    sums = []
    for column in _columns(blocks, values, source):
        rounded = nearest_value(divide(column), blocks.scheme.element)
        error = column * unit.spread_over(column) - rounded * (blocks.values * unit).spread_over(column)
        sums.append(error * error)
    while len(sums) > 1:
        sums = [first + second for first, second in zip(sums[0::2], sums[1::2], strict=True)]
    return sums[0]


def add_errors(blocks: BlockScales, totals: Value, values: Value, source: Format, amax: Value) -> Value:
    """Each block's running error, after these values. `run_errors` is one node, so lowering can pick the division."""
    operands, attribute = [values, *blocks.parts.values(), amax], (blocks.scheme, tuple(blocks.parts), source)
    return _add_runs(totals, node("run_errors", F32, values.lanes // _run_length(blocks, values), operands, attribute))


# ---- Estimates ----


def estimates_suit(scheme: Scheme) -> bool:
    element = scheme.element
    # Doubling the scale of a float with many binades changes few errors, if any, so most blocks would be ties.
    ties_often = scheme.scale == E8M0 and isinstance(element, FloatFormat) and element.bits > 4
    return not ties_often and least_positive(element) >= 2.0**-20 and element.max <= 2.0**20


def _nearest_or_tied(quotients: Value, format: Format) -> Value:
    """As `nearest_value`, in fewer steps, but a tie may go either way."""
    if not isinstance(format, FloatFormat):
        return nearest_value(quotients, format)
    clamped = quotients.minimum(format.max)
    # `shift` times this has the format's spacing at `clamped` as its last bit. Taking it away rounds to that spacing,
    # and adding it back is exact. The floor stays clear of a power of two, under which the last bit would halve.
    leading = clamped.maximum(1.5 * 2.0 ** (1 - format.bias))
    shift = leading.like(2.0 ** (23 - format.mantissa_bits))
    return leading.multiply_add(shift, leading.multiply_add(-shift, clamped))


def add_estimates(blocks: BlockScales, totals: Value, values: Value, source: Format, amax: Value) -> Value:
    """As `add_errors`, within the bound that `are_apart` allows for. It needs a fused multiply-add."""
    columns = _columns(blocks, values, source)
    reciprocals = blocks.values.rough_reciprocal().spread_over(columns[0])
    # Two sums, so that each multiply-add need not wait for the last.
    sums = [columns[0].like(0)] * 2
    for position, column in enumerate(columns):
        quotients = column * reciprocals
        error = quotients - _nearest_or_tied(quotients, blocks.scheme.element)
        sums[position % 2] = error.multiply_add(error, sums[position % 2])
    step = blocks.values * scales.error_unit(amax)
    return _add_runs(totals, (sums[0] + sums[1]) * (step * step).spread_over(sums[0]))


def estimates_hold(default: BlockScales, amax: Value) -> Value:
    """Where no step of an estimate can overflow, or lose a part that matters to underflow."""

    def is_within(bits: Value, power: int) -> Value:
        least, most = F32.pattern(2.0**-power), F32.pattern(2.0**power)
        return bits - least < most - least

    # Every candidate is within a factor of 8 of the default.
    return is_within(amax, 80) & is_within((default.values * scales.error_unit(amax)).raw, 30)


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
