"""The gradient of `linear`, for what its operator's own cannot serve: `torch.func`, forward mode, and speed."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from narrowcast._api.linear import direct_linear
from narrowcast._api.quantized import Quantized
from narrowcast._torch.linear_operators import LINEAR, TRANSPOSED, bias_gradient
from narrowcast._torch.parameters import detached, lift_weight, lower_weight
from narrowcast._torch.results import QuantizedType, tensors_of
from narrowcast._torch.transposed_product import transposed_product
from narrowcast._torch.watching import is_transformed_or_forward, needs_operator


@dataclass(frozen=True)
class _Product:
    """All of a product but its tensors. It is no tuple, which `torch.func` would take apart."""

    weight_type: QuantizedType
    backend: str | None
    is_transposed: bool = False

    def compute(self, x: Any, bias: Any, *parts: Any) -> Any:
        """Without a gradient. A transposed product has no bias."""
        weight = self.weight_type.holding(parts)
        if needs_operator([x, bias, *parts]):
            lowered = lower_weight(weight)
            return TRANSPOSED(x, *lowered) if self.is_transposed else LINEAR(x, *lowered, bias, self.backend)
        if self.is_transposed:
            return transposed_product(x, weight)
        return direct_linear(x, weight, bias, None, self.backend)


class _Multiply(torch.autograd.Function):  # type: ignore[misc]
    """It is linear, so its derivatives of every order are itself or its transpose."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: _Product, x: Any, bias: Any, *parts: Any) -> Any:
        return product.compute(x, bias, *parts)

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
        # `apply` takes longer than a small product, and only a higher derivative needs it.
        is_differentiated = torch.is_grad_enabled() or is_transformed_or_forward()
        multiply = _Multiply.apply if is_differentiated else _Product.compute
        for_x = multiply(transpose, gradient, None, *ctx.saved_tensors) if wants_x else None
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
