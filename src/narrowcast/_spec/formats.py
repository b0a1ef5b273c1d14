"""Number formats as plain records. Every limit derives from the fields, so a new built-in is one line here.

Each class sets `__module__` to the name that pickles know it by. `torch.load` matches classes by that name.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.numbers import checked_integer

SPECIALS = ("ieee", "nan", "fnuz", "finite")


@dataclass(frozen=True, repr=False)
class Format:
    """What every format has: `name`, `bits`, and `max` and `min`, the largest and the lowest finite value."""

    __module__ = "narrowcast._formats"

    name: str = field(compare=False)
    bits: int
    max: float
    min: float

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def _fill(record: Format, name: str | None, default_name: str, **fields: Any) -> None:
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be a non-empty string or None, not {name!r}")
    for key, value in {"name": name or default_name, **fields}.items():
        object.__setattr__(record, key, value)


@dataclass(frozen=True, init=False, repr=False)
class FloatFormat(Format):
    """A signed float of 3 to 8 bits, with subnormals.

    `specials` is "ieee" (the top exponent holds infinities and NaNs), "nan" (the all-ones magnitude is NaN), "fnuz"
    (no -0: the sign bit alone is NaN) or "finite" (every code is a number).
    """

    __module__ = "narrowcast._formats"

    exponent_bits: int
    mantissa_bits: int
    specials: str
    bias: int

    def __init__(
        self, exponent_bits: int, mantissa_bits: int, *, specials: str, bias: int | None = None, name: str | None = None
    ) -> None:
        exponent_bits = checked_integer("exponent_bits", exponent_bits, 1, 6)
        mantissa_bits = checked_integer("mantissa_bits", mantissa_bits, 1, 6)
        if exponent_bits + mantissa_bits > 7:
            raise ValueError(
                "exponent_bits and mantissa_bits must add up to 7 or less: with its sign, a format has 8 bits at most"
            )
        if specials not in SPECIALS:
            raise ValueError(f"specials must be one of {SPECIALS}, not {specials!r}")
        if bias is not None:
            top_field = 2**exponent_bits - (2 if specials == "ieee" else 1)
            label = "bias, for every nonzero value to be a normal float32,"
            bias = checked_integer(label, bias, top_field - 127, 127 - mantissa_bits)
        self._define(exponent_bits, mantissa_bits, specials, bias, name)

    def _define(
        self, exponent_bits: int, mantissa_bits: int, specials: str, bias: int | None, name: str | None
    ) -> None:
        usual_bias = 2 ** (exponent_bits - 1) - (0 if specials == "fnuz" else 1)
        bias = usual_bias if bias is None else bias
        bits = 1 + exponent_bits + mantissa_bits
        bias_suffix = "" if bias == usual_bias else f"b{bias}"
        default_name = f"float{bits}_e{exponent_bits}m{mantissa_bits}{bias_suffix}_{specials}"
        fields = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits, "specials": specials, "bias": bias}
        _fill(self, name, default_name, bits=bits, **fields)
        exponent, mantissa = divmod(largest_code(self), 2**mantissa_bits)
        leading_one = 2**mantissa_bits if exponent else 0
        largest = math.ldexp(leading_one + mantissa, max(exponent, 1) - bias - mantissa_bits)
        _fill(self, name, default_name, max=largest, min=-largest)


@dataclass(frozen=True, init=False, repr=False)
class IntFormat(Format):
    """A two's complement or unsigned integer of 2 to 8 bits, counted in steps of 2^-`fraction_bits`."""

    __module__ = "narrowcast._formats"

    signed: bool
    fraction_bits: int

    def __init__(self, bits: int, *, signed: bool = True, fraction_bits: int = 0, name: str | None = None) -> None:
        bits = checked_integer("bits", bits, 2, 8)
        if not isinstance(signed, bool | np.bool_):
            raise TypeError(f"signed must be True or False, not {signed!r}")
        label = "fraction_bits, for every nonzero value to be a normal float32,"
        fraction_bits = checked_integer(label, fraction_bits, bits - 128, 126)
        lowest = -(2 ** (bits - 1)) if signed else 0
        _fill(
            self,
            name,
            f"{'' if signed else 'u'}int{bits}{f'_f{fraction_bits}' if fraction_bits else ''}",
            bits=bits,
            max=math.ldexp(lowest + 2**bits - 1, -fraction_bits),
            min=math.ldexp(lowest, -fraction_bits),
            signed=bool(signed),
            fraction_bits=fraction_bits,
        )


