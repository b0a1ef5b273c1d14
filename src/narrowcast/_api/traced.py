"""What a user's function receives in place of its arrays."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from narrowcast._api.arguments import checked_overflow, checked_rounding, one_of, value_type
from narrowcast._arrays.adoption import register
from narrowcast._codecs.exponential import exp
from narrowcast._ir.types import BOOL, unsigned
from narrowcast._ir.values import Value
from narrowcast._kernels.operands import ValueType
from narrowcast._kernels.user import arithmetic
from narrowcast._kernels.user.casts import Typed, convert
from narrowcast._kernels.user.graphs import NOISE
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.formats import FORMATS, INT8, Format, FormatLike, get_format
from narrowcast._spec.rounding import Stochastic

_ONLY_RETURNED = "inside a kernel, the result of quantize can only be returned"


def type_name(type: ValueType) -> str:
    if isinstance(type, Format):
        return type.name
    return "bool" if type == BOOL else f"{'' if type.is_signed else 'u'}int{type.bits}"


def _named_type(dtype: FormatLike) -> ValueType:
    try:
        return get_format(dtype)
    except ValueError as error:
        name = dtype.lower() if isinstance(dtype, str) else dtype_name(dtype)
        if not re.fullmatch("bool|u?int(16|32|64)", name):
            raise ValueError(f"{error}; a kernel also has bool, and integers of 16, 32 and 64 bits") from None
        return value_type(name)


def as_number(value: Any) -> float | None:
    """A Python or NumPy scalar as a bool, an int or a float."""
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "biu" or value.dtype.name in FORMATS else None
    return value if isinstance(value, int | float) else None


class Returnable:
    """A result, such as that of `quantize`, with which a function cannot go on to compute."""

    def refuse(self, *_: Any) -> NoReturn:
        raise TypeError(_ONLY_RETURNED)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_ONLY_RETURNED}: it has no {name}")


def typed(value: Any) -> Typed:
    if isinstance(value, Returnable):
        value.refuse()
    if isinstance(value, Traced):
        return value._typed
    if (number := as_number(value)) is None:
        raise TypeError(
            f"a kernel computes with its arguments and with numbers, not with a {type(value).__name__}; "
            "pass any array to it as an argument"
        )
    return arithmetic.literal(number)


def refuse_literal_seed(rounding: Any) -> None:
    if isinstance(rounding, Stochastic):
        raise TypeError("pass a Stochastic to the kernel as an argument, so that each call can have its own seed")


def _operators(function: Callable[[Typed, Typed], Typed]) -> tuple[Callable[[Traced, Any], Traced], ...]:
    """A method, and its reflection."""
    return (
        lambda self, other: Traced(function(self._typed, typed(other))),
        lambda self, other: Traced(function(typed(other), self._typed)),
    )


class Traced:
    """Any one element of an array, while its kernel's function is being traced."""

    __slots__ = ("_typed",)
    __array_ufunc__ = None

    def __init__(self, value: Typed) -> None:
        self._typed = value

    def __repr__(self) -> str:
        return f"<traced {type_name(arithmetic.settled(self._typed).type)}>"

    def to(self, dtype: FormatLike, *, rounding: Any = None, overflow: str | None = None) -> Traced:
        """Convert as `cast` does. `dtype` may also be bool, or an integer type of 16, 32 or 64 bits."""
        type = _named_type(dtype)
        refuse_literal_seed(rounding)
        mode, seed = checked_rounding(rounding, type if isinstance(type, Format) else INT8)
        if overflow is not None:
            one_of("overflow", overflow, ("saturate", "nonfinite") if isinstance(type, Format) else ("saturate",))
        overflow = checked_overflow(overflow, type) if isinstance(type, Format) else None
        return Traced(convert(self._typed, type, mode, overflow, NOISE if seed else None))

    def view(self, dtype: FormatLike) -> Traced:
        """The same bits as another type of the same size. Every narrow format takes one byte."""
        (codes, source, _), type = arithmetic.settled(self._typed), _named_type(dtype)
        if BOOL in (source, type) or unsigned(type.bits) != codes.type:
            raise TypeError(
                f"{type_name(source)} cannot be viewed as {type_name(type)}: view takes two types of one size, "
                "other than bool. Use .to() to convert values"
            )
        return Traced(Typed(codes & ((1 << type.bits) - 1), type))

    def select(self, chosen: Any, otherwise: Any) -> Traced:
        """`chosen` where this bool is true, and `otherwise` elsewhere."""
        if self._typed.type != BOOL:
            raise TypeError(f"select needs a bool, not {self!r}: write it as in (x > 0).select(a, b)")
        return Traced(arithmetic.choose(self._typed.codes, typed(chosen), typed(otherwise)))

    def minimum(self, other: Any) -> Traced:
        """The lesser value. NaN wins, and -0 is below +0."""
        return Traced(arithmetic.compute(partial(arithmetic.extreme, least=True), self._typed, typed(other)))

    def maximum(self, other: Any) -> Traced:
        """The greater value. NaN wins, and +0 is above -0."""
        return Traced(arithmetic.compute(partial(arithmetic.extreme, least=False), self._typed, typed(other)))

    def sum(self) -> Traced:
        """Over the last axis, as a balanced tree of adjacent pairs. The result has one entry for each row."""
        return Traced(arithmetic.compute(arithmetic.row_sum, self._typed))

    def max(self) -> Traced:
        """Over the last axis, as `maximum`. The result has one entry for each row."""
        return Traced(arithmetic.compute(arithmetic.row_maximum, self._typed))

    def sqrt(self) -> Traced:
        """Rounded once."""
        return Traced(arithmetic.compute(Value.square_root, self._typed, floats=True))

    def exp(self) -> Traced:
        """Within 2 ulp, and the same on every back end."""
        return Traced(arithmetic.compute(exp, self._typed, floats=True))

    __add__, __radd__ = _operators(partial(arithmetic.compute, operator.add))
    __sub__, __rsub__ = _operators(partial(arithmetic.compute, operator.sub))
    __mul__, __rmul__ = _operators(partial(arithmetic.compute, operator.mul))
    __truediv__, __rtruediv__ = _operators(partial(arithmetic.compute, operator.truediv, floats=True))
    __and__, __rand__ = _operators(partial(arithmetic.bitwise, operator.and_))
    __or__, __ror__ = _operators(partial(arithmetic.bitwise, operator.or_))
    __xor__, __rxor__ = _operators(partial(arithmetic.bitwise, operator.xor))
    __lt__, __gt__ = _operators(partial(arithmetic.compare, operator.lt))
    __le__, __ge__ = _operators(partial(arithmetic.compare, arithmetic.at_most))

    def __eq__(self, other: Any) -> Traced:  # type: ignore[override]
        return Traced(arithmetic.equal(self._typed, typed(other)))

    def __ne__(self, other: Any) -> Traced:  # type: ignore[override]
        return ~Traced(arithmetic.equal(self._typed, typed(other)))

    def __invert__(self) -> Traced:
        return Traced(arithmetic.bitwise(operator.invert, self._typed))

    def __neg__(self) -> Traced:
        return Traced(arithmetic.compute(operator.neg, self._typed))

    def __abs__(self) -> Traced:
        return Traced(arithmetic.compute(arithmetic.absolute, self._typed))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Python control flow cannot depend on a traced value, since the function runs once for all elements. "
            "For if, use condition.select(a, b); for and, or, not and a < x < b, use &, | and ~; "
            "for min and max, use a.minimum(b) and a.maximum(b)"
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a traced value stands for every element, so it has no Python value and cannot be indexed, looped over or "
            "given to another library; use its operators, .to(), .view(), .select(), .minimum(), .maximum(), "
            ".sum(), .max(), .sqrt() and .exp()"
        )

    __index__ = __int__ = __float__ = __iter__ = __len__ = __getitem__ = __array__ = _refuse


def _refuse_call(value: Any) -> NoReturn:
    raise TypeError("inside a kernel, quantize is the only call that takes a traced value: use .to() to convert one")


register(Traced, _refuse_call)
