"""Cut arithmetic on long vectors into pieces.

LLVM would do so too, but only after analyses whose time grows much faster than the number of lanes.
"""

from narrowcast._ir.operations import Kind
from narrowcast._ir.values import Value, concatenate, node, shuffle
from narrowcast._spec.numbers import is_power_of_two

_SHORTEST, _LONGEST = 16, 64


def _is_joined(value: Value) -> bool:
    if value.operation != "shuffle" or len({operand.lanes for operand in value.operands}) > 1:
        return False
    return len(value.operands) > 1 and value.operands[0].lanes >= _SHORTEST and value is concatenate(value.operands)


def _piece(value: Value, position: int, count: int) -> Value:
    if _is_joined(value) and len(value.operands) == count:
        return value.operands[position]
    lanes = slice(position * value.lanes // count, (position + 1) * value.lanes // count)
    if value.operation == "shuffle" and len(value.operands) == 1:
        return shuffle(value.operands, value.attribute[lanes])
    return value[lanes]


def cut_into_pieces(value: Value) -> Value | None:
    if value.kind != Kind.LANEWISE or value.lanes < 2 or not is_power_of_two(value.lanes):
        return None
    # Every piece of a lookup needs the whole table.
    uncut_count = 1 if value.operation == "lookup" else 0
    uncut, operands = value.operands[:uncut_count], value.operands[uncut_count:]
    # An operand that is already in pieces stays so.
    operand_counts = [len(operand.operands) for operand in operands if _is_joined(operand)]
    count = max([value.lanes // _LONGEST, *operand_counts])
    if count < 2 or any(each.lanes % count for each in (value, *operands)):
        return None
    pieces = []
    for position in range(count):
        cut = [_piece(operand, position, count) for operand in operands]
        pieces.append(node(value.operation, value.type, value.lanes // count, [*uncut, *cut], value.attribute))
    return concatenate(pieces)
