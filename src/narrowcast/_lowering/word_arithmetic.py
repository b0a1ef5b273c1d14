"""Arithmetic on wired lanes: a word at a time where narrow lanes cannot disturb each other, else a lane at a time."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain
from operator import and_, or_

from narrowcast._ir.types import BOOL, S32, U32, Type, signed, unsigned
from narrowcast._ir.values import FITS, Value, constant, node, select
from narrowcast._lowering.target import Instruction, Target
from narrowcast._lowering.wiring import Bit, Bits, Wiring, permute_bytes, possible_ones

Lanes = list[Bits]


def joined(lanes: Sequence[Bits]) -> Bits:
    return tuple(chain.from_iterable(lanes))


def cut(bits: Bits, width: int) -> Lanes:
    return [bits[start : start + width] for start in range(0, len(bits), width)]


def _is_flag(bit: Bit) -> bool:
    """Whether a bool lives alone, rather than as a bit of a word."""
    return not isinstance(bit, tuple) or bit[0].type == BOOL


def _known_result(operation: str, left: Bit, right: Bit) -> Bit:
    """A bitwise operation's result where it takes no instruction, else None."""
    if isinstance(left, int) and isinstance(right, int):
        return {"and": left & right, "or": left | right, "xor": left ^ right}[operation]
    identity = 1 if operation == "and" else 0
    for this, other in ((left, right), (right, left)):
        if this == identity:
            return other
        if isinstance(this, int) and operation != "xor":
            return this
    return None


def _scalar(operation: str, type: Type, *operands: Value) -> Value:
    return node(operation, type, 1, operands)


