"""Reducing each row of a tile that spans its rows. Every back end, and every cut, gives the same bits."""

from collections.abc import Callable

from narrowcast._ir import memory
from narrowcast._ir.reductions import group_maximum, group_sum
from narrowcast._ir.types import Type
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile

_Read = Callable[[Step], Value]
"""Gives all of a step's lanes. Those past the end may hold anything."""


def _reduced_step(step: Step, values: Value, reduce: Callable[[Value, int], Value], identity: float) -> Value:
    if step.is_all_or_nothing:
        return select(step.valid, reduce(values, step.tiling.lanes), identity)
    return reduce(select(step.valid, values, identity), step.tiling.lanes)


def row_maxima(tile: Tile, read: _Read, type: Type) -> Value:
    """Of unsigned integers."""
    tiling = tile.tiling
    # In a loop each lane keeps its own maximum, and they meet once, at the end.
    lanes = tiling.step_rows * (1 if tiling.unrolled else tiling.lanes)

    def update(step: Step, largest: Value) -> list[Value]:
        if tiling.unrolled:
            return [largest.maximum(_reduced_step(step, read(step), group_maximum, 0))]
        return [largest.maximum(select(step.valid, read(step), 0))]

    (largest,) = tile.fold([constant(0, type, lanes)], update)
    return group_maximum(largest, lanes // tiling.step_rows)


def row_sums(tile: Tile, read: _Read, type: Type) -> Value:
    """A balanced tree of adjacent pairs, as if the row were padded to a power of two with -0, which changes no sum.

    Each turn sums a power of two of columns. The turns' sums are then paired up as a binary counter carries: level k
    holds the sum of the last 2^k turns for as long as it waits for a partner. After 6 turns, which is 110 in binary,
    level 2 holds turns 0 to 3, and level 1 holds turns 4 and 5.
    """
    tiling = tile.tiling
    assert tiling.tile_columns
    zero = -0.0 if type.is_float else 0
    zeros = constant(zero, type, tiling.step_rows)
    level_count = (tiling.tile_columns // (tiling.lanes * tiling.thread_group)).bit_length()

    def add_turn(turn: Value, step: Step, *levels: Value) -> list[Value]:
        total = memory.thread_group_sum(_reduced_step(step, read(step), group_sum, zero), tiling.thread_group)
        updated = []
        for position, level in enumerate(levels):
            # The carry gets this far if every lower bit of the count is set. If it goes on, this level is left unused.
            lower_bits = (1 << position) - 1
            updated.append(select((turn & lower_bits).equals(lower_bits), total, level))
            total = level + total
        return updated

    total = zeros
    for position, level in enumerate(tile.fold_turns([zeros] * level_count, add_turn)):
        total = select((tile.turns >> position & 1) > 0, level if total is zeros else level + total, total)
    return total
