"""The verifier refuses each kind of kernel whose meaning would depend on its printer."""

import pytest

from narrowcast._ir import memory
from narrowcast._ir.control import after, loop, repeat, when
from narrowcast._ir.memory import Kernel
from narrowcast._ir.types import F32, S32, U8, U32
from narrowcast._ir.values import constant, node
from narrowcast._ir.verifier import InvalidKernelError, verify

OFFSET, SIZE, ONE = memory.item(U32) * 4, constant(4, U32), constant(1, U32)
COUNT = memory.number("count", U32)


def load(buffer, size=SIZE):
    return memory.load(buffer, U32, 1, OFFSET, size)


def store(buffer, value, size=SIZE):
    return memory.store(buffer, value, OFFSET, size)


def escaped_counter():
    counters = []
    loop(COUNT, [ONE], lambda counter, value: [counters.append(counter) or value])
    return [store("b", counters[0])]


def repeated_load():
    """A printer would load again for the last store, and see the first one's value."""
    old = load("a")
    update = when(COUNT > 0, [store("a", old + 1)])
    return [update, store("b", old)]


FAULTS = {
    "mixed types": (lambda: [store("b", node("add", U32, 1, (load("a"), constant(1, U8))))], "do not suit"),
    "mixed lanes": (lambda: [store("b", node("add", U32, 1, (load("a"), constant(1, U32, 2))))], "do not suit"),
    "bits of floats": (lambda: [store("b", load("a").bitcast(F32) & 1.0)], "do not suit"),
    "signed division": (lambda: [store("b", load("a").bitcast(S32) // 3)], "do not suit"),
    "undeclared buffer": (lambda: [store("c", ONE)], "buffer 'c' is not one of"),
    "undeclared number": (lambda: [store("b", memory.number("seed", U32))], "number 'seed' is not one of"),
    "a value as an effect": (lambda: [load("a")], "has none"),
    "a counter outside its loop": (escaped_counter, "outside that loop"),
    "a load with no order": (lambda: [store("a", ONE), store("b", load("a"))], "nothing orders"),
    "two stores with no order": (lambda: [store("a", load("a") + 1), store("a", load("a") + 2)], "nothing orders"),
    "an update that would be hoisted": (
        lambda: [repeat(COUNT, lambda _: [store("a", load("a") + 1)])],
        "leave its loop",
    ),
    "a load that would be repeated": (repeated_load, "happen twice"),
}


def check(effects):
    verify(Kernel("kernel", ("a", "b"), ("count",), tuple(effects)))


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_refused(fault):
    effects, message = FAULTS[fault]
    with pytest.raises(InvalidKernelError, match=message):
        check(effects())


def test_waiting_is_what_makes_an_update_valid():
    old = load("a")
    update = when(after(COUNT > 0, old), [store("a", old + 1)])
    check([update, store("b", old + load("a", after(SIZE, update)))])
    with pytest.raises(InvalidKernelError, match="nothing orders"):
        check([update, store("b", old + load("a", after(SIZE, old)))])
