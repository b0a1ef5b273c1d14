"""Making schemes for a checkpoint's tensors. Equal ones share one object, since there may be 100,000 tensors."""

import functools
from typing import Any, TypeAlias

from narrowcast._spec.formats import FLOAT32, Format, FormatLike, IntFormat
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import FittedScheme, Scheme, format_names
from narrowcast._spec.serialization import scheme_from_record, scheme_record

BlockShape: TypeAlias = tuple[int, int] | None
"""A scheme's `block`."""

# Formats that differ only in their names are equal, so each cache below has the names in its key.


def shared_scheme(element: Format, block: BlockShape, scale: FormatLike) -> Scheme:
    return _new_scheme(element, block, scale, format_names((element, scale)))


@functools.lru_cache(256)
def _new_scheme(element: Format, block: BlockShape, scale: FormatLike, names: tuple[str, ...]) -> Scheme:
    return Scheme(element, block, scale)


@functools.lru_cache(256)
def integer_scheme(bits: int, block: BlockShape, scale: Format, *, has_zero_points: bool) -> Scheme:
    """Signed integers, or unsigned ones with zero points of their own width."""
    if not has_zero_points:
        return Scheme(IntFormat(bits), block, scale)
    element = IntFormat(bits, signed=False)
    return FittedScheme(element, block, scale, zero_point=element)


@functools.lru_cache(256)
def affine_scheme(bits: int, group_size: int, scale: Format) -> Scheme:
    return FittedScheme(IntFormat(bits, signed=False), (1, group_size), scale, offset=scale)


def scheme_with(scheme: Scheme, **changes: Any) -> Scheme:
    """The scheme with new values for some arguments of its constructor. Offsets take a new scale format too."""
    names = format_names((scheme.element, scheme.scale, *changes.values()))
    return _changed_scheme(scheme, tuple(changes.items()), names)


@functools.lru_cache(256)
def _changed_scheme(scheme: Scheme, changes: tuple[tuple[str, Any], ...], names: tuple[str, ...]) -> Scheme:
    # A record would drop the name that a user gave the scale format.
    record = {**scheme_record(scheme), "scale": scheme.scale, **dict(changes)}
    if "offset" in record and "scale" in dict(changes):
        record["offset"] = record["scale"]
    return scheme_from_record(record)


@functools.lru_cache(256)
def with_zero_points(scheme: Scheme) -> Scheme:
    """The scheme of another tool's tensor that has zero points. They are read as float32, however they are stored."""
    result = FittedScheme(scheme.element, scheme.block, scheme.scale, zero_point=FLOAT32)
    # The constructor takes no tensor scale, but compressed-tensors may store zero points for NVFP4 too.
    object.__setattr__(result, "two_level", scheme.two_level)
    return result


def part_names(scheme: Scheme) -> list[str]:
    return [part.name for part in parts_of(scheme)]
