"""What each rule of a fitted scheme tries. `fitting.py` and `nesting.py` explain the words."""

from typing import NamedTuple

from narrowcast._spec.formats import INT8, TableFormat
from narrowcast._spec.schemes import FittedScheme


class Effort(NamedTuple):
    starts: tuple[tuple[float, ...], ...]
    """Where each puts a block's extremes, as codes' values: the one of the largest magnitude, or the lowest and the
    highest."""
    refinements: int = 0
    """How many further attempts begin from the best line."""
    neighbours: tuple[tuple[int, int], ...] = ((0, 0),)
    """Of nested scales: the steps to try, from the nearest integer scale and the nearest integer offset."""


_NEAR_SCALES = ((0, 0), (1, 0), (-1, 0))
_NEAR_SCALES_AND_OFFSETS = (*_NEAR_SCALES, (0, 1), (0, -1))


def effort_for(scheme: FittedScheme, rule: str) -> Effort:
    """The rule "fit" tries just enough to beat the encoder of the tool that owns a scheme. Past what "best" tries, a
    language model's squared error falls by about 1%."""
    is_best = rule == "best"
    if isinstance(scheme.element, TableFormat):
        return _for_table(scheme, is_best)
    return _for_signed(scheme, is_best) if scheme.is_symmetric else _for_unsigned(scheme, is_best)


def _evenly(first: float, last: float, count: int) -> tuple[tuple[float], ...]:
    return tuple((first + (last - first) * step / (count - 1),) for step in range(count))


def _for_table(scheme: FittedScheme, is_best: bool) -> Effort:
    """A table's two halves differ, so the extreme is tried in each."""
    low, high = scheme.element.min, scheme.element.max
    if is_best:
        starts = _evenly(1.08 * low, 0.8 * low, 5) + _evenly(1.08 * high, 0.8 * high, 5)
        return Effort(starts, neighbours=_NEAR_SCALES)
    return Effort(((high,),) if low == -high else _evenly(low, 0.9 * low, 2) + _evenly(high, 0.9 * high, 2))


def _for_signed(scheme: FittedScheme, is_best: bool) -> Effort:
    """The extreme goes to the negative end, which is the longer, and the scale takes the sign that this needs."""
    if scheme.element == INT8:
        return Effort(_evenly(127, 120, 8) if is_best else ((127,),))
    end = scheme.element.min
    if is_best:
        return Effort(_evenly(end - 0.6, end + max(-end / 6, 1), 8), neighbours=_NEAR_SCALES)
    return Effort(_evenly(end - 0.3, end + max(-end / 12, 0.6), 4) if scheme.super_block else ((end,),))


def _for_unsigned(scheme: FittedScheme, is_best: bool) -> Effort:
    """Each extreme is put some way beyond its end of the codes. A longer block gains from clipping more."""
    assert scheme.block
    if is_best:
        overshoots: tuple[float, ...] = (-0.5, 0, 0.5) if scheme.block[1] <= 32 else (0, 0.6, 1.4)
    else:
        overshoots = (-0.3, 0.3) if scheme.super_block else (0,)
    starts = tuple((-below, scheme.element.max + above) for below in overshoots for above in overshoots)
    return Effort(starts, refinements=int(len(starts) > 1), neighbours=_NEAR_SCALES_AND_OFFSETS)
