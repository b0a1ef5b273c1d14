"""The work of `quantize` and `fake_quantize`."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs import scales
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import is_finite
from narrowcast._ir.control import loop
from narrowcast._ir.types import F32, U8, U32, unsigned
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.blocks.grid import BlockShape, BlockSpan, data_buffer
from narrowcast._kernels.blocks.maxima import block_maxima, read_source
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.operands import Scalar, ValueType, scalar_buffers, scalar_numbers, step_noise
from narrowcast._kernels.tiles import Step, Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.formats import Format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme

WRITTEN_PARTS = ("data", "scales", "tensor_scale")
"""The parts that `quantize` knows how to choose."""


@dataclass(frozen=True)
class Quantize(Work):
    """Write codes and scales; or, with `back_to`, only the values that they stand for, in that format."""

    source_type: ValueType
    scheme: Scheme
    block: BlockShape
    rule: str
    rounding: str
    tensor_scale: Scalar | None = None
    seed: Scalar | None = None
    back_to: Format | None = None
    maxima_precomputed: bool = False
    """Whether the blocks' maxima are in the buffer "largest", where `Largest` left them."""

    @property
    def buffers(self) -> tuple[str, ...]:
        written = [part.name for part in parts_of(self.scheme) if part.per != "array"]
        results = ["result"] if self.back_to else written
        maxima = ["largest"] if self.maxima_precomputed else []
        return "source", *results, *scalar_buffers(self.tensor_scale, self.seed), *maxima

    @property
    def numbers(self) -> tuple[str, ...]:
        return scalar_numbers(self.tensor_scale, self.seed)

    def effects(self, tile: Tile) -> Sequence[Value]:
        if self.maxima_precomputed:
            return tile.each(self._with_precomputed_maxima)
        amax = block_maxima(tile, self.source_type, self.block)
        scale_codes = self._searched_scales(tile, amax) if self.rule == "best" else self._scales_by_rule(amax)
        span = BlockSpan.of_tile(self.block, tile)

        def encode(step: Step) -> list[Value]:
            stored = self._store_elements(step, amax, scale_codes)
            if tile.tiling.unrolled:
                return [stored]
            # This pass reads from cache, so it is the time to bring in the next tile.
            return [step.prefetch(Buffer("source", self.source_type.bits), tile.columns), stored]

        return self._store_scales(span, amax, scale_codes, tile.thread_index.equals(0)) + tile.each(encode)

    def _with_precomputed_maxima(self, step: Step) -> list[Value]:
        span = BlockSpan.of_step(self.block, step)
        amax = span.load("largest", U32)
        scale_codes = self._scales_by_rule(amax)
        scale_stores = self._store_scales(span, amax, scale_codes, span.is_origin)
        return [*scale_stores, self._store_elements(step, amax, scale_codes)]

    @property
    def _tensor(self) -> Value | None:
        scalar = self.tensor_scale
        return scalar.scale(scales.LEAST_TENSOR_SCALE, scales.LARGEST_TENSOR_SCALE) if scalar else None

    def _blocks(self, scale_codes: Value) -> BlockScales:
        parts = {"scales": scale_codes}
        if (tensor := self._tensor) is not None:
            parts["tensor_scale"] = tensor.raw
        return BlockScales(self.scheme, parts)

    def _scales_by_rule(self, amax: Value) -> Value:
        return scales.scale_codes(amax, self.scheme, self.rule, self._tensor)

    def _searched_scales(self, tile: Tile, amax: Value) -> Value:
        """Each block's candidate with the least error. The earlier one wins a tie."""

        def attempt(position: Value, least_error: Value, best: Value) -> list[Value]:
            codes = scales.candidate(position, amax, self.scheme, self._tensor)

            def add_step(step: Step, total: Value) -> list[Value]:
                return [self._blocks(codes).add_errors(total, *read_source(step, self.source_type), amax)]

            (error,) = tile.fold([least_error.like(0)], add_step)
            better = (error < least_error) | position.equals(0)
            return [select(better, error, least_error), select(better, codes.convert(U32), best)]

        count = constant(scales.candidate_count(self.scheme), U32)
        _, best = loop(count, [constant(0, F32, amax.lanes), amax.like(0)], attempt)
        return best.convert(unsigned(self.scheme.scale.bits))

    def _is_bad(self, amax: Value) -> Value:
        """Which blocks get a NaN scale and zero codes."""
        bad, tensor = amax > scales.INFINITY - 1, self._tensor
        return bad if tensor is None else bad | ~is_finite(tensor)

    def _store_scales(self, span: BlockSpan, amax: Value, codes: Value, wanted: Value) -> list[Value]:
        if self.back_to:
            return []
        return [span.store("scales", scales.with_nan(codes, self._is_bad(amax), self.scheme), wanted)]

    def _store_elements(self, step: Step, amax: Value, scale_codes: Value) -> Value:
        values, source = read_source(step, self.source_type)
        codes = self._blocks(scale_codes).encode(values, source, amax, self.rounding, step_noise(step, self.seed))
        bad = self._is_bad(amax)
        if self.back_to:
            blocks = self._blocks(scales.with_nan(scale_codes, bad, self.scheme))
            return step.store(Buffer("result", self.back_to.bits), blocks.decode(codes, self.back_to))
        kept_bits = select(bad, 0, constant(0xFF, U8))
        return step.store(data_buffer(self.scheme), codes & kept_bits.spread_over(codes))