@dataclass(frozen=True, repr=False)
class ExponentFormat(Format):
    """E8M0: code c is 2^(c - 127), and 255 is NaN."""

    __module__ = "narrowcast._formats"


@dataclass(frozen=True, repr=False)
class TableFormat(Format):
    """Codes that index a table. It is only ever the element of a scheme, and `tables.py` has them all."""

    __module__ = "narrowcast._formats"

    values: tuple[float, ...]
    """The float32 value of each code."""


FormatLike: TypeAlias = Annotated[Any, "format"]
"""A record, a name or alias, or a NumPy, ml_dtypes or torch dtype."""


def largest_code(format: FloatFormat) -> int:
    """The code of `max`. Larger magnitudes are infinity or NaN."""
    reserved = {"ieee": 1 << format.mantissa_bits, "nan": 1}.get(format.specials, 0)
    return (1 << (format.bits - 1)) - 1 - reserved


def is_narrow(format: Format) -> bool:
    """Whether a code fits in a byte. Such codes can be packed, or looked up in a table."""
    return format.bits <= 8


def is_standard_float(format: Format) -> bool:
    """Whether it is float16, bfloat16, float32 or float64: a format that models and processors compute in."""
    return has_infinity(format) and format.bits >= 16


def is_whole_integer(format: Format) -> bool:
    return isinstance(format, IntFormat) and not format.fraction_bits


def storage_dtype(format: Format) -> str:
    """The dtype that holds a format in any array library: its own, or else bytes."""
    return format.name if is_standard_float(format) else "uint8"


def default_overflow(format: Format) -> str:
    """The standard floats overflow to infinity, as they do everywhere else."""
    return "nonfinite" if is_standard_float(format) else "saturate"


def has_nan(format: Format) -> bool:
    return isinstance(format, ExponentFormat) or (isinstance(format, FloatFormat) and format.specials != "finite")


def has_infinity(format: Format) -> bool:
    return isinstance(format, FloatFormat) and format.specials == "ieee"


def least_positive(format: Format) -> float:
    if isinstance(format, FloatFormat):
        return math.ldexp(1, 1 - format.bias - format.mantissa_bits)
    return math.ldexp(1, -format.fraction_bits) if isinstance(format, IntFormat) else format.min


def top_exponent(format: Format) -> int:
    """floor(log2(max))."""
    return math.frexp(format.max)[1] - 1


def _standard_float(exponent_bits: int, mantissa_bits: int, name: str) -> FloatFormat:
    record = object.__new__(FloatFormat)
    record._define(exponent_bits, mantissa_bits, "ieee", None, name)
    return record


_Record = TypeVar("_Record", bound=Format)
_BUILT_IN: dict[str, Format] = {}
ALIASES: dict[str, tuple[str, ...]] = {}


def _built_in(record: _Record, *aliases: str) -> _Record:
    _BUILT_IN[record.name] = record
    ALIASES[record.name] = aliases
    return record


