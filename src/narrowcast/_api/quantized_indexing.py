"""`q[index]`: views of the parts of a Quantized. `torch.compile` reads this code, so it must stay plain Python.

Only an index that is out of range, or has too many items, raises IndexError. Python takes that for the end of a loop
over `q`, so any other refusal would pass in silence.
"""

import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

from narrowcast._arrays.library import Array, Shape
from narrowcast._spec.numbers import ceiling_divide, round_up
from narrowcast._spec.parts import SWIZZLE_COLUMNS, SWIZZLE_ROWS, blocks_shape, parts_of
from narrowcast._spec.schemes import Scheme

Item: TypeAlias = int | slice
"""What an index says about one axis."""


def index_parts(
    scheme: Scheme, shape: Shape, arrays: Mapping[str, Array], swizzled: bool, index: Any
) -> dict[str, Array]:
    *items, columns = _item_for_each_axis(index, shape)
    if not _takes_all(columns, shape[-1]):
        raise ValueError(
            f"a Quantized cannot be indexed along its last axis, where the codes are packed, and {columns} would: "
            "index the other axes, or dequantize it first"
        )
    views = {}
    for part in parts_of(scheme):
        array = arrays[part.name]
        if part.per == "value":
            views[part.name] = array[tuple(items)]
        elif not items or part.per == "array" or scheme.block is None:
            views[part.name] = array
        elif swizzled and part.is_swizzled:
            views[part.name] = array[_swizzled_run(blocks_shape(scheme, shape), shape[-2], scheme.block[0], items)]
        else:
            views[part.name] = array[(*items[:-1], _rows_of_blocks(items[-1], shape[-2], scheme.block[0]))]
    return views


def _item_for_each_axis(index: Any, shape: Shape) -> list[Item]:
    given = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(given) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    missing = len(shape) - (len(given) - len(ellipses))
    if missing < 0:
        raise IndexError(f"too many indices for a Quantized of shape {shape}")
    place = ellipses[0] if ellipses else len(given)
    given = [*given[:place], *[slice(None)] * missing, *given[place + 1 :]]
    return [_checked_item(item, axis, shape[axis]) for axis, item in enumerate(given)]


def _checked_item(item: Any, axis: int, length: int) -> Item:
    if isinstance(item, slice):
        start, stop, step = [None if end is None else _integer(end) for end in (item.start, item.stop, item.step)]
        return slice(start, stop, step)
    position = _integer(item)
    # JAX would take the nearest position instead.
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range for axis {axis}, whose length is {length}")
    return position + length if position < 0 else position


def _integer(item: Any) -> int:
    if type(item) is int or type(item).__name__ == "SymInt":
        return item  # type: ignore[no-any-return]
    if getattr(item, "shape", None) == () and "int" in str(item.dtype):
        return operator.index(item)
    raise TypeError(
        f"a Quantized takes integers, slices and an ellipsis as an index, not a {type(item).__name__}: "
        "anything else needs a copy"
    )


def _is_run(item: Item) -> bool:
    """Whether it takes neighbours, in order."""
    return not isinstance(item, slice) or item.step is None or item.step == 1


def _ends(item: Item, length: int) -> tuple[int, int]:
    """The start and the stop of a run. `slice.indices` would fix a length that torch is tracing."""
    if not isinstance(item, slice):
        return item, item + 1
    start = 0 if item.start is None else _clamped(item.start, length)
    stop = length if item.stop is None else _clamped(item.stop, length)
    return (start, stop) if start < stop else (0, 0)


def _clamped(position: int, length: int) -> int:
    return max(position + length, 0) if position < 0 else min(position, length)


def _takes_all(item: Item, length: int) -> bool:
    return isinstance(item, slice) and _is_run(item) and _ends(item, length) == (0, length)


def _whole_groups(rows: Item, length: int, height: int, what: str) -> slice:
    """The groups of `height` rows that hold just these rows. The last group may be short."""
    if isinstance(rows, slice) and _is_run(rows):
        start, stop = _ends(rows, length)
        if start % height == 0 and (stop % height == 0 or stop == length):
            return slice(start // height, ceiling_divide(stop, height))
    raise ValueError(
        f"{rows} would cut through {what}: slice the rows with no step, from a multiple of {height} "
        "to another or to the end"
    )


def _rows_of_blocks(rows: Item, length: int, height: int) -> Item:
    if height == 1:
        return rows
    if height > 1:
        return _whole_groups(rows, length, height, "blocks")
    if not isinstance(rows, slice):
        raise ValueError(f"these blocks span the rows, so that axis must stay: use {rows}:{rows + 1}, not {rows}")
    # Any rows can share the one row of scales.
    return slice(None)


def _swizzled_run(scales_shape: Shape, rows: int, height: int, items: list[Item]) -> slice:
    """Swizzled scales are flat: one matrix after another, and in each, one band of tiles after another."""
    *batch, scale_rows, scale_columns = scales_shape
    if height < 0:
        bands = _rows_of_blocks(items[-1], rows, height)
    else:
        bands = _whole_groups(items[-1], rows, SWIZZLE_ROWS * height, "the tiles of swizzled scales")
    lengths = [*batch, ceiling_divide(scale_rows, SWIZZLE_ROWS)]
    first, count, has_gaps = 0, 1, False
    for axis, item in enumerate([*items[:-1], bands]):
        start, stop = _ends(item, lengths[axis])
        has_gaps = has_gaps or (count > 1 and stop - start < lengths[axis])
        if not _is_run(item):
            raise ValueError(f"swizzled scales are one flat array, so a slice can have no step, and {item} has")
        first, count = first * lengths[axis] + start, count * (stop - start)
    if has_gaps and count:
        raise ValueError(
            "swizzled scales are one flat array, and this index would leave gaps in it: take neighbouring matrices "
            "whole, or rows of one matrix"
        )
    band_size = SWIZZLE_ROWS * round_up(scale_columns, SWIZZLE_COLUMNS)
    return slice(first * band_size, (first + count) * band_size)
