"""How each parameter of a call crosses an operator's schema, which holds only tensors, numbers and text."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from narrowcast._api.quantized import Quantized, checked_shape, unchecked_quantized
from narrowcast._spec.formats import get_format
from narrowcast._spec.rounding import Stochastic
from narrowcast._spec.schemes import get_scheme
from narrowcast._spec.serialization import read_format, read_scheme, spell_format, spell_scheme


class Kind(NamedTuple):
    schema: str
    """The operator's parameters, with `{name}` and `{default}` for the call's."""
    lower: Callable[[Any], tuple[Any, ...]]
    """From the call's argument to the operator's. `torch.compile` reads it."""
    lift: Callable[..., Any]
    """And back."""


def _plain(type: str) -> Kind:
    return Kind(type + " {name}{default}", lambda value: (value,), lambda value: value)


def _lower_format(format: Any) -> tuple[str]:
    if isinstance(format, torch.dtype):
        return (str(format).removeprefix("torch.").removesuffix("_x2"),)
    if isinstance(format, str):
        return (format,)
    return (spell_format(get_format(format)),)


def _lower_scheme(scheme: Any) -> tuple[str]:
    return (scheme if isinstance(scheme, str) else spell_scheme(get_scheme(scheme)),)


def _lower_scale(scale: Any) -> tuple[Any, Any]:
    if isinstance(scale, torch.Tensor):
        return scale.detach(), None
    return None, None if scale is None else float(scale)


def _signed(number: int) -> int:
    return number - 2**63 - 2**63 if number > 2**63 - 1 else number


def _lower_rounding(rounding: Any) -> tuple[Any, ...]:
    if not isinstance(rounding, Stochastic):
        return rounding, None, None, 0
    if isinstance(rounding.seed, torch.Tensor):
        return None, rounding.seed, None, _signed(int(rounding.offset))
    return None, None, _signed(int(rounding.seed)), _signed(int(rounding.offset))


def _lift_rounding(rounding: str | None, seed: Any, seed_number: Any, offset: Any) -> Any:
    if seed is None and seed_number is None:
        return rounding
    # A symbol's value makes no difference to a shape, and to look at it would fix it.
    seed_number, offset = (0 if isinstance(number, torch.SymInt) else number for number in (seed_number, offset))
    return Stochastic(seed_number if seed is None else seed, offset % 2**64)


def _lower_quantized(q: Quantized) -> tuple[Any, ...]:
    return q.data, q.scales, spell_scheme(q.scheme), q.shape, q.tensor_scale


def _lift_quantized(data: Any, scales: Any, scheme: str, shape: list[int], tensor_scale: Any) -> Quantized:
    return unchecked_quantized(
        get_scheme(_read_scheme(scheme)),
        checked_shape(shape),
        {"data": data, "scales": scales, "tensor_scale": tensor_scale},
    )


_read_scheme = functools.lru_cache(read_scheme)
_TENSOR, _TEXT = _plain("Tensor"), _plain("str?")
_FORMAT = Kind("str {name}{default}", _lower_format, functools.lru_cache(read_format))
_SCALE = Kind(
    "Tensor? {name}=None, float? {name}_number=None",
    _lower_scale,
    lambda tensor, number: number if tensor is None else tensor,
)
KINDS = {
    **dict.fromkeys(("x", "codes", "packed", "a", "b", "scales", "flat"), _TENSOR),
    **dict.fromkeys(("format", "dtype", "source", "target"), _FORMAT),
    **dict.fromkeys(("scale", "source_scale", "tensor_scale"), _SCALE),
    **dict.fromkeys(("packing", "source_packing", "overflow", "rule", "backend"), _TEXT),
    "bits": _plain("int"),
    "bitwise": _plain("bool"),
    "count": _plain("SymInt?"),
    "shape": _plain("SymInt[]"),
    "scheme": Kind("str scheme", _lower_scheme, _read_scheme),
    "rounding": Kind(
        "str? rounding=None, Tensor? seed=None, SymInt? seed_number=None, SymInt offset=0",
        _lower_rounding,
        _lift_rounding,
    ),
    "q": Kind(
        "Tensor data, Tensor scales, str scheme, SymInt[] shape, Tensor? tensor_scale=None",
        _lower_quantized,
        _lift_quantized,
    ),
}
