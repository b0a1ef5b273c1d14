"""The way from `linear` to its operator, or to its gradient. `torch.compile` reads this."""

from typing import Any

import torch

from narrowcast._api.linear import direct_linear
from narrowcast._api.quantized import Quantized
from narrowcast._arrays.torch import OUT_WITH_GRADIENT
from narrowcast._torch.graph_breaks import outside_the_graph, with_eager_errors
from narrowcast._torch.linear_gradients import (
    allow_transformable_linear_in_graph,
    differentiable_linear,
    transformable_linear,
)
from narrowcast._torch.linear_operators import LINEAR, LINEAR_INTO
from narrowcast._torch.parameters import detached, lower_weight
from narrowcast._torch.results import can_fill_in_place, checked_out, copy_into, tensors_of
from narrowcast._torch.watching import check_traced, is_transformed_or_forward, needs_operator


def route_linear(x: Any, weight: Any, bias: Any, out: Any, backend: Any) -> Any:
    """Make the call `linear` in a way that torch can see."""
    call = x, weight, bias, out, backend
    tensors = [x, *tensors_of(weight)] if bias is None else [x, *tensors_of(weight), bias]
    if not (isinstance(weight, Quantized) and all(isinstance(each, torch.Tensor) for each in tensors)):
        # These are another library's arrays, or a mistake that the call itself will name.
        return outside_the_graph("linear takes tensors, and a Quantized of tensors", direct_linear, *call)
    if out is not None and torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        raise ValueError(OUT_WITH_GRADIENT)
    if needs_operator(tensors):
        return with_eager_errors(_through_operator, tensors, direct_linear, *call)
    if out is not None:
        return direct_linear(*call)
    return differentiable_linear(x, weight, bias, backend)


def _through_operator(tensors: list[Any], x: Any, weight: Quantized, bias: Any, out: Any, backend: Any) -> Any:
    for tensor in tensors:
        check_traced(tensor)
        # The shape function sees no devices, and one meta tensor would send the whole call to it.
        if tensor.device != x.device:
            raise ValueError(f"weight and bias must be on the device of x, {x.device}, not on {tensor.device}")
    if backend is not None and not isinstance(backend, str):
        raise TypeError("backend must be a name or None")
    arguments: list[Any] = [x, *lower_weight(weight), bias, backend]
    outs = [] if out is None else checked_out(out, None, x.device)
    if outs and can_fill_in_place([*tensors, *outs]):
        LINEAR_INTO(outs, *detached(arguments))
        return out
    if is_transformed_or_forward():
        if torch.compiler.is_dynamo_compiling():
            allow_transformable_linear_in_graph()
        result = transformable_linear(*arguments)
    else:
        result = LINEAR(*arguments)
    if out is None:
        return result
    copy_into([result], outs)
    return out
