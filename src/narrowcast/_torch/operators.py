"""One operator for each call, with a schema made from the call's signature.

Its implementation is the call itself, and so is its shape function: the same checks and shapes, on meta tensors.
"""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Importing a module of calls adds them to CALLS.
from narrowcast._api import blocks, elements, swizzle  # noqa: F401
from narrowcast._api.dispatch import CALLS, Call
from narrowcast._api.quantized import Quantized, arrays_of
from narrowcast._torch.parameters import PARAMETER_TYPES, QUANTIZED_BY_NAMED_PARTS, ParameterType


def _schema_text(parameter: inspect.Parameter, type: ParameterType) -> str:
    value = parameter.default
    if value is parameter.empty:
        return type.schema.format(name=parameter.name, default="")
    return type.schema.format(name=parameter.name, default=f"={json.dumps(value) if isinstance(value, str) else value}")


def _as_meta(tensor: Any) -> Any:
    return tensor.new_empty(tensor.shape, device="meta")


class Operator:
    def __init__(self, name: str, call: Call, types: Mapping[Any, ParameterType] = PARAMETER_TYPES) -> None:
        # `torch.compile` reads these attributes, so they are plain values, and not the signature.
        self.name, self.direct, self.passes_gradient = name, call.direct, call.passes_gradient
        declared = call.signature.parameters
        parameters = [parameter for parameter in declared.values() if parameter.name != "out"]
        self.parameters = tuple(parameter.name for parameter in parameters)
        self.types = {parameter.name: types[parameter.annotation] for parameter in parameters}
        self.positional = tuple(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.takes_out = "out" in declared
        self.returns_quantized = call.signature.return_annotation is Quantized

        inputs = ", ".join(_schema_text(parameter, self.types[parameter.name]) for parameter in parameters)
        schema = f"({inputs}) -> {'Tensor[]' if self.returns_quantized else 'Tensor'}"
        defined = torch.library.custom_op(f"narrowcast::{name}", self._run, mutates_args=(), schema=schema)
        defined.register_fake(self._shapes)
        defined.register_autograd(self._backward, setup_context=self._setup_context)
        self.overload = getattr(torch.ops.narrowcast, name).default
        self._schema_defaults = tuple(argument.default_value for argument in self.overload._schema.arguments)

    def _run(self, *given: Any) -> Any:
        # torch leaves out the trailing arguments that equal their defaults.
        remaining = given + self._schema_defaults[len(given) :]
        options = {}
        for name, type in self.types.items():
            count = type.schema.count(",") + 1
            options[name], remaining = type.lift(*remaining[:count]), remaining[count:]
        first = options.pop(self.parameters[0])
        result = self.direct(first, (), options)
        return list(arrays_of(result).values()) if self.returns_quantized else result

    def _shapes(self, *given: Any) -> Any:
        model = pytree.tree_leaves(given)[0]
        results = self._run(*pytree.tree_map_only(torch.Tensor, _as_meta, given))
        return pytree.tree_map(lambda result: model.new_empty(result.shape, dtype=result.dtype), results)

    def _setup_context(self, ctx: Any, inputs: Any, output: Any) -> None:
        if self.passes_gradient:
            ctx.dtype = inputs[0].dtype
        else:
            ctx.mark_non_differentiable(*pytree.tree_leaves(output))

    @staticmethod
    def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        wanted, *others = ctx.needs_input_grad
        return gradient.to(ctx.dtype) if wanted else None, *[None] * len(others)


OPERATORS = {name: Operator(name, call) for name, call in CALLS.items() if name != "dequantize"}
OPERATORS["dequantize"] = Operator(
    "dequantize", CALLS["dequantize"], PARAMETER_TYPES | {Quantized: QUANTIZED_BY_NAMED_PARTS}
)
DEQUANTIZE_ANY_PARTS = Operator("_dequantize_parts", CALLS["dequantize"])
"""For a scheme with a part that the released schema has no place for."""
