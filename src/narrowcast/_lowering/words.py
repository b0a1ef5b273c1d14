"""Turn a graph of vectors into one of scalars, for targets whose threads work on 32-bit words.

Afterwards a load yields its words through `result` nodes, a store takes its words as operands, a `number` or an
`argument` is read a word at a time (the attribute is its name and the word's position), and no type is under 32 bits.
"""

from collections.abc import Sequence

from narrowcast._ir.control import after, branch_parts, loop_parts, together
from narrowcast._ir.graph import in_order
from narrowcast._ir.types import BOOL, NOTHING, U32, unsigned
from narrowcast._ir.values import Value, node
from narrowcast._lowering.target import Target
from narrowcast._lowering.wiring import Bits, Wiring, constant_bits
from narrowcast._lowering.word_arithmetic import Lanes, WordArithmetic, cut, joined
from narrowcast._spec.numbers import ceiling_divide


def to_words(roots: Sequence[Value], target: Target) -> list[list[Value]]:
    """For each root, the words that hold its lanes, or the effect itself."""
    return _WordPass(target).run(roots)


def _word_count(value: Value) -> int:
    return ceiling_divide(value.lanes * value.type.bits, 32)


class _WordPass:
    def __init__(self, target: Target) -> None:
        self._wiring = Wiring(target.permutes_bytes)
        self._arithmetic = WordArithmetic(target, self._wiring)
        self._lanes: dict[Value, Lanes] = {}
        self._statements: dict[Value, Value] = {}
        self._initial: dict[int, Sequence[Value]] = {}

    def run(self, roots: Sequence[Value]) -> list[list[Value]]:
        ordered = in_order(roots)
        self._initial = {value.attribute.name: loop_parts(value)[1] for value in ordered if value.operation == "loop"}
        for value in ordered:
            if value.type == NOTHING:
                self._statements[value] = self._statement(value)
            else:
                self._lanes[value] = self._value(value)
        return [self._words([root]) for root in roots]

    def _words(self, values: Sequence[Value]) -> list[Value]:
        words = []
        for value in values:
            if value.type == NOTHING:
                words.append(self._statements[value])
            else:
                words += self._wiring.words(joined(self._lanes[value]))
        return words

    def _scalar(self, value: Value) -> Value:
        return self._arithmetic.scalar(self._lanes[value][0], value.type)

    def _from_words(self, words: Sequence[Value], value: Value) -> Lanes:
        return cut(joined([self._wiring.bits_of(word) for word in words]), value.type.bits)[: value.lanes]

    def _results(self, source: Value, first: int, value: Value) -> Lanes:
        return self._from_words(
            [node("result", U32, 1, (source,), first + word) for word in range(_word_count(value))], value
        )

    def _statement(self, value: Value) -> Value:
        if value.operation == "together":
            return together(self._words(value.operands))
        first, *rest = value.operands
        attribute = value.attribute
        if value.operation == "store_maximum":
            operands = [self._scalar(operand) for operand in rest]
        elif value.operation == "store":
            operands = [self._scalar(rest[0]), *self._wiring.words(joined(self._lanes[rest[1]]), fill=None)]
        else:
            operands = self._words(rest)
            if value.operation == "loop":
                attribute = attribute._replace(carried=sum(map(_word_count, loop_parts(value)[1])))
        return node(value.operation, NOTHING, 0, (self._scalar(first), *operands), attribute)

    def _value(self, value: Value) -> Lanes:
        operation, type, attribute = value.operation, value.type, value.attribute
        match operation:
            case "constant":
                return [constant_bits(pattern, type.bits) for pattern in attribute]
            case "number" | "argument":
                words = [node(operation, U32, 1, (), (attribute, word)) for word in range(_word_count(value))]
                return self._from_words(words, value)
            case "item" | "thread_index" | "counter":
                return [self._wiring.bits_of(value)]
            case "carried":
                name, position = attribute
                first = sum(map(_word_count, self._initial[name][:position]))
                words = [node(operation, U32, 1, (), (name, first + word)) for word in range(_word_count(value))]
                return self._from_words(words, value)
            case "result":
                source = value.operands[0]
                models = loop_parts(source)[1] if source.operation == "loop" else branch_parts(source)[1]
                first = sum(map(_word_count, models[:attribute]))
                return self._results(self._statements[source], first, value)
            case "after":
                waiting, *earlier = value.operands
                return [self._wiring.bits_of(after(self._scalar(waiting), *self._words(earlier)))]
            case "gathered":
                return self._from_words(self._words(value.operands), value)
            case "load":
                loaded = node("load", NOTHING, 0, [self._scalar(operand) for operand in value.operands], attribute)
                return self._results(loaded, 0, value)
        operands = [self._lanes[operand] for operand in value.operands]
        return self._rewired(value, operands) or self._computed(value, operands)

    def _rewired(self, value: Value, operands: Sequence[Lanes]) -> Lanes | None:
        """The operations that only move bits."""
        operation, width, source = value.operation, value.type.bits, value.operands[0].type

        def extended(lane: Bits, length: int) -> Bits:
            fill = lane[-1] if source.is_signed else 0
            return (lane + (fill,) * length)[:length]

        if operation == "bitcast":
            return cut(joined(operands[0]), width)
        if operation == "shuffle":
            lanes = [lane for operand in operands for lane in operand]
            return [lanes[index] for index in value.attribute]
        if operation == "convert" and not value.type.is_float:
            if source.is_signed and width > source.bits:
                # One arithmetic shift extends a sign, where gathering copies of its bit would take dozens.
                words = [self._arithmetic.scalar(lane, source) for lane in operands[0]]
                return [(self._wiring.bits_of(word) + self._wiring.bits_of(word >> 31))[:width] for word in words]
            return [extended(lane, width) for lane in operands[0]]
        if operation in ("shift_left", "shift_right") and (count := value.operands[1].uniform) is not None:
            if operation == "shift_left":
                return [((0,) * count + lane)[:width] for lane in operands[0]]
            if not source.is_signed or width == 64:
                return [extended(lane[count:], width) for lane in operands[0]]
        return None

    def _computed(self, value: Value, operands: Sequence[Lanes]) -> Lanes:
        arithmetic = self._arithmetic
        match value.operation:
            case "and" | "or" | "xor":
                return arithmetic.bitwise(value.operation, value.type, *operands)
            case "equal" if value.operands[0].type == BOOL:
                differ = arithmetic.bitwise("xor", BOOL, *operands)
                return arithmetic.bitwise("xor", BOOL, differ, [(1,)] * value.lanes)
            case "select":
                return arithmetic.select(value.type if value.type == BOOL else unsigned(value.type.bits), *operands)
            case "any":
                return arithmetic.any(*operands)
            case "lookup":
                return arithmetic.lookup(*operands)
            case "native":
                return arithmetic.native(value.attribute, value.type, operands)
        return arithmetic.compute(value, operands)
