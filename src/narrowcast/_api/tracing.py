"""Running a user's function on traced values. It needs only the types of the arguments, and no shape."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from narrowcast._api.arguments import value_type
from narrowcast._api.inputs import ArrayType
from narrowcast._api.traced import Traced, as_number, typed
from narrowcast._api.traced_quantize import TracedQuantized
from narrowcast._backends.locking import tracing_lock
from narrowcast._kernels.operands import Scalar, ValueType
from narrowcast._kernels.user.arithmetic import settled
from narrowcast._kernels.user.casts import Typed
from narrowcast._kernels.user.graphs import Input, Inputs


class NumberType(NamedTuple):
    """What a plan knows of an argument that is a number."""

    type: ValueType


class Trace(NamedTuple):
    inputs: Inputs
    """Every array's place is still "elements"."""
    results: tuple[Typed | TracedQuantized, ...]
    returns_tuple: bool


def input_name(position: int) -> str:
    return f"input{position}"


def trace(function: Callable[..., Any], described: Sequence[Any], keywords: Sequence[str]) -> Trace:
    """Each argument is described by an `ArrayType`, a `NumberType`, a seed's `Scalar`, or itself.

    The last of them were passed by the names in `keywords`.
    """
    seeds = [each for each in described if isinstance(each, Scalar)]
    if len(seeds) > 1:
        raise ValueError(f"a kernel takes one Stochastic at most, not {len(seeds)}")
    inputs = {}
    for position, each in enumerate(described):
        if isinstance(each, ArrayType):
            inputs[position] = Input(input_name(position), value_type(each.dtype), "elements")
        elif isinstance(each, NumberType):
            inputs[position] = Input(input_name(position), each.type, "number")
    with tracing_lock:
        values = [Traced(inputs[place].traced) if place in inputs else each for place, each in enumerate(described)]
        split = len(values) - len(keywords)
        returned = function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
        returns_tuple = isinstance(returned, tuple)
        parts = returned if returns_tuple else (returned,)
        if not parts or not all(
            isinstance(part, Traced | TracedQuantized) or as_number(part) is not None for part in parts
        ):
            raise TypeError(f"a kernel must return a traced value or a tuple of them, not {returned!r}")
        results = tuple(part if isinstance(part, TracedQuantized) else settled(typed(part)) for part in parts)
    return Trace(Inputs(tuple(inputs.values()), seeds[0] if seeds else None), results, returns_tuple)
