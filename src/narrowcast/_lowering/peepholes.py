"""Small local rewrites, each of which fits one operation to a target."""

from narrowcast._ir.graph import rewrite
from narrowcast._ir.operations import OPERATIONS
from narrowcast._ir.types import U8, U64
from narrowcast._ir.values import Value, concatenate, interleave, node, shuffle
from narrowcast._lowering.target import Target
from narrowcast._spec.numbers import is_power_of_two

_REGISTER_BYTES = 64


def expand_definition(value: Value, target: Target) -> Value | None:
    """An operation that the target lacks, in terms of others."""
    definition = OPERATIONS[value.operation].definition
    if definition is None or value.operation in target.operations:
        return None
    # The definition may use other operations that have one.
    unchanged = {operand: operand for operand in value.operands}
    (expanded,) = rewrite([definition(*value.operands)], lambda inner: expand_definition(inner, target), unchanged)
    return expanded


def drop_prefetches(value: Value) -> Value | None:
    """For GPUs, which hide a load's latency behind other threads."""
    kept = [operand for operand in value.operands if operand.operation != "prefetch"]
    if len(kept) == len(value.operands):
        return None
    return node(value.operation, value.type, value.lanes, kept, value.attribute)


def _interleaves_whole_registers(value: Value) -> bool:
    if value.operation != "shuffle" or value.type != U8 or len(value.operands) != 2:
        return False
    first, second = value.operands
    is_long = first.lanes == second.lanes >= _REGISTER_BYTES and is_power_of_two(first.lanes)
    return is_long and value is interleave(value.operands)


def interleave_in_two_steps(value: Value) -> Value | None:
    """Interleave bytes within each 16, and then put those in order.

    It is for AVX-512 without VBMI, which cannot move a byte further. Left to itself, LLVM takes five times as many
    shuffles.
    """
    if not _interleaves_whole_registers(value):
        return None

    def unpack(pair: list[Value], half: int) -> Value:
        """x86's `punpcklbw` for `half` 0, and `punpckhbw` for 8."""
        sources = [start + half + byte for start in range(0, _REGISTER_BYTES, 16) for byte in range(8)]
        return shuffle(pair, [source + offset for source in sources for offset in (0, _REGISTER_BYTES)]).bitcast(U64)

    registers = []
    for start in range(0, value.lanes // 2, _REGISTER_BYTES):
        pair = [operand[start : start + _REGISTER_BYTES] for operand in value.operands]
        halves = [unpack(pair, 0), unpack(pair, 8)]
        for first_word in (0, 4):
            registers.append(shuffle(halves, [first_word + word for word in (0, 1, 8, 9, 2, 3, 10, 11)]))
    return concatenate(registers).bitcast(U8)
