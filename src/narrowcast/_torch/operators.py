"""One operator for each call, with a schema made from the call's signature.

Its kernel is the call itself, and so is its shape function: the same checks and shapes, on meta tensors.
"""

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch

from narrowcast._api import blocks, elements, swizzle
from narrowcast._api.quantized import Quantized, arrays_of
from narrowcast._torch.parameters import KINDS

STRAIGHT_THROUGH = ("cast", "round", "fake_quantize")


def _schema_text(parameter: inspect.Parameter) -> str:
    value = parameter.default
    default = "" if value is parameter.empty else f"={json.dumps(value) if isinstance(value, str) else value}"
    return KINDS[parameter.name].schema.format(name=parameter.name, default=default)


def _as_meta(argument: Any) -> Any:
    return argument.new_empty(argument.shape, device="meta") if isinstance(argument, torch.Tensor) else argument


class Operator:
    def __init__(self, direct: Callable[..., Any]) -> None:
        self.name, self._direct = direct.__name__, direct
        declared = inspect.signature(direct).parameters
        parameters = [parameter for parameter in declared.values() if parameter.name != "out"]
        self.parameters = tuple(parameter.name for parameter in parameters)
        self.positional = direct.__code__.co_varnames[: direct.__code__.co_argcount]
        self.defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
        self.takes_out = "out" in declared
        self._widths = [KINDS[name].schema.count(",") + 1 for name in self.parameters]
        schema = f"({', '.join(map(_schema_text, parameters))}) -> Tensor{'[]' if self.name == 'quantize' else ''}"
        defined = torch.library.custom_op(f"narrowcast::{self.name}", self._run, mutates_args=(), schema=schema)
        defined.register_fake(self._shapes)
        defined.register_autograd(self._backward, setup_context=self._setup_context)
        self.overload = getattr(torch.ops.narrowcast, self.name).default
        self._schema_defaults = tuple(argument.default_value for argument in self.overload._schema.arguments)

    def _arguments(self, given: tuple[Any, ...]) -> dict[str, Any]:
        # torch leaves out the trailing arguments that equal their defaults.
        given, start, arguments = given + self._schema_defaults[len(given) :], 0, {}
        for name, width in zip(self.parameters, self._widths, strict=True):
            arguments[name] = KINDS[name].lift(*given[start : start + width])
            start += width
        return arguments

    def _run(self, *given: Any) -> Any:
        result = self._direct(**self._arguments(given))
        return list(arrays_of(result).values()) if isinstance(result, Quantized) else result

    def _shapes(self, *given: Any) -> Any:
        result = self._run(*map(_as_meta, given))
        placed = [given[0].new_empty(part.shape, dtype=part.dtype) for part in _listed(result)]
        return placed if isinstance(result, list) else placed[0]

    def _setup_context(self, ctx: Any, inputs: Any, output: Any) -> None:
        if self.name in STRAIGHT_THROUGH:
            ctx.dtype = inputs[0].dtype
        else:
            ctx.mark_non_differentiable(*_listed(output))

    @staticmethod
    def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        wanted, *others = ctx.needs_input_grad
        return gradient.to(ctx.dtype) if wanted else None, *[None] * len(others)


def _listed(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


OPERATORS = {
    call.__name__: Operator(inspect.unwrap(call))
    for call in (
        *(elements.cast, elements.encode, elements.decode, elements.transcode, elements.round),
        *(elements.codes_equal, elements.pack, elements.unpack),
        *(blocks.quantize, blocks.dequantize, blocks.fake_quantize),
        *(swizzle.swizzle_scales, swizzle.unswizzle_scales),
    )
}
