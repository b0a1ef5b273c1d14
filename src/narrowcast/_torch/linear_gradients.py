"""The gradient of `linear`, for what its operator's own cannot serve: `torch.func`, forward mode, and speed."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from narrowcast._api.linear import direct_linear
from narrowcast._api.quantized import Quantized
from narrowcast._torch.linear_operators import LINEAR, TRANSPOSED, bias_gradient
from narrowcast._torch.parameters import detached, lift_weight, lower_weight
from narrowcast._torch.results import QuantizedType, tensors_of
from narrowcast._torch.watching import needs_operator


@dataclass(frozen=True)
class _Product:
    """All of a product but its tensors. It is no tuple, which `torch.func` would take apart."""

    weight_type: QuantizedType
    backend: str | None
    is_transposed: bool = False


class _Multiply(torch.autograd.Function):  # type: ignore[misc]
    """It is linear, so its derivatives of every order are itself or its transpose."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: _Product, x: Any, bias: Any, *parts: Any) -> Any:
        weight = product.weight_type.holding(parts)
        if product.is_transposed:
            return TRANSPOSED(x, *lower_weight(weight))
        if needs_operator([x, bias, *parts]):
            return LINEAR(x, *lower_weight(weight), bias, product.backend)
        return direct_linear(x, weight, bias, None, product.backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.product, _, bias, *parts = inputs
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_backward(*parts)
        ctx.save_for_forward(*parts)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        _, wants_x, wants_bias, *wants_parts = ctx.needs_input_grad
        transpose = replace(ctx.product, is_transposed=not ctx.product.is_transposed)
        for_x = _Multiply.apply(transpose, gradient, None, *ctx.saved_tensors) if wants_x else None
        for_bias = bias_gradient(gradient, ctx.bias_dtype) if wants_bias else None
        return None, for_x, for_bias, *[None] * len(wants_parts)

    @staticmethod
    def jvp(ctx: Any, _: None, x_tangent: Any, bias_tangent: Any, *part_tangents: Any) -> Any:
        return _Multiply.apply(ctx.product, x_tangent, bias_tangent, *ctx.saved_tensors)


def differentiable_linear(x: Any, weight: Quantized, bias: Any, backend: str | None) -> Any:
    product = _Product(QuantizedType(weight.scheme, weight.shape, weight.swizzled), backend)
    return _Multiply.apply(product, x, bias, *detached(tensors_of(weight)))


def transformable_linear(
    x: Any, parts: list[Any], scheme: str, shape: list[int], swizzled: bool, bias: Any, backend: str | None
) -> Any:
    """As the operator, but `torch.func` and forward mode can differentiate it."""
    return differentiable_linear(x, lift_weight(parts, scheme, shape, swizzled), bias, backend)


def allow_transformable_linear_in_graph() -> None:
    """`torch.compile` cannot read a Function that has a `jvp`, but its later stages can trace through one.

    This waits until torch compiles, since it imports the compiler.
    """
    torch.compiler.allow_in_graph(transformable_linear)


# What `torch.compiler.assume_constant_result` does, without that import. torch runs the function, and does not read it.
allow_transformable_linear_in_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]
