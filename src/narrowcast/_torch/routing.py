"""The way from a public call to its operator, or to its gradient. `torch.compile` reads most of this."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from narrowcast._api.quantized import Quantized, arrays_of, check_parts, checked_shape, part_types, unchecked_quantized
from narrowcast._api.results import check_fit
from narrowcast._arrays.torch import OUT_WITH_GRADIENT, check_storage_size, check_tensor
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import SCHEMES, Scheme, get_scheme
from narrowcast._torch.gradients import StraightThrough
from narrowcast._torch.operators import DEQUANTIZE_ANY_PARTS, OPERATORS, Operator
from narrowcast._torch.parameters import NAMED_PARTS

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# `torch.compile` will not read a mapping proxy once the traced code has changed any dict.
_SCHEMES = dict(SCHEMES)

# torch has no public way to ask about modes, transforms or forward mode, and the public `is_tracing` is slow.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def _is_traced() -> Any:
    return _dispatch_modes() or _is_transformed() or _is_jit_tracing() or forward_ad._current_level >= 0


def _is_watched(tensor: Any) -> Any:
    return (tensor.requires_grad and torch.is_grad_enabled()) or _is_traced()


def watcher(kind: type) -> Callable[[Any], bool]:
    """The test of whether torch must see a call on a tensor of this type."""
    return _is_watched if kind in _PLAIN else lambda tensor: True


def route(name: str, first: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Make the call `name` in a way that torch can see."""
    operator = _operator_for(name, first)
    tensor = first.data if isinstance(first, Quantized) else first
    if not isinstance(tensor, torch.Tensor):
        return torch.compiler.disable(operator.direct)(first, arguments, options)
    if (out := options.get("out")) is not None:
        recorded = getattr(out, "requires_grad", False) or (operator.passes_gradient and tensor.requires_grad)
        if recorded and torch.is_grad_enabled():
            raise ValueError(OUT_WITH_GRADIENT)
    if torch.compiler.is_dynamo_compiling() or type(tensor) not in _PLAIN or _is_traced():
        check_tensor(tensor)
        return _through_operator(operator, (first, *arguments), options)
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


def _through_operator(operator: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    given = _bind(operator, arguments, options)
    lowered = [value for name in operator.parameters for value in operator.types[name].lower(given[name])]
    if not operator.passes_gradient:
        result = operator.overload(*map(_detached, lowered))
    elif not torch.compiler.is_dynamo_compiling() and (_is_transformed() or forward_ad._current_level >= 0):
        result = StraightThrough.apply(operator.overload, *lowered)
    else:
        result = operator.overload(*lowered)
    if operator.returns_quantized:
        scheme = _scheme(given["scheme"])
        arrays = {part.name: result[place] for place, part in enumerate(parts_of(scheme))}
        return unchecked_quantized(scheme, tuple(given["x"].shape), arrays)
    if (out := options.get("out")) is None:
        return result
    check_fit(out, tuple(result.shape), result.dtype)
    if out.device != result.device or not out.is_contiguous():
        raise ValueError("out must be contiguous, and on the input's device")
    if not torch.compiler.is_dynamo_compiling() and type(out) in _PLAIN and not _is_transformed():
        check_storage_size(out, out.untyped_storage())
    out.copy_(result)
    return out


def _detached(value: Any) -> Any:
    if type(value) is list:
        return [_detached(item) for item in value]
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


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


def _scheme(scheme: Scheme | str) -> Scheme:
    return _SCHEMES[scheme.lower()] if isinstance(scheme, str) and scheme.lower() in _SCHEMES else get_scheme(scheme)


def traced_parts(
    scheme: Scheme | str, shape: Any, given: dict[str, Any], swizzled: bool
) -> tuple[Scheme, Any, dict[str, Any]]:
    """The scheme, shape and arrays of a Quantized that is made while torch is tracing."""
    arrays = {name: array for name, array in given.items() if array is not None}
    if isinstance(number := given["tensor_scale"], int | float):
        arrays["tensor_scale"] = torch.full((), number, dtype=torch.float32, device=given["data"].device)
    scheme, shape = _scheme(scheme), tuple(shape)
    # `torch.compile` cannot read the checks. It meets them in the shape function of `dequantize`.
    if not torch.compiler.is_dynamo_compiling():
        check_parts(scheme, checked_shape(shape), part_types(arrays), swizzled)
    return scheme, shape, arrays
