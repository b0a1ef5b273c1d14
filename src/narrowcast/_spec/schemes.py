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
    TableFormat,
    check_subclass,
    get_format,
    is_narrow,
    is_standard_float,
    is_whole_integer,
)
from narrowcast._spec.numbers import checked_integer
from narrowcast._spec.tables import IQ4, NF4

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
        fields = {"element": element, "block": checked_block(block, element), "scale": scale, "two_level": two_level}
        for key, value in fields.items():
            object.__setattr__(self, key, value)

    def __hash__(self) -> int:
        # Each `dequantize` looks its plan up by this, and would notice the time taken to hash the formats too.
        return hash((self.block, self.element.bits, self.scale.bits))

    def __repr__(self) -> str:
        two_level = ", two_level=True" if self.two_level else ""
        return f"Scheme({self.element.name!r}, {self.block}, {self.scale.name!r}{two_level})"


SUPER_BLOCK = 256
_FITTED_BLOCKS = (16, 32, 64, 128)


@dataclass(frozen=True, init=False, repr=False)
class FittedScheme(Scheme):
    """A scheme whose scales are fitted by least squares, and may be negative. It is private.

    A value is (code - zero point) x scale + offset, where a scheme has a zero point, or an offset, or neither.

    With `super_block`, the scales are *nested*. Each run of so many columns has a float16 super scale, and a block's
    scale is a small integer times that. Its offset is minus a small integer times a float16 super offset.
    """

    __module__ = "narrowcast._schemes"

    zero_point: Format | None = None
    offset: Format | None = None
    super_block: int | None = None

    def __init__(
        self,
        element: FormatLike,
        block: tuple[int, int] | None,
        scale: FormatLike,
        *,
        zero_point: FormatLike = None,
        offset: FormatLike = None,
        super_block: int | None = None,
    ) -> None:
        formats = {"element": element, "scale": scale, "zero_point": zero_point, "offset": offset}
        for key, format in formats.items():
            is_settled = format is None or (key == "element" and isinstance(format, TableFormat))
            object.__setattr__(self, key, format if is_settled else get_format(format))
        fields = {"block": checked_block(block, self.element), "two_level": False, "super_block": super_block}
        for key, value in fields.items():
            object.__setattr__(self, key, value)
        if fault := self._fault():
            raise ValueError(f"{self} is no valid scheme: {fault}")

    def _fault(self) -> str | None:
        if not is_narrow(self.element) or self.element == E8M0 or (self.is_symmetric and self.element.min >= 0):
            return "its element must be narrow, and signed unless it has a zero point or an offset"
        if self.zero_point and (self.offset or self.super_block):
            return "a zero point goes with neither an offset nor nested scales"
        per_block = [format for format in (self.scale, self.offset) if format]
        if self.super_block is None:
            return None if all(format in _SCALE_FORMATS for format in per_block) else "its scales must be floats"
        is_supported = type(self.super_block) is int and self.super_block == SUPER_BLOCK
        if not is_supported or self.block not in ((1, 16), (1, 32)) or not all(map(is_whole_integer, per_block)):
            return f"nested scales are integers, for blocks of 16 or 32 in super blocks of {SUPER_BLOCK}"
        return None

    @property
    def is_symmetric(self) -> bool:
        return not (self.zero_point or self.offset)

    @property
    def can_be_fitted(self) -> bool:
        """Other tools' files hold further kinds, such as a zero point for each row. Those are only decoded."""
        is_integer = is_whole_integer(self.element) and (self.element.min < 0) == self.is_symmetric
        has_fitted_element = is_integer or (isinstance(self.element, TableFormat) and self.is_symmetric)
        has_fitted_scales = self.super_block or all(
            is_standard_float(each) for each in (self.scale, self.offset) if each
        )
        has_fitted_block = self.block in [(1, length) for length in _FITTED_BLOCKS]
        return bool(has_fitted_element and has_fitted_scales and has_fitted_block and not self.two_level)

    def __hash__(self) -> int:
        return Scheme.__hash__(self)

    def __repr__(self) -> str:
        formats = {"zero_point": self.zero_point, "offset": self.offset}
        further = [f", {key}={format.name!r}" for key, format in formats.items() if format]
        further += [f", super_block={self.super_block}"] if self.super_block else []
        return f"Fitted{super().__repr__()[:-1]}{''.join(further)})"


AsymmetricScheme = FittedScheme
"""The name under which older pickles know a scheme with zero points."""


def is_symmetric(scheme: Scheme) -> bool:
    """Whether it has neither zero points nor offsets."""
    return not isinstance(scheme, FittedScheme) or scheme.is_symmetric


def is_nested(scheme: Scheme) -> bool:
    return isinstance(scheme, FittedScheme) and scheme.super_block is not None


def outer_block(scheme: Scheme) -> tuple[int, int] | None:
    """The largest block that has an entry of its own in some part. Cuts along it leave every part whole."""
    return (1, SUPER_BLOCK) if is_nested(scheme) else scheme.block


def _unsigned(bits: int) -> IntFormat:
    return IntFormat(bits, signed=False)


def _nested(element: Format, columns: int, scale: Format) -> FittedScheme:
    """Unsigned elements also get offsets, which are integers like the scales."""
    offset = scale if element.min == 0 else None
    return FittedScheme(element, (1, columns), scale, offset=offset, super_block=SUPER_BLOCK)


def checked_block(block: tuple[int, int] | None, element: Format) -> tuple[int, int] | None:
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
        "uint4_group": FittedScheme("uint4", (1, 128), "float32", zero_point="uint4"),
        "uint4_affine": FittedScheme("uint4", (1, 64), "float32", offset="float32"),
        "nf4": FittedScheme(NF4, (1, 64), "float32"),
        "q4_0": FittedScheme("int4", (1, 32), "float16"),
        "q4_1": FittedScheme("uint4", (1, 32), "float16", offset="float16"),
        "q5_0": FittedScheme(IntFormat(5), (1, 32), "float16"),
        "q5_1": FittedScheme(_unsigned(5), (1, 32), "float16", offset="float16"),
        "q8_0": FittedScheme("int8", (1, 32), "float16"),
        "q2_k": _nested(_unsigned(2), 16, _unsigned(4)),
        "q3_k": _nested(IntFormat(3), 16, IntFormat(6)),
        "q4_k": _nested(_unsigned(4), 32, _unsigned(6)),
        "q5_k": _nested(_unsigned(5), 32, _unsigned(6)),
        "q6_k": _nested(IntFormat(6), 16, IntFormat(8)),
        "iq4_nl": FittedScheme(IQ4, (1, 32), "float16"),
        "iq4_xs": _nested(IQ4, 32, IntFormat(6)),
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
        if type(scheme) not in (Scheme, FittedScheme):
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
            names.append((value if isinstance(value, TableFormat) else get_format(value)).name)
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
    if isinstance(scheme, FittedScheme):
        return "fit", "best"
    if scheme.scale != E8M0:
        return "amax", "best"
    if isinstance(scheme.element, FloatFormat):
        return "floor", "ceil", "even", "rceil", "best"
    return "floor", "ceil", "rceil", "best"
