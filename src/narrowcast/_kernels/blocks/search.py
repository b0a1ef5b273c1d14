"""`rule="best"`: each block's candidate scale with the least error. The earlier one wins a tie."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from narrowcast._codecs import errors, estimates, scales
from narrowcast._codecs.blocks import BlockScales
from narrowcast._ir.control import loop, rarely
from narrowcast._ir.types import F32, U32, unsigned
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.blocks.sources import Source
from narrowcast._kernels.tiles import Tile
from narrowcast._spec.formats import Format
from narrowcast._spec.schemes import Scheme

_AddErrors = Callable[[BlockScales, Value, Value, Format, Value], Value]


class Search(NamedTuple):
    tile: Tile
    source: Source
    scheme: Scheme
    amax: Value
    tensor_scale: Value | None

    def scales(self, estimating: estimates.Method | None) -> Value:
        """Where there are estimates, they decide, unless two candidates are too close to call."""
        best = self._exactly()
        if estimating:
            likely, is_unsure = self._by_estimates(estimating)
            best = rarely(is_unsure, best, likely)
        return best.convert(unsigned(self.scheme.scale.bits))

    def _blocks(self, position: Value) -> BlockScales:
        codes = scales.candidate(position, self.amax, self.scheme, self.tensor_scale)
        return BlockScales.of(self.scheme, codes, self.tensor_scale)

    def _error(self, blocks: BlockScales, add: _AddErrors) -> Value:
        source, zeros = self.source, constant(0, F32, self.amax.lanes)
        (error,) = self.tile.fold(
            [zeros], lambda step, total: [add(blocks, total, source.read(step), source.format, self.amax)]
        )
        return error

    def _exactly(self) -> Value:
        def attempt(position: Value, least: Value, best: Value) -> list[Value]:
            blocks = self._blocks(position)
            error = self._error(blocks, errors.add_errors)
            is_better = (error < least) | position.equals(0)
            return [select(is_better, error, least), select(is_better, blocks.codes.convert(U32), best)]

        count = constant(scales.candidate_count(self.scheme), U32)
        _, best = loop(count, [constant(0, F32, self.amax.lanes), self.amax.like(0)], attempt)
        return best

    def _by_estimates(self, method: estimates.Method) -> tuple[Value, Value]:
        """The likely winners, and where they are not certain."""

        def attempt(first: int, turn: Value, least: Value, runner_up: Value, best: Value) -> list[Value]:
            blocks = self._blocks(turn + first)
            codes = blocks.codes.convert(U32)
            error = self._error(blocks, partial(estimates.add_estimates, method, first < clipping))
            # Candidates repeat at the ends of a scale's range, and a tie between equal codes is no doubt.
            error = select(codes.equals(best), math.inf, error)
            is_better = error < least
            return [
                select(is_better, error, least),
                runner_up.minimum(select(is_better, least, error)),
                select(is_better, codes, best),
            ]

        count, clipping = scales.candidate_count(self.scheme), scales.clipping_count(self.scheme)
        default, last = (self._blocks(constant(position, U32)) for position in (0, count - 1))
        is_sure = estimates.estimates_hold(method, default, last, self.amax)
        infinite, no_code = constant(math.inf, F32, self.amax.lanes), self.amax.like(U32.mask)
        standings = loop(constant(clipping, U32), [infinite, infinite, no_code], partial(attempt, 0))
        if clipping < count:
            standings = loop(constant(count - clipping, U32), standings, partial(attempt, clipping))
            is_sure &= estimates.is_in_range(self._blocks(constant(clipping, U32)), self.amax)
        least, runner_up, best = standings
        is_sure &= estimates.are_apart(least, runner_up, self.scheme)
        # Every scale suits a block of zeros, so the first wins.
        is_zero = self.amax.equals(0)
        return select(is_zero, default.codes.convert(U32), best), ~(is_zero | is_sure)
