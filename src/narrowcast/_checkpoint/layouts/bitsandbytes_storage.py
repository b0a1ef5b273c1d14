"""How bitsandbytes stores a weight: in 8 bits by rows, or in 4 bits with blocks that run on from row to row."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_items, read_whole
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._checkpoint.tensors.words import swap_nibbles
from narrowcast._spec.parts import Part


@dataclass(frozen=True)
class Int8Weight(Storage):
    """It stores each row's largest magnitude in place of its scale."""

    def _read_per_block(self, part: Part, window: Window) -> Array:
        return super()._read_per_block(part, window) / np.float32(127)


class NestedScales(NamedTuple):
    """A block's scale is then a byte: table[byte] x the maximum of its run of blocks + offset."""

    table: Entry
    maxima: Entry
    run_length: int
    offset: float


@dataclass(frozen=True, kw_only=True)
class FourBitWeight(Storage):
    """The first of two codes is the high nibble.

    Where the file's blocks do not divide the width, the scheme's are shorter ones that divide both. Several of those
    then have one stored scale.
    """

    block_size: int
    """In the file."""
    nested: NestedScales | None

    @property
    def has_foreign_parts(self) -> bool:
        return False

    @property
    def is_only_decoded(self) -> bool:
        """With an odd width, every second row starts inside a byte."""
        return self.grid.columns % 2 == 1 and len(self.shape) > 1

    def values(self, window: Window) -> Array:
        if not self.is_only_decoded:
            return super().values(window)
        assert self.scheme
        scheme, width, rows = scheme_with(self.scheme, block=(1, self.block_size)), self.grid.columns, window.rows
        flat = replace(self, shape=(2 * self.data.nbytes,), scheme=scheme)
        start = self._entry_rows(window).start * width
        values = flat.values(Window(0, range(1), range(start, start + len(rows) * width)))
        return values.reshape(len(rows), width)[:, window.columns.start : window.columns.stop]

    def _read_codes(self, part: Part, window: Window) -> Array:
        return swap_nibbles(super()._read_codes(part, window))

    def _read_per_block(self, part: Part, window: Window) -> Array:
        _, columns = self._blocks_of(part, window)
        rows = self._entry_rows(window)
        row_starts = np.arange(rows.start, rows.stop) * self.grid.columns
        blocks = np.add.outer(row_starts, np.arange(columns.start, columns.stop) * self.sides[1]) // self.block_size
        first, last = int(blocks[0, 0]), int(blocks[-1, -1])
        return np.asarray(self._read_scales(range(first, last + 1)).take(blocks - first))

    def _read_scales(self, blocks: range) -> Array:
        stored = _read_span(self.parts["scales"], blocks)
        if not self.nested:
            return stored
        table, maxima, run_length, offset = self.nested
        runs = np.arange(blocks.start, blocks.stop) // run_length
        run_maxima = _read_span(maxima, range(runs[0], runs[-1] + 1)).take(runs - runs[0])
        with np.errstate(all="ignore"):  # A bad scale shows as weights that are not finite.
            return np.asarray(read_whole(table).view(np.float32).take(stored) * run_maxima + np.float32(offset))


def _read_span(entry: Entry, span: range) -> Array:
    return read_items(entry, 1, span, range(1)).reshape(-1).view(entry.dtype)
