"""Block-scaling schemes as plain records."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from narrowcast._spec.formats import (
    BFLOAT16,
    E4M3,
    E8M0,
    FLOAT16,
    FLOAT32,
    FloatFormat,
    Format,
    FormatLike,
    IntFormat,
    check_subclass,
    get_format,
    is_narrow,
)
from narrowcast._spec.numbers import checked_integer

_SCALE_FORMATS = (E8M0, E4M3, FLOAT16, BFLOAT16, FLOAT32)


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How an array is cut into blocks, and the formats of its elements and of each block's scale.

    `block` is (rows, columns) over the last two axes, where -1 is the whole axis, or None for one scale in all.
    `two_level` adds a float32 scale for the whole array on top of e4m3 block scales.
    """

    # The name that pickles know it by.
    __module__ = "narrowcast._schemes"

    element: Format
    block: tuple[int, int] | None
    scale: Format
    two_level: bool

    def __init__(
        self, element: FormatLike, block: tuple[int, int] | None, scale: FormatLike, *, two_level: bool = False
    ) -> None:
        element, scale = get_format(element), get_format(scale)
        if not is_narrow(element) or element.min >= 0:
            raise ValueError(f"element must be a narrow, signed format, not {element.name}")
        if scale not in _SCALE_FORMATS:
            raise ValueError(f"scale must be e8m0, e4m3, float16, bfloat16 or float32, not {scale.name}")
        if not isinstance(two_level, bool):
            raise TypeError(f"two_level must be True or False, not {two_level!r}")
        if two_level and scale != E4M3:
            raise ValueError(f"two_level needs e4m3 scales, not {scale.name}")
        fields = {"element": element, "block": _checked_block(block, element), "scale": scale, "two_level": two_level}
        for key, value in fields.items():
            object.__setattr__(self, key, value)

    def __hash__(self) -> int:
        # Each `dequantize` looks its plan up by this, and would notice the time taken to hash the formats too.
        return hash((self.block, self.element.bits, self.scale.bits))

    def __repr__(self) -> str:
        two_level = ", two_level=True" if self.two_level else ""
        return f"Scheme({self.element.name!r}, {self.block}, {self.scale.name!r}{two_level})"


@dataclass(frozen=True, init=False, repr=False)
class AsymmetricScheme(Scheme):
    """Each block also has a zero point, and a value is (code - zero point) x scale.

    It is private, and can only be decoded. Checkpoints that have zero points are read with it.
    """

    zero_point: Format

    def __init__(
        self, element: FormatLike, block: tuple[int, int] | None, scale: FormatLike, *, zero_point: FormatLike
    ) -> None:
        super().__init__(element, block, scale)
        object.__setattr__(self, "zero_point", get_format(zero_point))

    def __repr__(self) -> str:
        return f"Asymmetric{super().__repr__()[:-1]}, zero_point={self.zero_point.name!r})"


def _checked_block(block: tuple[int, int] | None, element: Format) -> tuple[int, int] | None:
    if block is None:
        return None
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise TypeError(f"block must be (rows, columns) or None, not {block!r}")
    rows, columns = (checked_integer("each side of block", side, -1, 2**62) for side in block)
    if 0 in (rows, columns):
        raise ValueError(f"each side of block must be positive, or -1 for the whole axis, not {block!r}")
    if columns > 0 and columns * element.bits % 8:
        raise ValueError(f"block columns must fill whole bytes, and {columns} values of {element.name} do not")
    return rows, columns


SCHEMES: Mapping[str, Scheme] = MappingProxyType(
    {
        "mxfp8": Scheme("e4m3", (1, 32), "e8m0"),
        "mxfp8_e5m2": Scheme("e5m2", (1, 32), "e8m0"),
        "mxfp6_e3m2": Scheme("e3m2", (1, 32), "e8m0"),
        "mxfp6_e2m3": Scheme("e2m3", (1, 32), "e8m0"),
        "mxfp4": Scheme("e2m1", (1, 32), "e8m0"),
        "mxint8": Scheme(IntFormat(8, fraction_bits=6), (1, 32), "e8m0"),
        "nvfp4": Scheme("e2m1", (1, 16), "e4m3", two_level=True),
        "fp8_tensor": Scheme("e4m3", None, "float32"),
        "fp8_channel": Scheme("e4m3", (1, -1), "float32"),
        "fp8_group": Scheme("e4m3", (1, 128), "float32"),
        "fp8_block": Scheme("e4m3", (128, 128), "float32"),
        "int8_channel": Scheme("int8", (1, -1), "float32"),
        "int4_group": Scheme("int4", (1, 128), "float32"),
    }
)


def _plain_scheme(record: Scheme) -> Scheme:
    try:
        return Scheme(record.element, record.block, record.scale, two_level=record.two_level)
    except AttributeError as error:
        raise TypeError(f"{error}: a subclass must call its base class's __init__") from None


def get_scheme(scheme: Scheme | str) -> Scheme:
    """The record for a record, or for a name in any letter case."""
    if isinstance(scheme, Scheme):
        if type(scheme) is not Scheme:
            check_subclass(scheme, _plain_scheme(scheme))
        return scheme
    if not isinstance(scheme, str):
        raise TypeError(f"scheme must be a Scheme or a name, not {scheme!r}")
    if scheme.lower() not in SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}; the schemes are {', '.join(SCHEMES)}")
    return SCHEMES[scheme.lower()]


def format_names(values: Iterable[Any]) -> tuple[str, ...]:
    """The names of the formats among `values`, and inside their schemes and plain tuples.

    Equality ignores names, so a cache whose results show a name must add these to its key.
    """
    names: list[str] = []
    for value in values:
        if isinstance(value, Format):
            names.append(get_format(value).name)
        elif isinstance(value, Scheme):
            scheme = get_scheme(value)
            names += scheme.element.name, scheme.scale.name
        elif type(value) is tuple:
            names += format_names(value)
    return tuple(names)


LARGEST_SEARCHED_BLOCK = 128
"""The most values in a block for which `rule="best"` searches. Larger blocks get the default rule."""


def can_search(scheme: Scheme, shape: tuple[int, ...]) -> bool:
    """Whether an array's blocks are small enough for `rule="best"`."""
    if scheme.block is None:
        return math.prod(shape) <= LARGEST_SEARCHED_BLOCK
    lengths = (1, 1, *shape)[-2:]
    sides = [length if side < 0 else side for side, length in zip(scheme.block, lengths, strict=True)]
    return math.prod(sides) <= LARGEST_SEARCHED_BLOCK


def rules_for(scheme: Scheme) -> tuple[str, ...]:
    """The scale rules that a scheme accepts, the default first."""
    if scheme.scale != E8M0:
        return "amax", "best"
    if isinstance(scheme.element, FloatFormat):
        return "floor", "ceil", "even", "rceil", "best"
    return "floor", "ceil", "rceil", "best"
