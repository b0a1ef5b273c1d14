"""Replace float arithmetic by integer code."""

import functools
from typing import NamedTuple

from narrowcast._codecs import arithmetic
from narrowcast._codecs.conversion import LANE_TYPES, cast
from narrowcast._errors import BackendError
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, argument, node, select

_FORMATS = {type: format for format, type in LANE_TYPES.items()}


class Routine(NamedTuple):
    """The attribute of a `call` node: a function of scalars, which is printed once."""

    name: str
    arguments: tuple[Value, ...]
    result: Value


@functools.cache
def _routine(operation: str) -> Routine:
    arguments = (argument("a", U32), argument("b", U32))
    return Routine(f"{operation}_f32", arguments, getattr(arithmetic, operation)(*arguments))


def _call(operation: str, left: Value, right: Value) -> Value:
    routine = _routine(operation)
    return node("call", routine.result.type, left.lanes, (left.raw, right.raw), routine)


def lower_float(value: Value) -> Value | None:
    operation, operands = value.operation, value.operands
    if operation == "convert" and value.type.is_float:
        format = _FORMATS[value.type]
        if operands[0].type.is_float:
            return cast(operands[0], _FORMATS[operands[0].type], format).bitcast(value.type)
        return arithmetic.from_integer(operands[0], format).bitcast(value.type)  # type: ignore[arg-type]
    if operation not in ("add", "subtract", "multiply", "divide", "less", "equal", "minimum", "maximum"):
        return None
    left, right = operands
    if not left.type.is_float:
        return None
    if left.type != F32:
        raise BackendError("this back end has no float64 arithmetic: convert to float32 first, or use the CPU")
    if operation in ("minimum", "maximum"):
        is_less = _call("less", left, right)
        return select(is_less, left, right) if operation == "minimum" else select(is_less, right, left)
    called = _call(operation, left, right)
    return called.bitcast(F32) if value.type == F32 else called
