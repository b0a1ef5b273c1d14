"""Integer operations on constants. Floats are left to the compilers downstream, whose arithmetic never flushes."""

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast._ir.operations import OPERATIONS
from narrowcast._ir.types import Type


class Constant(NamedTuple):
    type: Type
    patterns: tuple[int, ...]
    """Each lane's bits."""

    @property
    def integers(self) -> list[int]:
        sign_bit = 1 << (self.type.bits - 1) if self.type.is_signed else 0
        return [(pattern ^ sign_bit) - sign_bit for pattern in self.patterns]


def fold(operation: str, type: Type, operands: Sequence[Constant]) -> tuple[int, ...] | None:
    """The bits of each lane of the result, or None if the operation is not folded."""
    source, patterns = operands[0]
    if operation == "bitcast":
        whole = sum(pattern << (lane * source.bits) for lane, pattern in enumerate(patterns))
        return tuple((whole >> start) & type.mask for start in range(0, len(patterns) * source.bits, type.bits))
    if operation == "select":
        lanes = zip(*(operand.patterns for operand in operands), strict=True)
        return tuple(chosen if condition else otherwise for condition, chosen, otherwise in lanes)
    if operation == "leading_zeros":
        return tuple(type.bits - pattern.bit_length() for pattern in patterns)
    fold_lane = OPERATIONS[operation].fold
    if fold_lane is None or type.is_float or source.is_float:
        return None
    return tuple(fold_lane(*lane) & type.mask for lane in zip(*(operand.integers for operand in operands), strict=True))
