"""The library's codecs, traced and lowered as functions from the words `x` to the words of the result."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from narrowcast._api.arguments import checked_rounding
from narrowcast._backends.hip.target import int4_to_float8
from narrowcast._codecs import packing
from narrowcast._codecs.conversion import cast
from narrowcast._ir.graph import in_order
from narrowcast._ir.types import U8, U32, unsigned
from narrowcast._ir.values import Value, argument, tabulate
from narrowcast._lowering.pipeline import lower
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import (
    FLOAT32,
    FloatFormat,
    Format,
    IntFormat,
    is_narrow,
    least_positive,
)
from narrowcast._spec.numbers import largest_power_of_two_dividing

_INT4_OVER_16 = IntFormat(4, fraction_bits=4)
_WORTH_THE_TEXT = 0.9
"""A longer way of writing a conversion must take less than this share of the shorter one's operations."""


class Function(NamedTuple):
    lanes: int
    words: tuple[Value, ...]

    @property
    def cost(self) -> float:
        """Operations per lane, counting one to put part of a word in its place."""
        operations = sum(bool(value.operands) and value.operation != "bitcast" for value in in_order(self.words))
        return (operations + (self.lanes < 4)) / self.lanes

    @property
    def instruction_lanes(self) -> int:
        """How many lanes the widest native instruction takes, or 0 if there is none."""
        return max((value.attribute.lanes for value in in_order(self.words) if value.operation == "native"), default=0)


def _function(result: Value, lanes: int, target: Target) -> Function:
    return Function(lanes, tuple(lower([result], target)[0]))


def conversion(source: Format, wanted: Format, lanes: int, target: Target) -> Function:
    """What `nc.cast` does by default. Bits above the last lane, and above a narrow code, are ignored."""
    if any(is_narrow(format) and least_positive(format) < 2.0**-125 for format in (source, wanted)):
        # Float32 subnormals can round up to such a format's least value, and nvcc's --ftz would flush them first.
        target = replace(target, floats=False)
    codes = argument("x", unsigned(source.bits), lanes)
    codes = packing.unpack(codes, source.bits, None) if is_narrow(source) else codes
    return _function(cast(codes, source, wanted, checked_rounding(None, wanted)[0]), lanes, target)


@functools.lru_cache(maxsize=64)
def quickest_conversion(source: Format, wanted: Format, target: Target) -> Function:
    """On one lane, or on more where instructions that take several make that worth the longer text."""
    best = conversion(source, wanted, 1, target)
    for lanes in (2, 4) if target.pairs or best.instruction_lanes else ():
        wider = conversion(source, wanted, lanes, target)
        share = _WORTH_THE_TEXT if wider.instruction_lanes else 0.5
        if best.lanes < best.instruction_lanes or wider.cost < share * best.cost:
            best = wider
    return best


def shortcut(source: Format, wanted: Format, target: Target) -> Function | None:
    """A conversion between two short formats, if it beats going through float32, which gives the same result."""
    if not target.pairs:
        return None
    direct = quickest_conversion(source, wanted, target)
    detour = quickest_conversion(source, FLOAT32, target).cost + quickest_conversion(FLOAT32, wanted, target).cost
    return direct if direct.cost < _WORTH_THE_TEXT * detour else None


def takes_int4(format: Format) -> bool:
    return isinstance(format, FloatFormat) and format.bits == 8


def int4_transcoding(format: Format, target: Target) -> Function:
    """A word of eight interleaved int4 values, each over 16, as codes of `format`."""
    word = argument("x", U32)
    codes = int4_to_float8(word, format, target.name)
    if codes is None:
        # Integer code alone folds to constants.
        folding = Target("folding", floats=False)
        unpacked = packing.unpack(word.bitcast(U8), 4, "interleaved")
        codes = tabulate(lambda every: lower([cast(every, _INT4_OVER_16, format)], folding)[0][0], unpacked, 4)
        target = replace(target, permutes_bytes=True)
    return _function(codes, 8, target)


def packings(formats: Sequence[Format]) -> list[tuple[int, str]]:
    """Each width under a byte that the formats have, with each order that it can be packed in."""
    widths = sorted({format.bits for format in formats if format.bits < 8})
    return [(bits, order) for bits in widths for order in packing.PACKINGS if order != "interleaved" or bits == 4]


def packers(bits: int, order: str, target: Target) -> tuple[Function, Function]:
    """Packing and unpacking, of the fewest codes that fill whole words."""
    lanes = 32 // largest_power_of_two_dividing(bits)
    packed = packing.pack(packing.unpack(argument("x", U8, lanes), bits, None), bits, order)
    unpacked = packing.unpack(argument("x", U8, lanes * bits // 8), bits, order)
    return _function(packed, lanes, target), _function(unpacked, lanes, target)
