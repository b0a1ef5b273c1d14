"""The work of `quantize` and `fake_quantize`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from narrowcast._codecs import estimates, scales
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import is_finite
from narrowcast._codecs.errors import ERROR_RUN
from narrowcast._ir import memory
from narrowcast._ir.types import BOOL, U8, U32, Type, unsigned
from narrowcast._ir.values import Value, constant, select
from narrowcast._kernels.blocks.grid import BlockShape, data_buffer
from narrowcast._kernels.blocks.importance import TileImportance
from narrowcast._kernels.blocks.maxima import Maxima, tile_maxima
from narrowcast._kernels.blocks.search import Search
from narrowcast._kernels.blocks.sources import Source
from narrowcast._kernels.blocks.spans import BlockSpan
from narrowcast._kernels.blocks.swizzling import Padding, swizzled_bytes, zero_padding
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.operands import Scalar, nan_outside, step_noise
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work, distinct
from narrowcast._spec.formats import Format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme


class TensorScaleSource(Protocol):
    """A `Scalar`, a `FoundScale`, or an expression of a user's function."""

    @property
    def buffers(self) -> tuple[str, ...]: ...

    @property
    def numbers(self) -> tuple[str, ...]: ...

    def bits(self, type: Type) -> Value: ...


class FoundScale(NamedTuple):
    """The tensor scale that follows from the array's largest finite magnitude."""

    maxima: Maxima
    scheme: Scheme

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.maxima.name,)

    @property
    def numbers(self) -> tuple[str, ...]:
        return ()

    def bits(self, type: Type) -> Value:
        return scales.tensor_scale(self.maxima.of_only_block, self.scheme).bitcast(type)


