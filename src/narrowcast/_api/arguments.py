"""Checks of the types and options that several calls share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from narrowcast._arrays.adoption import adopt_view, array_adopters
from narrowcast._arrays.library import Array, Library, Shape
from narrowcast._ir.types import BOOL, signed, unsigned
from narrowcast._kernels.operands import Scalar, ValueType
from narrowcast._spec.dtypes import PAIRED_FLOAT4, dtype_name
from narrowcast._spec.formats import (
    E8M0,
    FLOAT64,
    FORMATS,
    Format,
    FormatLike,
    built_in_name,
    default_overflow,
    get_format,
    has_nan,
    is_narrow,
    is_standard_float,
)
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.rounding import OVERFLOWS, ROUNDINGS

ArrayLike: TypeAlias = Annotated[Any, "array"]
"""An array of any library, a list or a number. An operator's schema follows from such annotations."""

_VALUE_TYPES: dict[str, ValueType] = {
    **FORMATS,
    "bool": BOOL,
    **{f"int{bits}": signed(bits) for bits in (16, 32, 64)},
    **{f"uint{bits}": unsigned(bits) for bits in (16, 32, 64)},
}


def value_type(dtype: Any) -> ValueType:
    name = dtype_name(dtype)
    if name == PAIRED_FLOAT4:
        raise TypeError(
            f"{name} holds two values in each element: use decode or transcode to read it, and encode to make it"
        )
    if name not in _VALUE_TYPES:
        raise TypeError(f"x must hold real floats of up to 64 bits, integers or bools, not {name}")
    return _VALUE_TYPES[name]


def any_format(name: str, format: FormatLike) -> Format:
    """The argument `name` as a record."""
    try:
        return get_format(format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def narrow_format(name: str, format: FormatLike) -> Format:
    return _format_that(is_narrow, "a format of 8 bits or fewer", name, format)


def standard_float(name: str, format: FormatLike) -> Format:
    return _format_that(is_standard_float, "float16, bfloat16, float32 or float64", name, format)


def _format_that(suits: Callable[[Format], bool], accepted: str, name: str, format: FormatLike) -> Format:
    record = any_format(name, format)
    if not suits(record):
        raise ValueError(f"{name} must be {accepted}, not {record.name}; cast converts between any two dtypes")
    return record


def own_format(type: ValueType) -> Format:
    """The format of a result that keeps its input's dtype. Bools and long integers count as float64."""
    return type if isinstance(type, Format) else FLOAT64


def result_dtype(library: Library, format: Format) -> Any:
    name = built_in_name(format)
    dtype = library.dtype(name) if name else None
    if dtype is None:
        raise TypeError(
            f"{library.name} has no usable dtype for {format.name}: use encode, which returns its codes as bytes"
        )
    return dtype


def one_of(name: str, value: Any, choices: tuple[str, ...], others: str = "") -> str:
    if not isinstance(value, str) or value not in choices:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be one of {', '.join(map(repr, choices))}{others}, not {value!r}")
    return value


def checked_overflow(overflow: str | None, format: Format) -> str:
    if overflow is None:
        return default_overflow(format)
    if one_of("overflow", overflow, OVERFLOWS) == "nonfinite" and not has_nan(format):
        raise ValueError(
            f"overflow='nonfinite' needs an infinity or a NaN, and {format.name} has neither: use 'saturate' or 'raise'"
        )
    return overflow


def checked_rounding(rounding: Any, format: Format) -> tuple[str, Scalar | None]:
    """The mode's name, and the seed if it has one. A Stochastic has been through `bind_seed`."""
    if isinstance(rounding, Scalar):
        return "stochastic", rounding
    if rounding is None:
        return "up" if format == E8M0 else "nearest", None
    return one_of("rounding", rounding, ROUNDINGS, " or a Stochastic"), None


def checked_length(name: str, length: Any) -> Any:
    """A length that torch is tracing passes as it is, since to look at its value would fix it."""
    return length if type(length).__name__ == "SymInt" else checked_integer(name, length, 0, 2**63)


def check_library(name: str, found: Library, library: Library, model: str) -> None:
    if found is not library:
        kind = TypeError if found.name != library.name else ValueError
        raise kind(f"{name} must be a {library!r}, as {model} is, not a {found!r}")


def adopt_beside(name: str, array: Any, library: Library, model: str) -> tuple[Array, Shape | None]:
    """A further array of a call, which must be of the same library as `model`; and its strides, if it is a view."""
    found, adopted, strides = array_adopters.get(type(array), adopt_view)(array)
    if found is not library:
        check_library(name, found, library, model)
    return adopted, strides
