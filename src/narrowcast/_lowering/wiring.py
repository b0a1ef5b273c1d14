"""Where each bit of a lane comes from, and the few word operations that gather bits when something needs them.

Shuffles, bit casts, constant shifts and masks only rearrange these records. So a packing, written once for vectors,
costs a word target no more than the shifts and byte permutations that its final layout calls for.

For example, take the high nibbles of bytes 1 and 3 of a word w. Each lane is a list of bits, lowest first, where w12
is bit 12 of w:

    x                 w0..w7        w8..w15       w16..w23      w24..w31       four byte lanes
    x[1::2]           w8..w15       w24..w31                                   no instruction yet
    x[1::2] >> 4      w12..w15 0 0 0 0            w28..w31 0 0 0 0             still none

A store now asks for these 16 bits as a word. Bits 12 to 15 must move down by 12, and bits 28 to 31 down by 20. Bits
that move together form a *run*, and each run costs a shift and a mask:

    ((w >> 12) & 0xf) | ((w >> 20) & 0xf00)

Within their own bytes, though, both runs move down by 4. So a target that can permute bytes does that first:

    (permute_bytes(w, 0, 0x4431) >> 4) & 0xf0f

A mask is left out where the bits that it would clear are known to be zero, or may be anything.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import TypeAlias

from narrowcast._ir.types import BOOL, U32, U64
from narrowcast._ir.values import Value, constant, node, select

Bit: TypeAlias = "int | tuple[Value, int] | None"
"""0, 1, a position in a 32-bit word (or position 0 of a bool), or None where any bit will do."""
Bits: TypeAlias = tuple[Bit, ...]
_ALL = U32.mask
_Sources: TypeAlias = dict[int, tuple[Value, int]]
"""For some positions of a word that is being gathered, the word and the position that each bit comes from."""


def constant_bits(pattern: int, length: int) -> Bits:
    return tuple(pattern >> position & 1 for position in range(length))


def possible_ones(bits: Bits) -> int:
    return sum(1 << position for position, bit in enumerate(bits) if bit != 0)


def permute_bytes(low: Value, high: Value, selector: Value) -> Value:
    return node("permute_bytes", U32, 1, (low, high, selector))


def _masked(word: Value, ones: int, distance: int, mask: int, harmless: int) -> Value:
    """The word, moved down by `distance`, with only the bits of `mask`. `ones` are the word's bits that can be set."""
    if distance >= 0:
        word, ones = word >> distance, ones >> distance
    else:
        word, ones = word << -distance, (ones << -distance) & _ALL
    has_stray_bits = ones & ~(mask | harmless)
    return word & mask if has_stray_bits else word


