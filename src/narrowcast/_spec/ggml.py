"""How ggml lays out a scheme in memory. A *record* is one of its structs: 32 to 256 codes, with their scales."""

from typing import NamedTuple

from narrowcast._spec.schemes import SCHEMES, Scheme


class Field(NamedTuple):
    """Where a record keeps some bits of a part's entries. A float16 counts as two entries of one byte.

    The first `width` entries lie in as many bytes. The next lie above them in the same bytes, until those are full.
    """

    part: str
    entries: range
    first_byte: int
    bits: int = 8
    width: int = 1
    low_bit: int = 0
    """The lowest of the entries' bits that it holds."""
    first_shift: int = 0

    def place(self, entry: int) -> tuple[int, int]:
        """The byte that holds an entry's bits, and the lowest bit of it that they take."""
        layer, across = divmod(entry - self.entries.start, self.width)
        filled, layer = divmod(layer, 8 // self.bits)
        return self.first_byte + filled * self.width + across, self.first_shift + layer * self.bits


class GgmlType(NamedTuple):
    number: int
    """Its value in `enum ggml_type`."""
    scheme: Scheme
    length: int
    """The values in a record."""
    size: int
    """The bytes of a record."""
    fields: tuple[Field, ...]
    biased: tuple[str, ...]
    """The parts whose integers are stored with half their range added, in place of two's complement."""

    def entry_count(self, part: str) -> int:
        return max(field.entries.stop for field in self.fields if field.part == part)


GGML_TYPES: dict[str, GgmlType] = {}
"""By the name of the scheme. NVFP4's tensor scale is no part of a record."""


def _add(name: str, number: int, size: int, *fields: Field, biased: tuple[str, ...] = ()) -> None:
    length = max(field.entries.stop for field in fields if field.part == "data")
    GGML_TYPES[name] = GgmlType(number, SCHEMES[name], length, size, fields, biased)


def _half(part: str, first_byte: int) -> Field:
    return Field(part, range(2), first_byte)


def _codes(count: int, first_byte: int, bits: int, width: int, low_bit: int = 0) -> Field:
    return Field("data", range(count), first_byte, bits, width, low_bit)


_SCALE, _SCALE_AND_OFFSET = _half("scales", 0), (_half("scales", 0), _half("offsets", 2))
_SIX_BIT_SCALES_AND_OFFSETS = (
    _half("super_scales", 0),
    _half("super_offsets", 2),
    Field("scales", range(4), 4, bits=6, width=4),
    Field("offsets", range(4), 8, bits=6, width=4),
    Field("scales", range(4, 8), 12, bits=4, width=4),
    Field("offsets", range(4, 8), 12, bits=4, width=4, first_shift=4),
    Field("scales", range(4, 8), 4, bits=2, width=4, low_bit=4, first_shift=6),
    Field("offsets", range(4, 8), 8, bits=2, width=4, low_bit=4, first_shift=6),
)

_add("q4_0", 2, 18, _SCALE, _codes(32, 2, bits=4, width=16), biased=("data",))
_add("q4_1", 3, 20, *_SCALE_AND_OFFSET, _codes(32, 4, bits=4, width=16))
_add("q5_0", 6, 22, _SCALE, _codes(32, 2, bits=1, width=1, low_bit=4), _codes(32, 6, 4, 16), biased=("data",))
_add("q5_1", 7, 24, *_SCALE_AND_OFFSET, _codes(32, 4, bits=1, width=1, low_bit=4), _codes(32, 8, 4, 16))
_add("q8_0", 8, 34, _SCALE, _codes(32, 2, bits=8, width=32))
_add(
    "q2_k",
    10,
    84,
    Field("scales", range(16), 0, bits=4, width=16),
    Field("offsets", range(16), 0, bits=4, width=16, first_shift=4),
    _codes(256, 16, bits=2, width=32),
    _half("super_scales", 80),
    _half("super_offsets", 82),
)
_add(
    "q3_k",
    11,
    110,
    _codes(256, 0, bits=1, width=32, low_bit=2),
    _codes(256, 32, bits=2, width=32),
    Field("scales", range(16), 96, bits=4, width=8),
    Field("scales", range(16), 104, bits=2, width=4, low_bit=4),
    _half("super_scales", 108),
    biased=("data", "scales"),
)
_add("q4_k", 12, 144, *_SIX_BIT_SCALES_AND_OFFSETS, _codes(256, 16, bits=4, width=32))
_add("q5_k", 13, 176, *_SIX_BIT_SCALES_AND_OFFSETS, _codes(256, 16, 1, 32, low_bit=4), _codes(256, 48, 4, 32))
_add(
    "q6_k",
    14,
    210,
    _codes(256, 0, bits=4, width=64),
    _codes(256, 128, bits=2, width=32, low_bit=4),
    Field("scales", range(16), 192),
    _half("super_scales", 208),
    biased=("data",),
)
_add("iq4_nl", 20, 18, _SCALE, _codes(32, 2, bits=4, width=16))
_add(
    "iq4_xs",
    23,
    136,
    _half("super_scales", 0),
    Field("scales", range(8), 2, bits=2, low_bit=4),
    Field("scales", range(8), 4, bits=4),
    _codes(256, 8, bits=4, width=16),
    biased=("scales",),
)
_add("mxfp4", 39, 17, Field("scales", range(1), 0), _codes(32, 1, bits=4, width=16))
_add("nvfp4", 40, 36, Field("scales", range(4), 0), _codes(64, 4, bits=4, width=8))
