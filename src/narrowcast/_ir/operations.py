"""Every operation of the IR, and what it means on every target.

Integers wrap. Floats are IEEE 754, rounded to nearest even, with subnormals; which NaN comes out is unspecified.
"""

import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from narrowcast._ir.types import BOOL, NOTHING, U8, U32

Node: TypeAlias = Any
"""A `values.Value`. That module is built on this one."""
Rule: TypeAlias = Callable[[Node], bool]


class Kind(Enum):
    INPUT = auto()
    """It has no operands."""
    LANEWISE = auto()
    """Each stretch of its lanes depends only on the same stretch of its operands'."""
    ACROSS_LANES = auto()
    LOAD = auto()
    STORE = auto()
    HINT = auto()
    CONTROL = auto()


class Operation(NamedTuple):
    meaning: str
    kind: Kind
    is_valid: Rule
    """Whether a node's operands and type suit the operation. The verifier asks before lowering."""
    fold: Callable[..., int] | None = None
    """One lane of the result, from constant integer operands."""
    identity: int | None = None
    """An integer second operand that leaves the first unchanged."""
    commutes: bool = False
    definition: Callable[..., Node] | None = None
    """The same in other operations. Only a target that lists this one in `Target.operations` has to print it."""
    is_abstract: bool = False
    """Whether lowering always replaces it, so that no printer meets it."""


def _no_operands(node: Node) -> bool:
    return not node.operands


def _same_lanes(node: Node) -> bool:
    return bool(node.operands) and all(operand.lanes == node.lanes for operand in node.operands)


def _lanes_in_groups(node: Node) -> bool:
    """The first operand has the result's lanes. Each lane of another stands for a group of them."""
    return node.operands[0].lanes == node.lanes and all(node.lanes % other.lanes == 0 for other in node.operands)


def _uniform(count: int, *kinds: str) -> Rule:
    """So many operands, all like the result, whose type is of one of `kinds`."""

    def is_valid(node: Node) -> bool:
        types = [operand.type for operand in node.operands]
        return node.type.kind in kinds and types == [node.type] * count and _same_lanes(node)

    return is_valid


def _is_across_threads(*kinds: str) -> Rule:
    return lambda node: node.type.bits >= 32 and _uniform(1, *kinds)(node)


def _is_comparison(node: Node) -> bool:
    types = [operand.type for operand in node.operands]
    return node.type == BOOL and len(types) == 2 and types[0] == types[1] and _same_lanes(node)


def _is_selection(node: Node) -> bool:
    return [operand.type for operand in node.operands] == [BOOL, node.type, node.type] and _same_lanes(node)


def _is_conversion(node: Node) -> bool:
    return _same_lanes(node) and node.type != BOOL and (node.type.is_float or not node.operands[0].type.is_float)


def _keeps_its_size(node: Node) -> bool:
    return [operand.lanes * operand.type.bits for operand in node.operands] == [node.lanes * node.type.bits]


def _is_shuffle(node: Node) -> bool:
    available = sum(operand.lanes for operand in node.operands)
    same_type = all(operand.type == node.type for operand in node.operands)
    return same_type and len(node.attribute) == node.lanes and all(0 <= index < available for index in node.attribute)


def _is_lookup(node: Node) -> bool:
    table, index = node.operands
    return bool(table.type == index.type == node.type == U8 and table.lanes.bit_count() == 1)


def _is_access(count: int) -> Rule:
    def is_valid(node: Node) -> bool:
        offset, size = node.operands[:2]
        scalars = offset.lanes == size.lanes == 1
        return bool(len(node.operands) == count and scalars and offset.type.kind == "u" and size.type == U32)

    return is_valid


def _alike(first: list[Node], second: list[Node]) -> bool:
    return [(node.type, node.lanes) for node in first] == [(node.type, node.lanes) for node in second]


def _starts_with(node: Node, *types: Any) -> bool:
    return node.operands[0].type in types and node.operands[0].lanes == 1


def _are_effects(nodes: list[Node]) -> bool:
    return all(node.type == NOTHING for node in nodes)


def _is_loop(node: Node) -> bool:
    rest, carried = node.operands[1:], node.attribute.carried
    initial, following, effects = rest[:carried], rest[carried : 2 * carried], rest[2 * carried :]
    return _starts_with(node, U32) and _alike(initial, following) and _are_effects(effects)


