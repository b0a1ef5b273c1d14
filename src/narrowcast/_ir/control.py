"""Loops and branches, as expressions. Kernels use them to walk a tile, and to skip rare work.

They guard effects. A value is another matter: it may be computed ahead of its loop or branch, even if that never runs.
So a load that could be out of bounds must be guarded by its own size.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from narrowcast._ir.operations import Kind
from narrowcast._ir.types import NOTHING, U32
from narrowcast._ir.values import Value, node

_names = itertools.count()


class Loop(NamedTuple):
    """The attribute of a loop."""

    name: int
    """Its `counter` and `carried` nodes have this at the start of their own attributes."""
    carried: int
    """How many values go from one turn to the next."""
    may_be_empty: bool
    """False promises a count above zero, which spares a CPU the test before the first turn."""


def results(source: Value, models: Sequence[Value]) -> list[Value]:
    return [node("result", model.type, model.lanes, (source,), position) for position, model in enumerate(models)]


def carried(name: int, models: Sequence[Value]) -> list[Value]:
    return [node("carried", model.type, model.lanes, (), (name, position)) for position, model in enumerate(models)]


def _loop_node(name: int, count: Value, rest: Sequence[Value], carried: int, may_be_empty: bool) -> Value:
    attribute = Loop(name, carried, may_be_empty and not count.uniform)
    return node("loop", NOTHING, 0, (count, *rest), attribute)


def loop(
    count: Value, initial: Sequence[Value], step: Callable[..., Sequence[Value]], may_be_empty: bool = True
) -> list[Value]:
    """The values after `count` turns of `step(counter, *values)`."""
    name = next(_names)
    following = step(node("counter", U32, 1, (), (name,)), *carried(name, initial))
    return results(_loop_node(name, count, [*initial, *following], len(initial), may_be_empty), initial)


def repeat(count: Value, body: Callable[[Value], Sequence[Value]], may_be_empty: bool = True) -> Value:
    """The effects of `body(counter)`, `count` times."""
    name = next(_names)
    return _loop_node(name, count, body(node("counter", U32, 1, (), (name,))), 0, may_be_empty)


def loop_parts(value: Value) -> tuple[Value, Sequence[Value], Sequence[Value], Sequence[Value]]:
    """A loop's count, initial values, next values and effects."""
    count, *rest = value.operands
    length = value.attribute.carried
    return count, rest[:length], rest[length : 2 * length], rest[2 * length :]


def rarely(condition: Value, careful: Value, usual: Value) -> Value:
    """`careful` if any lane of `condition` is set, else `usual`. Only one of them is computed."""
    return usual if careful is usual else rarely_each(condition, [careful], [usual])[0]


def rarely_each(condition: Value, careful: Sequence[Value], usual: Sequence[Value]) -> list[Value]:
    """As `rarely`, for several values behind one test."""
    return results(node("branch", NOTHING, 0, (condition.any(), *careful, *usual)), usual)


def branch_parts(value: Value) -> tuple[Value, Sequence[Value], Sequence[Value]]:
    condition, *sides = value.operands
    return condition, sides[: len(sides) // 2], sides[len(sides) // 2 :]


def when(condition: Value, effects: Sequence[Value]) -> Value:
    return node("when", NOTHING, 0, (condition.any(), *effects))


def together(effects: Iterable[Value]) -> Value:
    """Several effects as one."""
    first, *others = effects
    return node("together", NOTHING, 0, (first, *others)) if others else first


def after(value: Value, *earlier: Value) -> Value:
    """`value`, but only once the `earlier` loads and effects have happened. See `memory.py` for its use."""
    return node("after", value.type, 1, (value, *earlier))


def is_effect(value: Value) -> bool:
    if value.operation == "loop":
        return not value.attribute.carried
    return value.operation in ("when", "together") or value.kind in (Kind.STORE, Kind.HINT)


def regions(value: Value) -> tuple[Sequence[Value], list[Sequence[Value]]]:
    """The operands that a node always needs, and the groups of them that it may run once, often or never."""
    if value.operation == "loop":
        count, initial, following, effects = loop_parts(value)
        return [count, *initial], [[*following, *effects]]
    if value.operation == "branch":
        condition, chosen, otherwise = branch_parts(value)
        return [condition], [chosen, otherwise]
    if value.operation == "when":
        return value.operands[:1], [value.operands[1:]]
    return value.operands, []
