"""Loops and memory accesses happen in the same order, and as often, on every printer."""

import numpy as np
import pytest

from narrowcast._ir import memory
from narrowcast._ir.control import loop, repeat
from narrowcast._ir.types import U32
from narrowcast._ir.values import constant
from tests.ir.running import on_every_printer, run, waiting

X = np.arange(1, 204, dtype=np.uint32)


def count_in(buffer):
    """A count that is not known until the kernel runs."""
    return memory.load_scalar(buffer.name, U32)


@on_every_printer
@pytest.mark.parametrize("turns", [0, 1, 3])
def test_a_loop_runs_as_often_as_its_count_says(backend, turns):
    def effects(step, x, count, doubled, marked):
        (value,) = loop(count_in(count), [step.load(x)], lambda _, value: [value * 2])
        mark = step.store(marked, constant(1, U32, step.tiling.lanes))
        return [step.store(doubled, value), repeat(count_in(count), lambda _: [mark])]

    zeros = np.zeros_like(X)
    found = run(backend, effects, x=X, count=np.full_like(X, turns), doubled=zeros, marked=zeros)
    assert found["doubled"].tolist() == (X * 2**turns).tolist()
    assert found["marked"].tolist() == [min(turns, 1)] * X.size


@on_every_printer
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
@pytest.mark.parametrize("size", [203, 128])
def test_a_load_after_a_store_sees_the_new_value(backend, dtype, size):
    def effects(step, x, old, latest):
        before = step.load(x)
        written = step.store(x, before + 5)
        return [step.store(latest, waiting(step, written).load(x)), step.store(old, before)]

    x = X[:size].astype(dtype)
    found = run(backend, effects, x=x, old=np.zeros_like(x), latest=np.zeros_like(x))
    assert found["old"].tolist() == x.tolist()
    assert found["latest"].tolist() == found["x"].tolist() == (x + 5).tolist()


@on_every_printer
def test_each_turn_sees_what_the_last_one_stored(backend):
    def effects(step, count, x):
        return [repeat(count_in(count), lambda turn: [step.store(x, waiting(step, turn).load(x) * 3 + turn)])]

    found = run(backend, effects, count=np.full_like(X, 3), x=X)
    assert found["x"].tolist() == (((X * 3 + 0) * 3 + 1) * 3 + 2).tolist()