def _is_branch(node: Node) -> bool:
    sides = node.operands[1:]
    return _starts_with(node, BOOL) and _alike(sides[: len(sides) // 2], sides[len(sides) // 2 :])


_INTEGERS, _FLOATS = ("u", "s"), ("f", "bf")
_NUMBERS, _BITS = (*_INTEGERS, *_FLOATS), (*_INTEGERS, "bool")

OPERATIONS = {
    # ---- Inputs ----
    "constant": Operation(
        "The attribute holds each lane's bits.", Kind.INPUT, lambda node: len(node.attribute) == node.lanes
    ),
    "argument": Operation("An input of a function that is traced outside any kernel.", Kind.INPUT, _no_operands),
    "number": Operation("The launch's 64-bit number that the attribute names.", Kind.INPUT, _no_operands),
    "item": Operation("The index of the work item.", Kind.INPUT, _no_operands),
    "thread_index": Operation("This thread's place in its thread group.", Kind.INPUT, _no_operands),
    "counter": Operation("How many turns the loop that the attribute names has finished.", Kind.INPUT, _no_operands),
    "carried": Operation("A loop's value at the start of a turn.", Kind.INPUT, _no_operands),
    # ---- Arithmetic ----
    "add": Operation(
        "a + b. The attribute FITS promises that an unsigned sum does not wrap.",
        Kind.LANEWISE,
        _uniform(2, *_NUMBERS),
        fold=operator.add,
        identity=0,
        commutes=True,
    ),
    "subtract": Operation(
        "a - b. It also takes FITS.", Kind.LANEWISE, _uniform(2, *_NUMBERS), fold=operator.sub, identity=0
    ),
    "saturating_subtract": Operation(
        "a - b, or zero where that would be negative.",
        Kind.LANEWISE,
        _uniform(2, "u"),
        fold=lambda a, b: max(a - b, 0),
        definition=lambda a, b: a.maximum(b) - b,
    ),
    "multiply": Operation(
        "a x b.", Kind.LANEWISE, _uniform(2, *_NUMBERS), fold=operator.mul, identity=1, commutes=True
    ),
    "divide": Operation(
        "a / b. Integers round down, and b must not be zero.",
        Kind.LANEWISE,
        _uniform(2, "u", *_FLOATS),
        fold=operator.floordiv,
        identity=1,
    ),
    "remainder": Operation("What `divide` leaves over.", Kind.LANEWISE, _uniform(2, "u"), fold=operator.mod),
    "multiply_add": Operation(
        "a x b + c, rounded once. It needs `Target.multiply_add`.", Kind.LANEWISE, _uniform(3, *_FLOATS)
    ),
    "square_root": Operation("Rounded once.", Kind.LANEWISE, _uniform(1, "f")),
    "rough_reciprocal": Operation(
        "1 / a, within 1 ulp if both are normal. Targets may differ, so it must never decide a result.",
        Kind.LANEWISE,
        _uniform(1, "f"),
        definition=lambda a: a.like(1) / a,
    ),
    "minimum": Operation(
        "The lesser. For floats it is unspecified if either is NaN, or both are zeros.",
        Kind.LANEWISE,
        _uniform(2, *_NUMBERS),
        fold=min,
    ),
    "maximum": Operation("The greater, as `minimum`.", Kind.LANEWISE, _uniform(2, *_NUMBERS), fold=max),
    "less": Operation("a < b, which is false if either is NaN.", Kind.LANEWISE, _is_comparison, fold=operator.lt),
    "equal": Operation("a = b, which is false if either is NaN.", Kind.LANEWISE, _is_comparison, fold=operator.eq),
    "select": Operation("b where a is true, else c.", Kind.LANEWISE, _is_selection),
    "convert": Operation(
        "The same number in another type. An integer is cut or extended, and a float rounded.",
        Kind.LANEWISE,
        _is_conversion,
        fold=lambda a: a,
    ),
    # ---- Bits ----
    "and": Operation("Bit by bit.", Kind.LANEWISE, _uniform(2, *_BITS), fold=operator.and_, commutes=True),
    "or": Operation("Bit by bit.", Kind.LANEWISE, _uniform(2, *_BITS), fold=operator.or_, identity=0, commutes=True),
    "xor": Operation("Bit by bit.", Kind.LANEWISE, _uniform(2, *_BITS), fold=operator.xor, identity=0, commutes=True),
    "shift_left": Operation(
        "a << b. It is unspecified unless b is less than the width.",
        Kind.LANEWISE,
        _uniform(2, *_INTEGERS),
        fold=lambda a, b: a << (b % 64),
        identity=0,
    ),
    "shift_right": Operation(
        "a >> b, as `shift_left`. A signed type shifts its sign in.",
        Kind.LANEWISE,
        _uniform(2, *_INTEGERS),
        fold=lambda a, b: a >> (b % 64),
        identity=0,
    ),
    "leading_zeros": Operation("The zeros above the highest one. For 0, the width.", Kind.LANEWISE, _uniform(1, "u")),
    "bitcast": Operation("The same bytes, little-endian, as lanes of another type.", Kind.LANEWISE, _keeps_its_size),
    "gathered": Operation(
        "The same value. A word target gathers its bits here, once, and not again for each use.",
        Kind.LANEWISE,
        _uniform(1, "u"),
        definition=lambda a: a,
    ),
    "lookup_words": Operation(
        "(table, index): the word that each index's low 5 bits pick from 32. It needs `Target.word_tables`.",
        Kind.ACROSS_LANES,
        lambda node: all(each.type == U32 for each in (node, *node.operands)) and node.operands[0].lanes == 32,
    ),
    "lookup": Operation(
        "(table, index): the table's byte at each index. Its length is a power of two above every index.",
        Kind.LANEWISE,
        _is_lookup,
    ),
    # ---- Across lanes and threads ----
    "shuffle": Operation("The attribute indexes the operands' lanes, laid end to end.", Kind.ACROSS_LANES, _is_shuffle),
    "any": Operation(
        "Whether any lane is true.",
        Kind.ACROSS_LANES,
        lambda node: node.operands[0].type == node.type == BOOL and node.lanes == 1,
    ),
    "thread_group_maximum": Operation(
        "Each lane's maximum over as many neighbouring threads as the attribute says. All of them must reach it.",
        Kind.LANEWISE,
        _is_across_threads("u"),
    ),
    "thread_group_sum": Operation(
        "The same for a sum, as a balanced tree of adjacent pairs. Threads that a tree lacks count as -0.",
        Kind.LANEWISE,
        _is_across_threads("u", "f"),
    ),
    "row_sum": Operation("In a user's function, a reduction.", Kind.ACROSS_LANES, _same_lanes, is_abstract=True),
    "row_maximum": Operation("The same, of unsigned integers.", Kind.ACROSS_LANES, _same_lanes, is_abstract=True),
    # ---- Memory: see memory.py. The attribute is an Access. ----
    "load": Operation("(offset, size): so many bytes of a buffer, then zeros.", Kind.LOAD, _is_access(2)),
    "store": Operation("(offset, size, value): write the first bytes of the value.", Kind.STORE, _is_access(3)),
    "store_maximum": Operation(
        "(offset, size, value): atomically raise an unsigned integer to the value, unless the size is zero.",
        Kind.STORE,
        _is_access(3),
    ),
    "prefetch": Operation("(offset, size): these bytes, if they exist, will be wanted.", Kind.HINT, _is_access(2)),
    # ---- Control: see control.py. ----
    "after": Operation(
        "(value, *earlier): the value, once the earlier loads and effects have happened.",
        Kind.CONTROL,
        lambda node: _starts_with(node, U32, BOOL) and node.type == node.operands[0].type,
    ),
    "loop": Operation(
        "(count, *initial, *next, *effects). With a count of zero, its results are the initial values.",
        Kind.CONTROL,
        _is_loop,
    ),
    "branch": Operation("(condition, *chosen, *otherwise): one side's values.", Kind.CONTROL, _is_branch),
    "when": Operation(
        "(condition, *effects): the effects happen if the condition is true.",
        Kind.CONTROL,
        lambda node: _starts_with(node, BOOL) and _are_effects(node.operands[1:]),
    ),
    "together": Operation("(*effects): all of them.", Kind.CONTROL, lambda node: _are_effects(node.operands)),
    "result": Operation(
        "One value of a loop or a branch. The attribute is its position.",
        Kind.CONTROL,
        lambda node: node.operands[0].operation in ("loop", "branch"),
    ),
    # ---- Numerics. `_codecs` defines them, and lowering picks the quickest form with the same bits. ----
    "cast": Operation("Codes as those of another format.", Kind.LANEWISE, _same_lanes, is_abstract=True),
    "codes_equal": Operation("Whether codes have equal values.", Kind.LANEWISE, _is_comparison, is_abstract=True),
    "nearest_value": Operation("Floats rounded to a format's values.", Kind.LANEWISE, _same_lanes, is_abstract=True),
    "scaled_cast": Operation(
        "A cast of values times one scale, over another.", Kind.LANEWISE, _lanes_in_groups, is_abstract=True
    ),
    "scaled_divide": Operation(
        "Quotients that are only going to be encoded.", Kind.LANEWISE, _lanes_in_groups, is_abstract=True
    ),
    "block_encode": Operation(
        "The codes of values over their blocks' scales.", Kind.LANEWISE, _lanes_in_groups, is_abstract=True
    ),
    "block_decode": Operation("Codes times their blocks' scales.", Kind.LANEWISE, _lanes_in_groups, is_abstract=True),
    "run_errors": Operation(
        "The squared error of each run of values under its block's scale.",
        Kind.ACROSS_LANES,
        lambda node: all(node.operands[0].lanes % other.lanes == 0 for other in (node, *node.operands)),
        is_abstract=True,
    ),
    # ---- Made by lowering ----
    "native": Operation("The `Instruction` in the attribute.", Kind.LANEWISE, _same_lanes),
    "call": Operation("The `Routine` in the attribute.", Kind.LANEWISE, _same_lanes),
    "permute_bytes": Operation(
        "(low, high, selector): each of the selector's four low nibbles picks one of the words' eight bytes.",
        Kind.LANEWISE,
        _uniform(3, "u"),
    ),
}
