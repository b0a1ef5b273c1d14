"""The oracle's own table of formats, and the exact value of every code."""

import math
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Format:
    name: str
    kind: str  # "ieee", "nan", "fnuz" or "finite" for a float; else "e8m0", "int", "uint" or "table"
    bits: int
    mantissa_bits: int = 0
    bias: int = 0
    fraction_bits: int = 0
    entries: tuple = ()

    def __str__(self):
        return self.name

    @property
    def is_integer(self):
        return self.kind in ("int", "uint")

    @property
    def is_wide(self):
        return self.bits > 8

    @property
    def has_nan(self):
        return self.kind in ("ieee", "nan", "fnuz", "e8m0")

    @property
    def exponent_bits(self):
        return self.bits - 1 - self.mantissa_bits

    @property
    def dtype(self):
        """The NumPy dtype of a built-in format."""
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @cached_property
    def table(self):
        """The float64 value of each code, for a format of 16 bits or less."""
        return np.array([self._value(code) for code in range(2**self.bits)])

    @cached_property
    def max(self):
        if self.is_wide:
            return math.ldexp(2 - 2.0**-self.mantissa_bits, self.bias)
        return float(self.table[np.isfinite(self.table)].max())

    @cached_property
    def min(self):
        return -self.max if self.is_wide else float(self.table[np.isfinite(self.table)].min())

    def _value(self, code):
        if self.kind == "table":
            return self.entries[code]
        negative, magnitude = divmod(code, 2 ** (self.bits - 1))
        if self.is_integer:
            return math.ldexp(code - 2**self.bits * (negative and self.kind == "int"), -self.fraction_bits)
        if self.kind == "e8m0":
            return math.nan if code == 255 else math.ldexp(1, code - 127)
        sign = -1.0 if negative else 1.0
        exponent, mantissa = divmod(magnitude, 2**self.mantissa_bits)
        if self.kind == "ieee" and exponent == 2**self.exponent_bits - 1:
            return math.nan if mantissa else sign * math.inf
        if self.kind == "nan" and magnitude == 2 ** (self.bits - 1) - 1:
            return math.nan
        if self.kind == "fnuz" and negative and not magnitude:
            return math.nan
        fraction = mantissa / 2**self.mantissa_bits
        return sign * (
            math.ldexp(1 + fraction, exponent - self.bias) if exponent else math.ldexp(fraction, 1 - self.bias)
        )


def float_format(exponent_bits, mantissa_bits, specials, bias=None, name=None):
    if bias is None:
        bias = 2 ** (exponent_bits - 1) - 1 + (specials == "fnuz")
    name = name or f"e{exponent_bits}m{mantissa_bits}b{bias}{specials}"
    return Format(name, specials, 1 + exponent_bits + mantissa_bits, mantissa_bits, bias)


def int_format(bits, signed=True, fraction_bits=0):
    kind = "int" if signed else "uint"
    return Format(
        f"{kind}{bits}{f'f{fraction_bits}' if fraction_bits else ''}", kind, bits, fraction_bits=fraction_bits
    )


_NF4_BITS = "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000"
_NF4_BITS += " 3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000"
NF4 = Format("nf4_table", "table", 4, entries=tuple(np.frombuffer(bytes.fromhex(_NF4_BITS), ">f4").tolist()))
_IQ4_ENTRIES = (-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4 = Format("iq4_table", "table", 4, entries=_IQ4_ENTRIES)
FORMATS = {
    format.name: format
    for format in (
        float_format(4, 3, "nan", 7, "float8_e4m3fn"),
        float_format(5, 2, "ieee", 15, "float8_e5m2"),
        float_format(4, 3, "fnuz", 8, "float8_e4m3fnuz"),
        float_format(5, 2, "fnuz", 16, "float8_e5m2fnuz"),
        float_format(4, 3, "fnuz", 11, "float8_e4m3b11fnuz"),
        float_format(4, 3, "ieee", 7, "float8_e4m3"),
        float_format(3, 4, "ieee", 3, "float8_e3m4"),
        float_format(3, 2, "finite", 3, "float6_e3m2fn"),
        float_format(2, 3, "finite", 1, "float6_e2m3fn"),
        float_format(2, 1, "finite", 1, "float4_e2m1fn"),
        Format("float8_e8m0fnu", "e8m0", 8, bias=127),
        *(int_format(bits, signed) for bits in (8, 4, 2) for signed in (True, False)),
        float_format(5, 10, "ieee", 15, "float16"),
        float_format(8, 7, "ieee", 127, "bfloat16"),
        float_format(8, 23, "ieee", 127, "float32"),
        float_format(11, 52, "ieee", 1023, "float64"),
    )
}
NARROW = tuple(name for name, format in FORMATS.items() if not format.is_wide)
WIDE = tuple(name for name, format in FORMATS.items() if format.is_wide)
ALIASES = {
    "e4m3": "float8_e4m3fn",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "e3m4": "float8_e3m4",
    "e3m2": "float6_e3m2fn",
    "e2m3": "float6_e2m3fn",
    "e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
    "ue8m0": "float8_e8m0fnu",
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
}


def get_format(format):
    return format if isinstance(format, Format) else FORMATS[ALIASES.get(format, format)]


@np.errstate(all="ignore")
def values(x):
    """An array of any type as float64. ml_dtypes lends its type names only: its conversions are never called."""
    x = np.asarray(x)
    format = FORMATS.get(x.dtype.name)
    if format and not format.is_wide:
        return np.asarray(format.table[x.view(np.uint8) & (2**format.bits - 1)])
    if x.dtype.name == "bfloat16":
        x = np.asarray(x.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return x.astype(np.float64)


def store(exact, format):
    """Values that `format` holds exactly, as uint8 codes if it is narrow and as a typed array if it is wide."""
    exact = np.asarray(exact)
    if format.name == "bfloat16":
        return np.asarray(exact.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(format.dtype)
    if format.is_wide:
        return exact.astype(format.dtype)
    # Bit patterns are compared, which tells the two zeros apart.
    patterns = format.table.view(np.int64)
    order = np.argsort(patterns)
    nan = np.isnan(exact)
    wanted = np.where(nan, format.max, exact).view(np.int64)
    codes = order[np.searchsorted(patterns[order], wanted)]
    assert (patterns[codes] == wanted).all() and (format.has_nan or not nan.any())
    nan_code = {"e8m0": 255, "fnuz": 2 ** (format.bits - 1)}.get(format.kind, 2 ** (format.bits - 1) - 1)
    return np.where(nan, nan_code, codes).astype(np.uint8)