class Wiring:
    def __init__(self, permutes_bytes: bool) -> None:
        self._permutes_bytes = permutes_bytes
        self._possible_ones: dict[Value, int] = {}
        self._gathered: dict[Bits, Value] = {}

    def bits_of(self, scalar: Value, ones: int = -1) -> Bits:
        """The bits of a scalar, of which only those in `ones` can be set."""
        if scalar.operation == "constant":
            return constant_bits(scalar.attribute[0], scalar.type.bits)
        if scalar.type == BOOL:
            return ((scalar, 0),)
        if scalar.type.bits == 64:
            low, high = scalar.raw.convert(U32), (scalar.raw >> 32).convert(U32)
            bits = self.bits_of(low, ones) + self.bits_of(high, ones >> 32)
            self._gathered[bits] = scalar.raw
            return bits
        word = scalar.raw
        ones = self._possible_ones[word] = self._possible_ones.get(word, _ALL) & ones
        return tuple((word, position) if ones >> position & 1 else 0 for position in range(32))

    def flag(self, bit: Bit) -> Value:
        """One bit as a bool."""
        if not isinstance(bit, tuple):
            return constant(bit or 0, BOOL)
        word, position = bit
        return word if word.type == BOOL else (word & (1 << position)) > 0

    def long_word(self, bits: Bits) -> Value:
        if bits in self._gathered:
            return self._gathered[bits]
        return self.word(bits[:32]).convert(U64) | (self.word(bits[32:]).convert(U64) << 32)

    def word(self, bits: Bits, fill: Bit = 0) -> Value:
        """Up to 32 bits as a word, with `fill` above them."""
        bits += (fill,) * (32 - len(bits))
        if bits not in self._gathered:
            self._gathered[bits] = self._gather(bits)
        return self._gathered[bits]

    def words(self, bits: Bits, fill: Bit = 0) -> list[Value]:
        return [self.word(bits[start : start + 32], fill) for start in range(0, len(bits), 32)]

    def _gather(self, bits: Bits) -> Value:
        ones = sum(1 << position for position, bit in enumerate(bits) if bit == 1)
        # Stray bits do no harm where a one is going to be set, or where any bit will do.
        harmless = ones | sum(1 << position for position, bit in enumerate(bits) if bit is None)
        runs: dict[tuple[Value, int], _Sources] = defaultdict(dict)
        by_distance_in_byte: dict[int, _Sources] = defaultdict(dict)
        terms = []
        for position, bit in enumerate(bits):
            if not isinstance(bit, tuple):
                continue
            word, source = bit
            if word.type == BOOL:
                terms.append(select(word, 1 << position, constant(0, U32)))
            else:
                runs[word, source - position][position] = bit
                by_distance_in_byte[source % 8 - position % 8][position] = bit
        permuting_pays = self._permutes_bytes and len(by_distance_in_byte) < len(runs)
        for sources in by_distance_in_byte.values() if permuting_pays else runs.values():
            terms += self._terms(sources, harmless)
        return reduce(or_, terms, constant(0, U32)) | ones

    def _terms(self, sources: _Sources, harmless: int) -> list[Value]:
        """Words that together hold these bits, which all move the same distance within their bytes."""
        run_masks: dict[tuple[Value, int], int] = defaultdict(int)
        for position, (word, source) in sources.items():
            run_masks[word, source - position] |= 1 << position
        byte_moves = {(position // 8, word, source // 8) for position, (word, source) in sources.items()}
        picks = {byte: (word, source_byte) for byte, word, source_byte in byte_moves}
        each_byte_has_one_source = len(picks) == len(byte_moves)
        if len(run_masks) > 1 and each_byte_has_one_source:
            position, (_, source) = next(iter(sources.items()))
            gathered, ones = self._permuted([picks.get(byte) for byte in range(4)])
            return [_masked(gathered, ones, source % 8 - position % 8, sum(run_masks.values()), harmless)]
        return [
            _masked(word, self._possible_ones[word], distance, mask, harmless)
            for (word, distance), mask in run_masks.items()
        ]

    def _permuted(self, picks: Sequence[tuple[Value, int] | None]) -> tuple[Value, int]:
        """A word of the picked bytes, and which of its bits can be set. A pick is a word and one of its bytes."""
        words = list(dict.fromkeys(pick[0] for pick in picks if pick))
        if len(words) > 2:
            # One permutation reads two words, so each half is gathered alone, and then the two are joined.
            low, low_ones = self._permuted([*picks[:2], None, None])
            high, high_ones = self._permuted([*picks[2:], None, None])
            ones = (low_ones & 0xFFFF) | ((high_ones & 0xFFFF) << 16)
            return permute_bytes(low, high, constant(0x5410, U32)), ones
        first, second = words if len(words) == 2 else (words[0], constant(0, U32))
        selector = ones = 0
        for byte, pick in enumerate(picks):
            if pick:
                word, source_byte = pick
                index = 4 * words.index(word) + source_byte
                byte_ones = (self._possible_ones[word] >> (8 * source_byte)) & 0xFF
            else:
                # The second word's first byte, which is zero if only one word is read.
                index = 4
                byte_ones = 0xFF if len(words) == 2 else 0
            selector |= index << (4 * byte)
            ones |= byte_ones << (8 * byte)
        return permute_bytes(first, second, constant(selector, U32)), ones
