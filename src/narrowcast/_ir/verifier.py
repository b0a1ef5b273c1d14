"""Refuses a kernel whose meaning would depend on its printer. Such a kernel is a fault of ours, never of a user."""

import itertools
from collections.abc import Hashable, Sequence

from narrowcast._ir.control import regions
from narrowcast._ir.graph import in_order
from narrowcast._ir.memory import ITEMS, Kernel, is_access, updated_buffers
from narrowcast._ir.operations import OPERATIONS, Kind
from narrowcast._ir.types import NOTHING
from narrowcast._ir.values import Value


class InvalidKernelError(Exception):
    pass


def verify(kernel: Kernel) -> None:
    """Check a kernel as it was traced, before lowering."""
    nodes = in_order(kernel.effects)
    for value in nodes:
        _check_node(value, kernel)
    for effect in kernel.effects:
        if effect.type != NOTHING:
            raise InvalidKernelError(f"{_described(effect)} is listed as an effect, and has none")
        if effect.free - {ITEMS}:
            raise InvalidKernelError(f"{_described(effect)} uses a loop's variable outside that loop")
    accesses = [value for value in nodes if is_access(value)]
    updated = updated_buffers(accesses)
    ordered = [access for access in accesses if access.attribute.buffer in updated]
    _check_order(ordered)
    waits = [value for value in nodes if value.operation == "after"]
    # A loop's counter may be waited for too, but it is no event that could move or repeat.
    awaited = [earlier for wait in waits for earlier in wait.operands[1:] if earlier.kind != Kind.INPUT]
    if ordered or awaited:
        _Placement({*ordered, *awaited}).check(kernel.effects, set(), frozenset())


def verify_lowered(roots: Sequence[Value]) -> None:
    for value in in_order(roots):
        if OPERATIONS[value.operation].is_abstract:
            raise InvalidKernelError(f"lowering left {_described(value)}")


def _described(value: Value) -> str:
    if is_access(value):
        return f"a {value.operation} of {value.attribute.buffer!r}"
    operands = ", ".join(f"{operand.type} x {operand.lanes}" for operand in value.operands)
    return f"{value.operation}({operands}) -> {value.type} x {value.lanes}"


def _check_node(value: Value, kernel: Kernel) -> None:
    if not OPERATIONS[value.operation].is_valid(value):
        raise InvalidKernelError(f"the types or lanes of {_described(value)} do not suit the operation")
    if value.operation == "number" and value.attribute not in kernel.numbers:
        raise InvalidKernelError(f"the number {value.attribute!r} is not one of {kernel.numbers}")
    if (is_access(value) or value.kind == Kind.HINT) and value.attribute.buffer not in kernel.buffers:
        raise InvalidKernelError(f"the buffer {value.attribute.buffer!r} is not one of {kernel.buffers}")


def _check_order(accesses: Sequence[Value]) -> None:
    """`accesses` are those of updated buffers, each after all that it depends on."""
    needs = {access: set(in_order([access])) for access in accesses}
    for earlier, later in itertools.combinations(accesses, 2):
        may_clash = earlier.attribute.buffer == later.attribute.buffer and Kind.STORE in (earlier.kind, later.kind)
        if may_clash and earlier not in needs[later]:
            raise InvalidKernelError(f"nothing orders {_described(earlier)} and {_described(later)}: use after()")


class _Placement:
    """A printer moves a node out of a loop that it does not depend on, and repeats one that two regions need.

    Either would change when an ordered access happens, so this walks the regions as a printer does, and looks for both.
    """

    def __init__(self, pinned: set[Value]) -> None:
        self._pinned = pinned
        self._placed: set[Value] = set()

    def check(self, roots: Sequence[Value], outer: set[Value], loops: frozenset[Hashable]) -> None:
        visible = set(outer)
        for value in in_order(roots, outer, lambda value: regions(value)[0]):
            inner_loops = loops | {value.attribute.name} if value.operation == "loop" else loops
            for region in regions(value)[1]:
                self.check(region, visible, inner_loops)
            if value in self._pinned:
                self._place(value, loops)
            visible.add(value)

    def _place(self, value: Value, loops: frozenset[Hashable]) -> None:
        if value in self._placed:
            raise InvalidKernelError(f"{_described(value)} would happen twice: make a condition or count wait for it")
        if not loops <= value.free:
            raise InvalidKernelError(f"{_described(value)} would leave its loop: make it wait for the counter")
        self._placed.add(value)
