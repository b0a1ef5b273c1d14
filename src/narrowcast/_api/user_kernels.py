"""`kernel`: a Python function of arrays as one fused kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from narrowcast import _hooks
from narrowcast._api.arguments import adopt_beside
from narrowcast._api.dispatch import is_compiling, is_watched
from narrowcast._api.inputs import ArrayType
from narrowcast._api.kernel_plans import KernelPlan
from narrowcast._api.plans import cached
from narrowcast._api.quantized import Quantized, arrays_of
from narrowcast._api.results import Result
from narrowcast._api.scalars import bind_seed
from narrowcast._api.traced import Traced, as_number
from narrowcast._api.tracing import NumberType, input_name, trace
from narrowcast._arrays.adoption import adopt_view
from narrowcast._arrays.library import Array, Library
from narrowcast._backends.base import Backend
from narrowcast._backends.selection import select_backend
from narrowcast._ir import memory
from narrowcast._ir.graph import listing
from narrowcast._kernels.user.arithmetic import number_bits
from narrowcast._spec.rounding import Stochastic, is_array


@cached
def _plan(
    function: Callable[..., Any], library: Library, described: tuple[Any, ...], keywords: tuple[str, ...], backend: Any
) -> KernelPlan:
    arrays = {
        input_name(position): each._replace(shape=tuple(each.shape))
        for position, each in enumerate(described)
        if isinstance(each, ArrayType)
    }
    return KernelPlan(library, trace(function, described, keywords), arrays, backend)


class KernelFunction:
    """What `kernel` makes of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def _bind(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], backend: str | None
    ) -> tuple[KernelPlan, dict[str, Any]]:
        """The plan, and the launch's inputs."""
        given = (*arguments, *keywords.values())
        first = next(filter(is_array, given), None)
        if first is None:
            raise TypeError("a kernel needs at least one NumPy, torch, CuPy or JAX array among its arguments")
        library, adopted, first_strides = adopt_view(first)
        operands: dict[str, Any] = {}
        described: list[Any] = []
        for position, value in enumerate(given):
            if is_array(value):
                array, strides = adopted, first_strides
                if value is not first:
                    array, strides = adopt_beside(f"argument {position + 1}", value, library, "the first array")
                operands[input_name(position)] = array
                described.append(ArrayType(library, array.dtype, array.shape, strides))
            elif (number := as_number(value)) is not None and not isinstance(number, bool):
                kind, operands[input_name(position)] = number_bits(number)
                described.append(NumberType(kind))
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
        if is_compiling() or _is_traced_by_torch((*arguments, *keywords.values())):
            return _hooks.torch_routing().route_kernel(self, arguments, keywords, out, backend)
        return self._direct(arguments, keywords, out, backend)

    def _register_with_torch(self, described: Any, keywords: tuple[str, ...]) -> Any:
        """A method, because `torch.compile` can hand a real object to untraced code only as `self`."""
        return _hooks.torch_routing().register_kernel(self._function, described, keywords)

    def _direct(self, arguments: tuple[Any, ...], keywords: dict[str, Any], out: Any, backend: str | None) -> Any:
        """Does the call's work, unseen by torch. The operator calls this too."""
        given = [*arguments, *keywords.values()]
        if Traced in map(type, given):
            if out is not None or backend is not None:
                raise TypeError(
                    "a kernel that is called inside another becomes part of it, and takes no out or backend"
                )
            return self._function(*arguments, **keywords)
        plan, operands = self._bind(arguments, keywords, backend)
        if out is not None:
            _take_outs(plan, out, operands, [*given, operands.get("seed")])
            plan.run(operands)
            return out
        for name, result in plan.results.items():
            if isinstance(result, Result):
                operands[name] = result.allocate()
            else:
                result.allocate(operands)
        plan.run(operands)
        results = [
            plan.library.deliver(operands[name]) if isinstance(result, Result) else result.deliver(operands)
            for name, result in plan.results.items()
        ]
        return tuple(results) if plan.returns_tuple else results[0]

    def _lowered(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], backend: str | None
    ) -> tuple[Backend[Any], list[memory.Kernel]]:
        plan, _ = self._bind(arguments, keywords, backend)
        if not plan.launches:
            raise ValueError("arrays without values run no kernel: pass ones with at least one element")
        chosen = select_backend(backend, plan.library.device)
        return chosen, [chosen.lowered(launch.work, launch.tiling) for launch in plan.launches]

    def ir(self, /, *arguments: Any, backend: str | None = None, **keywords: Any) -> str:
        """The lowered IR of each kernel that these arguments would run."""
        return "\n".join(listing(lowered.effects) for lowered in self._lowered(arguments, keywords, backend)[1])

    def source(self, /, *arguments: Any, backend: str | None = None, **keywords: Any) -> str:
        """The LLVM IR, CUDA or WGSL of each kernel that these arguments would run."""
        chosen, kernels = self._lowered(arguments, keywords, backend)
        return "\n".join(map(chosen.source, kernels))


def _is_traced_by_torch(given: tuple[Any, ...]) -> bool:
    first: Any = next(filter(is_array, given), None)
    watched = is_watched[type(first)]
    # A kernel records no gradient, so a tensor that only asks for one need not be seen.
    return watched is not None and watched(first) and watched(first.detach())


def _take_outs(plan: KernelPlan, out: Any, operands: dict[str, Any], inputs: list[Any]) -> None:
    """Check `out`, and put its arrays among the operands."""
    if plan.returns_tuple and (not isinstance(out, tuple) or len(out) != len(plan.results)):
        raise TypeError(f"out must be a tuple of {len(plan.results)} arrays, as the kernel's result is")
    for (name, result), each in zip(plan.results.items(), out if plan.returns_tuple else [out], strict=True):
        if isinstance(result, Result):
            result.check(each, inputs)
            operands[name] = each
        else:
            result.take(each, operands, inputs)
        inputs = [*inputs, *(arrays_of(each).values() if isinstance(each, Quantized) else [each])]


def kernel(function: Callable[..., Any]) -> KernelFunction:
    """Compile a function of arrays into one kernel, which gives the same bytes on every back end.

    Arrays and numbers reach the function as traced values. They have `+ - * /`, comparisons, `& | ^ ~`, `abs`,
    `.minimum`, `.maximum`, `.select`, `.to`, `.view`, `.sqrt` and `.exp`, and `.sum` and `.max` over the last axis. The
    function may return `quantize(value, scheme)`. The kernel also takes `out` and `backend`, and its `.ir` and
    `.source` show what is compiled.
    """
    if not callable(function):
        raise TypeError(f"kernel takes a function, not {function!r}")
    if taken := {"out", "backend"} & set(inspect.signature(function).parameters):
        raise TypeError(f"a kernel keeps the names out and backend for itself: rename the parameter {min(taken)!r}")
    return KernelFunction(function)
