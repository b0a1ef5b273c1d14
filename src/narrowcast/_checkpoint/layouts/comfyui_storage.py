"""How ComfyUI stores a layer. Block scales are swizzled, and the first of two 4-bit codes is the high nibble."""

import json
from dataclasses import dataclass

import numpy as np

from narrowcast._api.swizzle import swizzle_scales, unswizzle_scales
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_bytes
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._checkpoint.tensors.words import swap_nibbles
from narrowcast._spec.numbers import ceiling_divide
from narrowcast._spec.parts import SWIZZLE_COLUMNS, SWIZZLE_ROWS, Part, swizzled_shape


@dataclass(frozen=True, kw_only=True)
class Layer(Storage):
    """Its one extra entry, when it is written, holds `options`."""

    format_name: str
    has_wide_products: bool = False
    """Whether ComfyUI is told to decode the weight and multiply in the model's dtype, for a sensitive layer."""

    @property
    def options(self) -> dict[str, str | bool]:
        wide_products = {"full_precision_matrix_mult": True} if self.has_wide_products else {}
        return {"format": self.format_name, **wide_products}

    @property
    def declaration(self) -> bytes:
        return json.dumps(self.options).encode()

    def _content_of(self, extra: Entry) -> Array:
        return np.frombuffer(self.declaration, np.uint8)


@dataclass(frozen=True, kw_only=True)
class SwizzledLayer(Layer):
    """Its scales lie in bands of 128 rows, and each band is a run of tiles."""

    @property
    def window_sides(self) -> tuple[int, int]:
        return SWIZZLE_ROWS, SWIZZLE_COLUMNS * self.sides[1]

    @property
    def _band_bytes(self) -> int:
        _, padded_width = swizzled_shape(*self.block_grid[1:])
        return SWIZZLE_ROWS * padded_width

    def _read_codes(self, part: Part, window: Window) -> Array:
        codes = super()._read_codes(part, window)
        return swap_nibbles(codes) if part.format.bits == 4 else codes

    def _write_codes(self, writer: Writer, part: Part, window: Window, codes: Array) -> None:
        super()._write_codes(writer, part, window, swap_nibbles(codes) if part.format.bits == 4 else codes)

    def _read_per_block(self, part: Part, window: Window) -> Array:
        """Reads each whole band that the window touches, and cuts the scales out of them."""
        rows, columns = self._blocks_of(part, window)
        bands = range(rows.start // SWIZZLE_ROWS, ceiling_divide(rows.stop, SWIZZLE_ROWS))
        tiles = read_bytes(self.parts[part.name], self._band_bytes, bands, range(self._band_bytes))
        scales = unswizzle_scales(tiles, (len(bands) * SWIZZLE_ROWS, self.block_grid.columns))
        top = rows.start % SWIZZLE_ROWS
        return np.ascontiguousarray(scales[top : top + len(rows), columns.start : columns.stop])

    def _write_per_block(self, writer: Writer, part: Part, window: Window, array: Array) -> None:
        rows, columns = self._blocks_of(part, window)
        assert rows.start % SWIZZLE_ROWS == 0 and columns.start % SWIZZLE_COLUMNS == 0
        bands = swizzle_scales(array).reshape(ceiling_divide(len(rows), SWIZZLE_ROWS), -1)
        first_band, first_byte = rows.start // SWIZZLE_ROWS, columns.start * SWIZZLE_ROWS
        writer.write_rows(self.parts[part.name], bands, self._band_bytes, first_band, first_byte)
