"""The work of `dequantize`."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs.blocks import BlockScales
from narrowcast._ir import memory
from narrowcast._ir.types import F32, unsigned
from narrowcast._ir.values import Value
from narrowcast._kernels.blocks.grid import BlockShape, data_buffer
from narrowcast._kernels.blocks.spans import BlockSpan
from narrowcast._kernels.blocks.swizzling import swizzled_bytes
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.formats import Format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme


@dataclass(frozen=True)
class Dequantize(Work):
    scheme: Scheme
    block: BlockShape
    format: Format
    swizzled: bool = False

    @property
    def buffers(self) -> tuple[str, ...]:
        arrays = [part.name for part in parts_of(self.scheme) if part.per != "array"]
        scalars = [part.name for part in parts_of(self.scheme) if part.per == "array"]
        return *arrays, "result", *scalars

    @property
    def widens(self) -> bool:
        return True

    def walks(self, buffer: str) -> bool:
        return buffer == "data"

    def largest_offset(self, shape: Matrices) -> int:
        return swizzled_bytes(self.scheme, self.block, shape) if self.swizzled else 0

    def values(self, step: Step) -> Value:
        """The step's values, as codes of `format`. `SquaredNorms` reads them too."""
        span = BlockSpan(self.block, step)
        parts = {}
        for part in parts_of(self.scheme):
            if part.per == "block":
                parts[part.name] = span.load(part.name, unsigned(part.format.bits), self.swizzled and part.is_swizzled)
            elif part.per == "array":
                parts[part.name] = memory.load_scalar(part.name, F32).raw
        return BlockScales(self.scheme, parts).decode(step.load(data_buffer(self.scheme)), self.format)

    def effects(self, tile: Tile) -> Sequence[Value]:
        result = Buffer("result", self.format.bits)
        return tile.each(lambda step: [step.store(result, self.values(step))])
