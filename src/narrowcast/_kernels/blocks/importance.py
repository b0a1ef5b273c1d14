"""The importance of each column, by which a search weights its squared errors."""

from dataclasses import dataclass, replace

from narrowcast._codecs.conversion import is_finite
from narrowcast._codecs.division import unit_of
from narrowcast._ir.types import F32
from narrowcast._ir.values import Value, concatenate, select
from narrowcast._kernels.blocks.grid import BlockShape
from narrowcast._kernels.blocks.maxima import tile_maxima
from narrowcast._kernels.blocks.sources import Source
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.operands import ValueType
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._spec.formats import FLOAT32

_NEGATIVE_ZERO, _NAN = 0x80000000, 0x7FC00000


@dataclass(frozen=True)
class ColumnSource(Source):
    """A float32 vector with an entry for each column. Every row reads the same."""

    name: str
    type: ValueType = FLOAT32

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.name,)

    def read(self, step: Step) -> Value:
        buffer = Buffer(self.name, 32)
        return concatenate([replace(row, row=row.row.like(0)).load(buffer) for row in step.rows])


class TileImportance:
    """The importance of a tile's values, from a float32 source.

    Only ratios within a block count. So each block's largest is brought near 1, where no product overflows.
    """

    def __init__(self, source: Source, tile: Tile, block: BlockShape) -> None:
        self._source = source
        largest = tile_maxima(tile, self._bits, FLOAT32, block)
        self._units = unit_of(largest)
        self.is_bad = ~is_finite(largest)
        """Which blocks have an importance that is negative or not finite. A GPU's caller cannot wait to check it."""

    def _bits(self, step: Step) -> Value:
        bits = self._source.read(step)
        return select(bits > _NEGATIVE_ZERO, _NAN, bits)

    def read(self, step: Step) -> Value:
        """It is zero past the end of the row."""
        importance = self._source.read(step).bitcast(F32)
        return importance * self._units.spread_over(importance)
