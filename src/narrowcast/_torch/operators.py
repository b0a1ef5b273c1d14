"""One operator for each call, with a schema made from the call's signature. Its implementation is the call itself."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Importing a module of calls adds them to CALLS.
from narrowcast._api import blocks, elements, swizzle  # noqa: F401
from narrowcast._api.dispatch import CALLS, Call
from narrowcast._api.quantized import Quantized
from narrowcast._spec.parts import check_swizzled
from narrowcast._torch.definition import define, define_into
from narrowcast._torch.parameters import PARAMETER_TYPES, QUANTIZED_BY_NAMED_PARTS, ParameterType, find_scheme
from narrowcast._torch.results import QuantizedType, quantized_type, tensors_of

_SWIZZLED = inspect.Parameter("swizzled", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool)


def _schema_text(parameter: inspect.Parameter, type: ParameterType) -> str:
    value = parameter.default
    if value is parameter.empty:
        return type.schema.format(name=parameter.name, default="")
    return type.schema.format(name=parameter.name, default=f"={json.dumps(value) if isinstance(value, str) else value}")


class Operator:
    def __init__(self, name: str, call: Call, types: Mapping[Any, ParameterType] = PARAMETER_TYPES) -> None:
        # `torch.compile` reads these attributes, so they are plain values, and not the signature.
        self.name, self.direct, self.passes_gradient = name, call.direct, call.passes_gradient
        declared = call.signature.parameters
        parameters = [parameter for parameter in declared.values() if parameter.name != "out"]
        self.parameters = tuple(parameter.name for parameter in parameters)
        self.positional = tuple(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.takes_out = "out" in declared
        self.takes_quantized = parameters[0].annotation is Quantized
        self.returns_quantized = call.signature.return_annotation is Quantized
        if self.takes_quantized:
            # It belongs to the Quantized, but saved programs pass the arguments up to `backend` by position.
            parameters.insert(self.parameters.index("backend") + 1, _SWIZZLED)
        self.types = {parameter.name: types[parameter.annotation] for parameter in parameters}

        inputs = ", ".join(_schema_text(parameter, self.types[parameter.name]) for parameter in parameters)
        results = "Tensor[]" if self.returns_quantized else "Tensor"
        self.overload = define(name, f"({inputs}) -> {results}", self._run)
        torch.library.register_autograd(self.overload, self._backward, setup_context=self._setup_context)
        self.into: Any = define_into(name, inputs, self._run_into) if self.takes_out else None
        self._schema_defaults = tuple(argument.default_value for argument in self.overload._schema.arguments)

    def result_type(self, first: Any, options: dict[str, Any]) -> QuantizedType | None:
        """None if the result is an array."""
        if not self.returns_quantized:
            return None
        scheme = find_scheme(options["scheme"])
        return quantized_type(scheme, first.shape, options["axis"], check_swizzled(scheme, options["swizzled"]))

    def _lift(self, given: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
        """The call's first argument, and its others by name."""
        # torch leaves out the trailing arguments that equal their defaults.
        remaining = given + self._schema_defaults[len(given) :]
        options = {}
        for name, type in self.types.items():
            count = type.schema.count(",") + 1
            options[name], remaining = type.lift(*remaining[:count]), remaining[count:]
        first = options.pop(self.parameters[0])
        if self.takes_quantized and check_swizzled(first.scheme, options.pop("swizzled")):
            first = QuantizedType(first.scheme, first.shape, swizzled=True).holding(tensors_of(first))
        return first, options

    def _run(self, *given: Any) -> Any:
        first, options = self._lift(given)
        result = self.direct(first, (), options)
        return tensors_of(result) if self.returns_quantized else result

    def _run_into(self, tensors: list[Any], *given: Any) -> None:
        first, options = self._lift(given)
        type = self.result_type(first, options)
        out = tensors[0] if type is None else type.holding(tensors)
        if type is not None and _is_same(options["tensor_scale"], out.tensor_scale):
            # The call allows this one overlap, and knows it by identity, which an operator does not keep.
            options["tensor_scale"] = out.tensor_scale
        self.direct(first, (), {**options, "out": out})

    def _setup_context(self, ctx: Any, inputs: Any, output: Any) -> None:
        if self.passes_gradient:
            ctx.dtype = inputs[0].dtype
        else:
            ctx.mark_non_differentiable(*pytree.tree_leaves(output))

    @staticmethod
    def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        wanted, *others = ctx.needs_input_grad
        return gradient.to(ctx.dtype) if wanted else None, *[None] * len(others)


def _is_same(scale: Any, other: Any) -> bool:
    """Whether two tensor scales are tensors at one address."""
    are_real = all(isinstance(each, torch.Tensor) and not each.is_meta for each in (scale, other))
    return are_real and scale.data_ptr() == other.data_ptr()


OPERATORS = {name: Operator(name, call) for name, call in CALLS.items() if name != "dequantize"}
OPERATORS["dequantize"] = Operator(
    "dequantize", CALLS["dequantize"], PARAMETER_TYPES | {Quantized: QUANTIZED_BY_NAMED_PARTS}
)
DEQUANTIZE_ANY_PARTS = Operator("_dequantize_parts", CALLS["dequantize"])
"""For a scheme with a part that the released schema has no place for."""
