"""What the user asked for: a format, or a scheme with its layout and rule."""

import functools
from dataclasses import dataclass

from narrowcast._api.arguments import one_of
from narrowcast._checkpoint.header import FORMAT_DTYPES
from narrowcast._checkpoint.layouts import WRITABLE
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._formats import (
    ALIASES,
    BFLOAT16,
    E4M3,
    E4M3FNUZ,
    E8M0,
    Format,
    FormatLike,
    built_in_name,
    get_format,
    is_wide,
)
from narrowcast._schemes import SCHEMES, Scheme, rules_for

TARGET_SCHEMES = {
    **SCHEMES,
    "fp8_block_ue8m0": Scheme(E4M3, (128, 128), E8M0),
    **{
        f"{name}_fnuz": Scheme(E4M3FNUZ, scheme.block, scheme.scale)
        for name, scheme in SCHEMES.items()
        if name.startswith("fp8_")
    },
}
_FORMAT_NAMES = [(*ALIASES[format.name], format.name)[0] for format in FORMAT_DTYPES]


@dataclass(frozen=True)
class Scaling:
    scheme: Scheme
    layout: WritableLayout
    rule: str


@functools.lru_cache(256)
def describe(format: Format, scheme: Scheme | None = None) -> str:
    """The nearest name that `--to` takes, and a scheme's differences from it."""
    if not scheme:
        return format.name
    family = {
        name: known
        for name, known in TARGET_SCHEMES.items()
        if (known.element, known.two_level) == (scheme.element, scheme.two_level)
        and (known.scale == scheme.scale or (is_wide(known.scale) and is_wide(scheme.scale)))
    }
    if name := next((name for name, known in family.items() if known.block == scheme.block), None):
        return name
    block = "x".join(map(str, scheme.block)) if scheme.block else "whole"
    return f"{scheme.element.name} {block} blocks, {scheme.scale.name} scales{', two-level' * scheme.two_level}"


def layouts_for(scheme: Scheme) -> list[str]:
    """The layouts that can hold a scheme, the default first."""
    return [name for name, layout in WRITABLE.items() if layout.adapt(scheme, BFLOAT16)]


def parse_target(
    to: Scheme | FormatLike, layout: str | None, rule: str | None, block: tuple[int, int] | None
) -> Format | Scaling:
    scheme = TARGET_SCHEMES.get(to.lower()) if isinstance(to, str) else to
    if not isinstance(scheme, Scheme):
        format = _storable_format(to)
        for option, value in (("layout", layout), ("rule", rule), ("block", block)):
            if value is not None:
                raise ValueError(f"{option} applies only to a scheme, and {format.name} is a format with no scales")
        return format
    if block is not None:
        scheme = Scheme(scheme.element, block, scheme.scale, two_level=scheme.two_level)
    rule = "best" if rule is None else one_of("rule", rule, rules_for(scheme), " for this scheme")
    able = layouts_for(scheme)
    if layout is None:
        layout = able[0]
    elif one_of("layout", layout, tuple(WRITABLE)) not in able:
        raise ValueError(
            f"the {layout} layout holds {WRITABLE[layout].holds}; "
            f"for {describe(scheme.element, scheme)}, use {' or '.join(able)}"
        )
    return Scaling(scheme, WRITABLE[layout], rule)


def _storable_format(to: FormatLike) -> Format:
    try:
        format = get_format(to)
    except ValueError:
        raise ValueError(
            f"unknown target {to!r}; the schemes are {', '.join(TARGET_SCHEMES)}; "
            f"the formats are {', '.join(_FORMAT_NAMES)}"
        ) from None
    if format not in FORMAT_DTYPES:
        raise ValueError(
            f"safetensors has no dtype for {format.name}; use a scheme such as {suitable_scheme(format)}, "
            f"or one of {', '.join(_FORMAT_NAMES)}"
        )
    return get_format(built_in_name(format))


def suitable_scheme(format: Format) -> str:
    """The scheme to suggest in place of a plain cast to a narrow format."""
    preferred = ("nvfp4", "fp8_channel", "fp8_channel_fnuz", *TARGET_SCHEMES)
    fallback = "fp8_channel" if format.bits > 4 else "int4_group"
    return next((name for name in preferred if TARGET_SCHEMES[name].element == format), fallback)
