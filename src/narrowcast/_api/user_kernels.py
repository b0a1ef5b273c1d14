"""`kernel`: a Python function of arrays as one fused kernel."""

import functools
import inspect
import struct
from collections.abc import Callable
from typing import Any

from narrowcast import _hooks
from narrowcast._api.arguments import check_library
from narrowcast._api.dispatch import is_compiling, is_watched
from narrowcast._api.inputs import ArrayType
from narrowcast._api.kernel_plans import KernelPlan
from narrowcast._api.plans import cached
from narrowcast._api.quantized import Quantized, arrays_of
from narrowcast._api.results import Result
from narrowcast._api.scalars import bind_seed
from narrowcast._api.traced import Traced, as_number
from narrowcast._api.tracing import NumberType, input_name, trace
from narrowcast._arrays.adoption import adopt_view, array_adopters
from narrowcast._arrays.library import Array, Library
from narrowcast._backends.base import Backend
from narrowcast._backends.selection import select_backend
from narrowcast._ir import memory
from narrowcast._ir.graph import listing
from narrowcast._kernels.user.arithmetic import number_bits
from narrowcast._spec.formats import FLOAT64
from narrowcast._spec.rounding import Stochastic, is_array


@cached
def _plan(
    function: Callable[..., Any], library: Library, described: tuple[Any, ...], keywords: tuple[str, ...], backend: Any
) -> KernelPlan:
    """An array is described by its dtype, shape and strides: a plain tuple is quicker to make than a record."""
    types = list(described)
    arrays = {}
    for position, each in enumerate(described):
        if type(each) is tuple:
            dtype, shape, strides = each
            types[position] = arrays[input_name(position)] = ArrayType(library, dtype, tuple(shape), strides)
    return KernelPlan(library, trace(function, types, keywords), arrays, backend)


_input_name = functools.cache(input_name)
_NEVER_ARRAYS = frozenset({bool, int, float, str, type(None)})
_FLOAT = NumberType(FLOAT64)
_pack_float64, _unpack_bits = struct.Struct("d").pack, struct.Struct("Q").unpack


@functools.lru_cache(256)
def _typed_integer(number: int) -> tuple[NumberType, int]:
    kind, bits = number_bits(number)
    return NumberType(kind), bits


def _bind_other(position: int, value: Any, library: Library, operands: dict[str, Any]) -> Any:
    """Put an argument that is no array among the operands, unless it is a constant. Returns its description."""
    kind = type(value)
    if kind is str or kind is bool or value is None:
        return value
    if kind is float:
        (operands[_input_name(position)],) = _unpack_bits(_pack_float64(value))
        return _FLOAT
    if kind is int:
        description, operands[_input_name(position)] = _typed_integer(value)
        return description
    if kind is Stochastic:
        return bind_seed(value, library, operands)
    if isinstance(value, list | tuple | dict | set):
        raise TypeError(f"argument {position + 1} is a {kind.__name__}: make it an array, or pass its items apart")
    if (number := as_number(value)) is None:
        return value
    # It is a NumPy scalar, or of a subclass of int or float.
    plain = number if isinstance(number, bool) else float(number) if isinstance(number, float) else int(number)
    return _bind_other(position, plain, library, operands)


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
        library = None
        operands: dict[str, Any] = {}
        described: list[Any] = list(given)
        others = []
        for position, value in enumerate(given):
            kind = type(value)
            if kind not in array_adopters and (kind in _NEVER_ARRAYS or not is_array(value)):
                others.append(position)
                continue
            found, array, strides = array_adopters.get(kind, adopt_view)(value)
            library = library or found
            if found is not library:
                check_library(f"argument {position + 1}", found, library, "the first array")
            operands[_input_name(position)] = array
            described[position] = array.dtype, array.shape, strides
        if library is None:
            raise TypeError("a kernel needs at least one NumPy, torch, CuPy or JAX array among its arguments")
        for position in others:
            described[position] = _bind_other(position, given[position], library, operands)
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
        results = []
        for name, result in plan.results.items():
            if isinstance(result, Result):
                operands[name] = result.allocate()
                results.append(operands[name])
            else:
                results.append(result.allocate(operands))
        plan.run(operands)
        if plan.library.converts_results:
            results = [result.deliver(each) for result, each in zip(plan.results.values(), results, strict=True)]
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
    for value in given:
        if type(value) in array_adopters or is_array(value):
            watched = is_watched[type(value)]
            # A kernel records no gradient, so a tensor that only asks for one need not be seen.
            return watched is not None and watched(value) and watched(value.detach())
    return False


def _take_outs(plan: KernelPlan, out: Any, operands: dict[str, Any], inputs: list[Any]) -> None:
    """Check `out`, and put its arrays among the operands."""
    if not plan.returns_tuple:
        out = (out,)
    elif not isinstance(out, tuple) or len(out) != len(plan.results):
        raise TypeError(f"out must be a tuple of {len(plan.results)} arrays, as the kernel's result is")
    for position, (name, result) in enumerate(plan.results.items()):
        if position:
            earlier = out[position - 1]
            inputs = [*inputs, *(arrays_of(earlier).values() if isinstance(earlier, Quantized) else [earlier])]
        if isinstance(result, Result):
            result.check(out[position], inputs)
            operands[name] = out[position]
        else:
            result.take(out[position], operands, inputs)


def kernel(function: Callable[..., Any]) -> KernelFunction:
    """Compile a function of arrays into one kernel, which gives the same bytes on every back end.

    Arrays and numbers reach the function as traced values. They have `+ - * /`, comparisons, `& | ^ ~`, `abs`,
    `.minimum`, `.maximum`, `.select`, `.to`, `.view`, `.sqrt` and `.exp`, and `.sum` and `.max` over the last axis. The
    function may return `quantize(value, scheme)`. The kernel also takes `out` and `backend`, and its `.ir` and
    `.source` show what is compiled.
    """
    if is_compiling():
        return _hooks.torch_routing().define_kernel(function)  # type: ignore[no-any-return]
    if not callable(function):
        raise TypeError(f"kernel takes a function, not {function!r}")
    if taken := {"out", "backend"} & set(inspect.signature(function).parameters):
        raise TypeError(f"a kernel keeps the names out and backend for itself: rename the parameter {min(taken)!r}")
    return KernelFunction(function)
