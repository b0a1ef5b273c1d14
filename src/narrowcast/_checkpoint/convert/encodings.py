"""What `--to` and `--set` name: a format, a scheme, or a kind of scheme that a runtime settles."""

from typing import TypeAlias

from narrowcast._checkpoint.containers.table import container_names, storable_formats
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._checkpoint.tensors.scheme_names import TARGET_SCHEMES, describe, family_of
from narrowcast._checkpoint.tensors.schemes import scheme_with
from narrowcast._spec.formats import ALIASES, Format, FormatLike, built_in_name, get_format
from narrowcast._spec.schemes import Scheme, get_scheme

Target: TypeAlias = Format | Scheme

KINDS = {"fp8": "fp8_channel", "fp4": "nvfp4", "int4": "int4_group"}
"""The kinds of scheme that `--for` settles, and the scheme to recommend without it."""


def parse_target(to: Scheme | FormatLike) -> Target:
    if isinstance(to, str) and to.lower() in KINDS:
        raise ValueError(
            f"{container_names()} has no dtype for {to.lower()}, which names a kind of scheme: "
            f"use one such as {KINDS[to.lower()]}, or add --for RUNTIME to have one chosen"
        )
    scheme = TARGET_SCHEMES.get(to.lower()) if isinstance(to, str) else to
    return get_scheme(scheme) if isinstance(scheme, Scheme) else _storable_format(to)


def with_block(scheme: Scheme, block: tuple[int, int] | None) -> Scheme:
    if block is None:
        return scheme
    checked = Scheme(scheme.element, block, scheme.scale).block
    return scheme_with(scheme, block=checked)


def name_of(target: Target) -> str:
    return describe(target.element, target) if isinstance(target, Scheme) else target.name


def name_and_block(target: Target) -> tuple[str, tuple[int, int] | None]:
    """The `to` and `block` that ask for a target, as far as it has a name."""
    if isinstance(target, Format):
        return _short_name(target), None
    family = family_of(target)
    if name_of(target) in TARGET_SCHEMES or family not in TARGET_SCHEMES:
        return name_of(target), None
    return family, target.block


def target_options(target: Target) -> list[str]:
    name, block = name_and_block(target)
    return ["--to", name, *(["--block", f"{block[0]}x{block[1]}"] if block else [])]


def layouts_for(*schemes: Scheme) -> list[str]:
    """The layouts that can hold all the schemes in one checkpoint, the default first."""
    is_mix = len(set(schemes)) > 1
    able = [layout for layout in WRITABLE.values() if all(map(layout.can_hold, schemes))]
    return [layout.name for layout in able if layout.mixes_schemes or not is_mix]


def _short_name(format: Format) -> str:
    aliases = ALIASES.get(format.name)
    return aliases[0] if aliases else format.name


def _storable_format(to: FormatLike) -> Format:
    storable = storable_formats()
    names = ", ".join(map(_short_name, storable))
    try:
        format = get_format(to)
    except ValueError:
        raise ValueError(
            f"unknown target {to!r}; the schemes are {', '.join(TARGET_SCHEMES)}; the formats are {names}"
        ) from None
    if format not in storable:
        raise ValueError(
            f"{container_names()} has no dtype for {format.name}; use a scheme such as {suitable_scheme(format)}, "
            f"or one of {names}"
        )
    return get_format(built_in_name(format))


def suitable_scheme(format: Format) -> str:
    """The scheme to suggest in place of a plain cast to a narrow format."""
    preferred = ("nvfp4", "fp8_channel", "fp8_channel_fnuz", *TARGET_SCHEMES)
    fallback = "fp8_channel" if format.bits > 4 else "int4_group"
    return next((name for name in preferred if TARGET_SCHEMES[name].element == format), fallback)
