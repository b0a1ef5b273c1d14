"""Replace 64-bit integer arithmetic by 32-bit. Moving and masking bits is left to the word pass, where it is free."""

from narrowcast._ir.control import loop
from narrowcast._ir.graph import rewrite
from narrowcast._ir.types import U32, U64
from narrowcast._ir.values import Value, constant, interleave, select


def _halves(value: Value) -> tuple[Value, Value]:
    words = value.bitcast(U32)
    return words[0::2], words[1::2]


def _joined(low: Value, high: Value, model: Value) -> Value:
    return interleave([low, high]).bitcast(model.type)


def _less(left: Value, right: Value) -> Value:
    (a, a_high), (b, b_high) = _halves(left), _halves(right)
    # With their sign bits flipped, signed integers compare as unsigned ones.
    flip = 1 << 31 if left.type.is_signed else 0
    return ((a_high ^ flip) < (b_high ^ flip)) | (a_high.equals(b_high) & (a < b))


def _high_product(a: Value, b: Value) -> Value:
    inner = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
    outer = (a & 0xFFFF) * (b >> 16) + (inner & 0xFFFF)
    return (a >> 16) * (b >> 16) + (inner >> 16) + (outer >> 16)


def _shift(value: Value, count: Value, left: bool) -> Value:
    """Six conditional shifts by constants."""
    for power in (32, 16, 8, 4, 2, 1):
        value = select(count & power > 0, value << power if left else value >> power, value)
    return value


def _long_division(dividend: Value, divisor: Value) -> list[Value]:
    def step(_: Value, digits: Value, remainder: Value) -> list[Value]:
        remainder = remainder << 1 | digits >> 63
        short = remainder < divisor
        return [digits << 1 | (~short).convert(U64), select(short, remainder, remainder - divisor)]

    return list(rewrite(loop(constant(64, U32), [dividend, dividend.like(0)], step), lower_long_integer))


def lower_long_integer(value: Value) -> Value | None:
    operation, operands = value.operation, value.operands
    if not operands or operands[0].type.bits != 64 or operands[0].type.is_float:
        return None
    a, a_high = _halves(operands[0])
    if operation == "leading_zeros":
        return select(a_high > 0, a_high.leading_zeros(), a.leading_zeros() + 32).convert(value.type)
    if len(operands) != 2 or operands[1].type != operands[0].type:
        return None
    left, right = operands
    b, b_high = _halves(right)
    match operation:
        case "add":
            return _joined(a + b, a_high + b_high + (a + b < a).convert(U32), value)
        case "subtract":
            return _joined(a - b, a_high - b_high - (a < b).convert(U32), value)
        case "multiply":
            return _joined(a * b, _high_product(a, b) + a * b_high + a_high * b, value)
        case "divide" | "remainder" if (power := right.uniform) and power.bit_count() == 1:
            return left >> (power.bit_length() - 1) if operation == "divide" else left & (power - 1)
        case "divide" | "remainder":
            quotient, remainder = _long_division(left, right)
            return quotient if operation == "divide" else remainder
        case "less":
            return _less(left, right)
        case "equal":
            return a.equals(b) & a_high.equals(b_high)
        case "minimum":
            return select(_less(left, right), left, right)
        case "maximum":
            return select(_less(left, right), right, left)
        case "shift_left" | "shift_right" if right.uniform is None:
            return _shift(left, b, operation == "shift_left")
    return None
