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
from narrowcast._kernels.blocks.importance import TileImportance
from narrowcast._kernels.blocks.sources import Source
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._spec.schemes import Scheme


class Search(NamedTuple):
    tile: Tile
    source: Source
    scheme: Scheme
    amax: Value
    tensor_scale: Value | None
    importance: TileImportance | None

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

    def _sum(self, add: Callable[[Step, Value], Value]) -> Value:
        (total,) = self.tile.fold([constant(0, F32, self.amax.lanes)], lambda step, total: [add(step, total)])
        return total

    def _add_errors(self, blocks: BlockScales, step: Step, total: Value) -> Value:
        importance = self.importance.read(step) if self.importance else None
        return errors.add_errors(blocks, total, self.source.read(step), self.source.format, self.amax, importance)

    def _add_estimates(
        self, method: estimates.Method, clips: bool, blocks: BlockScales, step: Step, total: Value
    ) -> Value:
        values, format = self.source.read(step), self.source.format
        return estimates.add_estimates(method, clips, blocks, total, values, format, self.amax)

    def _exactly(self) -> Value:
        def attempt(position: Value, least: Value, best: Value) -> list[Value]:
            blocks = self._blocks(position)
            error = self._sum(partial(self._add_errors, blocks))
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
            error = self._sum(partial(self._add_estimates, method, first < clipping, blocks))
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
