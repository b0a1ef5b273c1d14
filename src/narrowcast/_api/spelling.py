"""Formats and schemes as text, for torch's operators, pytrees and pickles. Saved files hold these spellings.

    a float format     float,4,3,nan,7,NAME        exponent bits, mantissa bits, specials, bias
    an integer format  int,8,signed,6,NAME         bits, sign, fraction bits
    a scheme           1,16,e4m3,2,ELEMENT         rows, columns (0,0 for no block), scale, levels

An E4M3 scale format that a user has named is `e4m3=NAME`, with % and the comma escaped as in a URL.
Any name that the public calls accept stands for itself.
"""

from operator import index
from urllib.parse import unquote

from narrowcast._formats import E4M3, E8M0, ExponentFormat, FloatFormat, Format, IntFormat, is_wide
from narrowcast._schemes import Scheme

# `torch.compile` may hold a record's integers as symbols. `index` makes it look at their values.


def spell_format(format: Format) -> str:
    if isinstance(format, IntFormat):
        sign = "signed" if format.signed else "unsigned"
        return f"int,{index(format.bits)},{sign},{index(format.fraction_bits)},{format.name}"
    if isinstance(format, FloatFormat) and not is_wide(format):
        widths = f"{index(format.exponent_bits)},{index(format.mantissa_bits)}"
        return f"float,{widths},{format.specials},{index(format.bias)},{format.name}"
    return E8M0.name if isinstance(format, ExponentFormat) else format.name


def _spell_scale(scale: Format) -> str:
    # Of the scale formats, a user can make, and so rename, only E4M3.
    if not isinstance(scale, FloatFormat) or is_wide(scale):
        return spell_format(scale)
    if scale.name == E4M3.name:
        return "e4m3"
    return "e4m3=" + scale.name.replace("%", "%25").replace(",", "%2C")


def spell_scheme(scheme: Scheme) -> str:
    rows, columns = scheme.block or (0, 0)
    scale = _spell_scale(scheme.scale)
    return f"{index(rows)},{index(columns)},{scale},{2 if scheme.two_level else 1},{spell_format(scheme.element)}"


def read_format(text: str) -> Format | str:
    if text.startswith("float,"):
        _, exponent_bits, mantissa_bits, specials, bias, name = text.split(",", 5)
        return FloatFormat(int(exponent_bits), int(mantissa_bits), specials=specials, bias=int(bias), name=name)
    if text.startswith("int,"):
        _, bits, sign, fraction_bits, name = text.split(",", 4)
        return IntFormat(int(bits), signed=sign == "signed", fraction_bits=int(fraction_bits), name=name)
    return text


def _read_scale(text: str) -> Format | str:
    name = text.partition("=")[2]
    return FloatFormat(4, 3, specials="nan", name=unquote(name)) if name else text


def read_scheme(text: str) -> Scheme | str:
    if text.count(",") < 4:
        return text
    rows, columns, scale, levels, element = text.split(",", 4)
    block = None if rows == "0" else (int(rows), int(columns))
    return Scheme(read_format(element), block, _read_scale(scale), two_level=levels == "2")
