"""Scales that are fitted by least squares, as docs/fitted-scales.md describes them.

Blocks are the rows of a float32 matrix, and each per-block number is a column vector.
"""

from typing import NamedTuple

import numpy as np

from tests.oracle.formats import FORMATS, values
from tests.oracle.rounding import round_values

_ZERO, _ONE, _LEAST = np.float32(0), np.float32(1), np.float32(2.0**-126)
_LARGEST = np.finfo(np.float32).max


class Counted(NamedTuple):
    exists: np.ndarray
    importance: np.ndarray


def _plan(scheme, rule):
    """The starts, how many attempts follow from the best line, and the steps from the nearest nested integers."""
    element, is_best = scheme.element, rule == "best"
    steps = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]
    if scheme.zero_point or scheme.offset:
        beyond = [-0.3, 0.3] if scheme.nested else [0]
        if is_best:
            beyond = [0, 0.6, 1.4] if scheme.block[1] > 32 else [-0.5, 0, 0.5]
        return [(-low, element.max + high) for low in beyond for high in beyond], len(beyond) > 1, steps
    if element.kind == "table":
        shares = np.linspace(1.08, 0.8, 5) if is_best else [1, 0.9]
        starts = [end * share for end in (element.min, element.max) for share in shares]
        starts = [1] if element.max == -element.min and not is_best else starts
    elif element.bits == 8:
        starts = range(127, 119, -1) if is_best else [127]
    elif is_best:
        starts = np.linspace(element.min - 0.6, element.min + max(-element.min / 6, 1), 8)
    elif scheme.nested:
        starts = np.linspace(element.min - 0.3, element.min + max(-element.min / 12, 0.6), 4)
    else:
        starts = [element.min]
    return list(starts), 0, steps[: 3 if is_best else 1]


def table_codes(positions, element):
    """The nearest, and the lower of two that are as near."""
    midpoints = ((element.table[:-1] + element.table[1:]) / 2).astype(np.float32)
    return np.searchsorted(midpoints, positions).astype(np.uint8)


def _nearest(positions, format):
    if format.kind == "table":
        return format.table[table_codes(positions, format)].astype(np.float32)
    return np.rint(np.clip(positions, format.min, format.max)) + _ZERO


def divisor(scale):
    return np.where(np.abs(scale) < 2.0**-127, np.float32(np.inf), scale)


