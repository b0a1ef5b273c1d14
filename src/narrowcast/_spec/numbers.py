"""Arithmetic and checks on Python's own numbers."""

import math
import operator
import struct
from typing import Any


def checked_integer(name: str, value: Any, least: int, most: int) -> int:
    """The argument `name` as an int, if it is one in `least..most`."""
    # Under `torch.compile` an int may be a symbol, which `operator.index` would fix to one value.
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer from {least} to {most}, not {value!r}")
        value = operator.index(value)
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def ceiling_divide(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceiling_divide(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def largest_power_of_two_dividing(number: int) -> int:
    return number & -number


def float32_bits(value: float) -> int:
    """The bits of the nearest float32. `struct` alone would flush subnormals where the calling thread does."""
    sign = 0x80000000 if math.copysign(1, value) < 0 else 0
    if abs(value) < 2.0**-126:
        return sign | round(abs(value) * 2.0**149)
    if abs(value) >= 2.0**128 - 2.0**103:
        return sign | 0x7F800000
    return int.from_bytes(struct.pack("<f", value), "little")


def float32_value(bits: int) -> float:
    return float(struct.unpack("<f", bits.to_bytes(4, "little"))[0])
