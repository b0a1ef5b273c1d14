"""The type of one lane."""

import struct
from typing import NamedTuple

from narrowcast._spec.numbers import float32_bits, next_power_of_two


class Type(NamedTuple):
    kind: str
    bits: int

    def __str__(self) -> str:
        return f"{self.kind}{self.bits}" if self.bits > 1 else self.kind

    @property
    def is_float(self) -> bool:
        return self.kind in ("f", "bf")

    @property
    def is_signed(self) -> bool:
        return self.kind == "s"

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    def pattern(self, number: float) -> int:
        """The bits of a number in this type. A 16-bit float must hold it exactly."""
        if not self.is_float:
            assert isinstance(number, int)
            return number & self.mask
        if self in (F32, BF16):
            return float32_bits(number) >> (32 - self.bits)
        return int.from_bytes(struct.pack("<e" if self == F16 else "<d", number), "little")


def unsigned(bits: int) -> Type:
    """The narrowest unsigned type that holds so many bits."""
    return Type("u", max(8, next_power_of_two(bits)))


def signed(bits: int) -> Type:
    return Type("s", unsigned(bits).bits)


U8, U16, U32, U64 = (unsigned(bits) for bits in (8, 16, 32, 64))
S32 = signed(32)
F16, BF16, F32, F64 = Type("f", 16), Type("bf", 16), Type("f", 32), Type("f", 64)
BOOL = Type("bool", 1)
NOTHING = Type("nothing", 0)
"""The type of an effect, and of a node whose values are read through `result` nodes."""
