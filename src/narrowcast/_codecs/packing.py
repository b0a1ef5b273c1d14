"""Codes of 1 to 8 bits, one to a byte, to and from their packed bytes."""

import math

from narrowcast._ir.types import U8, U16, unsigned
from narrowcast._ir.values import Value, concatenate, shuffle

PACKINGS = ("lsb", "msb", "interleaved")
_INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)


def group_length(bits: int, packing: str | None) -> int:
    """The fewest codes that pack without padding."""
    if packing is None:
        return 1
    return 8 if packing == "interleaved" else 8 // math.gcd(bits, 8)


def _byte_order(bits: int, packing: str) -> list[int]:
    """Which bytes of a merged group are kept, in the order in which they are stored."""
    kept = list(range(bits // math.gcd(bits, 8)))
    return kept[::-1] if packing == "msb" else kept


def pack(codes: Value, bits: int, packing: str | None) -> Value:
    """Merge neighbours into lanes of twice the width until they fill whole bytes, then drop the empty bytes."""
    if packing is None:
        return codes
    if packing == "interleaved":
        order = [lane - lane % 8 + _INTERLEAVED[lane % 8] for lane in range(codes.lanes)]
        return pack(shuffle([codes], order), 4, "lsb")
    used = bits
    while used % 8:
        half = codes.type.bits
        pairs, mask = codes.bitcast(unsigned(2 * half)), (1 << used) - 1
        if packing == "msb":
            codes = (pairs & mask) << used | pairs >> half
        elif 2 * used <= half:
            codes = ((pairs | pairs >> (half - used)) & ((1 << 2 * used) - 1)).convert(unsigned(half))
        else:
            codes = (pairs & mask) | (pairs >> (half - used) & mask << used)
        used *= 2
    size, order = codes.type.bits // 8, _byte_order(bits, packing)
    return shuffle([codes.bitcast(U8)], [group * size + byte for group in range(codes.lanes) for byte in order])


def distance_in_pair(bits: int) -> int:
    """The fewest codes that fill whole 16-bit halves. Codes so far apart lie alike in theirs."""
    return 16 // math.gcd(16, bits)


def paired_order(bits: int, length: int) -> list[int]:
    distance = distance_in_pair(bits)
    firsts = [place for place in range(length) if place % (2 * distance) < distance]
    return [place for first in firsts for place in (first, first + distance)]


def unpack_in_pairs(packed: Value, bits: int) -> Value:
    """Codes that were packed "lsb", as 16-bit lanes in `paired_order`. One shift of a word then serves two codes."""
    pairs, window, apart = [], 0, distance_in_pair(bits) * bits // 8
    for first in paired_order(bits, packed.lanes * 8 // bits)[::2]:
        # A window is two bytes. It serves for as many codes as lie within it.
        if (first + 1) * bits > 8 * (window + 2):
            window = min(first * bits // 8, first * bits // 8 // apart * apart + apart - 2)
        windows = shuffle([packed], [window, window + 1, window + apart, window + apart + 1]).gathered().bitcast(U16)
        pairs.append(windows >> (first * bits - 8 * window) & ((1 << bits) - 1))
    return concatenate(pairs)


def unpack(packed: Value, bits: int, packing: str | None) -> Value:
    """The reverse of `pack`. With no packing it clears the bits above the codes."""
    if packing is None:
        return packed & ((1 << bits) - 1)
    if packing == "interleaved":
        codes = unpack(packed, 4, "lsb")
        return shuffle([codes], [lane - lane % 8 + _INTERLEAVED.index(lane % 8) for lane in range(codes.lanes)])
    length, order = group_length(bits, packing), _byte_order(bits, packing)
    if len(order) == 1:
        codes = packed.convert(unsigned(8 * length))
    else:
        # The bytes that pad a group are masked off below, so they may repeat any other.
        spread = [order[min(byte, len(order) - 1)] for byte in range(length)]
        indices = [start + byte for start in range(0, packed.lanes, len(order)) for byte in spread]
        codes = shuffle([packed], indices).bitcast(unsigned(8 * length))
    used = bits * length
    while used > bits:
        used //= 2
        half, mask = codes.type.bits // 2, (1 << used) - 1
        if packing == "msb":
            codes = (codes >> used & mask) | (codes & mask) << half
        else:
            codes = (codes & mask) | (codes << (half - used) & mask << half)
        codes = codes.bitcast(unsigned(half))
    return codes
