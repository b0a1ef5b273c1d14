"""How each parameter of a call crosses an operator's schema, which holds only tensors, numbers and text."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from narrowcast._api.arguments import ArrayLike
from narrowcast._api.importance import ImportanceLike
from narrowcast._api.quantized import Quantized, arrays_of, checked_shape, unchecked_quantized
from narrowcast._api.scalars import SCALE_RANGES
from narrowcast._spec.formats import FormatLike, get_format
from narrowcast._spec.parts import check_swizzled, parts_of
from narrowcast._spec.rounding import Rounding, Stochastic
from narrowcast._spec.schemes import SCHEMES, Scheme, get_scheme
from narrowcast._spec.serialization import read_format, read_scheme, spell_format, spell_scheme

# `torch.compile` will not read a mapping proxy once the traced code has changed any dict.
_SCHEMES = dict(SCHEMES)


def find_scheme(scheme: Scheme | str) -> Scheme:
    """As `get_scheme`, in code that `torch.compile` reads."""
    return _SCHEMES[scheme.lower()] if isinstance(scheme, str) and scheme.lower() in _SCHEMES else get_scheme(scheme)


class ParameterType(NamedTuple):
    schema: str
    """The operator's parameters, with `{name}` and `{default}` for the call's."""
    lower: Callable[[Any], tuple[Any, ...]]
    """From the call's argument to the operator's. `torch.compile` reads it."""
    lift: Callable[..., Any]
    """And back."""


def detached(value: Any) -> Any:
    if type(value) is list:
        return [detached(item) for item in value]
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _plain(type: str) -> ParameterType:
    return ParameterType(type + " {name}{default}", lambda value: (value,), lambda value: value)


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


def signed(number: int) -> int:
    """A uint64 as the int64 of the same bits, since a schema has only those."""
    return number - 2**63 - 2**63 if number > 2**63 - 1 else number


def lower_rounding(rounding: Any) -> tuple[Any, ...]:
    if not isinstance(rounding, Stochastic):
        return rounding, None, None, 0
    if isinstance(rounding.seed, torch.Tensor):
        return None, rounding.seed, None, signed(int(rounding.offset))
    return None, None, signed(int(rounding.seed)), signed(int(rounding.offset))


def lift_rounding(rounding: str | None, seed: Any, seed_number: Any, offset: Any) -> Any:
    if seed is None and seed_number is None:
        return rounding
    # A symbol's value makes no difference to a shape, and to look at it would fix it.
    seed_number, offset = (0 if isinstance(number, torch.SymInt) else number for number in (seed_number, offset))
    return Stochastic(seed_number if seed is None else seed, offset % 2**64)


def _lower_quantized(q: Quantized) -> tuple[Any, ...]:
    return list(arrays_of(q).values()), spell_scheme(q.scheme), q.shape


def _lift_quantized(parts: list[Any], scheme_text: str, shape: list[int]) -> Quantized:
    scheme = get_scheme(_read_scheme(scheme_text))
    arrays = {part.name: array for part, array in zip(parts_of(scheme), parts, strict=True)}
    return unchecked_quantized(scheme, checked_shape(shape), arrays)


def lower_weight(q: Quantized) -> tuple[Any, ...]:
    """The arguments of `WEIGHT`."""
    return *detached(list(_lower_quantized(q))), q.swizzled


def lift_weight(parts: list[Any], scheme: str, shape: list[int], swizzled: bool) -> Quantized:
    q = _lift_quantized(parts, scheme, shape)
    return unchecked_quantized(q.scheme, q.shape, arrays_of(q), check_swizzled(q.scheme, swizzled))


def _lower_named_parts(q: Quantized) -> tuple[Any, ...]:
    return q.data, q.scales, spell_scheme(q.scheme), q.shape, q.tensor_scale


def _lift_named_parts(data: Any, scales: Any, scheme: str, shape: list[int], tensor_scale: Any) -> Quantized:
    arrays = {"data": data, "scales": scales, "tensor_scale": tensor_scale}
    return unchecked_quantized(get_scheme(_read_scheme(scheme)), checked_shape(shape), arrays)


_read_scheme = functools.lru_cache(read_scheme)
_SCALE = ParameterType(
    "Tensor? {name}=None, float? {name}_number=None",
    _lower_scale,
    lambda tensor, number: number if tensor is None else tensor,
)
PARAMETER_TYPES: dict[Any, ParameterType] = {
    ArrayLike: _plain("Tensor"),
    ImportanceLike: ParameterType("Tensor? {name}=None", lambda array: (detached(array),), lambda array: array),
    FormatLike: ParameterType("str {name}{default}", _lower_format, functools.lru_cache(read_format)),
    **dict.fromkeys(SCALE_RANGES, _SCALE),
    str: _plain("str?"),
    str | None: _plain("str?"),
    int: _plain("int"),
    bool: _plain("bool"),
    int | None: _plain("SymInt?"),
    Sequence[int]: _plain("SymInt[]"),
    Scheme | str: ParameterType("str {name}", _lower_scheme, _read_scheme),
    Rounding: ParameterType(
        "str? rounding=None, Tensor? seed=None, SymInt? seed_number=None, SymInt offset=0",
        lower_rounding,
        lift_rounding,
    ),
    Quantized: ParameterType("Tensor[] parts, str scheme, SymInt[] shape", _lower_quantized, _lift_quantized),
}
"""By the annotation of a call's parameter."""

NAMED_PARTS = ("data", "scales", "tensor_scale")
QUANTIZED_BY_NAMED_PARTS = ParameterType(
    "Tensor data, Tensor scales, str scheme, SymInt[] shape, Tensor? tensor_scale=None",
    _lower_named_parts,
    _lift_named_parts,
)
"""How the operator `dequantize` takes a Quantized. Saved programs hold its schema, so it can gain no other part."""

WEIGHT = "Tensor[] parts, str scheme, SymInt[] shape, bool swizzled"
"""How the operators of `linear` take a Quantized."""
