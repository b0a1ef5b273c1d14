"""The one rounder: it drops low bits of a magnitude, in any mode, with integer operations alone."""

from typing import NamedTuple

from narrowcast._ir.types import unsigned
from narrowcast._ir.values import Value, select
from narrowcast._spec.formats import FloatFormat, Format


class Unrounded(NamedTuple):
    """Wide floats on their way into a codec. The sign is the lanes' top bit."""

    bits: Value
    mantissa_bits: int
    bias: int

    @staticmethod
    def of(bits: Value, format: Format) -> "Unrounded":
        assert isinstance(format, FloatFormat)
        return Unrounded(bits, format.mantissa_bits, format.bias)

    @property
    def width(self) -> int:
        return self.bits.type.bits

    @property
    def magnitude(self) -> Value:
        return self.bits & (self.bits.type.mask >> 1)

    @property
    def negative(self) -> Value:
        return self.bits > (self.bits.type.mask >> 1)

    @property
    def infinity(self) -> int:
        return (2 * self.bias + 1) << self.mantissa_bits

    @property
    def is_nan(self) -> Value:
        return self.magnitude > self.infinity

    def halved(self) -> "Unrounded":
        """The top half of each lane, with its lowest bit set if the other half is not zero.

        It rounds as the whole does, in every mode but the stochastic one, to two mantissa bits fewer than it keeps.
        """
        half = unsigned(self.width // 2)
        sticky = self.bits.convert(half).minimum(1)
        return Unrounded((self.bits >> half.bits).convert(half) | sticky, self.mantissa_bits - half.bits, self.bias)


def shift_rounding(
    significand: Value, shift: Value, rounding: str, negative: Value, noise: Value | None = None
) -> Value:
    """significand / 2^shift, rounded as a magnitude.

    The shift is at least 1. It may reach the lanes' width only where the top two bits of the significand are clear.
    """
    width = significand.type.bits
    held = shift.minimum(width - 1)
    unit = significand.like(1) << held
    if rounding == "stochastic":
        assert noise is not None
        fraction = (significand >> shift.saturating_subtract(16).minimum(width - 1)) << (16 - shift.minimum(16))
        whole, noise = significand >> held, noise.convert(significand.type)
        # The fraction and the noise carry if their sum passes 16 bits, which a lane may not hold.
        return select((fraction & 0xFFFF) > (noise ^ 0xFFFF), whole + 1, whole)
    increment = {
        "nearest": (unit >> 1) - 1 + ((significand >> held) & 1),
        "nearest_away": unit >> 1,
        "zero": unit.like(0),
        "up": select(negative, 0, unit - 1),
        "down": select(negative, unit - 1, 0),
    }[rounding]
    return (significand + increment) >> held


def round_magnitude(
    source: Unrounded, mantissa_bits: int, least_exponent: int, rounding: str, noise: Value | None
) -> Value:
    """The magnitude's code in a float whose least normal is 2^least_exponent and whose exponent has no upper limit."""
    magnitude = source.magnitude
    least_field = source.bias + least_exponent
    assert least_field >= 1
    # Below the target's least normal the exponent field becomes a shift. Above it, it stays in the significand, where
    # it takes the carry out of the mantissa.
    field = (magnitude >> source.mantissa_bits).clamp(1, least_field) if least_field > 1 else magnitude.like(1)
    significand = magnitude - ((field - 1) << source.mantissa_bits)
    shift = (source.mantissa_bits - mantissa_bits + least_field) - field
    if noise is not None and source.mantissa_bits - mantissa_bits >= 16:
        # Every shift drops all 16 bits of the fraction, so the noise can be added in place.
        return ((significand >> (shift - 16).minimum(source.width - 1)) + noise.convert(significand.type)) >> 16
    return shift_rounding(significand, shift, rounding, source.negative, noise)


def stops_at_the_limit(source: Unrounded, rounding: str) -> Value | None:
    """Where a mode rounds a finite value toward zero, so that it cannot become infinite. None if it never does."""
    finite = source.magnitude < source.infinity
    return {"zero": finite, "up": finite & source.negative, "down": finite & ~source.negative}.get(rounding)
