"""The way from a public call to its operator, or to its gradient. `torch.compile` reads most of this."""

from typing import Any

import torch

from narrowcast._api.quantized import Quantized, arrays_of, check_parts, checked_shape, part_types
from narrowcast._arrays.torch import OUT_WITH_GRADIENT
from narrowcast._spec.parts import check_swizzled
from narrowcast._spec.schemes import Scheme
from narrowcast._torch.gradients import StraightThrough
from narrowcast._torch.graph_breaks import with_eager_errors
from narrowcast._torch.kernel_operators import register_kernel as register_kernel
from narrowcast._torch.kernel_routing import define_kernel as define_kernel
from narrowcast._torch.kernel_routing import route_kernel as route_kernel
from narrowcast._torch.linear import route_linear as route_linear
from narrowcast._torch.operators import DEQUANTIZE_ANY_PARTS, OPERATORS, Operator
from narrowcast._torch.parameters import NAMED_PARTS, detached, find_scheme
from narrowcast._torch.results import can_fill_in_place, checked_out, copy_into
from narrowcast._torch.watching import PLAIN, check_traced, is_traced, is_transformed_or_forward
from narrowcast._torch.watching import watcher as watcher


def route(name: str, first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Make the call `name` in a way that torch can see."""
    operator = _operator_for(name, first)
    tensor = first.data if isinstance(first, Quantized) else first
    if not isinstance(tensor, torch.Tensor):
        return torch.compiler.disable(operator.direct)(first, arguments, options)
    if options.get("out") is not None and operator.passes_gradient and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(OUT_WITH_GRADIENT)
    if torch.compiler.is_dynamo_compiling() or type(tensor) not in PLAIN or is_traced():
        check_traced(tensor)
        return with_eager_errors(_through_operator, operator, operator.direct, first, arguments, options)
    if operator.passes_gradient:
        return StraightThrough.apply(lambda x: operator.direct(x, arguments, options), first)
    return operator.direct(first, arguments, options)


def _operator_for(name: str, first: Any) -> Operator:
    if (
        name == "dequantize"
        and isinstance(first, Quantized)
        and any(part not in NAMED_PARTS for part in arrays_of(first))
    ):
        return DEQUANTIZE_ANY_PARTS
    return OPERATORS[name]


def _through_operator(operator: Operator, first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    given, out = _bind(operator, (first, *arguments), options), options.get("out")
    if operator.takes_quantized:
        given["swizzled"] = first.swizzled
    lowered = [value for name, type in operator.types.items() for value in type.lower(given[name])]
    result_type = operator.result_type(first, given)
    tensor = first.data if operator.takes_quantized else first
    outs = [] if out is None else checked_out(out, result_type, tensor.device)
    if outs and can_fill_in_place([tensor, *outs]):
        operator.into(outs, *map(detached, lowered))
        return out
    if not operator.passes_gradient:
        result = operator.overload(*map(detached, lowered))
    elif not torch.compiler.is_dynamo_compiling() and is_transformed_or_forward():
        result = StraightThrough.apply(operator.overload, *lowered)
    else:
        result = operator.overload(*lowered)
    if out is None:
        return result if result_type is None else result_type.holding(result)
    copy_into([result] if result_type is None else result, outs)
    return out


def _bind(operator: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    named = operator.positional[: len(arguments)]
    given = {**operator.defaults, **{name: arguments[place] for place, name in enumerate(named)}, **options}
    accepted = (*operator.parameters[len(named) :], *(("out",) if operator.takes_out else ()))
    if (
        len(arguments) > len(named)
        or any(name not in accepted for name in options)
        or any(name not in given for name in operator.parameters)
    ):
        raise TypeError(f"bad arguments to {operator.name}, which takes {', '.join(named + accepted)}")
    return given


def traced_parts(
    scheme: Scheme | str, shape: Any, given: dict[str, Any], swizzled: bool
) -> tuple[Scheme, Any, dict[str, Any]]:
    """The scheme, shape and arrays of a Quantized that is made while torch is tracing."""
    arrays = {name: array for name, array in given.items() if array is not None}
    if isinstance(number := given["tensor_scale"], int | float):
        arrays["tensor_scale"] = torch.full((), number, dtype=torch.float32, device=given["data"].device)
    scheme, shape = find_scheme(scheme), tuple(shape)
    check_swizzled(scheme, swizzled)
    # `torch.compile` cannot read the checks. It meets them in the shape function of `dequantize`.
    if not torch.compiler.is_dynamo_compiling():
        check_parts(scheme, checked_shape(shape), part_types(arrays), swizzled)
    return scheme, shape, arrays
