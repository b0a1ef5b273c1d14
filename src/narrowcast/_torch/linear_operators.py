"""The operator of `linear`, and that of its transpose. Each is the other's gradient."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from narrowcast._api.linear import direct_linear
from narrowcast._torch.definition import define, define_into
from narrowcast._torch.parameters import WEIGHT, lift_weight
from narrowcast._torch.transposed_product import transposed_product

_INPUTS = f"Tensor x, {WEIGHT}, Tensor? bias=None, str? backend=None"


def _run(
    x: Any,
    parts: list[Any],
    scheme: str,
    shape: list[int],
    swizzled: bool,
    bias: Any = None,
    backend: str | None = None,
    out: Any = None,
) -> Any:
    return direct_linear(x, lift_weight(parts, scheme, shape, swizzled), bias, out, backend)


def _run_into(outs: list[Any], *given: Any) -> None:
    _run(*given, out=outs[0])  # type: ignore[misc]


def _run_transposed(gradient: Any, *weight: Any) -> Any:
    return transposed_product(gradient, lift_weight(*weight))


LINEAR = define("linear", f"({_INPUTS}) -> Tensor", _run)
LINEAR_INTO = define_into("linear", _INPUTS, _run_into)
TRANSPOSED = define("_linear_transposed", f"(Tensor gradient, {WEIGHT}) -> Tensor", _run_transposed)


def bias_gradient(gradient: Any, dtype: Any) -> Any:
    # The extra axis lets a vector be flattened too.
    return gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(dtype)


def _register_gradient(operator: Any, transpose: Any) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, parts, scheme, shape, swizzled, *options = inputs
        ctx.save_for_backward(*parts)
        ctx.weight_type = scheme, shape, swizzled
        ctx.bias_dtype = options[0].dtype if options and options[0] is not None else None

    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        # torch leaves out the trailing arguments that equal their defaults, and wants no gradient for them.
        wants_x, wants_parts, _, _, _, *wants_options = ctx.needs_input_grad
        for_x = transpose(gradient, list(ctx.saved_tensors), *ctx.weight_type) if wants_x else None
        for_options = [bias_gradient(gradient, ctx.bias_dtype) if wanted else None for wanted in wants_options]
        return for_x, [None] * len(wants_parts), None, None, None, *for_options

    torch.library.register_autograd(operator, backward, setup_context=setup_context)


def _register_vmap(operator: Any) -> None:
    def run_batch(info: Any, batch_axes: tuple[Any, ...], x: Any, *others: Any) -> tuple[Any, int]:
        is_weight_shared = all(axis is None for axis in pytree.tree_leaves(batch_axes[1:]))
        if is_weight_shared and x.dim() > 1:
            return operator(x.movedim(batch_axes[0], 0), *others), 0
        samples = [_sample((x, *others), batch_axes, number) for number in range(info.batch_size)]
        return torch.stack([operator(*sample) for sample in samples]), 0

    torch.library.register_vmap(operator, run_batch)


def _sample(arguments: tuple[Any, ...], batch_axes: tuple[Any, ...], number: int) -> Any:
    def select(value: Any, axis: int | None) -> Any:
        return value if axis is None else value.select(axis, number)

    return pytree.tree_map(select, arguments, tuple(batch_axes))


_register_gradient(LINEAR, TRANSPOSED)
_register_gradient(TRANSPOSED, LINEAR)
_register_vmap(LINEAR)
_register_vmap(TRANSPOSED)
