"""`kernel`: a Python function of arrays as one fused elementwise kernel."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from narrowcast._api.arguments import same_library, value_type
from narrowcast._api.dispatch import is_compiling, is_watched
from narrowcast._api.element_plans import ElementPlan
from narrowcast._api.plans import cached
from narrowcast._api.results import Result
from narrowcast._api.scalars import bind_seed
from narrowcast._api.traced import Traced, as_number, type_name, typed
from narrowcast._arrays.adoption import adopt
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._backends.base import Backend
from narrowcast._backends.locking import tracing_lock
from narrowcast._backends.selection import select_backend
from narrowcast._ir import memory
from narrowcast._ir.graph import listing
from narrowcast._kernels.operands import Scalar, ValueType
from narrowcast._kernels.user.arithmetic import number_bits, settled
from narrowcast._kernels.user.fused import Fused, Input, input_name, result_name
from narrowcast._spec.formats import Format, built_in_name
from narrowcast._spec.rounding import Stochastic, is_array


class _ArrayArgument(NamedTuple):
    """What a plan knows of an array argument."""

    dtype: Any
    shape: Shape


class _NumberArgument(NamedTuple):
    type: ValueType


class _Plan(NamedTuple):
    elements: ElementPlan
    results: list[Result]
    returns_tuple: bool


def _common_shape(described: Sequence[Any]) -> Shape:
    shapes = list(
        dict.fromkeys(tuple(each.shape) for each in described if isinstance(each, _ArrayArgument) and each.shape)
    )
    if len(shapes) > 1:
        raise ValueError(f"a kernel's arrays must have equal shapes or be 0-d, not {shapes[0]} and {shapes[1]}")
    return shapes[0] if shapes else ()


def _result(library: Library, shape: Shape, type: ValueType) -> Result:
    name = built_in_name(type) if isinstance(type, Format) else type_name(type)
    if name is None or (dtype := library.dtype(name)) is None:
        raise TypeError(
            f"{library.name} has no usable dtype for {type_name(type)}: "
            f"return its codes, with .view('uint{max(type.bits, 8)}')"
        )
    return Result(library, shape, dtype)


@cached
def _plan(
    function: Callable[..., Any], library: Library, described: tuple[Any, ...], keywords: tuple[str, ...], backend: Any
) -> _Plan:
    """The last of the `described` arguments were passed by the names in `keywords`."""
    shape, inputs = _common_shape(described), {}
    seeds = [each for each in described if isinstance(each, Scalar)]
    if len(seeds) > 1:
        raise ValueError(f"a kernel takes one Stochastic at most, not {len(seeds)}")
    for position, each in enumerate(described):
        if isinstance(each, _ArrayArgument):
            place = "elements" if tuple(each.shape) == shape else "memory"
            inputs[position] = Input(input_name(position), value_type(each.dtype), place)
        elif isinstance(each, _NumberArgument):
            inputs[position] = Input(input_name(position), each.type, "number")
    with tracing_lock:
        values = [Traced(inputs[place].traced) if place in inputs else each for place, each in enumerate(described)]
        split = len(values) - len(keywords)
        returned = function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
        parts = returned if isinstance(returned, tuple) else (returned,)
        if not parts or not all(isinstance(part, Traced) or as_number(part) is not None for part in parts):
            raise TypeError(f"a kernel must return a traced value or a tuple of them, not {returned!r}")
        work = Fused(tuple(inputs.values()), tuple(settled(typed(part)) for part in parts), seeds[0] if seeds else None)
    results = [_result(library, shape, result.type) for result in work.results]
    return _Plan(ElementPlan(work, shape, results[0], backend), results, isinstance(returned, tuple))


class KernelFunction:
    """What `kernel` makes of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def _bind(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], backend: str | None
    ) -> tuple[_Plan, dict[str, Any]]:
        """The plan, and the launch's inputs."""
        given = (*arguments, *keywords.values())
        first = next(filter(is_array, given), None)
        if first is None:
            raise TypeError("a kernel needs at least one NumPy, torch, CuPy or JAX array among its arguments")
        if (watched := is_watched[type(first)]) and watched(first.detach()):
            # torch would record the allocation of the result, and miss the launch.
            raise TypeError(
                "a kernel takes plain tensors, and torch cannot export, trace or transform it: call it outside"
            )
        library, adopted = adopt(first)
        operands: dict[str, Any] = {}
        described: list[Any] = []
        for position, value in enumerate(given):
            if is_array(value):
                array = (
                    adopted
                    if value is first
                    else same_library(f"argument {position + 1}", value, library, "the first array")
                )
                operands[input_name(position)] = array
                described.append(_ArrayArgument(array.dtype, array.shape))
            elif (number := as_number(value)) is not None and not isinstance(number, bool):
                kind, operands[input_name(position)] = number_bits(number)
                described.append(_NumberArgument(kind))
            elif isinstance(value, list | tuple | dict | set):
                raise TypeError(
                    f"argument {position + 1} is a {type(value).__name__}: make it an array, or pass its items apart"
                )
            elif type(value) is Stochastic:
                described.append(bind_seed(value, library, operands))
            else:
                described.append(value if number is None else number)
        return _plan(self._function, library, tuple(described), tuple(keywords), backend), operands

    def __call__(self, /, *arguments: Any, out: Array = None, backend: str | None = None, **keywords: Any) -> Array:
        if is_compiling():
            return sys.modules["torch.compiler"].disable(self.__call__)(
                *arguments, out=out, backend=backend, **keywords
            )
        given = [*arguments, *keywords.values()]
        if Traced in map(type, given):
            if out is not None or backend is not None:
                raise TypeError(
                    "a kernel that is called inside another becomes part of it, and takes no out or backend"
                )
            return self._function(*arguments, **keywords)
        plan, operands = self._bind(arguments, keywords, backend)
        if out is None:
            results = [result.allocate() for result in plan.results]
        else:
            results = _checked_outs(plan, out, [*given, operands.get("seed")])
        for position, result in enumerate(results):
            operands[result_name(position)] = result
        plan.elements.run(operands)
        deliver = plan.elements.result.library.deliver
        return tuple(map(deliver, results)) if plan.returns_tuple else deliver(results[0])

    def _lowered(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], backend: str | None
    ) -> tuple[Backend[Any], memory.Kernel]:
        plan = self._bind(arguments, keywords, backend)[0].elements
        if plan.launch is None:
            raise ValueError("arrays without values run no kernel: pass ones with at least one element")
        chosen = select_backend(backend, plan.result.library.device)
        return chosen, chosen.lowered(plan.work, plan.launch.tiling)

    def ir(self, /, *arguments: Any, backend: str | None = None, **keywords: Any) -> str:
        """The lowered IR of the kernel that these arguments would run."""
        return listing(self._lowered(arguments, keywords, backend)[1].effects)

    def source(self, /, *arguments: Any, backend: str | None = None, **keywords: Any) -> str:
        """The LLVM IR, CUDA or WGSL of the kernel that these arguments would run."""
        chosen, lowered = self._lowered(arguments, keywords, backend)
        return chosen.source(lowered)


def _checked_outs(plan: _Plan, out: Any, inputs: list[Any]) -> list[Array]:
    if plan.returns_tuple and (not isinstance(out, tuple) or len(out) != len(plan.results)):
        raise TypeError(f"out must be a tuple of {len(plan.results)} arrays, as the kernel's result is")
    outs = list(out) if plan.returns_tuple else [out]
    for position, result in enumerate(plan.results):
        result.check(outs[position], [*inputs, *outs[:position]])
    return outs


def kernel(function: Callable[..., Any]) -> KernelFunction:
    """Compile a function of arrays into one elementwise kernel, which gives the same bytes on every back end.

    Arrays and numbers reach the function as traced values. They have `+ - * /`, comparisons, `& | ^ ~`, `abs`,
    `.minimum`, `.maximum`, `.select`, `.to` and `.view`. The kernel also takes `out` and `backend`, and its `.ir` and
    `.source` show what is compiled.
    """
    if not callable(function):
        raise TypeError(f"kernel takes a function, not {function!r}")
    if taken := {"out", "backend"} & set(inspect.signature(function).parameters):
        raise TypeError(f"a kernel keeps the names out and backend for itself: rename the parameter {min(taken)!r}")
    return KernelFunction(function)
