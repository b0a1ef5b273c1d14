"""The squared error of a block under a scale, by which `rule="best"` chooses.

`amax` is the bits of each block's largest magnitude, as a float32. Errors are in units of about that magnitude.
"""

from collections.abc import Callable

from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import nearest_value, to_float32
from narrowcast._codecs.division import unit_of
from narrowcast._ir.transposes import deinterleave
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, node
from narrowcast._spec.formats import BFLOAT16, FloatFormat, Format

ERROR_RUN = 16
"""Errors are summed as a tree over runs of this many columns, and the runs one after another, on every back end."""


def _run_length(blocks: BlockScales, values: Value) -> int:
    return min(ERROR_RUN, values.lanes // blocks.codes.lanes)


def run_columns(blocks: BlockScales, values: Value, source: Format) -> list[Value]:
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
    blocks: BlockScales,
    values: Value,
    source: Format,
    amax: Value,
    importance: Value | None,
    divide: Callable[[Value], Value],
) -> Value:
    """Each run's squared error under nearest rounding. `divide` gives a column's quotients by the scales."""
    # In these units, squares neither overflow nor vanish.
    unit = unit_of(amax)
    sums = []
    for column in run_columns(blocks, values, source):
        rounded = nearest_value(divide(column), blocks.scheme.element)
        error = column * unit.spread_over(column) - rounded * (blocks.values * unit).spread_over(column)
        sums.append(error * error)
    if importance is not None:
        sums = [square * factor for square, factor in zip(sums, deinterleave(importance, len(sums)), strict=True)]
    while len(sums) > 1:
        sums = [first + second for first, second in zip(sums[0::2], sums[1::2], strict=True)]
    return sums[0]


def add_errors(
    blocks: BlockScales, totals: Value, values: Value, source: Format, amax: Value, importance: Value | None = None
) -> Value:
    """Each block's running error, after these values. `run_errors` is one node, so lowering can pick the division."""
    operands, attribute = [values, *blocks.parts.values(), amax], (blocks.scheme, tuple(blocks.parts), source)
    if importance is not None:
        operands.append(importance)
    return _add_runs(totals, node("run_errors", F32, values.lanes // _run_length(blocks, values), operands, attribute))
