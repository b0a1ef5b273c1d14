"""Reductions over each group of neighbouring lanes. A group's length is a power of two."""

from collections.abc import Callable

from narrowcast._ir.values import Value, shuffle


def group_fold(value: Value, length: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Fold each group in half, again and again. Unlike pairing neighbours, that moves whole registers while it can."""
    while length > 1:
        length //= 2
        lower = [lane for lane in range(value.lanes) if not lane & length]
        value = combine(shuffle([value], lower), shuffle([value], [lane + length for lane in lower]))
    return value


def group_maximum(value: Value, length: int) -> Value:
    return group_fold(value, length, Value.maximum)


def group_sum(value: Value, length: int) -> Value:
    """A balanced tree of adjacent pairs. The order is part of a float result."""
    while length > 1:
        length //= 2
        value = value[0::2] + value[1::2]
    return value
