"""How GPTQ and AWQ store a layer: transposed, with `qweight`, `qzeros` and `scales`, and in GPTQ also `g_idx`."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from narrowcast._api.elements import decode, pack, unpack
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_items, read_whole
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.storage import PartArrays, Storage, in_format, to_float32
from narrowcast._checkpoint.tensors.tensor import transpose
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._checkpoint.tensors.words import (
    WORD_BITS,
    as_words,
    flip_sign_bits,
    from_word_start,
    packed_midpoints,
    read_transposed,
    words_of,
    write_transposed,
)
from narrowcast._spec.formats import FLOAT32
from narrowcast._spec.numbers import round_up
from narrowcast._spec.parts import Part, parts_of


class ZeroPoints(Enum):
    """How `qzeros` holds a zero point."""

    AS_THEY_ARE = "as they are"
    LESS_ONE = "less one"
    LESS_ONE_BY_WORD = "less one, by word"
    """GPTQModel subtracts all of a word's ones at once, so a zero point of 0 borrows from the next."""


@dataclass(frozen=True, kw_only=True)
class GptqLayer(Storage):
    """Codes are packed down each column of `qweight`, and zero points along each row of `qzeros`.

    A symmetric layer has signed elements, and `qzeros` is then only one of its extras.
    """

    zero_points: ZeroPoints

    @property
    def lies_transposed(self) -> bool:
        return True

    @property
    def window_sides(self) -> tuple[int, int]:
        return WORD_BITS, int(np.lcm(WORD_BITS, self.sides[1]))

    @property
    def has_foreign_parts(self) -> bool:
        """A stored zero point with all bits set may stand for one more than a code can be. Such are read as floats."""
        assert self.scheme
        return any(part.name == "zero_points" and part.format == FLOAT32 for part in parts_of(self.scheme))

    def _read_codes(self, part: Part, window: Window) -> Array:
        codes = self._read_unsigned_codes(window)
        return flip_sign_bits(codes, self._bits, len(window.columns)) if part.format.min < 0 else codes

    def _read_unsigned_codes(self, window: Window) -> Array:
        wider = from_word_start(window.columns)
        words = read_transposed(self.data, self.grid.rows, words_of(wider, self._bits), window.rows)
        first_byte = (window.columns.start - wider.start) * self._bits // 8
        return words.view(np.uint8)[:, first_byte : round_up(len(wider) * self._bits, 8) // 8]

    def _read_per_block(self, part: Part, window: Window) -> Array:
        entry, (rows, groups) = self.parts[part.name], self._blocks_of(part, window)
        if part.name == "scales":
            return in_format(read_transposed(entry, self.grid.rows, groups, rows), part.format)
        stored = self._read_along_outputs(entry, groups, rows)
        if part.format == FLOAT32:
            stored = stored.astype(np.float32)
        return transpose(stored + 1 if self.zero_points == ZeroPoints.LESS_ONE else stored)

    def _read_along_outputs(self, entry: Entry, rows: range, outputs: range) -> Array:
        """Integers that are packed along the entry's rows, one to a byte."""
        wider = from_word_start(outputs)
        words = read_items(entry, entry.shape[1], rows, words_of(wider, self._bits)).view(np.uint32)
        if self.zero_points == ZeroPoints.LESS_ONE_BY_WORD:
            words += np.uint32(0xFFFFFFFF // (2**self._bits - 1))
        return np.asarray(unpack(words, self._bits, count=len(wider))[:, -len(outputs) :])

    def write_parts(self, writer: Writer, window: Window, arrays: PartArrays) -> None:
        super().write_parts(writer, window, _mirrored(arrays, self._bits) if "zero_points" in arrays else arrays)

    def _write_codes(self, writer: Writer, part: Part, window: Window, codes: Array) -> None:
        if part.format.min < 0:
            codes = flip_sign_bits(codes, self._bits, len(window.columns))
        first_word = words_of(window.columns, self._bits).start
        write_transposed(writer, self.data, as_words(codes), first_word, window.rows.start)

    def _write_per_block(self, writer: Writer, part: Part, window: Window, array: Array) -> None:
        entry, (rows, groups) = self.parts[part.name], self._blocks_of(part, window)
        if part.name == "scales":
            write_transposed(writer, entry, array, groups.start, rows.start)
        else:
            packed = pack(transpose(array - 1), self._bits)
            writer.write_rows(entry, packed, 4 * entry.shape[1], groups.start, 4 * words_of(rows, self._bits).start)

    def _content_of(self, extra: Entry) -> Array:
        if extra.name.endswith(".g_idx"):
            return groups_in_order(self.grid.columns, self.sides[1])
        return np.tile(packed_midpoints(self._bits, self.grid.rows, less=1), self.block_grid.columns)


def groups_in_order(columns: int, group_size: int) -> Array:
    """The `g_idx` of a layer whose groups are runs of columns."""
    return np.arange(columns, dtype=np.int32) // np.int32(min(group_size, columns))


def _mirrored(arrays: PartArrays, bits: int) -> PartArrays:
    """The same values with no zero point of 0, which cannot be stored less one.

    In 4 bits, (q - 0) x s equals ((15 - q) - 15) x -s, and 15 - q is q with every bit flipped.
    """
    at_zero = arrays["zero_points"] == 0
    if not at_zero.any():
        return arrays
    data, scales, zero_points = (arrays[name].copy() for name in ("data", "scales", "zero_points"))
    data.reshape(*at_zero.shape, -1)[at_zero] ^= 0xFF
    scales.view(f"u{scales.itemsize}")[at_zero] ^= 1 << (8 * scales.itemsize - 1)
    zero_points[at_zero] = 2**bits - 1
    return {"data": data, "scales": scales, "zero_points": zero_points}


@dataclass(frozen=True, kw_only=True)
class ReorderedLayer(GptqLayer):
    """`g_idx` gives each column's group, so a group's columns are scattered, and are no block."""

    groups: Entry

    @property
    def is_only_decoded(self) -> bool:
        return True

    def values(self, window: Window) -> Array:
        assert self.scheme
        groups = read_whole(self.groups).view(np.int32)[window.columns.start : window.columns.stop]
        arrays = self.read_parts(window._replace(columns=range(self.grid.columns)))
        values = decode(arrays["data"], self.scheme.element, packing="lsb", count=self.grid.columns)
        values = values[:, window.columns.start : window.columns.stop]
        if "zero_points" in arrays:
            values -= arrays["zero_points"].take(groups, axis=1)
        with np.errstate(all="ignore"):  # A bad scale shows as weights that are not finite.
            return np.asarray(values * to_float32(arrays["scales"], self.scheme.scale).take(groups, axis=1))
