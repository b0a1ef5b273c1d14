"""Moving packed integers to and from the forms of other tools. Most use 32-bit words, lowest bit first."""

import functools

import numpy as np

from narrowcast._api.elements import pack
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array, read_items
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.tensor import transpose
from narrowcast._spec.numbers import ceiling_divide, round_up

WORD_BITS = 32
"""So every 32nd integer starts a word, whatever its width."""


def word_count(values: int, bits: int) -> int:
    return ceiling_divide(values * bits, WORD_BITS)


def from_word_start(span: range) -> range:
    """The span, widened back to an integer that starts a word."""
    return range(span.start - span.start % WORD_BITS, span.stop)


def words_of(span: range, bits: int) -> range:
    """The words that hold a span which starts one."""
    assert span.start * bits % WORD_BITS == 0
    return range(span.start * bits // WORD_BITS, word_count(span.stop, bits))


def read_transposed(entry: Entry, width: int, rows: range, columns: range) -> Array:
    """A rectangle of an entry that has `width` items in a row, transposed."""
    return transpose(read_items(entry, width, rows, columns))


def write_transposed(writer: Writer, entry: Entry, array: Array, first_row: int, first_column: int) -> None:
    """The reverse of `read_transposed`."""
    size = array.itemsize
    writer.write_rows(entry, transpose(array), entry.shape[-1] * size, first_row, first_column * size)


def as_words(packed: Array) -> Array:
    """Rows of packed bytes as rows of words, padded with zeros."""
    padding = round_up(packed.shape[1], 4) - packed.shape[1]
    return (np.pad(packed, ((0, 0), (0, padding))) if padding else np.ascontiguousarray(packed)).view(np.uint32)


def swap_nibbles(codes: Array) -> Array:
    # NumPy has a vector loop for multiplying bytes, and none for shifting them left.
    return np.asarray(codes * np.uint8(16) | codes >> 4)


def flip_sign_bits(codes: Array, bits: int, count: int) -> Array:
    """Turns rows of `count` packed integers from two's complement to having half their range added, or back."""
    return np.asarray(codes ^ packed_midpoints(bits, count))


@functools.lru_cache(16)
def packed_midpoints(bits: int, count: int, less: int = 0) -> Array:
    """A row of `count` integers that are each half their range, less `less`."""
    return np.asarray(pack(np.full(count, (1 << (bits - 1)) - less, np.uint8), bits))
