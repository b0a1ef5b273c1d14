"""Packed codes as float32 vectors, in whatever order is cheapest, for a sum that can take its terms in any.

A vector is one register. Nothing here moves a value between registers, or across one where that can be helped.
"""

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast._codecs import floats, integers, packing
from narrowcast._codecs.conversion import to_float32
from narrowcast._codecs.factors import times_power, unit
from narrowcast._ir.types import BOOL, F32, S32, U8, U16, U32
from narrowcast._ir.values import Value, constant, lookup, lookup_words, patterns, shuffle
from narrowcast._spec.formats import FLOAT16, FloatFormat, Format, IntFormat

_LANE_BYTES = 16
"""x86 shuffles bytes only within each so many."""


class Vector(NamedTuple):
    values: Value
    columns: tuple[int, ...]
    """Which code each lane is the value of."""


class Decoded(NamedTuple):
    vectors: list[Vector]
    unit: float
    """What the element's unit has become."""
    is_wrong: Value = constant(0, BOOL)
    """Whether some infinity or NaN has become a number."""


def _in_units(codes: Value, element: Format) -> Value:
    return times_power(to_float32(codes, element), 1 / unit(element))


def _table(element: Format, entries: int) -> Value:
    """It repeats, so the bits above a code do not matter."""
    return _in_units(patterns([entry % (1 << element.bits) for entry in range(entries)], U8), element).raw


def _cut(values: Value, columns: Sequence[int], lanes: int) -> list[Vector]:
    starts = range(0, values.lanes, lanes)
    return [Vector(values[start : start + lanes], tuple(columns[start : start + lanes])) for start in starts]


def by_word_table(packed: Value, element: Format, lanes: int) -> Decoded:
    """For codes of 2 or 4 bits. Each vector takes one code from each word."""
    per_word, table, vectors = 32 // element.bits, _table(element, 32), []
    for first in range(0, packed.lanes // 4, lanes):
        words = packed.bitcast(U32)[first : first + lanes]
        for place in range(per_word):
            columns = tuple((first + word) * per_word + place for word in range(lanes))
            vectors.append(Vector(lookup_words(table, words >> place * element.bits).bitcast(F32), columns))
    return Decoded(vectors, 1)


def by_byte_tables(packed: Value, element: Format, lanes: int) -> Decoded:
    """For 2 or 4 bits, and values that fit bfloat16. Two lookups give the bytes of one, and a word holds two."""
    per_byte, size, vectors = 8 // element.bits, 4 * lanes, []
    table = _table(element, 16).bitcast(U8)
    for first in range(0, packed.lanes, size):
        for half in (0, _LANE_BYTES // 2):
            taken = [byte for byte in range(size) if byte & (_LANE_BYTES // 2) == half]
            interleaved = [byte + plane for byte in taken for plane in (0, size)]
            for place in range(per_byte):
                codes = (packed[first : first + size].bitcast(U16) >> place * element.bits).bitcast(U8) & 15
                pairs = shuffle([lookup(table[2::4], codes), lookup(table[3::4], codes)], interleaved).bitcast(U32)
                columns = tuple((first + byte) * per_byte + place for byte in taken)
                vectors.append(Vector((pairs << 16).bitcast(F32), columns[0::2]))
                vectors.append(Vector((pairs & 0xFFFF0000).bitcast(F32), columns[1::2]))
    return Decoded(vectors, 1)


def halves_suit(element: Format) -> bool:
    """Whether each finite code's fields, once moved, are those of a finite float16."""
    if not isinstance(element, FloatFormat):
        return False
    return element.exponent_bits < FLOAT16.exponent_bits or (element.exponent_bits, element.specials) == (5, "ieee")


def by_halves(packed: Value, element: Format, lanes: int) -> Decoded:
    """Through float16, which processors widen in one instruction, and at full speed even if it is subnormal."""
    assert isinstance(element, FloatFormat)
    bits, vectors = element.bits, []
    for tops, columns in _codes_at_the_top(packed, bits, 2 * lanes):
        for halves, its_columns in _cut(floats.move_fields_from_top(tops, element, FLOAT16), columns, lanes):
            vectors.append(Vector(to_float32(halves, FLOAT16), its_columns))
    if floats.keeps_specials(element, FLOAT16):
        return Decoded(vectors, unit(FLOAT16))
    return Decoded(vectors, unit(FLOAT16), floats.is_nonfinite(packing.unpack(packed, bits, "lsb"), element).any())


def _codes_at_the_top(packed: Value, bits: int, lanes: int) -> list[Vector]:
    """Vectors of 16-bit lanes, each with a code in its top bits."""
    count, vectors = packed.lanes * 8 // bits, []
    if bits == 8:
        for pairs, evens in _cut(packed.bitcast(U16), range(0, count, 2), lanes):
            vectors += [Vector(pairs << 8, evens), Vector(pairs, tuple(even + 1 for even in evens))]
        return vectors
    for first in range(0, count, lanes):
        columns = tuple(range(first, first + lanes))
        ends = [(column + 1) * bits - 1 for column in columns]
        # The byte in which a code ends, and the one before it if the code starts there.
        picked = [byte for end in ends for byte in ((end + 1 - bits) // 8, end // 8)]
        # Most processors can multiply each 16-bit lane by its own number, but not shift it so.
        shifts = patterns([1 << (7 - end % 8) for end in ends], U16)
        vectors.append(Vector(shuffle([packed], picked).bitcast(U16) * shifts, columns))
    return vectors


def in_order(packed: Value, element: Format, lanes: int) -> Decoded:
    """For any format."""
    codes = packing.unpack(packed, element.bits, "lsb")
    if isinstance(element, IntFormat):
        pieces = _cut(codes, range(codes.lanes), lanes)
        if not element.signed:
            return Decoded([Vector(piece.convert(S32).convert(F32), columns) for piece, columns in pieces], 1)
        vectors = [Vector(integers.steps_from_top(piece, element), columns) for piece, columns in pieces]
        return Decoded(vectors, 2.0 ** (8 - element.bits))
    return Decoded(_cut(_in_units(codes, element), range(codes.lanes), lanes), 1)
