"""Elements whose codes index a table of values."""

from collections.abc import Sequence
from itertools import pairwise

from narrowcast._ir.types import F32, S32, U8, U32
from narrowcast._ir.values import Value, constant, select
from narrowcast._spec.formats import Format, TableFormat

_MAGNITUDE = 0x7FFFFFFF


def fits_bfloat16(element: Format) -> bool:
    """Whether each value is a bfloat16. Of the narrow formats, only a table may have one that is not."""
    return not isinstance(element, TableFormat) or not any(F32.pattern(value) & 0xFFFF for value in element.values)


def widen(codes: Value, table: TableFormat) -> Value:
    """The bits of the float32 values. Each bit of a code halves the entries that are left."""
    codes = codes.convert(U32)
    entries = [codes.like(F32.pattern(value)) for value in table.values]
    for bit in range(table.bits):
        is_clear = (codes & (1 << bit)).equals(0)
        entries = [select(is_clear, even, odd) for even, odd in zip(entries[0::2], entries[1::2], strict=True)]
    return entries[0]


def _in_order(bits: Value) -> Value:
    """Integers that compare as the float32 values do. Not every back end compares floats cheaply."""
    signed = bits.bitcast(S32)
    return signed ^ ((signed >> 31) & _MAGNITUDE)


def _by_nearest(values: Value, table: TableFormat, answers: Sequence[int]) -> Value:
    """The answer for the code whose value is nearest. The lower value wins a tie."""
    codes = [table.values.index(value) for value in sorted(set(table.values))]
    keys, answer = _in_order(values), constant(answers[codes[0]], U32, values.lanes)
    for below, above in pairwise(codes):
        midpoint = constant((table.values[below] + table.values[above]) / 2, F32)
        answer = select(keys > _in_order(midpoint), answers[above], answer)
    return answer


def encode(values: Value, table: TableFormat) -> Value:
    """Float32 values, none of them NaN, as the nearest codes."""
    return _by_nearest(values, table, range(len(table.values))).convert(U8)


def nearest(values: Value, table: TableFormat) -> Value:
    """The values of the codes that `encode` gives."""
    return _by_nearest(values, table, [F32.pattern(value) for value in table.values]).bitcast(F32)
