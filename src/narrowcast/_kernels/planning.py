"""Choose the tiles for a shape on a machine. No choice made here changes a result."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from narrowcast._codecs.packing import group_length
from narrowcast._ir.types import U32, U64
from narrowcast._kernels import statistics
from narrowcast._kernels.block_arithmetic import RUN
from narrowcast._kernels.blocks import Block, Dequantize, Largest, Quantize
from narrowcast._kernels.elements import ElementWork
from narrowcast._kernels.tiles import Tiling
from narrowcast._kernels.work import Launch, Work
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import E8M0
from narrowcast._spec.numbers import next_power_of_two
from narrowcast._spec.schemes import Scheme

WARP = 32
_LARGEST_CACHED_TILE = 2**17
_VECTOR_SEGMENT = 2**13
"""Elements in a CPU tile that is only a stretch of a row."""
_SHORT_INDEX_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class Machine:
    """A target, and how its back end likes work to be cut."""

    target: Target
    vector_bytes: int = 0
    """The width of a CPU's registers. Zero for a GPU, where a step is one thread's."""
    largest_team: int = 1
    largest_window: float = math.inf
    """The most bytes of one buffer that a work item may span."""


class Matrices(NamedTuple):
    batch: int
    rows: int
    columns: int

    @staticmethod
    def of(shape: tuple[int, ...]) -> "Matrices":
        *batch, rows, columns = (1, 1, *shape)
        return Matrices(math.prod(batch), rows, columns)

    @property
    def flat(self) -> "Matrices":
        return Matrices(1, 1, math.prod(self))


def _launch(
    work: Work,
    machine: Machine,
    shape: Matrices,
    widest: int,
    lanes: int,
    tile: tuple[int, int],
    team: int = 1,
    fixed: tuple[bool, bool] = (True, True),
    padded: bool = False,
) -> Launch:
    """`widest` is the bits of the widest buffer's elements, and `fixed` says which sides of the tile to compile in."""
    rows, columns = tile
    turns = -(-rows * -(-columns // lanes) // team)
    most_unrolled = 8 if machine.largest_team > 1 and team > 1 else 1
    down, across = -(-shape.rows // rows), -(-shape.columns // columns)
    short = (
        not machine.vector_bytes
        and math.prod(shape) * max(widest // 8, 1) + 4 * math.prod(shape[:2]) < _SHORT_INDEX_LIMIT
    )
    tiling = Tiling(
        lanes,
        tile_rows=rows if fixed[0] or rows == 1 else None,
        tile_columns=columns if fixed[1] else None,
        team=team,
        unrolled=turns if turns <= most_unrolled else None,
        one_row=shape.batch * shape.rows == 1,
        padded=padded,
        regular=shape.columns % lanes == 0 and columns % lanes == 0,
        index=U32 if short else U64,
    )
    geometry = (shape.rows, shape.columns, rows, columns, down, across)
    return Launch(work, tiling, geometry, shape.batch * down * across, math.prod(shape))


def _segment(
    machine: Machine, shape: Matrices, lanes: int, turns: int, team: int = WARP
) -> tuple[tuple[int, int], int]:
    """A tile and a team for work that goes along rows."""
    if machine.vector_bytes:
        return (1, _VECTOR_SEGMENT), 1
    if machine.largest_team == 1:
        return (1, lanes), 1
    if shape.batch * shape.rows > 1:
        steps = next_power_of_two(-(-shape.columns // lanes))
        team = min(team, steps)
        turns = min(turns, steps // team)
    return (1, lanes * team * turns), team


def _thread_lanes(machine: Machine, result_bits: int, least: int) -> int:
    """A GPU thread writes 16 bytes at most, so that a warp's stores fill whole sectors."""
    return max(least, min(16 if machine.largest_team > 1 else 8, 128 // result_bits))


def plan_elements(work: ElementWork, shape: tuple[int, ...], machine: Machine) -> Launch:
    streams, matrices = work.streams, Matrices.of(shape)
    group = max(group_length(stream.bits, stream.packing) for stream in streams)
    padded = matrices.columns % group != 0
    if all(stream.row_size(matrices.columns) * 8 == matrices.columns * stream.stored_bits for stream in streams):
        matrices = matrices.flat
    widest = max(stream.stored_bits for stream in streams)
    lanes = (
        max(32, machine.vector_bytes)
        if machine.vector_bytes
        else _thread_lanes(machine, streams[-1].stored_bits, group)
    )
    loaded = lanes * sum(stream.stored_bits for stream in streams[:-1]) // 8
    # Several loads in flight hide their latency, but decoding whole bytes is bound by its stores.
    is_one_enough = loaded >= 64 or (work.widens and streams[0].stored_bits == 8)
    turns = 8 if work.uses_table(machine.target) else 1 if is_one_enough else 2 if loaded >= 32 or work.widens else 4
    tile, team = _segment(machine, matrices, lanes, turns)
    return _launch(work, machine, matrices, widest, lanes, tile, team, padded=padded)


def plan_squared_norms(work: statistics.SquaredNorms, size: int, machine: Machine) -> Launch:
    return _launch(work, machine, Matrices(1, 1, size), 64, statistics.LANES, (1, _VECTOR_SEGMENT))


def arrange(scheme: Scheme, shape: tuple[int, ...]) -> tuple[Matrices, Block]:
    """The simplest matrices and block with the same scales and bytes."""
    matrices = Matrices.of(shape)
    whole_bytes = matrices.columns * scheme.element.bits % 8 == 0
    if scheme.block is None:
        stacked = Matrices(1, matrices.batch * matrices.rows, matrices.columns)
        return (matrices.flat, Block(1, -1)) if whole_bytes or stacked.rows == 1 else (stacked, Block(-1, -1))
    rows, columns = scheme.block
    rows = 1 if matrices.rows == 1 else -1 if rows >= matrices.rows else rows
    if columns < 0 and whole_bytes and matrices.columns <= 128 and matrices.columns.bit_count() == 1:
        columns = matrices.columns
    elif columns > max(matrices.columns, 128):
        columns = -1
    return matrices.flat if rows == 1 and columns > 0 and matrices.columns % columns == 0 else matrices, Block(
        rows, columns
    )


def _fit_lanes(lanes: int, shape: Matrices, block: Block, least: int = 8) -> int:
    """Fewer lanes where rows are short, or where blocks would otherwise end in the middle of a step."""
    if shape.batch * shape.rows > 1:
        lanes = min(lanes, next_power_of_two(shape.columns))
    if block.columns > 0 and block.columns.bit_count() > 1:
        dividing = block.columns & -block.columns
        lanes = min(lanes, dividing if dividing >= 32 else next_power_of_two(block.columns))
    return max(lanes, least)


def _plan_rows(
    work: Work, machine: Machine, shape: Matrices, block: Block, widest: int, lanes: int, turns: int
) -> Launch:
    """Along rows, looking up each step's blocks."""
    lanes = _fit_lanes(lanes, shape, block)
    tile, team = _segment(machine, shape, lanes, turns)
    if block.columns > 0 and block.columns % lanes and lanes % block.columns:
        tile, team = (1, block.columns), min(machine.largest_team, WARP, next_power_of_two(-(-block.columns // lanes)))
    return _launch(work, machine, shape, widest, lanes, tile, team)


def plan_dequantize(work: Dequantize, shape: Matrices, machine: Machine) -> Launch:
    lanes = max(2 * machine.vector_bytes, 64) if machine.vector_bytes else _thread_lanes(machine, work.format.bits, 4)
    least = max(group_length(work.scheme.element.bits, "lsb"), 4)
    return _plan_rows(work, machine, shape, work.block, max(work.format.bits, 32), max(lanes, least), 2)


def plan_largest(work: Largest, shape: Matrices, machine: Machine) -> Launch:
    """Tiles that each lie within one block, or within one step's blocks."""
    block = work.block
    lanes = _fit_lanes(max(2 * machine.vector_bytes, 16), shape, block)
    columns = _VECTOR_SEGMENT * 2 if machine.vector_bytes or machine.largest_team > 1 else 256
    if block.per_step(lanes) > 1:
        columns = lanes
    elif block.columns > 0:
        columns = math.gcd(block.columns, columns) if block.columns % 1024 == 0 else block.columns
    elif shape.batch * shape.rows > 1:
        columns = min(columns, max(next_power_of_two(shape.columns), lanes))
    rows = 1
    if block.rows != 1 and columns < 1024 and 64 * shape.columns * 8 <= machine.largest_window:
        rows = 64 if block.rows < 0 else math.gcd(block.rows, 64)
    team = 1 if block.per_step(lanes) > 1 else _team(machine, rows * -(-columns // lanes), 256)
    return _launch(work, machine, shape, max(work.source_type.bits, 32), lanes, (rows, columns), team)


def _team(machine: Machine, steps: int, most: int = 1024) -> int:
    """One step each within a warp, whose reduction is cheap. Past that, about four steps each."""
    return min(
        machine.largest_team,
        most,
        next_power_of_two(steps) if steps <= WARP else max(WARP, next_power_of_two(steps) // 4),
    )


def _quantize_lanes(work: Quantize, machine: Machine) -> int:
    block, short_row = work.block, work.block.rows == 1 and 0 < work.block.columns <= 128
    if machine.vector_bytes:
        # Several blocks at a time keep the vectors full while their scales are worked out.
        return max(4 * machine.vector_bytes, 128) if short_row else max(2 * machine.vector_bytes, 64)
    wide_step = short_row and block.columns <= 32 and work.source_type.bits <= 16 and not work.back_to
    return 32 if machine.largest_team > 1 and wide_step and (work.rule != "best" or work.scheme.scale == E8M0) else 16


def plan_quantize(work: Quantize, shape: Matrices, machine: Machine) -> list[Launch]:
    """One launch; or two, if the blocks' maxima must be found first."""
    block, widest, best = work.block, max(work.source_type.bits, 32), work.rule == "best"
    lanes = _fit_lanes(_quantize_lanes(work, machine), shape, block, RUN if best else 8)
    rows = shape.rows if block.rows < 0 else block.rows
    columns = shape.columns if block.columns < 0 else lanes if block.per_step(lanes) > 1 else block.columns
    cached = rows * columns <= _LARGEST_CACHED_TILE and (rows <= 128 or block.per_step(lanes) == 1)
    if not best and not (cached and (rows - 1) * shape.columns * 8 <= machine.largest_window):
        second = _plan_rows(
            replace(work, looks_up=True), machine, shape, block, widest, max(2 * machine.vector_bytes, 16), 2
        )
        return [plan_largest(Largest(work.source_type, block), shape, machine), second]
    # A team's sums would depend on its size, so a search has one thread to a tile.
    team = 1 if best or block.per_step(lanes) > 1 else _team(machine, rows * -(-columns // lanes))
    return [_launch(work, machine, shape, widest, lanes, (rows, columns), team, (block.rows > 0, block.columns > 0))]
