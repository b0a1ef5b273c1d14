"""The way from a call of a user's kernel to its operator. `torch.compile` reads this."""

import enum
from typing import Any

import numpy as np
import torch

from narrowcast._api import user_kernels
from narrowcast._api.user_kernels import KernelFunction
from narrowcast._spec.formats import Format
from narrowcast._spec.rounding import Stochastic
from narrowcast._spec.schemes import Scheme
from narrowcast._spec.serialization import spell_format, spell_scheme
from narrowcast._torch.graph_breaks import outside_the_graph, with_eager_errors
from narrowcast._torch.kernel_operators import KERNEL, KERNEL_INTO, Description, read_form, result_types, results_from
from narrowcast._torch.parameters import lower_rounding, signed
from narrowcast._torch.results import checked_out
from narrowcast._torch.watching import check_traced, is_traced, is_transformed_or_forward

# `torch.compile` then runs the method once instead of reading it. This mark is all that `assume_constant_result` sets,
# and to call that would import the compiler into programs that never use it.
KernelFunction._register_with_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]

_WHAT_A_GRAPH_HOLDS = (
    "while torch traces, a kernel takes only tensors, Python numbers, a Stochastic, bools, strings, None, dtypes, "
    "formats and schemes: let its function read anything else from a closure"
)
_LEAST_OF_EACH_TYPE = (2**63, 2**32, 2**31, 0, -(2**31), -(2**63))
"""Where `number_bits` goes from one type of integer to the next."""


def define_kernel(function: Any) -> Any:
    """A kernel that `torch.compile` made while reading would be only a model of one, with no function to trace."""
    return outside_the_graph("define an @nc.kernel outside the compiled function", user_kernels.kernel, function)


def route_kernel(
    kernel: KernelFunction, arguments: tuple[Any, ...], keywords: dict[str, Any], out: Any, backend: str | None
) -> Any:
    """Call a kernel in a way that torch can see."""
    if is_transformed_or_forward() or torch.jit.is_tracing():
        # A derivative would be zero with no warning, and a TorchScript file would lack the kernel.
        raise TypeError("a kernel cannot run under torch.func, forward mode or torch.jit.trace: call it outside")
    kinds = [_describe(value)[0] for value in (*arguments, *keywords.values())]
    if "tensor" in kinds and "other" not in kinds:
        return with_eager_errors(_through_operator, kernel, kernel._direct, arguments, keywords, out, backend)
    if not torch.compiler.is_dynamo_compiling() and is_traced():
        raise TypeError(_WHAT_A_GRAPH_HOLDS)
    return outside_the_graph(_WHAT_A_GRAPH_HOLDS, kernel._direct, arguments, keywords, out, backend)


def _through_operator(
    kernel: KernelFunction, arguments: tuple[Any, ...], keywords: dict[str, Any], out: Any, backend: str | None
) -> Any:
    given = [*arguments, *keywords.values()]
    described = tuple([_describe(value) for value in given])

    def of_kind(wanted: str) -> list[Any]:
        return [value for value, (kind, _) in zip(given, described, strict=True) if kind == wanted]

    tensors = [tensor.detach() for tensor in of_kind("tensor")]
    for tensor in tensors:
        check_traced(tensor)
    floats = [float(number) for number in of_kind("float")]
    integers = [signed(number) for number in of_kind("integer")]
    roundings = of_kind("seed") or [None]
    operands = tensors, floats, integers, *lower_rounding(roundings[0])[1:]

    # `id` makes `torch.compile` guard on this very kernel, and not only on its class.
    id(kernel)
    key, forms, returns_tuple = kernel._register_with_torch(described, tuple(keywords))
    types = result_types([read_form(form) for form in forms], tensors)
    if out is None:
        results = results_from(KERNEL(key, backend, *operands), types)
        return results if returns_tuple else results[0]
    if returns_tuple and (not isinstance(out, tuple) or len(out) != len(types)):
        raise TypeError(f"out must be a tuple of {len(types)} arrays, as the kernel's result is")
    outs = out if returns_tuple else (out,)
    written = []
    for each, type in zip(outs, types, strict=True):
        written += checked_out(each, type, tensors[0].device)
    KERNEL_INTO(written, key, backend, *operands)
    return out


def _describe(value: Any) -> Description:
    """Its kind is "other" if a graph cannot hold it."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype
    if value is None or isinstance(value, bool | str | torch.dtype | np.dtype | type):
        return "constant", value
    if isinstance(value, float | torch.SymFloat):
        return "float", None
    if isinstance(value, int | torch.SymInt):
        for least in _LEAST_OF_EACH_TYPE:
            if value >= least and value < 2**64:
                return "integer", least
    if isinstance(value, Stochastic):
        return "seed", isinstance(value.seed, torch.Tensor)
    if isinstance(value, Format):
        return "format", spell_format(value)
    if isinstance(value, Scheme):
        return "scheme", spell_scheme(value)
    return ("constant", value) if isinstance(value, enum.Enum) else ("other", None)
