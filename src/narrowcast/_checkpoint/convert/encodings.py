"""What `--to` and `--set` name: a format, a scheme, or a kind of scheme that a runtime settles."""

from typing import TypeAlias

from narrowcast._checkpoint.containers.table import container_names, storable_formats
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._checkpoint.tensors.scheme_names import CHECKPOINT_SCHEMES, describe, family_of
from narrowcast._checkpoint.tensors.shared_schemes import scheme_with
from narrowcast._spec.formats import ALIASES, Format, FormatLike, built_in_name, get_format
from narrowcast._spec.schemes import FittedScheme, Scheme, checked_block, get_scheme

Encoding: TypeAlias = Format | Scheme
"""How a tensor's values are stored. The command line, its messages and the report call this the target."""

SCHEME_KINDS = {"fp8": "fp8_channel", "fp4": "nvfp4", "int4": "int4_group"}
"""The kinds of scheme that `--for` settles, and the scheme to recommend without it."""


def parse_encoding(to: Scheme | FormatLike) -> Encoding:
    if isinstance(to, str) and to.lower() in SCHEME_KINDS:
        raise ValueError(
            f"{container_names()} has no dtype for {to.lower()}, which names a kind of scheme: "
            f"use one such as {SCHEME_KINDS[to.lower()]}, or add --for RUNTIME to have one chosen"
        )
    scheme = CHECKPOINT_SCHEMES.get(to.lower()) if isinstance(to, str) else to
    return get_scheme(scheme) if isinstance(scheme, Scheme) else _storable_format(to)


def with_block(scheme: Scheme, block: tuple[int, int] | None) -> Scheme:
    if block is None:
        return scheme
    changed = scheme_with(scheme, block=checked_block(block, scheme.element))
    if isinstance(changed, FittedScheme) and not changed.can_be_fitted:
        raise ValueError(f"the blocks of {encoding_name(scheme)} must be 1x16, 1x32, 1x64 or 1x128, not {block}")
    return changed


def encoding_name(encoding: Encoding) -> str:
    return describe(encoding.element, encoding) if isinstance(encoding, Scheme) else encoding.name


def name_and_block(encoding: Encoding) -> tuple[str, tuple[int, int] | None]:
    """The `to` and `block` that ask for an encoding, as far as it has a name."""
    if isinstance(encoding, Format):
        return _short_name(encoding), None
    family = family_of(encoding)
    if encoding_name(encoding) in CHECKPOINT_SCHEMES or family not in CHECKPOINT_SCHEMES:
        return encoding_name(encoding), None
    return family, encoding.block


def encoding_options(encoding: Encoding) -> list[str]:
    name, block = name_and_block(encoding)
    return ["--to", name, *(["--block", f"{block[0]}x{block[1]}"] if block else [])]


def layouts_for(*schemes: Scheme) -> list[str]:
    """The layouts that can hold all the schemes in one checkpoint, the default first."""
    is_mix = len(set(schemes)) > 1
    able = [layout for layout in WRITABLE.values() if all(map(layout.can_hold, schemes))]
    able.sort(key=lambda layout: not all(map(layout.may_be_default, schemes)))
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
            f"unknown target {to!r}; the schemes are {', '.join(CHECKPOINT_SCHEMES)}; the formats are {names}"
        ) from None
    if format not in storable:
        raise ValueError(
            f"{container_names()} has no dtype for {format.name}; use a scheme such as {suitable_scheme(format)}, "
            f"or one of {names}"
        )
    return get_format(built_in_name(format))


def suitable_scheme(format: Format) -> str:
    """The scheme to suggest in place of a plain cast to a narrow format."""
    preferred = ("nvfp4", "fp8_channel", "fp8_channel_fnuz", *CHECKPOINT_SCHEMES)
    fallback = "fp8_channel" if format.bits > 4 else "int4_group"
    return next((name for name in preferred if CHECKPOINT_SCHEMES[name].element == format), fallback)
