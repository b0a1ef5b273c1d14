"""The operators of users' kernels, and the types in which they compute: never one of fewer than 32 bits."""

from collections.abc import Callable

from narrowcast._codecs.conversion import LANE_TYPES, codes_equal
from narrowcast._ir.types import BOOL, F64, S32, U32, U64, Type, signed, unsigned
from narrowcast._ir.values import Value, node, patterns, select
from narrowcast._kernels.operands import ValueType
from narrowcast._kernels.user.casts import Typed, convert, integer_range
from narrowcast._spec.formats import FLOAT32, FLOAT64, Format, is_narrow

Operator = Callable[..., Value]
_INTEGERS = (S32, U32, signed(64), U64)
_NUMBERS = (Type("u", 31), S32, U32, Type("u", 63), signed(64), U64)
"""A Python int that both a signed and an unsigned type hold must suit either."""


def _first_holding(types: tuple[Type, ...], least: int, most: int) -> Type | None:
    for type in types:
        limits = integer_range(type)
        if limits and limits[0] <= least and most <= limits[1]:
            return type
    return None


def number_bits(number: float) -> tuple[ValueType, int]:
    """The type of a Python number, and its bits."""
    if isinstance(number, float):
        return FLOAT64, F64.pattern(number)
    if (type := _first_holding(_NUMBERS, number, number)) is None:
        raise ValueError(f"an integer in a kernel must fit in 64 bits, and {number} does not: write it as a float")
    return type, number & type.mask


def literal(number: float) -> Typed:
    if isinstance(number, bool):
        return Typed(patterns([int(number)], BOOL), BOOL)
    type, bits = number_bits(number)
    return Typed(patterns([bits], unsigned(type.bits)), type, is_number=True)


def _common_type(values: tuple[Typed, ...], floats: bool) -> ValueType:
    ranges = [limits for value in values if (limits := integer_range(value.type))]
    if floats or len(ranges) < len(values):
        return FLOAT64 if any(value.type == FLOAT64 and not value.is_number for value in values) else FLOAT32
    if (type := _first_holding(_INTEGERS, min(ranges)[0], max(most for _, most in ranges))) is None:
        raise TypeError("no integer type holds both uint64 and negative values: convert one side with .to()")
    return type


def _promoted(*values: Typed, floats: bool = False) -> tuple[ValueType, list[Value]]:
    type = _common_type(values, floats)
    lane = LANE_TYPES[type] if isinstance(type, Format) else type
    return type, [convert(value, type).codes.bitcast(lane) for value in values]


def compute(operator: Operator, *values: Typed, floats: bool = False) -> Typed:
    """Apply an operator in the operands' common type, or with `floats` in their common float type."""
    type, lanes = _promoted(*values, floats=floats)
    return Typed(operator(*lanes).raw, type)


def settled(value: Typed) -> Typed:
    """A number in the type that it has alone."""
    return compute(lambda lanes: lanes, value) if value.is_number else value


def compare(operator: Operator, left: Typed, right: Typed) -> Typed:
    return Typed(operator(*_promoted(left, right)[1]), BOOL)


def equal(left: Typed, right: Typed) -> Typed:
    if isinstance(left.type, Format) and left.type == right.type and is_narrow(left.type):
        return Typed(codes_equal(left.codes, right.codes, left.type), BOOL)
    return compare(Value.equals, left, right)


def bitwise(operator: Operator, *values: Typed) -> Typed:
    if all(value.type == BOOL for value in values):
        return Typed(operator(*(value.codes for value in values)), BOOL)
    if not all(integer_range(value.type) for value in values):
        raise TypeError("&, |, ^ and ~ take bools and integers. Comparisons need brackets, as in (x > 0) & (x < 1)")
    return compute(operator, *values)


def choose(condition: Value, chosen: Typed, otherwise: Typed) -> Typed:
    if chosen.type == otherwise.type and not (chosen.is_number or otherwise.is_number):
        return Typed(select(condition, chosen.codes, otherwise.codes), chosen.type)
    return compute(lambda *sides: select(condition, *sides), chosen, otherwise)


def at_most(left: Value, right: Value) -> Value:
    return (left < right) | left.equals(right) if left.type.is_float else ~(right < left)


def absolute(lanes: Value) -> Value:
    if lanes.type.is_float:
        return lanes.raw & (lanes.type.mask >> 1)
    return lanes.maximum(-lanes) if lanes.type.is_signed else lanes


def extreme(left: Value, right: Value, least: bool) -> Value:
    """IEEE 754's minimum or maximum: NaN wins, and -0 is below +0. The IR's own leave both unspecified."""
    if not left.type.is_float:
        return left.minimum(right) if least else left.maximum(right)
    wins = (left < right if least else right < left) | ~left.equals(left)
    tied = left.raw | right.raw if least else left.raw & right.raw
    return select(left.equals(right), tied, select(wins, left.raw, right.raw))


def row_sum(lanes: Value) -> Value:
    # Integers wrap alike whether they are signed or not.
    summed = lanes if lanes.type.is_float else lanes.raw
    return node("row_sum", summed.type, 1, (summed,))


def row_maximum(lanes: Value) -> Value:
    """As `extreme`. It is taken on unsigned integers that are in the order of the values, with NaN on top."""
    bits, sign_bit = lanes.raw, 1 << (lanes.type.bits - 1)

    def largest(ranks: Value) -> Value:
        return node("row_maximum", ranks.type, 1, (ranks,))

    if not lanes.type.is_float:
        flipped = sign_bit if lanes.type.is_signed else 0
        return largest(bits ^ flipped) ^ flipped
    is_negative_number = (bits > sign_bit - 1) & lanes.equals(lanes)
    rank = largest(select(is_negative_number, ~bits, bits | sign_bit))
    return select(rank < sign_bit, ~rank, rank ^ sign_bit)
