"""Replace float arithmetic by integer code."""

import functools
from typing import NamedTuple

from narrowcast._codecs import arithmetic
from narrowcast._codecs.conversion import LANE_TYPES, cast
from narrowcast._errors import BackendError
from narrowcast._ir.types import F32, U32
from narrowcast._ir.values import Value, argument, node, select

_FORMATS = {type: format for format, type in LANE_TYPES.items()}
_OPERATIONS = ("add", "subtract", "multiply", "divide", "square_root", "less", "equal", "minimum", "maximum")


class Routine(NamedTuple):
    """The attribute of a `call` node: a function of scalars, which is printed once."""

    name: str
    arguments: tuple[Value, ...]
    result: Value


@functools.cache
def _routine(operation: str, count: int) -> Routine:
    arguments = tuple(argument(name, U32) for name in "ab"[:count])
    return Routine(f"{operation}_f32", arguments, getattr(arithmetic, operation)(*arguments))


def _call(operation: str, *operands: Value) -> Value:
    routine = _routine(operation, len(operands))
    return node("call", routine.result.type, operands[0].lanes, [operand.raw for operand in operands], routine)


def lower_float(value: Value) -> Value | None:
    operation, operands = value.operation, value.operands
    if operation == "convert" and value.type.is_float:
        format = _FORMATS[value.type]
        if operands[0].type.is_float:
            return cast(operands[0], _FORMATS[operands[0].type], format).bitcast(value.type)
        return arithmetic.from_integer(operands[0], format).bitcast(value.type)  # type: ignore[arg-type]
    if operation not in _OPERATIONS or not operands[0].type.is_float:
        return None
    if operands[0].type != F32:
        raise BackendError("this back end has no float64 arithmetic: convert to float32 first, or use the CPU")
    if operation in ("minimum", "maximum"):
        left, right = operands
        is_less = _call("less", left, right)
        return select(is_less, left, right) if operation == "minimum" else select(is_less, right, left)
    called = _call(operation, *operands)
    return called.bitcast(F32) if value.type == F32 else called
