"""What formats are called in source code. A name that a user chose passes through here before it becomes code."""

import re
from collections.abc import Iterable

from narrowcast._export.template import template
from narrowcast._spec.formats import (
    ALIASES,
    FORMATS,
    FloatFormat,
    Format,
    FormatLike,
    IntFormat,
    get_format,
    is_narrow,
    is_standard_float,
)

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int
    long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq"""
_IDENTIFIER = re.compile(r"[A-Za-z](_?[A-Za-z0-9])*")


def _short_name(format: Format) -> str:
    if FORMATS.get(format.name) == format and ALIASES[format.name]:
        return ALIASES[format.name][0]
    # CUDA and HIP have vector types called int4, uint2 and so on, which a kernel's code must go on seeing.
    if re.fullmatch("u?int[1-4]", format.name):
        return f"{format.name}b"
    # A default name may hold a negative bias, or a negative count of fraction bits.
    return re.sub(r"(?<=\d)(b|_f)-(?=\d)", r"\1_minus", format.name)


def _reserved() -> set[str]:
    code = re.sub(r'//.*|".*"', "", "".join(map(template, ("prelude.h", "types.h", "vectors.h"))))
    return {*_KEYWORDS.split(), *re.findall(r"\w+", code), "f16", "bf16", "f32"}


def named_formats(formats: FormatLike | Iterable[FormatLike] | None) -> dict[str, Format]:
    """The narrow ones among `formats`, by their names in source code."""
    if formats is None:
        formats = FORMATS.values()
    elif isinstance(formats, str) or not isinstance(formats, Iterable):
        formats = [formats]
    owners = {_short_name(format): format for format in FORMATS.values() if is_narrow(format)}
    reserved = _reserved() - set(owners)
    named = {}
    for format in map(get_format, formats):
        if is_standard_float(format):
            continue
        name = _short_name(format)
        if not _IDENTIFIER.fullmatch(name):
            raise ValueError(
                f"the format name {format.name!r} cannot be used in source code: start with a letter, and use only "
                "ASCII letters and digits, with single underscores between them"
            )
        if name in reserved or re.search("x[24]$", name):
            raise ValueError(f"the format name {format.name!r} has another meaning in the source code: rename it")
        if owners.setdefault(name, format) != format:
            raise ValueError(f"the format name {format.name!r} belongs to another format: rename it")
        named[name] = format
    return named


def description(format: Format) -> str:
    """For a comment. It is made of the format's fields, never its name."""
    if isinstance(format, FloatFormat):
        specials = {"ieee": "infinities and NaNs", "nan": "NaN but no infinity", "fnuz": "one NaN and one zero"}
        fields = f"{format.exponent_bits} exponent and {format.mantissa_bits} mantissa bits, bias {format.bias}"
        return f"{fields}, up to {format.max:g}, with {specials.get(format.specials, 'no NaN or infinity')}"
    if isinstance(format, IntFormat):
        steps = f", in steps of 2^{-format.fraction_bits}" if format.fraction_bits else ""
        return f"{format.bits} bits, from {format.min:g} to {format.max:g}{steps}"
    return "2^(code - 127), or NaN for 255; it rounds up"
