"""Formats and schemes as plain data. Users' files hold both forms, so neither may change.

A *record* is JSON: the arguments that make the format or the scheme. Checkpoints hold records.

A *spelling* is the same fields as one string, for torch's operators, pytrees and pickles:

    a float format     float,4,3,nan,7,NAME        exponent bits, mantissa bits, specials, bias
    an integer format  int,8,signed,6,NAME         bits, sign, fraction bits
    a scheme           1,16,e4m3,2,ELEMENT         rows, columns (0,0 for no block), scale, levels

A table is its name. The further arguments of a fitted scheme follow the levels: `1;zero_point=float32`.
An E4M3 scale format that a user has named
is `e4m3=NAME`, with % and the comma escaped as in a URL. Any name that the public calls accept stands for itself.
"""

from operator import index
from typing import Any, TypeAlias
from urllib.parse import unquote

from narrowcast._spec.formats import (
    E4M3,
    E8M0,
    ExponentFormat,
    FloatFormat,
    Format,
    FormatLike,
    IntFormat,
    built_in_name,
    get_format,
    is_standard_float,
)
from narrowcast._spec.schemes import FittedScheme, Scheme
from narrowcast._spec.tables import TABLES

Record: TypeAlias = dict[str, Any]
_INTEGERS = {each.name: each for bits in range(2, 9) for each in (IntFormat(bits), IntFormat(bits, signed=False))}

# `torch.compile` reads the functions that spell, and may hold a record's integers as symbols. `index` makes it look at
# their values.


def _format_fields(format: Format) -> Record | None:
    """The arguments that make a format. None for those that a user cannot make."""
    if isinstance(format, IntFormat):
        return {
            "bits": index(format.bits),
            "signed": format.signed,
            "fraction_bits": index(format.fraction_bits),
            "name": format.name,
        }
    if isinstance(format, FloatFormat) and not is_standard_float(format):
        return {
            "exponent_bits": index(format.exponent_bits),
            "mantissa_bits": index(format.mantissa_bits),
            "specials": format.specials,
            "bias": index(format.bias),
            "name": format.name,
        }
    return None


def _further_fields(scheme: Scheme) -> Record:
    """The arguments that only a fitted scheme has. One that needs none of them is marked "fitted"."""
    if not isinstance(scheme, FittedScheme):
        return {}
    formats = {"zero_point": scheme.zero_point, "offset": scheme.offset}
    fields: Record = {key: format.name for key, format in formats.items() if format}
    if scheme.super_block:
        fields["super_block"] = index(scheme.super_block)
    return fields or {"fitted": True}


def _make_scheme(element: Any, block: Any, scale: Any, two_level: Any, further: Record) -> Scheme:
    arguments = {key: _part_format(further[key]) for key in ("zero_point", "offset") if further.get(key)}
    if further.get("super_block"):
        arguments["super_block"] = int(further["super_block"])
    if arguments or "fitted" in further:
        return FittedScheme(element, block, _part_format(scale), **arguments)
    return Scheme(element, block, scale, two_level=two_level)


def _part_format(format: FormatLike) -> FormatLike:
    """Zero points and nested scales are integers of any width, and not all of those are built in."""
    return _INTEGERS.get(format, format) if isinstance(format, str) else format


def format_record(format: Format) -> str | Record:
    """A built-in format's name, or the arguments that make a user's own."""
    fields, built_in = _format_fields(format), built_in_name(format)
    # A user's format that equals a built-in one keeps its own name.
    return fields if fields and built_in != format.name else built_in or format.name


def format_from_record(record: str | Record) -> Format:
    if isinstance(record, str):
        return TABLES.get(record) or get_format(record)
    return FloatFormat(**record) if "specials" in record else IntFormat(**record)


def scheme_record(scheme: Scheme) -> Record:
    return {
        "element": format_record(scheme.element),
        "block": scheme.block,
        "scale": built_in_name(scheme.scale) or scheme.scale.name,
        "two_level": scheme.two_level,
        **_further_fields(scheme),
    }


def scheme_from_record(record: Record) -> Scheme:
    return _make_scheme(
        format_from_record(record["element"]), record["block"], record["scale"], record["two_level"], record
    )


def spell_format(format: Format) -> str:
    fields = _format_fields(format)
    if fields is None:
        return E8M0.name if isinstance(format, ExponentFormat) else format.name
    if "specials" in fields:
        return "float,{exponent_bits},{mantissa_bits},{specials},{bias},{name}".format(**fields)
    sign = "signed" if fields["signed"] else "unsigned"
    return f"int,{fields['bits']},{sign},{fields['fraction_bits']},{format.name}"


def read_format(text: str) -> Format | str:
    if text.startswith("float,"):
        _, exponent_bits, mantissa_bits, specials, bias, name = text.split(",", 5)
        return FloatFormat(int(exponent_bits), int(mantissa_bits), specials=specials, bias=int(bias), name=name)
    if text.startswith("int,"):
        _, bits, sign, fraction_bits, name = text.split(",", 4)
        return IntFormat(int(bits), signed=sign == "signed", fraction_bits=int(fraction_bits), name=name)
    return TABLES.get(text, text)


def _spell_scale(scale: Format) -> str:
    # Of the scale formats, a user can make, and so rename, only E4M3.
    if isinstance(scale, IntFormat):
        return scale.name
    if _format_fields(scale) is None:
        return spell_format(scale)
    if scale.name == E4M3.name:
        return "e4m3"
    return "e4m3=" + scale.name.replace("%", "%25").replace(",", "%2C")


def _read_scale(text: str) -> Format | str:
    name = text.partition("=")[2]
    return FloatFormat(4, 3, specials="nan", name=unquote(name)) if name else text


def spell_scheme(scheme: Scheme) -> str:
    rows, columns = scheme.block or (0, 0)
    levels = "2" if scheme.two_level else "1"
    for argument, value in _further_fields(scheme).items():
        levels += f";{argument}={value}"
    return f"{index(rows)},{index(columns)},{_spell_scale(scheme.scale)},{levels},{spell_format(scheme.element)}"


def read_scheme(text: str) -> Scheme | str:
    if text.count(",") < 4:
        return text
    rows, columns, scale, levels, element = text.split(",", 4)
    levels, *further = levels.split(";")
    block = None if rows == "0" else (int(rows), int(columns))
    fields = dict(field.split("=") for field in further)
    return _make_scheme(read_format(element), block, _read_scale(scale), levels == "2", fields)
