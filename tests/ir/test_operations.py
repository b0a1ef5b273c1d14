"""Each operation means the same on every printer, and when it is folded. NumPy says what that is."""

import itertools

import numpy as np
import pytest

from narrowcast._backends.c_printer import CPrinter
from narrowcast._backends.cpu.printer import LlvmPrinter
from narrowcast._backends.cpu.target import Processor
from narrowcast._backends.webgpu.printer import WgslPrinter
from narrowcast._ir.memory import Kernel
from narrowcast._ir.operations import OPERATIONS, Kind, Operation
from narrowcast._ir.types import BOOL, F32, U32, Type
from narrowcast._ir.values import constant, node, patterns, select
from narrowcast._ir.verifier import InvalidKernelError
from tests import oracle
from tests.ir.running import on_every_printer, run

INTEGERS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "less": np.less,
    "equal": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}
UNSIGNED = INTEGERS | {
    "divide": np.floor_divide,
    "remainder": np.remainder,
    "saturating_subtract": lambda a, b: np.where(a > b, a - b, 0),
}
FLOATS = {name: INTEGERS[name] for name in ("add", "subtract", "multiply", "less", "equal")} | {"divide": np.divide}
MEANINGS = {"u": UNSIGNED, "i": INTEGERS, "f": FLOATS}
DTYPES = [np.dtype(name) for name in ("u1", "u2", "u4", "u8", "i2", "i4", "f4")]


def lane_type(dtype):
    return Type(dtype.kind.replace("i", "s"), 8 * dtype.itemsize)


def operand_pairs(dtype):
    """Every pair of some edge patterns, and random ones."""
    top = 1 << (8 * dtype.itemsize - 1)
    edges = [0, 1, 2, 7, top - 1, top, top + 1, 2 * top - 1]
    pairs = np.array(list(itertools.product(edges, edges)), f"u{dtype.itemsize}")
    noise = np.frombuffer(np.random.default_rng(0).bytes(2 * 37 * dtype.itemsize), pairs.dtype).reshape(-1, 2)
    return np.ascontiguousarray(np.concatenate([pairs, noise]).T).view(dtype)


def allowed(name, b):
    """The second operand, kept to where the operation is defined."""
    if name.startswith("shift"):
        return b & (8 * b.itemsize - 1)
    return b | 1 if name in ("divide", "remainder") and b.dtype.kind == "u" else b


def traced(name, a, b):
    """The result's bits, in unsigned lanes of the operands' width."""
    if name in ("less", "equal"):
        return node(name, BOOL, a.lanes, (a, b)).convert(a.raw.type)
    return node(name, a.type, a.lanes, (a, b)).raw


def expected(name, a, b):
    with np.errstate(all="ignore"):
        answer = MEANINGS[a.dtype.kind][name](a, b)
    return answer.astype(f"u{a.itemsize}") if answer.dtype == bool else answer


@on_every_printer
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_printers_agree_with_numpy(backend, dtype):
    a, b = operand_pairs(dtype)
    for name in MEANINGS[dtype.kind]:

        def compute(step, left, right, result, name=name):
            # Lanes past the end read as zeros, which must not be divisors.
            loaded = step.load(left), select(step.valid, step.load(right), 1)
            operands = (lanes.bitcast(lane_type(dtype)) for lanes in loaded)
            return [step.store(result, traced(name, *operands))]

        wanted = expected(name, a, allowed(name, b))
        found = run(backend, compute, a=a, b=allowed(name, b), result=np.zeros_like(wanted))["result"]
        oracle.assert_same(found, wanted, a)


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_folding_agrees_with_numpy(dtype):
    a, b = operand_pairs(dtype)
    bits = f"u{dtype.itemsize}"
    for name in MEANINGS[dtype.kind]:
        left, right = (patterns(side.view(bits).tolist(), lane_type(dtype)) for side in (a, allowed(name, b)))
        assert list(traced(name, left, right).attribute) == expected(name, a, allowed(name, b)).view(bits).tolist()


def test_every_operation_that_folds_is_checked():
    assert {name for name, operation in OPERATIONS.items() if operation.fold} == {*UNSIGNED, "convert"}


@on_every_printer
def test_a_row_with_a_definition_is_all_that_a_new_operation_needs(backend, monkeypatch):
    row = OPERATIONS["saturating_subtract"]._replace(fold=None, definition=lambda a, b: (a & b) + ((a ^ b) >> 1))
    monkeypatch.setitem(OPERATIONS, "average", row)

    def average(step, left, right, result):
        return [step.store(result, node("average", U32, step.tiling.lanes, (step.load(left), step.load(right))))]

    a, b = operand_pairs(np.dtype("u4"))
    found = run(backend, average, a=a, b=b, result=np.zeros_like(a))["result"]
    assert found.tolist() == [(x + y) // 2 for x, y in zip(a.tolist(), b.tolist(), strict=True)]


@on_every_printer
def test_a_definition_may_use_floats_and_other_definitions(backend, monkeypatch):
    def definition(a, b):
        return (a.bitcast(F32) * b.bitcast(F32)).raw.saturating_subtract(3)

    row = OPERATIONS["saturating_subtract"]._replace(fold=None, definition=definition)
    monkeypatch.setitem(OPERATIONS, "below_product", row)

    def compute(step, left, right, result):
        return [step.store(result, node("below_product", U32, step.tiling.lanes, (step.load(left), step.load(right))))]

    a, b = np.float32([[0, 1.5, 1e-30, 3], [7, 2.25, 1e-12, 0.1]])
    found = run(backend, compute, a=a, b=b, result=np.zeros(4, np.uint32))["result"]
    assert found.tolist() == [max(bits - 3, 0) for bits in (a * b).view(np.uint32).tolist()]


def test_an_unknown_operation_cannot_be_traced():
    with pytest.raises(ValueError, match="no operation 'substract'"):
        node("substract", U32, 1, (constant(1, U32), constant(2, U32)))


def test_a_printer_refuses_what_it_was_not_taught(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "reverse_bits", Operation("Mirror each lane.", Kind.LANEWISE, lambda node: True))
    value = node("reverse_bits", U32, 1, (constant(1, U32),))
    llvm = LlvmPrinter(Kernel("kernel", (), (), ()), Processor("x86_64", "generic", frozenset()))
    for printer in (llvm, CPrinter(), WgslPrinter()):
        with pytest.raises(InvalidKernelError, match="no way to print the operation 'reverse_bits'"):
            printer.emit([value])
