"""Nodes of the graph, and the operators that trace Python arithmetic into them.

The operators broadcast a Python number or a single lane. `operations.py` says what each operation means.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from narrowcast._ir.folding import Constant, fold
from narrowcast._ir.operations import OPERATIONS, Kind
from narrowcast._ir.types import BOOL, U8, Type, unsigned

FITS = "fits"
Operand: TypeAlias = "Value | float"


class Value:
    """One node. Equal nodes are the same object, so `==` is identity; `equals` traces a comparison."""

    __slots__ = ("__weakref__", "attribute", "free", "lanes", "operands", "operation", "type")

    operation: str
    type: Type
    lanes: int
    operands: tuple[Value, ...]
    attribute: Any
    free: frozenset[Hashable]
    """The loops whose variables this node reads without being inside them."""

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use select")

    @property
    def kind(self) -> Kind:
        return OPERATIONS[self.operation].kind

    def like(self, other: Operand) -> Value:
        """A Python number as a constant of this type."""
        return other if isinstance(other, Value) else constant(other, self.type, self.lanes)

    def _binary(self, operation: str, other: Operand, attribute: Any = None, type: Type | None = None) -> Value:
        left, right = broadcast(self, self.like(other))
        assert left.type == right.type, (operation, left.type, right.type)
        return node(operation, type or left.type, left.lanes, (left, right), attribute)

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("subtract", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary("multiply", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("divide", other)

    __floordiv__ = __truediv__

    def __mod__(self, other: Operand) -> Value:
        return self._binary("remainder", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ self.type.mask

    def __neg__(self) -> Value:
        if not self.type.is_float:
            return 0 - self
        sign_bit = 1 << (self.type.bits - 1)
        return (self.raw ^ sign_bit).bitcast(self.type)

    def __lshift__(self, count: Operand) -> Value:
        return self._binary("shift_left", count)

    def __rshift__(self, count: Operand) -> Value:
        return self._binary("shift_right", count)

    def __lt__(self, other: Operand) -> Value:
        return self._binary("less", other, type=BOOL)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def equals(self, other: Operand) -> Value:
        return self._binary("equal", other, type=BOOL)

    def add_without_wrapping(self, other: Operand) -> Value:
        """A sum that cannot wrap, so narrow lanes can share one 32-bit addition. A Python number may be negative."""
        if not isinstance(other, Value) and other < 0:
            return self._binary("subtract", -other, FITS)
        return self._binary("add", other, FITS)

    def minimum(self, other: Operand) -> Value:
        return self._binary("minimum", other)

    def maximum(self, other: Operand) -> Value:
        return self._binary("maximum", other)

    def clamp(self, least: Operand, most: Operand) -> Value:
        return self.maximum(least).minimum(most)

    def saturating_subtract(self, other: Operand) -> Value:
        """The unsigned difference, or zero where it would be negative."""
        return self._binary("saturating_subtract", other)

    def ceiling_divide(self, divisor: Value | int) -> Value:
        return (self + (divisor - 1)) // divisor

    def multiply_add(self, factor: Value, addend: Value) -> Value:
        operands = broadcast(self, factor, addend)
        return node("multiply_add", self.type, operands[0].lanes, operands)

    def square_root(self) -> Value:
        return node("square_root", self.type, self.lanes, (self,))

    def rough_reciprocal(self) -> Value:
        return node("rough_reciprocal", self.type, self.lanes, (self,))

    def leading_zeros(self) -> Value:
        return node("leading_zeros", self.type, self.lanes, (self,))

    def gathered(self) -> Value:
        return node("gathered", self.type, self.lanes, (self,))

    def any(self) -> Value:
        return self if self.lanes == 1 else node("any", BOOL, 1, (self,))

    def bitcast(self, type: Type) -> Value:
        lanes, left_over = divmod(self.lanes * self.type.bits, type.bits)
        assert not left_over
        return node("bitcast", type, lanes, (self,))

    @property
    def raw(self) -> Value:
        """The same bits as unsigned integers."""
        return self.bitcast(unsigned(self.type.bits))

    def convert(self, type: Type) -> Value:
        return node("convert", type, self.lanes, (self,))

    def __getitem__(self, lanes: slice) -> Value:
        return shuffle([self], range(self.lanes)[lanes])

    def spread_over(self, model: Value) -> Value:
        """Each lane repeated for its group of the model's lanes."""
        return self.repeat(model.lanes // self.lanes)

    def repeat(self, times: int) -> Value:
        """Each lane so many times in a row."""
        return shuffle([self], [lane // times for lane in range(self.lanes * times)])

    def padded(self, lanes: int) -> Value:
        """These lanes, then zeros."""
        return shuffle([self, self.like(0)], [min(lane, self.lanes) for lane in range(lanes)])

    @property
    def uniform(self) -> int | None:
        """The bits of every lane, if this is a constant whose lanes are all the same."""
        if self.operation == "constant" and self.attribute.count(self.attribute[0]) == self.lanes:
            return int(self.attribute[0])
        return None


_interned: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()


def node(operation: str, type: Type, lanes: int, operands: Sequence[Value] = (), attribute: Any = None) -> Value:
    """The one node with these fields, or a simpler one of the same value."""
    if operation not in OPERATIONS:
        raise ValueError(f"the IR has no operation {operation!r}")
    if operands and (simpler := _simplified(operation, type, lanes, operands, attribute)) is not None:
        return simpler
    key = (operation, type, lanes, tuple(operands), attribute)
    value = _interned.get(key)
    if value is None:
        value = Value()
        value.operation, value.type, value.lanes, value.operands, value.attribute = key
        value.free = frozenset().union(*(operand.free for operand in operands))
        if operation in ("item", "counter", "carried"):
            value.free = frozenset([attribute[0]])
        elif operation == "loop":
            value.free -= {attribute[0]}
        _interned[key] = value
    return value


def _simplified(operation: str, type: Type, lanes: int, operands: Sequence[Value], attribute: Any) -> Value | None:
    first = operands[0]
    if operation in ("bitcast", "convert") and first.type == type:
        return first
    if operation == "bitcast" and first.operation == "bitcast":
        return first.operands[0].bitcast(type)
    if operation == "shuffle" and attribute == tuple(range(first.lanes)):
        return first
    if all(operand.operation == "constant" for operand in operands):
        if operation == "shuffle":
            joined = [pattern for operand in operands for pattern in operand.attribute]
            return patterns([joined[index] for index in attribute], type)
        if folded := fold(operation, type, [Constant(operand.type, operand.attribute) for operand in operands]):
            return patterns(folded, type)
    if operation == "select":
        condition, chosen, otherwise = operands
        if condition.uniform is not None or chosen is otherwise:
            return chosen if condition.uniform else otherwise
    if len(operands) == 2 and not type.is_float and lanes == first.lanes:
        return _simplified_by_constant(operation, type, *operands)
    return None


def _simplified_by_constant(operation: str, type: Type, first: Value, second: Value) -> Value | None:
    """x + 0, x * 0 and their like."""
    if OPERATIONS[operation].commutes and first.operation == "constant":
        first, second = second, first
    if (number := second.uniform) is None:
        return None
    if number == OPERATIONS[operation].identity or (operation, number) == ("and", type.mask):
        return first
    if (operation, number) in (("multiply", 0), ("and", 0), ("remainder", 1)):
        return first.like(0)
    return None


def patterns(lanes: Iterable[int], type: Type) -> Value:
    """A constant from each lane's bits."""
    attribute = tuple(lanes)
    return node("constant", type, len(attribute), (), attribute)


def constant(number: float, type: Type, lanes: int = 1) -> Value:
    return patterns((type.pattern(number),) * lanes, type)


def argument(name: str, type: Type, lanes: int = 1) -> Value:
    """An input of a function that is traced alone, outside any kernel."""
    return node("argument", type, lanes, (), name)


def broadcast(*values: Value) -> list[Value]:
    lanes = max(value.lanes for value in values)
    assert all(value.lanes in (1, lanes) for value in values), [value.lanes for value in values]
    return [value if value.lanes == lanes else value.repeat(lanes) for value in values]


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    model = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(model, Value)
    operands = broadcast(condition, model.like(chosen), model.like(otherwise))
    assert operands[1].type == operands[2].type
    return node("select", model.type, operands[0].lanes, operands)


def shuffle(values: Sequence[Value], indices: Iterable[int]) -> Value:
    attribute = tuple(indices)
    return node("shuffle", values[0].type, len(attribute), values, attribute)


def concatenate(values: Sequence[Value]) -> Value:
    return shuffle(values, range(sum(value.lanes for value in values)))


def interleave(values: Sequence[Value]) -> Value:
    lanes = values[0].lanes
    return shuffle(values, [position * lanes + lane for lane in range(lanes) for position in range(len(values))])


def lookup(table: Value, index: Value) -> Value:
    return node("lookup", table.type, index.lanes, (table, index))


def lookup_words(table: Value, index: Value) -> Value:
    return node("lookup_words", table.type, index.lanes, (table, index))


def tabulate(function: Callable[[Value], Value], codes: Value, bits: int) -> Value:
    """`function(codes)`, by applying it to every code once and looking up each byte of the answers."""
    return lookup_by_bytes(function(patterns(range(1 << bits), U8)), codes)


def lookup_by_bytes(table: Value, index: Value) -> Value:
    """`lookup`, for a table whose entries are wider than a byte."""
    size = table.type.bits // 8
    planes = [lookup(table.bitcast(U8)[byte::size], index) for byte in range(size)]
    return interleave(planes).bitcast(table.type)