class WordArithmetic:
    def __init__(self, target: Target, wiring: Wiring) -> None:
        self._target, self._wiring = target, wiring

    def _by_word(self, width: int, operands: Sequence[Lanes], compute: Callable[..., Bits]) -> Lanes:
        """Apply `compute` to each 32 bits of the operands."""
        pieces = zip(*(cut(joined(lanes), 32) for lanes in operands), strict=True)
        return cut(joined([compute(*piece)[: len(piece[0])] for piece in pieces]), width)

    def bitwise(self, operation: str, type: Type, left: Lanes, right: Lanes) -> Lanes:
        wiring = self._wiring
        if type == BOOL:
            return [(self._logical(operation, a[0], b[0]),) for a, b in zip(left, right, strict=True)]

        def compute(a: Bits, b: Bits) -> Bits:
            known = tuple(_known_result(operation, *pair) for pair in zip(a, b, strict=True))
            if None not in known:
                return known
            ones = (and_ if operation == "and" else or_)(possible_ones(a), possible_ones(b))
            return wiring.bits_of(_scalar(operation, U32, wiring.word(a), wiring.word(b)), ones)

        return self._by_word(type.bits, (left, right), compute)

    def _logical(self, operation: str, left: Bit, right: Bit) -> Bit:
        wiring = self._wiring
        if (known := _known_result(operation, left, right)) is not None:
            return known
        if isinstance(left, tuple) and not _is_flag(left):
            if right == 1:
                return wiring.bits_of(~left[0])[left[1]]
            if isinstance(right, tuple) and not _is_flag(right) and left[1] == right[1]:
                return wiring.bits_of(_scalar(operation, U32, left[0], right[0]))[left[1]]
        return wiring.bits_of(_scalar(operation, BOOL, wiring.flag(left), wiring.flag(right)))[0]

    def any(self, lanes: Lanes) -> Lanes:
        masks: dict[Value, int] = {}
        flags = []
        for (bit,) in lanes:
            if isinstance(bit, tuple) and not _is_flag(bit):
                masks[bit[0]] = masks.get(bit[0], 0) | 1 << bit[1]
            else:
                flags.append(self._wiring.flag(bit))
        if masks:
            flags.append(reduce(or_, (word & mask for word, mask in masks.items())) > 0)
        return [self._wiring.bits_of(reduce(or_, flags))]

    def select(self, type: Type, conditions: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes:
        wiring, width = self._wiring, type.bits
        if type == BOOL:
            kept = self.bitwise("and", BOOL, conditions, self.bitwise("xor", BOOL, chosen, otherwise))
            return self.bitwise("xor", BOOL, kept, otherwise)

        def whole(condition: Bit, a: Bits, b: Bits) -> Bits:
            picked = select(wiring.flag(condition), wiring.word(a), wiring.word(b))
            return wiring.bits_of(picked, possible_ones(a) | possible_ones(b))[: len(a)]

        def compute(spread: Bits, a: Bits, b: Bits) -> Bits:
            flags = spread[::width]
            if len(set(flags)) == 1:
                return whole(flags[0], a, b)
            if any(_is_flag(flag) for flag in flags):
                return joined([whole(*lane) for lane in zip(flags, cut(a, width), cut(b, width), strict=True)])
            lowest_bits = wiring.word(joined([(flag,) + (0,) * (width - 1) for flag in flags]))
            mask = lowest_bits * type.mask
            picked = (wiring.word(a) & mask) | (wiring.word(b) & ~mask)
            return wiring.bits_of(picked, possible_ones(a) | possible_ones(b))

        return self._by_word(width, ([lane * width for lane in conditions], chosen, otherwise), compute)

    def lookup(self, table: Lanes, indices: Lanes) -> Lanes:
        """Four lookups in 16 bytes take three byte permutations: one in each half, and one to choose between them."""
        wiring = self._wiring
        words = wiring.words(joined(table) + (0,) * (128 - 8 * len(table)))
        # Lanes that lie side by side in memory make the cheapest selectors, whatever their order in the vector.
        word_numbers: dict[Value | None, int] = {}

        def place_in_memory(lane: int) -> tuple[int, int]:
            first_bit = indices[lane][0]
            word, position = first_bit if isinstance(first_bit, tuple) else (None, 0)
            return word_numbers.setdefault(word, len(word_numbers)), position

        order = sorted(range(len(indices)), key=place_in_memory)
        found: Lanes = list(indices)
        for start in range(0, len(order), 4):
            lanes = order[start : start + 4]
            within = wiring.word(joined([(*indices[lane][:3], 0) for lane in lanes]), fill=None)
            answer = permute_bytes(words[0], words[1], within)
            if len(table) > 8:
                # Each nibble picks its own place, in the first answer or, by the index's top bit, in the second.
                halves = joined([(place & 1, place >> 1, indices[lane][3], 0) for place, lane in enumerate(lanes)])
                upper_answer = permute_bytes(words[2], words[3], within)
                answer = permute_bytes(answer, upper_answer, wiring.word(halves, fill=None))
            for lane, byte in zip(lanes, cut(wiring.bits_of(answer), 8), strict=False):
                found[lane] = byte
        return found

    def native(
        self, instruction: Instruction, type: Type, operands: Sequence[Lanes], keeps_zeros: bool = False
    ) -> Lanes:
        results: Lanes = []
        for start in range(0, len(operands[0]), instruction.lanes):
            groups = []
            for lanes in operands:
                present = joined(lanes[start : start + instruction.lanes])
                missing = instruction.lanes * len(lanes[0]) - len(present)
                groups.append(present + (0,) * missing)
            words = [word for bits in groups for word in self._wiring.words(bits, fill=None)]
            ones = reduce(or_, map(possible_ones, groups)) if keeps_zeros else -1
            bits = self._wiring.bits_of(node("native", U32, 1, words, instruction), ones)
            results += cut(bits, type.bits)[: instruction.lanes]
        return results[: len(operands[0])]

    def compute(self, value: Value, operands: Sequence[Lanes]) -> Lanes:
        """Any other operation that works lane by lane."""
        operation, type = value.operation, value.operands[0].type
        if (instruction := self._target.pairs.get((operation, type))) and (value.lanes > 1 or type.is_float):
            return self.native(instruction, value.type, operands, keeps_zeros=operation in ("minimum", "maximum"))
        if type.bits < 32 and type.kind == "u" and value.lanes > 1:
            if value.attribute == FITS:
                return self._by_word(type.bits, operands, lambda a, b: self._sum(operation, a, b))
            if operation == "equal" or (operation == "less" and all(lane[-1] == 0 for lane in chain(*operands))):
                compared = self._by_word(type.bits, operands, lambda a, b: self._compare(operation, type, a, b))
                return [lane[-1:] for lane in compared]
        return [self._one_lane(value, lanes) for lanes in zip(*operands, strict=True)]

    def _sum(self, operation: str, left: Bits, right: Bits) -> Bits:
        return self._wiring.bits_of(_scalar(operation, U32, self._wiring.word(left), self._wiring.word(right)))

    def _compare(self, operation: str, type: Type, left: Bits, right: Bits) -> Bits:
        """A word with the answer in each lane's top bit."""
        a, b = self._wiring.word(left), self._wiring.word(right)
        one_in_each_lane = U32.mask // type.mask
        below_top = one_in_each_lane * (type.mask >> 1)
        if operation == "less":
            # No lane has its top bit set, so the sum carries into it just where b > a.
            return self._wiring.bits_of(b + (below_top - a))
        difference = a ^ b
        low_bits_differ = (difference & below_top) + below_top
        return self._wiring.bits_of(~(low_bits_differ | difference))

    def scalar(self, lane: Bits, type: Type) -> Value:
        """One lane as a scalar of at least 32 bits."""
        if type == BOOL:
            return self._wiring.flag(lane[0])
        if type.bits == 64:
            return self._wiring.long_word(lane).bitcast(type)
        if type.is_signed:
            spare = 32 - type.bits
            return self._wiring.word((0,) * spare + lane).bitcast(S32) >> spare
        assert type.bits == 32 or not type.is_float, "16-bit float arithmetic needs a native instruction"
        return self._wiring.word(lane).bitcast(type if type.is_float else U32)

    def _one_lane(self, value: Value, lanes: Sequence[Bits]) -> Bits:
        operation, type = value.operation, value.type
        scalars = [self.scalar(lane, operand.type) for lane, operand in zip(lanes, value.operands, strict=True)]
        if 8 <= type.bits < 32:
            type = (signed if type.is_signed else unsigned)(32)
        result = node(operation, type, 1, scalars, None if value.attribute == FITS else value.attribute)
        if operation == "leading_zeros":
            result -= constant(type.bits - value.type.bits, type)
        keeps_zeros = operation in ("minimum", "maximum") and type.kind == "u"
        ones = reduce(or_, map(possible_ones, lanes)) if keeps_zeros else -1
        return self._wiring.bits_of(result, ones)[: value.type.bits]