E4M3 = _built_in(FloatFormat(4, 3, specials="nan", name="float8_e4m3fn"), "e4m3", "e4m3fn")
E5M2 = _built_in(FloatFormat(5, 2, specials="ieee", name="float8_e5m2"), "e5m2")
E4M3FNUZ = _built_in(FloatFormat(4, 3, specials="fnuz", name="float8_e4m3fnuz"), "e4m3fnuz")
E5M2FNUZ = _built_in(FloatFormat(5, 2, specials="fnuz", name="float8_e5m2fnuz"), "e5m2fnuz")
_built_in(FloatFormat(4, 3, specials="fnuz", bias=11, name="float8_e4m3b11fnuz"))
_built_in(FloatFormat(4, 3, specials="ieee", name="float8_e4m3"))
_built_in(FloatFormat(3, 4, specials="ieee", name="float8_e3m4"), "e3m4")
E3M2 = _built_in(FloatFormat(3, 2, specials="finite", name="float6_e3m2fn"), "e3m2")
E2M3 = _built_in(FloatFormat(2, 3, specials="finite", name="float6_e2m3fn"), "e2m3")
E2M1 = _built_in(FloatFormat(2, 1, specials="finite", name="float4_e2m1fn"), "e2m1")
E8M0 = _built_in(ExponentFormat("float8_e8m0fnu", 8, 2.0**127, 2.0**-127), "e8m0", "ue8m0")
INT8 = _built_in(IntFormat(8))
UINT8 = _built_in(IntFormat(8, signed=False))
_built_in(IntFormat(4))
_built_in(IntFormat(4, signed=False))
_built_in(IntFormat(2))
_built_in(IntFormat(2, signed=False))
FLOAT16 = _built_in(_standard_float(5, 10, "float16"), "f16", "fp16")
BFLOAT16 = _built_in(_standard_float(8, 7, "bfloat16"), "bf16")
FLOAT32 = _built_in(_standard_float(8, 23, "float32"), "f32", "fp32")
FLOAT64 = _built_in(_standard_float(11, 52, "float64"), "f64")

FORMATS: Mapping[str, Format] = MappingProxyType(_BUILT_IN)
_BY_ANY_NAME = {name: record for record in _BUILT_IN.values() for name in (record.name, *ALIASES[record.name])}
_BUILT_IN_NAMES = {record: name for name, record in _BUILT_IN.items()}


def check_subclass(record: Any, plain: Any) -> None:
    """Raise unless a subclass's record means the same as `plain`, which the base class made from its fields.

    Kernels are built from the fields and cached by equality, so a subclass may change neither.
    """
    kind, base = type(record).__name__, type(plain).__name__
    for key in plain.__dataclass_fields__:
        found, expected = getattr(record, key, None), getattr(plain, key)
        if found != expected:
            raise TypeError(f"{kind} has {key}={found!r}, where a {base} has {expected!r}: a subclass cannot change it")
    for ancestor in type(record).__mro__[:-1]:
        if "__eq__" in ancestor.__dict__ and "__dataclass_fields__" not in ancestor.__dict__:
            raise TypeError(f"{kind} defines __eq__, which a subclass of {base} cannot: kernels are cached by equality")


def _plain_format(record: Format) -> Format:
    try:
        if isinstance(record, FloatFormat):
            widths = record.exponent_bits, record.mantissa_bits
            return FloatFormat(*widths, specials=record.specials, bias=record.bias, name=record.name)
        if isinstance(record, IntFormat):
            return IntFormat(record.bits, signed=record.signed, fraction_bits=record.fraction_bits, name=record.name)
    except AttributeError as error:
        raise TypeError(f"{error}: a subclass must call its base class's __init__") from None
    if isinstance(record, TableFormat):
        raise TypeError(f"{record.name} has a meaning only inside its scheme: use quantize and dequantize")
    raise TypeError(
        f"{type(record).__name__} has no codec, since Format is only the records' base class: "
        "make a FloatFormat or an IntFormat"
    )


def get_format(format: FormatLike) -> Format:
    """The record for a record, a name or alias in any letter case, or a NumPy, ml_dtypes or torch dtype."""
    if isinstance(format, Format):
        is_ours = type(format) in (FloatFormat, IntFormat) or (type(format) is ExponentFormat and format == E8M0)
        if not is_ours:
            check_subclass(format, _plain_format(format))
        return format
    if isinstance(format, str):
        name = format.lower()
    elif isinstance(format, np.dtype | type) or str(type(format)) == "<class 'torch.dtype'>":
        name = dtype_name(format).removesuffix("_x2")
    else:
        raise TypeError(f"a format is a record, a name or a dtype, not {format!r}")
    if name not in _BY_ANY_NAME:
        raise ValueError(f"unknown format {format!r}; the formats are {', '.join(_BY_ANY_NAME)}")
    return _BY_ANY_NAME[name]


def built_in_name(format: Format) -> str | None:
    """The name of the built-in format that equals this one, whatever the user called it."""
    return _BUILT_IN_NAMES.get(format)
