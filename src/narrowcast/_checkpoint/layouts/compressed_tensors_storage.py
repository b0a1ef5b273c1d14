"""How compressed-tensors packs integers: in 32-bit words, with half their range added, and zero points likewise.

With zero points, that bias cancels. So those codes are read as they lie, as unsigned integers.
"""

from dataclasses import dataclass, replace

import numpy as np

from narrowcast._api.elements import pack, unpack
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.shared_schemes import integer_scheme, with_zero_points
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import transpose
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._checkpoint.tensors.words import (
    WORD_BITS,
    as_words,
    flip_sign_bits,
    from_word_start,
    read_transposed,
    word_count,
    words_of,
    write_transposed,
)
from narrowcast._spec.formats import E4M3
from narrowcast._spec.parts import Part


@dataclass(frozen=True)
class PackedWords(Storage):
    """Its one extra entry states its shape. Zero points are packed down the columns."""

    @property
    def _has_packed_zero_points(self) -> bool:
        return "zero_points" in self.parts and self.parts["zero_points"].dtype == "int32"

    @property
    def has_foreign_parts(self) -> bool:
        return not self._has_packed_zero_points and super().has_foreign_parts

    @property
    def window_sides(self) -> tuple[int, int]:
        return (WORD_BITS, self.sides[1]) if self._has_packed_zero_points else self.sides

    def _rebiased(self, codes: Array, part: Part, window: Window) -> Array:
        return flip_sign_bits(codes, part.format.bits, len(window.columns)) if part.format.min < 0 else codes

    def _read_codes(self, part: Part, window: Window) -> Array:
        return self._rebiased(super()._read_codes(part, window), part, window)

    def _write_codes(self, writer: Writer, part: Part, window: Window, codes: Array) -> None:
        super()._write_codes(writer, part, window, self._rebiased(codes, part, window))

    def _zero_point_words(self, matrix: int, rows: range) -> range:
        above, words = matrix * word_count(self.block_grid.rows, self._bits), words_of(rows, self._bits)
        return range(above + words.start, above + words.stop)

    def _read_per_block(self, part: Part, window: Window) -> Array:
        entry = self.parts[part.name]
        if entry.dtype != "int32":
            return super()._read_per_block(part, window)
        rows, columns = self._blocks_of(part, window)
        wider = from_word_start(rows)
        words = read_transposed(entry, self.block_grid.columns, self._zero_point_words(window.matrix, wider), columns)
        return transpose(unpack(words, self._bits, count=len(wider))[:, -len(rows) :])

    def _write_per_block(self, writer: Writer, part: Part, window: Window, array: Array) -> None:
        entry = self.parts[part.name]
        if entry.dtype != "int32":
            super()._write_per_block(writer, part, window, array)
            return
        rows, columns = self._blocks_of(part, window)
        words = as_words(pack(transpose(array), self._bits))
        write_transposed(writer, entry, words, self._zero_point_words(window.matrix, rows).start, columns.start)

    def _content_of(self, extra: Entry) -> Array:
        return np.array(self.shape, extra.dtype)


def in_words(storage: Storage, shape_entry: Entry) -> Storage:
    return PackedWords.like(storage, extras=(shape_entry,))


def with_zero_point_entry(storage: Storage, entry: Entry) -> Storage:
    """A storage that was read as symmetric, with the zero points that its file has."""
    scheme = storage.scheme
    assert scheme
    matrices, rows, columns = storage.block_grid
    is_packed = entry.dtype == storage.data.dtype == "int32"
    if is_packed:
        rows = word_count(rows, scheme.element.bits)
        scheme = integer_scheme(scheme.element.bits, scheme.block, scheme.scale, has_zero_points=True)
    else:
        scheme = with_zero_points(scheme)
    if entry.size != matrices * rows * columns or not (is_packed or entry.dtype in ("int8", E4M3.name)):
        raise entry.fault(f"is {entry.dtype_label} {list(entry.shape)}, which does not fit its scales")
    return replace(storage, format=scheme.element, scheme=scheme, parts={**storage.parts, "zero_points": entry})