@dataclass(frozen=True)
class Quantize(Work):
    """Write each part of a scheme; or, with `back_to`, only the values that they stand for, in that format."""

    source: Source
    scheme: Scheme
    block: BlockShape
    rule: str
    rounding: str
    tensor_scale: TensorScaleSource | None = None
    seed: Scalar | None = None
    back_to: Format | None = None
    result: str = "result"
    """The name of the buffer of values, and the start of the name of each part's."""
    swizzled: Padding | None = None
    """The padding to write, if the scales are swizzled."""
    maxima: Maxima | None = None
    """Where `Largest` has left the blocks' maxima, if it ran first."""
    estimating: estimates.Method | None = None
    """How a search estimates its errors, if it does."""
    importance: Source | None = None
    """What a search weights its squared errors by, as float32."""

    @property
    def searches(self) -> bool:
        """Whether it sums each block's errors."""
        return self.rule == "best"

    @property
    def least_lanes(self) -> int:
        """Of a step. One that sums errors holds whole runs of them."""
        return ERROR_RUN if self.searches else 8

    @property
    def needs_rows(self) -> bool:
        """Whether it must know each value's row and column, even in a dense array."""
        return self.swizzled is not None or self.importance is not None

    def buffer_of(self, part: str) -> str:
        return f"{self.result}_{part}"

    @property
    def buffers(self) -> tuple[str, ...]:
        written = [self.result] if self.back_to else [self.buffer_of(part.name) for part in parts_of(self.scheme)]
        scalars = [name for scalar in (self.tensor_scale, self.seed) if scalar for name in scalar.buffers]
        return distinct(self.source_buffers, written, scalars, [self.maxima.name] if self.maxima else [])

    @property
    def source_buffers(self) -> tuple[str, ...]:
        return distinct(self.source.buffers, self.importance.buffers if self.importance else ())

    @property
    def numbers(self) -> tuple[str, ...]:
        inputs = self.source, self.tensor_scale, self.seed, self.importance
        return distinct(*(each.numbers for each in inputs if each))

    def largest_offset(self, shape: Matrices) -> int:
        return 0 if self.swizzled is None else swizzled_bytes(self.scheme, self.block, shape)

    def effects(self, tile: Tile) -> Sequence[Value]:
        stores = tile.each(self._with_precomputed_maxima) if self.maxima else self._with_own_maxima(tile)
        return [*stores, *self.once_per_launch(tile)]

    def once_per_launch(self, tile: Tile) -> list[Value]:
        """The stores that belong to no block."""
        effects = []
        if self.tensor_scale and not self.back_to:
            size = select(tile.is_first_thread, constant(4, U32), 0)
            bits = self.tensor_scale.bits(U32)
            effects.append(memory.store(self.buffer_of("tensor_scale"), bits, constant(0, U32), size, regular=True))
        if self.swizzled is not None:
            type = unsigned(self.scheme.scale.bits)
            effects += zero_padding(tile, self.buffer_of("scales"), type, self.block, self.swizzled)
        return effects

    def importance_in(self, tile: Tile) -> TileImportance | None:
        return TileImportance(self.importance, tile, self.block) if self.importance else None

    def store_step(self, step: Step, values: Value, amax: Value) -> list[Value]:
        """The stores of one step, once its blocks' maxima are known."""
        scale_codes = scales.scale_codes(amax, self.scheme, self.rule, self._tensor)
        scale_stores = self._store_scales(step, amax, scale_codes, constant(True, BOOL))
        return [*scale_stores, self._store_elements(step, values, amax, scale_codes)]

    def _with_precomputed_maxima(self, step: Step) -> list[Value]:
        assert self.maxima
        if self.maxima.partial:
            amax = self.maxima.of_only_block
        else:
            amax = BlockSpan(self.block, step).load(self.maxima.name, U32)
        return self.store_step(step, self.source.read(step), amax)

    def _with_own_maxima(self, tile: Tile) -> list[Value]:
        amax = tile_maxima(tile, self.source.read, self.source.format, self.block)
        if importance := self.importance_in(tile):
            amax = select(importance.is_bad, scales.INFINITY, amax)
        if self.rule == "best":
            scale_codes = Search(tile, self.source, self.scheme, amax, self._tensor, importance).scales(self.estimating)
        else:
            scale_codes = scales.scale_codes(amax, self.scheme, self.rule, self._tensor)

        def encode(step: Step) -> list[Value]:
            stored = self._store_elements(step, self.source.read(step), amax, scale_codes)
            if tile.tiling.unrolled:
                return [stored]
            # This pass reads from cache, so it is the time to bring in what comes next.
            return [*self.source.prefetch(step, tile.columns_ahead(step)), stored]

        return self._store_scales(tile.origin, amax, scale_codes, tile.thread_index.equals(0)) + tile.each(encode)

    @property
    def _tensor(self) -> Value | None:
        if not self.tensor_scale:
            return None
        return nan_outside(self.tensor_scale.bits(U32), scales.LEAST_TENSOR_SCALE, scales.LARGEST_TENSOR_SCALE)

    def _is_bad(self, amax: Value) -> Value:
        """Which blocks get a NaN scale and zero codes."""
        bad, tensor = amax > scales.INFINITY - 1, self._tensor
        return bad if tensor is None else bad | ~is_finite(tensor)

    def _store_scales(self, step: Step, amax: Value, codes: Value, wanted: Value) -> list[Value]:
        if self.back_to:
            return []
        codes = scales.with_nan(codes, self._is_bad(amax), self.scheme)
        return [BlockSpan(self.block, step).store(self.buffer_of("scales"), codes, wanted, self.swizzled is not None)]

    def _store_elements(self, step: Step, values: Value, amax: Value, scale_codes: Value) -> Value:
        blocks = BlockScales.of(self.scheme, scale_codes, self._tensor)
        codes = blocks.encode(values, self.source.format, amax, self.rounding, step_noise(step, self.seed))
        bad = self._is_bad(amax)
        if self.back_to:
            blocks = BlockScales.of(self.scheme, scales.with_nan(scale_codes, bad, self.scheme), self._tensor)
            return step.store(Buffer(self.result, self.back_to.bits), blocks.decode(codes, self.back_to))
        kept_bits = select(bad, 0, constant(0xFF, U8))
        return step.store(data_buffer(self.scheme, self.buffer_of("data")), codes & kept_bits.spread_over(codes))