def _total(terms, counted):
    exists, importance = counted
    length = min(exists.shape[1], 32)
    runs = np.where(exists, terms * importance, _ZERO).reshape(len(exists), exists.shape[1] // length, length)
    while runs.shape[-1] > 1:
        runs = np.add(*np.split(runs, 2, axis=-1))
    total = np.zeros((len(exists), 1), np.float32)
    for run in range(runs.shape[1]):
        total = total + runs[:, run]
    return total


def _rounded(blocks, element, scale, offset, zero_point):
    """Each value's code less the zero point, and what is left over."""
    positions = (blocks - offset) * (_ONE / divisor(scale)) + zero_point
    codes = _nearest(positions, element)
    return codes - zero_point, positions - codes


def _largest_magnitudes(blocks):
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    return np.where(((blocks == -largest) & np.signbit(blocks)).any(axis=1, keepdims=True), -largest, largest)


def _start(blocks, counted, scheme, start):
    """A scale, an offset and a zero point."""
    zeros = np.zeros((len(blocks), 1), np.float32)
    if not (scheme.zero_point or scheme.offset):
        scale = _largest_magnitudes(blocks) / np.float32(start)
        return np.copysign(np.maximum(np.abs(scale), _LEAST), scale), zeros, zeros
    limited, (first, last) = blocks.clip(-_LARGEST / 2, _LARGEST / 2), np.float32(start)
    low = limited.min(axis=1, keepdims=True, where=counted.exists, initial=np.inf)
    high = limited.max(axis=1, keepdims=True, where=counted.exists, initial=-np.inf)
    if scheme.zero_point or scheme.nested:
        low = np.where(low < 0, low, _ZERO)
    if scheme.zero_point:
        scale = np.maximum((np.maximum(high, 0) - low) / (last - first), _LEAST)
        return scale, zeros, _nearest(first - low / scale, scheme.element)
    scale = np.maximum((high - low) / (last - first), _LEAST)
    offset = low - scale * first
    return scale, np.where(offset < 0, offset, _ZERO) if scheme.nested else offset, zeros


def _solved(blocks, counted, scheme, scale, offset, zero_point):
    """The line of least squares for the codes that this one gives, and its error."""
    codes, rest = _rounded(blocks, scheme.element, scale, offset, zero_point)
    count, c, r, cc, cr, rr = (_total(each, counted) for each in (_ONE, codes, rest, codes**2, codes * rest, rest**2))
    if scheme.offset:
        determinant = count * cc - c * c
        shift = np.where(determinant > 0, (cc * r - c * cr) / determinant, r / count)
        moved = offset + scale * shift
        if scheme.nested:
            shift, moved = np.where(moved > 0, -offset / scale, shift), np.where(moved < 0, moved, _ZERO)
        offset, cr, rr = moved, cr - shift * c, rr + shift * (shift * count - 2 * r)
    stretch = np.where(cc > 0, cr / cc, cr)
    return np.array([scale + scale * stretch, offset, zero_point]), rr - stretch * cr


def fit(blocks, counted, scheme, rule):
    """Each finite block's scale, offset and zero point, before they are rounded to their formats."""
    starts, refinements, _ = _plan(scheme, rule)
    best = np.array(_start(blocks, counted, scheme, starts[0]))
    unit, least = _ONE / best[0], np.float32(np.inf)
    for start in [*starts, *[None] * refinements]:
        line = best if start is None else _start(blocks, counted, scheme, start)
        solved, error = _solved(blocks, counted, scheme, *line)
        error = error * (line[0] * unit) ** 2
        is_better = np.isfinite(solved).all(axis=0) & ((error < least) | (len(starts) == 1))
        best, least = np.where(is_better, solved, best), np.where(is_better, error, least)
    return np.where((blocks == 0).all(axis=1, keepdims=True), _ZERO, best)


def super_scales(fitted, integers):
    """From a row of fitted scales or offsets for each super block."""
    largest, reach = _largest_magnitudes(fitted), max(-integers.min, integers.max)
    quotients = np.abs(largest) * np.float32((1 - 2.0**-13) / reach)
    magnitudes = round_values(values(quotients), FORMATS["float16"], "up", "saturate")[0].astype(np.float32)
    return np.where((integers.min < 0) & (largest > 0) & (magnitudes > 0), -magnitudes, magnitudes)


def nested_integers(blocks, counted, scheme, rule, scale, offset, super_scale, super_offset):
    """Each block's integer scale and integer offset."""
    ideal, candidates, errors = scale / divisor(super_scale), [], []
    for scale_step, offset_step in _plan(scheme, rule)[2]:
        integer = _nearest(ideal + np.where(ideal < 0, -_ONE, _ONE) * scale_step, scheme.scale)
        wanted = (integer * super_scale - scale) * np.float32(scheme.element.max / 2) - offset
        taken = _nearest(wanted / divisor(super_offset) + offset_step, scheme.scale) * bool(scheme.offset)
        _, rest = _rounded(blocks, scheme.element, integer * super_scale, -(taken * super_offset), _ZERO)
        error = np.where(integer == 0, _LARGEST, _total(rest**2, counted) * integer * integer)
        candidates.append([integer, taken])
        errors.append(np.where(np.isnan(error), np.inf, error))
    choice = np.where(candidates[0][0] == 0, 0, np.argmin(errors, axis=0))
    return np.take_along_axis(np.array(candidates), choice[None, None], axis=0)[0]
