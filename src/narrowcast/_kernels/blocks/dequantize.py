"""The work of `dequantize`."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import cast
from narrowcast._ir import memory
from narrowcast._ir.types import F32, unsigned
from narrowcast._ir.values import Value
from narrowcast._kernels.blocks.grid import BlockShape, data_buffer, part_block
from narrowcast._kernels.blocks.spans import BlockSpan
from narrowcast._kernels.blocks.swizzling import swizzled_bytes
from narrowcast._kernels.buffers import Buffer, Matrices
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.formats import FLOAT32, Format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme


@dataclass(frozen=True)
class Dequantize(Work):
    scheme: Scheme
    block: BlockShape
    format: Format
    swizzled: bool = False
    lift: float = 1
    """A power of two that multiplies the float32 values. Unless it is 1, they do not saturate in `format`."""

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
        parts = {}
        for part in parts_of(self.scheme):
            if part.per == "block":
                span = BlockSpan(part_block(part, self.block), step)
                parts[part.name] = span.load(part.name, unsigned(part.format.bits), self.swizzled and part.is_swizzled)
            elif part.per == "array":
                parts[part.name] = memory.load_scalar(part.name, F32).raw
        blocks, codes = BlockScales(self.scheme, parts), step.load(data_buffer(self.scheme))
        if self.lift == 1:
            return blocks.decode(codes, self.format)
        return cast(blocks.decode(codes, FLOAT32).bitcast(F32) * self.lift, FLOAT32, self.format)

    def effects(self, tile: Tile) -> Sequence[Value]:
        result = Buffer("result", self.format.bits)
        return tile.each(lambda step: [step.store(result, self.values(step))])
